/* The Engine type: making and closing one, and its queries. */
#include "python/objects.h"

#include <structmember.h>

/* ---- Construction ---- */

static bool find_callbacks(Engine *self, PyObject *checks)
{
#define FIND_HOOK(name) (self->hooks.name = PyObject_GetAttrString(self->owner, #name)) &&
#define FIND_CHECK(name) (self->checks.name = PyObject_GetAttrString(checks, #name)) &&
    return HOOKS(FIND_HOOK) CHECKS(FIND_CHECK) true;
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"memory", "settings", "hooks", "checks", "work_type", NULL};
    Engine *self = import_numpy() ? (Engine *)type->tp_alloc(type, 0) : NULL;
    if (!self)
        return NULL;
    PyObject *settings, *hooks, *checks, *work_type;
    list_init(&self->frames);
    list_init(&self->pending);
    if (PyArg_ParseTupleAndKeywords(args, kwargs, "w*OOOO!:Engine", keywords, &self->memory,
                                    &settings, &hooks, &checks, &PyType_Type, &work_type)) {
        self->owner = Py_NewRef(hooks);
        self->work_type = (PyTypeObject *)Py_NewRef(work_type);
        if (!PyType_IsSubtype(self->work_type, &request_type))
            PyErr_SetString(PyExc_TypeError, "work_type must be a subclass of Request");
    }
    if (PyErr_Occurred() || !find_callbacks(self, checks) || !apply_settings(self, settings))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* ---- Closing ---- */

void engine_release_memory(Engine *self)
{
    if (self->memory.obj && self->core.control.size && !self->forked)
        engine_destroy(&self->core);
    PyBuffer_Release(&self->memory);
    PyBuffer_Release(&self->wide_memory);
    PyBuffer_Release(&self->wide_state);
}

static int engine_traverse(Engine *self, visitproc visit, void *arg)
{
#define VISIT_HOOK(name) Py_VISIT(self->hooks.name);
#define VISIT_CHECK(name) Py_VISIT(self->checks.name);
    HOOKS(VISIT_HOOK)
    CHECKS(VISIT_CHECK)
    Py_VISIT(self->owner);
    Py_VISIT(self->work_type);
    return 0;
}

static void engine_dealloc(Engine *self)
{
    PyObject_GC_UnTrack(self);
    engine_release_memory(self);
#define DROP_HOOK(name) Py_XDECREF(self->hooks.name);
#define DROP_CHECK(name) Py_XDECREF(self->checks.name);
    HOOKS(DROP_HOOK)
    CHECKS(DROP_CHECK)
    Py_XDECREF(self->owner);
    Py_XDECREF(self->work_type);
    Py_XDECREF(self->global_ranks_tuple);
    PyMem_Free(self->global_ranks);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *engine_method_end(Engine *self, PyObject *Py_UNUSED(none))
{
    if (!self->forked && self->memory.obj)
        engine_end(&self->core);
    Py_RETURN_NONE;
}

static PyObject *engine_method_close(Engine *self, PyObject *Py_UNUSED(none))
{
    if (!self->forked)
        engine_end(&self->core);
    self->closed = true;
    if (!self->users)
        engine_release_memory(self);
    return PyBool_FromLong(!self->users);
}

/* In a forked child, where the critical section may belong to a thread that is gone. */
static PyObject *engine_method_disown(Engine *self, PyObject *Py_UNUSED(none))
{
#ifdef Py_GIL_DISABLED
    (void)UNLOCKED(self->ob_base.ob_mutex = (PyMutex){0});
#endif
    self->forked = true;
    Py_RETURN_NONE;
}

/* ---- Other ranks ---- */

static PyObject *list_of(const rank_set *ranks)
{
    PyObject *list = PyList_New(0);
    for (int rank = -1; list && (rank = set_next(ranks, rank + 1)) >= 0;) {
        PyObject *number = PyLong_FromLong(rank);
        if (!number || PyList_Append(list, number) < 0)
            Py_CLEAR(list);
        Py_XDECREF(number);
    }
    return list;
}

static PyObject *ranks_that(const Engine *self, bool (*condition)(const control *, int))
{
    rank_set ranks = {0};
    for (int rank = 0; self->memory.obj && rank < self->core.control.size; rank++)
        if (condition(&self->core.control, rank))
            set_add(&ranks, rank);
    return list_of(&ranks);
}

static bool is_done_with_this_rank(const control *c, int rank)
{
    return has_left(c, rank) ||
           (is_leaving(c, rank) && !shared_set_has(c->statuses[rank].blocked_on, c->rank));
}

static PyObject *engine_method_left(Engine *self, PyObject *Py_UNUSED(none))
{
    return ranks_that(self, is_done_with_this_rank);
}

static PyObject *engine_method_died(Engine *self, PyObject *Py_UNUSED(none))
{
    return ranks_that(self, has_died);
}

static PyObject *engine_method_write_record(Engine *self, PyObject *record)
{
    if (!PyBytes_Check(record) || PyBytes_GET_SIZE(record) > RECORD_BYTES)
        return PyErr_Format(PyExc_ValueError, "a note is at most %d bytes", RECORD_BYTES);
    rank_status *own = &self->core.control.statuses[self->core.control.rank];
    if (self->memory.obj && !self->forked && !own->left) {
        memcpy(own->record, PyBytes_AS_STRING(record), PyBytes_GET_SIZE(record));
        own->record_bytes = PyBytes_GET_SIZE(record);
    }
    Py_RETURN_NONE;
}

static PyObject *engine_method_read_record(Engine *self, PyObject *object)
{
    long rank = PyLong_AsLong(object);
    if (!self->memory.obj || rank < 0 || rank >= self->core.control.size)
        return PyErr_Occurred() ? NULL : PyBytes_FromString("");
    const rank_status *theirs = &self->core.control.statuses[rank];
    return PyBytes_FromStringAndSize(theirs->record, smaller(theirs->record_bytes, RECORD_BYTES));
}

/* ---- What is under way ---- */

static PyObject *engine_method_poll(Engine *self, PyObject *Py_UNUSED(none))
{
    int more = poll_engine(self);
    return more < 0 ? NULL : PyBool_FromLong(more);
}

static PyObject *engine_method_head(Engine *self, PyObject *Py_UNUSED(none))
{
    if (!refuse_if_forked(self))
        return NULL;
    /* The head stays alive even if it finishes now, since no other thread can settle it. */
    engine_status status = engine_inspect(&self->core);
    if (!status.head)
        Py_RETURN_NONE;
    PyObject *head = Py_NewRef(owner_of(status.head));
    return Py_BuildValue("NNd", head, list_of(&status.missing), status.stalled_ns * 1e-9);
}

static void visit_unfinished(Engine *self, void (*visit)(Request *, void *), void *context)
{
    list *lists[] = {&self->frames, &self->pending};
    for (int i = 0; i < 2; i++) {
        for (list *node = lists[i]->next; node != lists[i]; node = node->next) {
            Request *r = CONTAINER(node, Request, node);
            if (state_of(&r->request) != DONE)
                visit(r, context);
        }
    }
}

typedef struct {
    Request *first, *most_urgent;
} queued;

static void note_queued(Request *r, void *context)
{
    queued *q = context;
    if (r->request.kind != COLLECTIVE || r->request.started)
        return;
    if (!q->first)
        q->first = r;
    if (r->deadline_ns && (!q->most_urgent || r->deadline_ns < q->most_urgent->deadline_ns))
        q->most_urgent = r;
}

static PyObject *engine_method_queued(Engine *self, PyObject *Py_UNUSED(none))
{
    queued q = {0};
    visit_unfinished(self, note_queued, &q);
    return Py_BuildValue(q.most_urgent ? "[OO]" : q.first ? "[O]" : "[]", q.first, q.most_urgent);
}

static void note_message(Request *r, void *by_peer)
{
    const message *m = &r->request.message;
    if (r->request.kind == COLLECTIVE || (m->matched && m->received.lane == SOCKET))
        return;
    Request **first = (Request **)by_peer + (m->peer - ANY_SOURCE) * 2 + (r->request.kind == SEND);
    if (!*first)
        *first = (Request *)Py_NewRef(r);
}

static PyObject *engine_method_messages(Engine *self, PyObject *Py_UNUSED(none))
{
    int count = 2 * (self->size + 1);
    PyObject **by_peer = PyMem_Calloc(count, sizeof *by_peer);
    if (!by_peer)
        return PyErr_NoMemory();
    visit_unfinished(self, note_message, by_peer);
    PyObject *found = PyList_New(0);
    for (int i = 0; i < count; i++) {
        if (found && by_peer[i] && PyList_Append(found, by_peer[i]) < 0)
            Py_CLEAR(found);
        Py_XDECREF(by_peer[i]);
    }
    PyMem_Free(by_peer);
    return found;
}

static PyObject *engine_method_drop_sends(Engine *self, PyObject *peer)
{
    long to = exact_int(peer);
    if (to < 0 || to >= self->size)
        return PyErr_Format(PyExc_ValueError, "expected a group rank");
    if (!self->forked && !self->closed)
        engine_drop_sends(&self->core, to);
    Py_RETURN_NONE;
}

static PyObject *engine_method_unexpected(Engine *self, PyObject *source)
{
    enum { MOST = 5 };
    envelope found[MOST];
    int rank = source == Py_None ? ANY_SOURCE : PyLong_AsLong(source);
    if (PyErr_Occurred() || !refuse_if_forked(self))
        return NULL;
    int count = engine_list_unexpected(&self->core, rank, found, MOST);
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        PyObject *pair = Py_BuildValue("iL", found[i].source, (long long)found[i].tag);
        PyList_SET_ITEM(list, i, pair);
        if (!pair)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *engine_method_try_kernel(Engine *self, PyObject *Py_UNUSED(none))
{
    engine *core = &self->core;
    if (self->memory.obj)
        direct_try_kernel(&core->peers, &core->control);
    Py_RETURN_NONE;
}

static PyObject *engine_method_carried(Engine *self, PyObject *Py_UNUSED(none))
{
#define ROW(transport) self->core.carried[transport].calls, self->core.carried[transport].bytes
    return Py_BuildValue("(kk)(kk)(kk)(kk)(kk)", ROW(BY_SOCKET), ROW(BY_MAILBOX), ROW(BY_SEGMENT),
                         ROW(BY_ARENA), ROW(BY_KERNEL));
}

/* clang-format off */
#define QUERIES(X)                                                                                 \
    X(poll, METH_NOARGS) X(drain, METH_O) X(flush, METH_O) X(drop_sends, METH_O)                   \
    X(serve, METH_NOARGS) X(end, METH_NOARGS) X(close, METH_NOARGS)                                \
    X(left, METH_NOARGS) X(died, METH_NOARGS) X(write_record, METH_O) X(read_record, METH_O)       \
    X(head, METH_NOARGS) X(queued, METH_NOARGS) X(messages, METH_NOARGS) X(unexpected, METH_O)     \
    X(try_kernel, METH_NOARGS) X(carried, METH_NOARGS)
/* clang-format on */

#define LOCKED_CALL(name, arguments)                                                               \
    static PyObject *locked_##name(Engine *self, PyObject *const *args, Py_ssize_t given)          \
    {                                                                                              \
        return LOCKED(self, call_##name(self, args, given));                                       \
    }
#define LOCKED_QUERY(name, flags)                                                                  \
    static PyObject *locked_##name(Engine *self, PyObject *argument)                               \
    {                                                                                              \
        return LOCKED(self, engine_method_##name(self, argument));                                 \
    }
COLLECTIVES(LOCKED_CALL)
OTHER_CALLS(LOCKED_CALL)
QUERIES(LOCKED_QUERY)

#define QUERY(name, flags) {#name, METHOD(locked_##name), flags, NULL},
#define CALL(name, arguments) QUERY(name, METH_FASTCALL)
static PyMethodDef methods[] = {COLLECTIVES(CALL) OTHER_CALLS(CALL) QUERIES(QUERY){
                                    "disown", METHOD(engine_method_disown), METH_NOARGS, NULL},
                                {0}};

static PyMemberDef members[] = {
    {"ended", T_BOOL, offsetof(Engine, core.ended), READONLY, NULL},
    {"reads_through_kernel", T_BOOL, offsetof(Engine, core.peers.kernel_allows), READONLY, NULL},
    {"rounds", T_UINT, offsetof(Engine, core.control.round), READONLY, NULL},
    {"bytes_from_other_nodes", T_ULONG, offsetof(Engine, core.control.bytes_from_other_nodes),
     READONLY, NULL},
    {"collectives_started", T_ULONG, offsetof(Engine, core.started), READONLY, NULL},
    {"messages_started", T_ULONG, offsetof(Engine, core.messages_started), READONLY, NULL},
    {0},
};

PyTypeObject engine_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Engine",
    .tp_doc = "One rank's collectives and messages in one group. Any thread may use it.\n\n"
              "It keeps the pending requests, and moves them through the group's shared memory.\n"
              "It is private: shm/_core.pyi documents it.",
    .tp_basicsize = sizeof(Engine),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = engine_new,
    .tp_traverse = (traverseproc)engine_traverse,
    .tp_dealloc = (destructor)engine_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};

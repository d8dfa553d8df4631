/* The Engine type: making and closing one, and its queries. */
#include "python/objects.h"

#include <structmember.h>

/* ---- Construction ---- */

typedef struct {
    Py_ssize_t mailbox, slot, eager_ring, bulk_ring;
    unsigned int first_round;
    int fd, fan_in;
} sizes;

static bool take_ranks(Engine *self)
{
    Py_ssize_t size = PyTuple_GET_SIZE(self->global_ranks_tuple);
    if ((size > MAX_RANKS && !self->external) || self->rank < 0 || self->rank >= size)
        return PyErr_Format(PyExc_ValueError, "there is no rank %d among %zd (at most %d)",
                            self->rank, size, MAX_RANKS);
    if (!(self->global_ranks = PyMem_Calloc(size, sizeof(long))))
        return PyErr_NoMemory();
    self->size = size;
    for (int i = 0; i < size && !PyErr_Occurred(); i++)
        self->global_ranks[i] = PyLong_AsLong(PyTuple_GET_ITEM(self->global_ranks_tuple, i));
    return !PyErr_Occurred();
}

static bool is_ring_size(Py_ssize_t bytes, Py_ssize_t room)
{
    return bytes >= LINE && bytes <= room && (bytes & (bytes - 1)) == 0;
}

static const char *problem_with(const Engine *self, int size, const sizes *s)
{
    bool slots_unused = self->core.tuning.external_below == (size_t)PY_SSIZE_T_MAX;
    Py_ssize_t room = self->memory.len;
    if (s->mailbox < 0 || s->slot < 0 || s->mailbox % GRAIN || s->slot % GRAIN)
        return "mailbox_bytes and slot_bytes must be multiples of 32";
    if (!slots_unused && (s->slot < s->mailbox || s->slot < size * GRAIN))
        return "a slot must hold a mailbox, and 32 bytes for each rank";
    if (s->mailbox > room || s->slot > room ||
        (size_t)room < control_bytes(size, s->mailbox, s->slot))
        return "the memory is smaller than board_bytes() asks for";
    if ((uintptr_t)self->memory.buf % LINE)
        return "the memory must be aligned to 128 bytes";
    if (s->fan_in < 0 || s->fan_in == 1)
        return "fan_in must be 0, or at least 2";
    if (s->first_round > UINT32_MAX - 2) /* an unused mailbox reads as arrived at round 0 */
        return "first_round must leave two rounds before the counter wraps";
    if (s->eager_ring &&
        (!is_ring_size(s->eager_ring, room) || !is_ring_size(s->bulk_ring, room) ||
         (size_t)room < control_bytes(size, s->mailbox, s->slot) +
                            rings_bytes(size, s->eager_ring) + (size_t)size * size * s->bulk_ring))
        return "the rings' sizes must be powers of two that fit the memory";
    return NULL;
}

/* The memory holds the control block, then the eager rings, and then the bulk rings. */
static bool lay_out(Engine *self, const sizes *s)
{
    int rank = self->external ? 0 : self->rank, size = self->external ? 1 : self->size;
    const char *problem = problem_with(self, size, s);
    if (problem)
        return PyErr_Format(PyExc_ValueError, "%s", problem);
    engine *core = &self->core;
    char *memory = self->memory.buf;
    core->control = control_at(memory, rank, size, s->mailbox, s->slot, s->first_round);
    core->control.fan_in = size > s->fan_in ? s->fan_in : 0;
    if (s->eager_ring)
        rings_init(&core->rings, memory, s->fd, control_bytes(size, s->mailbox, s->slot), rank,
                   size, s->eager_ring, s->bulk_ring);
    engine_init(core);
    return true;
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"memory",         "rank",        "global_ranks",
                               "hooks",          "checks",      "mailbox_bytes",
                               "slot_bytes",     "work_type",   "eager_bytes",
                               "bulk_bytes",     "eager_limit", "fd",
                               "external_below", "slice_from",  "stream_from",
                               "oversubscribed", "first_round", "traced",
                               "external",       "direct_from", "kernel_from",
                               "fan_in",         NULL};
    Engine *self = import_numpy() ? (Engine *)type->tp_alloc(type, 0) : NULL;
    if (!self)
        return NULL;
    engine *core = &self->core;
    PyObject *ranks, *hooks, *checks, *work_type = (PyObject *)&request_type;
    sizes s = {0};
    int oversubscribed = 0, traced = 0, external = 0;
    core->tuning = (tuning){0, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX};
    list_init(&self->frames);
    list_init(&self->pending);
    if (!PyArg_ParseTupleAndKeywords(
            args, kwargs, "w*iO!OOnn|$O!nnninnnpIppnni:Engine", keywords, &self->memory,
            &self->rank, &PyTuple_Type, &ranks, &hooks, &checks, &s.mailbox, &s.slot, &PyType_Type,
            &work_type, &s.eager_ring, &s.bulk_ring, &core->eager_limit, &s.fd,
            &core->tuning.external_below, &core->tuning.slice_from, &core->tuning.stream_from,
            &oversubscribed, &s.first_round, &traced, &external, &core->tuning.direct_from,
            &core->tuning.kernel_from, &s.fan_in)) {
        Py_DECREF(self);
        return NULL;
    }
    self->global_ranks_tuple = Py_NewRef(ranks);
    self->hooks = Py_NewRef(hooks);
    self->checks = Py_NewRef(checks);
    self->work_type = (PyTypeObject *)Py_NewRef(work_type);
    self->traced = traced;
    self->external = external;
    core->oversubscribed = oversubscribed;
    if (!PyType_IsSubtype(self->work_type, &request_type))
        PyErr_SetString(PyExc_TypeError, "work_type must be a subclass of Request");
    if (PyErr_Occurred() || !take_ranks(self) || !lay_out(self, &s))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* ---- Closing ---- */

void engine_release_memory(Engine *self)
{
    if (self->memory.obj && self->core.control.size && !self->forked)
        engine_destroy(&self->core);
    PyBuffer_Release(&self->memory);
}

static int engine_traverse(Engine *self, visitproc visit, void *arg)
{
    Py_VISIT(self->hooks);
    Py_VISIT(self->checks);
    Py_VISIT(self->work_type);
    return 0;
}

static void engine_dealloc(Engine *self)
{
    PyObject_GC_UnTrack(self);
    engine_release_memory(self);
    Py_XDECREF(self->hooks);
    Py_XDECREF(self->checks);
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

static PyObject *engine_method_disown(Engine *self, PyObject *Py_UNUSED(none))
{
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

static PyObject *engine_method_left(Engine *self, PyObject *Py_UNUSED(none))
{
    return ranks_that(self, has_left);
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
    /* The GIL keeps the head alive even if it finishes now, since it cannot be settled. */
    engine_status status = engine_inspect(&self->core);
    if (!status.head)
        Py_RETURN_NONE;
    PyObject *head = Py_NewRef(owner_of(status.head));
    return Py_BuildValue("NNd", head, list_of(&status.missing), status.stalled_ns * 1e-9);
}

static PyObject *unfinished(Engine *self, bool collectives)
{
    PyObject *found = PyList_New(0);
    list *lists[] = {&self->frames, &self->pending};
    for (int i = 0; i < 2; i++) {
        for (list *node = lists[i]->next; found && node != lists[i]; node = node->next) {
            Request *r = CONTAINER(node, Request, node);
            if ((r->request.kind == COLLECTIVE) == collectives && state_of(&r->request) != DONE &&
                PyList_Append(found, (PyObject *)r) < 0)
                Py_CLEAR(found);
        }
    }
    return found;
}

static PyObject *engine_method_collectives(Engine *self, PyObject *Py_UNUSED(none))
{
    return unfinished(self, true);
}

static PyObject *engine_method_messages(Engine *self, PyObject *Py_UNUSED(none))
{
    return unfinished(self, false);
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
    return PyBool_FromLong(self->memory.obj && core->control.size &&
                           direct_try_kernel(&core->peers, &core->control));
}

static PyObject *engine_method_carried(Engine *self, PyObject *Py_UNUSED(none))
{
#define ROW(transport) self->core.carried[transport].calls, self->core.carried[transport].bytes
    return Py_BuildValue("(kk)(kk)(kk)(kk)(kk)", ROW(BY_EXTERNAL), ROW(BY_MAILBOX), ROW(BY_SEGMENT),
                         ROW(BY_ARENA), ROW(BY_KERNEL));
}

#define CALL(name, arguments) {#name, METHOD(call_##name), METH_FASTCALL, NULL},
#define QUERY(name, flags) {#name, METHOD(engine_method_##name), flags, NULL},
static PyMethodDef methods[] = {
    /* clang-format off */
    COLLECTIVES(CALL)
    OTHER_CALLS(CALL)
    QUERY(poll, METH_NOARGS)
    QUERY(drain, METH_O)
    QUERY(serve, METH_NOARGS)
    QUERY(end, METH_NOARGS)
    QUERY(close, METH_NOARGS)
    QUERY(disown, METH_NOARGS)
    QUERY(left, METH_NOARGS)
    QUERY(died, METH_NOARGS)
    QUERY(write_record, METH_O)
    QUERY(read_record, METH_O)
    QUERY(head, METH_NOARGS)
    QUERY(collectives, METH_NOARGS)
    QUERY(messages, METH_NOARGS)
    QUERY(unexpected, METH_O)
    QUERY(try_kernel, METH_NOARGS)
    QUERY(carried, METH_NOARGS)
    {0},
    /* clang-format on */
};

static PyMemberDef members[] = {
    {"ended", T_BOOL, offsetof(Engine, core.ended), READONLY, NULL},
    {"collectives_started", T_ULONG, offsetof(Engine, core.started), READONLY, NULL},
    {"messages_started", T_ULONG, offsetof(Engine, core.messages_started), READONLY, NULL},
    {0},
};

PyTypeObject engine_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Engine",
    .tp_doc = "One rank's collectives and messages in one group. Any thread may use it.\n\n"
              "It keeps the pending requests, and moves them through the group's shared memory.\n"
              "It is private: shm/_core.pyi documents its arguments, methods and hooks.",
    .tp_basicsize = sizeof(Engine),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = engine_new,
    .tp_traverse = (traverseproc)engine_traverse,
    .tp_dealloc = (destructor)engine_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};

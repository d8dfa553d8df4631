/* The life of an Exchange, and what Python may ask about it. */
#include "exchange.h"

#include <pthread.h>
#include <structmember.h>

static bool sizes_fit(const exchange *self, int size, Py_ssize_t mailbox_bytes,
                      Py_ssize_t slot_bytes, uint32_t first_round)
{
    bool slots_unused = self->tuning.courier_below == (size_t)PY_SSIZE_T_MAX;
    Py_ssize_t room = self->memory.len;
    const char *problem = NULL;
    if (mailbox_bytes < 0 || slot_bytes < 0 || mailbox_bytes % GRAIN || slot_bytes % GRAIN)
        problem = "mailbox_bytes and slot_bytes must be multiples of 32";
    else if (!slots_unused && (slot_bytes < mailbox_bytes || slot_bytes < size * GRAIN))
        problem = "a slot must hold a mailbox, and 32 bytes for each rank";
    else if (mailbox_bytes > room || slot_bytes > room ||
             (size_t)room < board_bytes(size, mailbox_bytes, slot_bytes))
        problem = "the memory is smaller than board_bytes() asks for";
    else if ((uintptr_t)self->memory.buf % LINE)
        problem = "the memory must be aligned to 128 bytes";
    else if (first_round > UINT32_MAX - 2) /* an unused mailbox reads as arrived at round 0 */
        problem = "first_round must leave two rounds before the counter wraps";
    if (problem)
        PyErr_SetString(PyExc_ValueError, problem);
    return !problem;
}

static PyObject *exchange_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"memory",        "rank",       "names",         "hooks",
                               "mailbox_bytes", "slot_bytes", "courier_below", "slice_from",
                               "stream_from",   "crowded",    "first_round",   NULL};
    exchange *self = import_numpy() ? (exchange *)type->tp_alloc(type, 0) : NULL;
    if (!self)
        return NULL;
    PyObject *names, *hooks;
    Py_ssize_t mailbox_bytes, slot_bytes;
    int rank, crowded = 0;
    unsigned int first_round = 0;
    tuning *t = &self->tuning;
    *t = (tuning){0, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX};

    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "w*iO!Onn|$nnnpI:Exchange", keywords,
                                     &self->memory, &rank, &PyTuple_Type, &names, &hooks,
                                     &mailbox_bytes, &slot_bytes, &t->courier_below, &t->slice_from,
                                     &t->stream_from, &crowded, &first_round) ||
        !take_names(self->names, names, rank) ||
        !sizes_fit(self, PyTuple_GET_SIZE(names), mailbox_bytes, slot_bytes, first_round)) {
        Py_DECREF(self);
        return NULL;
    }
    self->hooks = Py_NewRef(hooks);
    self->crowded = crowded;
    self->board = board_at(self->memory.buf, rank, PyTuple_GET_SIZE(names), mailbox_bytes,
                           slot_bytes, first_round);
    return (PyObject *)self;
}

static int exchange_traverse(exchange *self, visitproc visit, void *arg)
{
    Py_VISIT(self->hooks);
    return 0;
}

static void exchange_dealloc(exchange *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->hooks);
    PyBuffer_Release(&self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *exchange_missing(exchange *self, PyObject *Py_UNUSED(none))
{
    PyObject *ranks = PyList_New(0);
    for (int i = 0; ranks && self->runner && i < self->board.size; i++) {
        if (has_arrived(&self->board, i))
            continue;
        PyObject *rank = PyLong_FromLong(i);
        if (!rank || PyList_Append(ranks, rank) < 0)
            Py_CLEAR(ranks);
        Py_XDECREF(rank);
    }
    return ranks;
}

static PyObject *exchange_leave(exchange *self, PyObject *Py_UNUSED(none))
{
    self->closed = true;
    if (self->board.size)
        seat_leave(&self->board);
    Py_RETURN_NONE;
}

static PyObject *exchange_has_left(exchange *self, PyObject *object)
{
    int rank = checked_rank(object, self->board.size);
    return rank < 0 ? NULL : PyBool_FromLong(seat_is_empty(&self->board, rank));
}

static PyObject *exchange_write_note(exchange *self, PyObject *note)
{
    if (!PyBytes_Check(note) || PyBytes_GET_SIZE(note) > NOTE_BYTES)
        return PyErr_Format(PyExc_ValueError, "a note is at most %d bytes", NOTE_BYTES);
    seat *mine = &self->board.seats[self->board.rank];
    if (self->board.size && !seat_is_empty(&self->board, self->board.rank)) {
        memcpy(mine->note, PyBytes_AS_STRING(note), PyBytes_GET_SIZE(note));
        mine->note_bytes = PyBytes_GET_SIZE(note);
    }
    Py_RETURN_NONE;
}

static PyObject *exchange_read_note(exchange *self, PyObject *object)
{
    int rank = checked_rank(object, self->board.size);
    if (rank < 0)
        return NULL;
    const seat *theirs = &self->board.seats[rank];
    return PyBytes_FromStringAndSize(theirs->note, smaller(theirs->note_bytes, NOTE_BYTES));
}

static PyObject *exchange_release(exchange *self, PyObject *Py_UNUSED(none))
{
    self->closed = true;
    if (!self->runner) {
        self->board.size = 0; /* so that nothing looks at the board again */
        PyBuffer_Release(&self->memory);
    }
    return PyBool_FromLong(!self->runner);
}

static PyObject *exchange_take_turn(exchange *self, PyObject *Py_UNUSED(none))
{
    if (self->owner || self->runner || self->contended)
        Py_RETURN_FALSE;
    self->owner = (unsigned long)pthread_self();
    Py_RETURN_TRUE;
}

static PyObject *exchange_end_turn(exchange *self, PyObject *Py_UNUSED(none))
{
    if (self->owner == (unsigned long)pthread_self()) {
        if (self->contended)
            Py_RETURN_FALSE;
        self->owner = 0;
    }
    Py_RETURN_TRUE;
}

static PyObject *exchange_waits(exchange *self, PyObject *Py_UNUSED(none))
{
    self->board.waited_ns = self->waited_ns;
    PyObject *list = PyList_New(self->board.size);
    for (int i = 0; list && i < self->board.size; i++) {
        PyObject *seconds = PyFloat_FromDouble(self->waited_ns[i] * 1e-9);
        self->waited_ns[i] = 0;
        PyList_SET_ITEM(list, i, seconds);
        if (!seconds)
            Py_CLEAR(list);
    }
    return list;
}

static PyObject *exchange_carried(exchange *self, PyObject *Py_UNUSED(none))
{
#define ROW(transport) self->carried[transport].calls, self->carried[transport].bytes
    return Py_BuildValue("(KK)(KK)(KK)", ROW(BY_COURIER), ROW(BY_MAILBOX), ROW(BY_SEGMENT));
}

static PyObject *exchange_operation(exchange *self, void *Py_UNUSED(closure))
{
    return PyUnicode_FromString(self->runner ? self->operation : "");
}

#define ENTRY(name, arguments) {#name, METHOD(exchange_##name), METH_FASTCALL, NULL},
static PyMethodDef methods[] = {
    COLLECTIVES(ENTRY) ENTRY(all_gather_bytes, 2){"swap", METHOD(exchange_swap), METH_O, NULL},
    {"missing", METHOD(exchange_missing), METH_NOARGS, NULL},
    {"leave", METHOD(exchange_leave), METH_NOARGS, NULL},
    {"has_left", METHOD(exchange_has_left), METH_O, NULL},
    {"write_note", METHOD(exchange_write_note), METH_O, NULL},
    {"read_note", METHOD(exchange_read_note), METH_O, NULL},
    {"release", METHOD(exchange_release), METH_NOARGS, NULL},
    {"take_turn", METHOD(exchange_take_turn), METH_NOARGS, NULL},
    {"end_turn", METHOD(exchange_end_turn), METH_NOARGS, NULL},
    {"waits", METHOD(exchange_waits), METH_NOARGS, NULL},
    {"carried", METHOD(exchange_carried), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"closed", T_BOOL, offsetof(exchange, closed), 0, NULL},
    {"contended", T_BOOL, offsetof(exchange, contended), 0, NULL},
    {"owner", T_ULONG, offsetof(exchange, owner), 0, NULL},
    {"runner", T_ULONG, offsetof(exchange, runner), READONLY, NULL},
    {"started", T_ULONGLONG, offsetof(exchange, started), READONLY, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"operation", (getter)exchange_operation, NULL, NULL, NULL},
    {0},
};

PyTypeObject exchange_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm.Exchange",
    .tp_doc = "One rank's place on a board of shared memory, and the collectives over it.",
    .tp_basicsize = sizeof(exchange),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC,
    .tp_new = exchange_new,
    .tp_traverse = (traverseproc)exchange_traverse,
    .tp_dealloc = (destructor)exchange_dealloc,
    .tp_methods = methods,
    .tp_members = members,
    .tp_getset = properties,
};

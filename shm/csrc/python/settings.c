/* Reads the `Settings` of shm/boundary.py, and lays an engine out in its memory. */
#include "python/objects.h"

/* clang-format off */
#define NUMBERS(X)                                                                                 \
    X(rank) X(mailbox) X(slot) X(eager_ring) X(bulk_ring) X(eager_limit) X(fd) X(socket_below)     \
    X(slice_from) X(direct_from) X(stream_from) X(kernel_from) X(fan_in) X(first_round)            \
    X(is_oversubscribed) X(is_traced) X(spans_hosts) X(ranks_per_node) X(wide_slot)
/* clang-format on */

typedef struct {
#define FIELD(name) size_t name;
    NUMBERS(FIELD)
    size_t size; /* the ranks that share the memory */
    /* Where each part of the memory ends; see core/layout.h. */
    size_t control_end, senders_end, eager_end, bulk_end;
} settings;

static bool read_number(PyObject *object, const char *name, size_t *number)
{
    PyObject *value = PyObject_GetAttrString(object, name);
    *number = value ? PyLong_AsSize_t(value) : 0;
    Py_XDECREF(value);
    return !PyErr_Occurred();
}

static bool is_ring_size(size_t bytes) { return bytes >= LINE && (bytes & (bytes - 1)) == 0; }

static const char *problem_with(const settings *s, size_t ranks)
{
    if (s->rank >= ranks || s->size > MAX_RANKS)
        return "the rank must be one of the group's, of which a host can have 512";
    if ((s->mailbox | s->slot | s->eager_ring | s->bulk_ring) >> 40)
        return "no size may reach 1 TiB";
    if (s->mailbox % GRAIN || s->slot % GRAIN)
        return "mailbox and slot must be multiples of 32";
    if (s->socket_below < PY_SSIZE_T_MAX && (s->slot < s->mailbox || s->slot < s->size * GRAIN))
        return "a slot must hold a mailbox, and 32 bytes for each rank";
    if (s->eager_ring && !(is_ring_size(s->eager_ring) && is_ring_size(s->bulk_ring)))
        return "the rings' sizes must be powers of two";
    if (s->ranks_per_node && (s->ranks_per_node < 2 || s->size % s->ranks_per_node))
        return "ranks_per_node must be 0, or at least 2 and a divisor of the ranks";
    if (s->fan_in == 1)
        return "fan_in must be 0, or at least 2";
    if (s->first_round > UINT32_MAX - 2) /* an unused mailbox reads as arrived at round 0 */
        return "first_round must leave two rounds before the counter wraps";
    return NULL;
}

/* Returns the tuple of global ranks. */
static PyObject *read_settings(PyObject *object, settings *s)
{
#define READ(name) read_number(object, #name, &s->name) &&
    PyObject *ranks = NUMBERS(READ) true ? PyObject_GetAttrString(object, "global_ranks") : NULL;
    if (ranks)
        Py_SETREF(ranks, PySequence_Tuple(ranks));
    if (!ranks)
        return NULL;
    s->size = s->spans_hosts ? 1 : PyTuple_GET_SIZE(ranks);
    const char *problem = problem_with(s, PyTuple_GET_SIZE(ranks));
    if (problem) {
        Py_DECREF(ranks);
        return PyErr_Format(PyExc_ValueError, "%s", problem);
    }
    s->control_end = control_bytes(s->size, s->mailbox, s->slot);
    s->senders_end = s->control_end + (s->eager_ring ? senders_bytes(s->size) : 0);
    s->eager_end = s->control_end + (s->eager_ring ? rings_bytes(s->size, s->eager_ring) : 0);
    s->bulk_end = s->eager_end + s->size * s->size * s->bulk_ring;
    return ranks;
}

PyObject *core_segment_bytes(PyObject *Py_UNUSED(module), PyObject *object)
{
    settings s;
    if (!succeeded(read_settings(object, &s)))
        return NULL;
    return Py_BuildValue("kkkkk", slots_offset(s.size, s.mailbox), s.control_end, s.senders_end,
                         s.eager_end, s.bulk_end);
}

static bool take_ranks(Engine *self)
{
    self->size = PyTuple_GET_SIZE(self->global_ranks_tuple);
    if (!(self->global_ranks = PyMem_Calloc(self->size, sizeof(long))))
        return PyErr_NoMemory();
    for (int i = 0; i < self->size && !PyErr_Occurred(); i++)
        self->global_ranks[i] = PyLong_AsLong(PyTuple_GET_ITEM(self->global_ranks_tuple, i));
    return !PyErr_Occurred();
}

/* From a `WideSlots`, or None. */
static bool take_wide_slots(Engine *self, PyObject *object)
{
    wide_slots *w = &self->core.control.wide;
    PyObject *places;
    if (object == Py_None)
        return true;
    if (!PyArg_ParseTuple(object, "w*ikkO!w*", &self->wide_memory, &w->fd, &w->offset, &w->stride,
                          &PyTuple_Type, &places, &self->wide_state))
        return false;
    bool fits = PyTuple_GET_SIZE(places) == self->size && 2 * w->bytes <= w->stride &&
                self->wide_state.len >= (Py_ssize_t)sizeof *w->state;
    for (int i = 0; fits && i < self->size; i++) {
        w->places[i] = exact_int(PyTuple_GET_ITEM(places, i));
        fits = (w->places[i] + 1) * w->stride <= (size_t)self->wide_memory.len;
    }
    if (!fits)
        return PyErr_Format(PyExc_ValueError, "the wide slots do not fit their memory");
    w->memory = self->wide_memory.buf;
    w->state = self->wide_state.buf;
    return true;
}

bool apply_settings(Engine *self, PyObject *object)
{
    settings s;
    if (!(self->global_ranks_tuple = read_settings(object, &s)) || !take_ranks(self))
        return false;
    char *memory = self->memory.buf;
    if ((size_t)self->memory.len < s.bulk_end || (uintptr_t)memory % LINE)
        return PyErr_Format(PyExc_ValueError, "expected %zu bytes, aligned to 128", s.bulk_end);
    self->rank = s.rank;
    self->traced = s.is_traced;
    self->spans_hosts = s.spans_hosts;

    engine *core = &self->core;
    int rank = s.spans_hosts ? 0 : s.rank;
    core->tuning =
        (tuning){s.socket_below, s.slice_from, s.direct_from, s.stream_from, s.kernel_from};
    core->eager_limit = s.eager_limit;
    core->oversubscribed = s.is_oversubscribed;
    core->control = control_at(memory, rank, s.size, s.mailbox, s.slot, s.first_round);
    core->control.fan_in = s.size > s.fan_in ? s.fan_in : 0;
    if (s.eager_ring)
        rings_init(&core->rings, memory, s.fd, s.control_end, rank, s.size, s.eager_ring,
                   s.bulk_ring);
    core->control.ranks_per_node = s.ranks_per_node < s.size ? s.ranks_per_node : 0;
    core->control.wide.bytes = s.wide_slot;
    engine_init(core);

    PyObject *wide = PyObject_GetAttrString(object, "wide_slots");
    bool taken = wide && take_wide_slots(self, wide);
    Py_XDECREF(wide);
    return taken;
}

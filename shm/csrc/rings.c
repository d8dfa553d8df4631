/* The Rings type; _core.pyi documents it. The GIL makes `send` and `recv` all-or-nothing. */
#include "arrays.h"

#include <structmember.h>

#include "ring.h"

typedef struct {
    PyObject_HEAD
    Py_buffer memory, wide_memory;
    rings rings;
    long names[MAX_RANKS];
    bool widened[MAX_RANKS];
    size_t inline_bytes, courier_below;
    bool crowded, idle;
    int users; /* threads that touch the memory without the GIL */
    unsigned long long moves;
} ends;

static bool is_capacity(Py_ssize_t bytes) { return bytes >= LINE && !(bytes & (bytes - 1)); }

static PyObject *rings_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"memory",     "wide_memory", "rank",         "names",
                               "ring_bytes", "wide_bytes",  "inline_bytes", "courier_below",
                               "crowded",    NULL};
    ends *self = import_numpy() ? (ends *)type->tp_alloc(type, 0) : NULL;
    PyObject *names;
    Py_ssize_t ring_bytes, wide_bytes;
    int rank, crowded;
    if (!self ||
        !PyArg_ParseTupleAndKeywords(args, kwargs, "w*w*iO!nnnnp:Rings", keywords, &self->memory,
                                     &self->wide_memory, &rank, &PyTuple_Type, &names, &ring_bytes,
                                     &wide_bytes, &self->inline_bytes, &self->courier_below,
                                     &crowded) ||
        !take_names(self->names, names, rank)) {
        Py_XDECREF(self);
        return NULL;
    }
    int size = PyTuple_GET_SIZE(names);
    if (!is_capacity(ring_bytes) || !is_capacity(wide_bytes) ||
        (uintptr_t)self->memory.buf % LINE || ring_bytes > self->memory.len ||
        (size_t)self->memory.len < rings_bytes(size, ring_bytes) ||
        self->wide_memory.len / (size * size) < wide_bytes) {
        Py_DECREF(self);
        return PyErr_Format(PyExc_ValueError,
                            "rings are powers of two that fit their aligned memory");
    }
    self->rings =
        rings_at(self->memory.buf, self->wide_memory.buf, rank, size, ring_bytes, wide_bytes);
    self->crowded = crowded;
    self->idle = true;
    return (PyObject *)self;
}

static PyObject *rings_release(ends *self, PyObject *Py_UNUSED(none))
{
    self->idle = false;
    if (!self->users) {
        self->rings.size = 0; /* so that nothing looks at the memory again */
        PyBuffer_Release(&self->memory);
        PyBuffer_Release(&self->wide_memory);
    }
    return PyBool_FromLong(!self->users);
}

static void rings_dealloc(ends *self)
{
    Py_DECREF(rings_release(self, NULL));
    Py_TYPE(self)->tp_free(self);
}

/* ---- Whole messages, when nothing else is under way ---- */

/* The peer of a plain send or receive, or -1. Fills in the header that its message has. */
static int describe(ends *self, PyObject *const *args, access_mode mode, message *header)
{
    PyArrayObject *array = plain_array(args[0], mode);
    dtype_code code;
    if (!array || !PyLong_CheckExact(args[2]) || !dtype_code_of(array, &code))
        return -1;
    int overflow, peer = rank_named(args[1], self->names, self->rings.size);
    *header = (message){
        .tag = PyLong_AsLongAndOverflow(args[2], &overflow),
        .bytes = piece_of(array).bytes,
        .dtype = code.hash,
        .item_bytes = PyArray_ITEMSIZE(array),
        .kind = PyArray_DESCR(array)->kind,
    };
    header->lane = header->bytes <= self->inline_bytes ? NARROW : WIDE;
    bool plain = header->tag >= 0 && header->bytes >= self->courier_below &&
                 header->bytes <= self->rings.capacity[header->lane];
    return plain && self->idle && peer != self->rings.rank ? peer : -1;
}

static PyObject *rings_send(ends *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("send", given, 3))
        return NULL;
    rings *r = &self->rings;
    message header;
    int to = describe(self, args, READ, &header);
    if (to < 0)
        Py_RETURN_FALSE;
    size_t inlined = header.lane == NARROW ? header.bytes : 0;
    if (ring_room(r, to, NARROW) < sizeof header + inlined ||
        (header.lane == WIDE && (!self->widened[to] || ring_room(r, to, WIDE) < header.bytes)))
        Py_RETURN_FALSE;

    const void *data = PyArray_DATA((PyArrayObject *)args[0]);
    if (header.lane == WIDE) {
        ring_put(r, to, WIDE, 0, data, header.bytes);
        ring_commit(r, to, WIDE, header.bytes);
    }
    ring_put(r, to, NARROW, 0, &header, sizeof header);
    ring_put(r, to, NARROW, sizeof header, data, inlined);
    ring_commit(r, to, NARROW, sizeof header + inlined);
    self->moves++;
    Py_RETURN_TRUE;
}

typedef struct {
    const rings *rings;
    uint64_t value;
} lookout;

static bool header_came(void *subject)
{
    lookout *l = subject;
    return ring_unread(l->rings, l->value, l->rings->rank, NARROW) >= sizeof(message);
}

static PyObject *rings_recv(ends *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("recv", given, 3))
        return NULL;
    const rings *r = &self->rings;
    message wanted, header;
    int from = describe(self, args, WRITE, &wanted);
    if (from < 0)
        Py_RETURN_FALSE;

    lookout l = {r, from};
    python_waiter waiter = python_waiter_for(NULL, self->crowded);
    self->users++;
    wait_until(header_came, &l, &r->bells[r->rank], &waiter.base); /* for one sleep at most */
    python_waiter_finish(&waiter);
    self->users--;
    /* Another thread may have started a receive, or taken the message, while we waited. */
    if (!self->idle || !header_came(&l))
        Py_RETURN_FALSE;

    ring_get(r, from, NARROW, 0, &header, sizeof header);
    size_t skip = header.lane == NARROW ? sizeof header : 0;
    if (header.tag != wanted.tag || header.bytes != wanted.bytes || header.dtype != wanted.dtype ||
        header.lane == COURIER || ring_unread(r, from, r->rank, header.lane) < skip + header.bytes)
        Py_RETURN_FALSE;
    ring_get(r, from, header.lane, skip, PyArray_DATA((PyArrayObject *)args[0]), header.bytes);
    ring_consume(r, from, header.lane, skip + header.bytes);
    if (header.lane == WIDE)
        ring_consume(r, from, NARROW, sizeof header);
    self->moves++;
    Py_RETURN_TRUE;
}

/* ---- Bytes, for everything else ---- */

static PyObject *move_bytes(ends *self, PyObject *args, access_mode mode)
{
    PyObject *rank;
    int wide;
    Py_buffer buffer;
    if (!PyArg_ParseTuple(args, mode == READ ? "Opy*:write" : "Opw*:read", &rank, &wide, &buffer))
        return NULL;
    int peer = checked_rank(rank, self->rings.size);
    size_t moved = 0;
    if (peer >= 0) {
        python_waiter waiter = python_waiter_for(NULL, self->crowded);
        self->users++;
        if (buffer.len >= UNBLOCK_FROM)
            waiter.base.unblock(&waiter.base);
        moved = mode == READ
                    ? ring_write(&self->rings, peer, wide, buffer.buf, buffer.len, &waiter.base)
                    : ring_read(&self->rings, peer, wide, buffer.buf, buffer.len, &waiter.base);
        python_waiter_finish(&waiter);
        self->users--;
        self->moves += moved > 0;
    }
    PyBuffer_Release(&buffer);
    return peer < 0 ? NULL : PyLong_FromSize_t(moved);
}

static PyObject *rings_write(ends *self, PyObject *args) { return move_bytes(self, args, READ); }
static PyObject *rings_read(ends *self, PyObject *args) { return move_bytes(self, args, WRITE); }

static PyObject *rings_widen(ends *self, PyObject *rank)
{
    int to = checked_rank(rank, self->rings.size);
    if (to < 0)
        return NULL;
    self->widened[to] = true;
    Py_RETURN_NONE;
}

static PyObject *rings_unread(ends *self, PyObject *const *args, Py_ssize_t given)
{
    int from = takes_arguments("unread", given, 2) ? checked_rank(args[0], self->rings.size) : -1;
    int to = from < 0 ? -1 : checked_rank(args[1], self->rings.size);
    return to < 0 ? NULL : PyLong_FromSize_t(ring_unread(&self->rings, from, to, NARROW));
}

static PyObject *rings_get_activity(ends *self, PyObject *Py_UNUSED(none))
{
    return PyLong_FromUnsignedLong(rings_activity(&self->rings));
}

static bool something_happened(void *subject)
{
    lookout *l = subject;
    return rings_activity(l->rings) != l->value;
}

static PyObject *rings_doze(ends *self, PyObject *args)
{
    lookout l = {&self->rings, 0};
    double seconds;
    if (!PyArg_ParseTuple(args, "kd:doze", &l.value, &seconds))
        return NULL;
    if (!self->rings.size)
        Py_RETURN_FALSE;
    python_waiter waiter = python_waiter_for(NULL, self->crowded);
    waiter.limit_ns = nanoseconds(seconds);
    self->users++;
    bool happened =
        wait_until(something_happened, &l, &self->rings.bells[self->rings.rank], &waiter.base);
    python_waiter_finish(&waiter);
    self->users--;
    return PyBool_FromLong(happened);
}

static PyMethodDef methods[] = {
    {"send", METHOD(rings_send), METH_FASTCALL, NULL},
    {"recv", METHOD(rings_recv), METH_FASTCALL, NULL},
    {"widen", METHOD(rings_widen), METH_O, NULL},
    {"write", METHOD(rings_write), METH_VARARGS, NULL},
    {"read", METHOD(rings_read), METH_VARARGS, NULL},
    {"unread", METHOD(rings_unread), METH_FASTCALL, NULL},
    {"activity", METHOD(rings_get_activity), METH_NOARGS, NULL},
    {"doze", METHOD(rings_doze), METH_VARARGS, NULL},
    {"release", METHOD(rings_release), METH_NOARGS, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"idle", T_BOOL, offsetof(ends, idle), 0, NULL},
    {"moves", T_ULONGLONG, offsetof(ends, moves), READONLY, NULL},
    {0},
};

PyTypeObject rings_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Rings",
    .tp_doc = "One rank's ends of the byte streams between every two ranks.",
    .tp_basicsize = sizeof(ends),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = rings_new,
    .tp_dealloc = (destructor)rings_dealloc,
    .tp_methods = methods,
    .tp_members = members,
};

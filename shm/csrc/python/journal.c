#include "python/journal.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>

#include "python/objects.h"

typedef struct {
    _Atomic uint64_t tasks;   /* high half: how many may start; low half: how many have */
    _Atomic uint32_t written; /* by the worker, as is the rest */
    _Atomic bool is_loading;
    uint32_t order_bytes; /* by the caller. The order lies where the records will */
    char records[]; /* each starts with a label of four bytes: its length, or a kind of number */
} journal;

typedef struct {
    PyObject_HEAD
    journal *shared;
} Journal;

enum { ROOM = JOURNAL_BYTES - sizeof(journal) };
enum { INTEGER = JOURNAL_BYTES, REAL, NUMBER_BYTES = 8 };

static unsigned forks; /* on the way to this process */
static void count_fork(void) { forks++; }
static void count_forks(void) { pthread_atfork(NULL, NULL, count_fork); }

static PyObject *journal_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static char *keywords[] = {"fd", NULL};
    int fd;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "i:Journal", keywords, &fd))
        return NULL;
    pthread_once(&once, count_forks);
    Journal *self = (Journal *)type->tp_alloc(type, 0);
    if (self && !(self->shared =
                      (journal *)map_file(fd, JOURNAL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED)))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void journal_dealloc(Journal *self)
{
    if (self->shared)
        munmap(self->shared, JOURNAL_BYTES);
    Py_TYPE(self)->tp_free(self);
}

/* ---- The caller's side ---- */

static PyObject *journal_open(Journal *self, PyObject *count)
{
    long tasks = exact_int(count);
    if (tasks < 0 || tasks > UINT32_MAX)
        return PyErr_Format(PyExc_ValueError, "%R is not a number of tasks", count);
    self->shared->order_bytes = 0;
    atomic_store(&self->shared->written, 0);
    atomic_store(&self->shared->is_loading, false);
    atomic_store(&self->shared->tasks, (uint64_t)tasks << 32);
    Py_RETURN_NONE;
}

static PyObject *journal_take_back(Journal *self, PyObject *Py_UNUSED(none))
{
    uint64_t started = (uint32_t)atomic_fetch_and(&self->shared->tasks, UINT32_MAX);
    return PyLong_FromUnsignedLongLong(started);
}

static PyObject *journal_read(Journal *self, PyObject *offset)
{
    long start = exact_int(offset);
    long end = atomic_load_explicit(&self->shared->written, memory_order_acquire); /* [journal] */
    if (start < 0 || start > end || end > ROOM)
        return PyErr_Format(PyExc_ValueError, "the journal has no records from %R", offset);
    return PyBytes_FromStringAndSize(self->shared->records + start, end - start);
}

static PyObject *value_of(uint32_t label, piece record, PyObject *decode_other)
{
    union {
        int64_t integer;
        double real;
    } number;
    if (label >= INTEGER) {
        memcpy(&number, record.data, NUMBER_BYTES);
        return label == REAL ? PyFloat_FromDouble(number.real) : PyLong_FromLong(number.integer);
    }
    if (is_plain_string(record))
        return plain_decode(record);
    return PyObject_CallFunction(decode_other, "y#", record.data, (Py_ssize_t)record.bytes);
}

static PyObject *journal_decode(PyObject *Py_UNUSED(type), PyObject *args)
{
    char *data;
    Py_ssize_t left;
    PyObject *decode_other;
    if (!PyArg_ParseTuple(args, "y#O:decode", &data, &left, &decode_other))
        return NULL;
    PyObject *values = PyList_New(0);
    for (uint32_t label; values && left >= (Py_ssize_t)sizeof label;) {
        memcpy(&label, data, sizeof label);
        piece record = {data + sizeof label, label >= INTEGER ? NUMBER_BYTES : label};
        data += sizeof label + record.bytes;
        if ((left -= sizeof label + record.bytes) < 0)
            break;
        PyObject *value = value_of(label, record, decode_other);
        if (!value || PyList_Append(values, value) < 0)
            Py_CLEAR(values);
        Py_XDECREF(value);
    }
    return values;
}

/* ---- The worker's side ---- */

static bool has_room_for(const journal *j, size_t bytes)
{
    return atomic_load_explicit(&j->written, memory_order_relaxed) + sizeof(uint32_t) + bytes <=
           ROOM;
}

static bool claim(journal *j)
{
    uint64_t tasks = atomic_load(&j->tasks);
    return (uint32_t)tasks < tasks >> 32 && has_room_for(j, LONGEST_RECORD) &&
           atomic_compare_exchange_strong(&j->tasks, &tasks, tasks + 1);
}

static void append(journal *j, uint32_t label, const void *data, size_t bytes)
{
    uint32_t at = atomic_load_explicit(&j->written, memory_order_relaxed);
    memcpy(j->records + at, &label, sizeof label);
    memcpy(j->records + at + sizeof label, data, bytes);
    at += sizeof label + bytes;
    atomic_store_explicit(&j->written, at, memory_order_release); /* [journal] */
}

static bool append_number(journal *j, PyObject *value)
{
    int overflow = !PyLong_CheckExact(value);
    int64_t integer = overflow ? 0 : PyLong_AsLongAndOverflow(value, &overflow);
    if (!overflow)
        append(j, INTEGER, &integer, NUMBER_BYTES);
    else if (PyFloat_CheckExact(value))
        append(j, REAL, &(double){PyFloat_AS_DOUBLE(value)}, NUMBER_BYTES);
    return !overflow || PyFloat_CheckExact(value);
}

static bool append_value(journal *j, PyObject *value, PyObject *encode_other)
{
    if (append_number(j, value))
        return true;
    PyObject *record = plain_encode(value, LONGEST_RECORD);
    if (!record && !PyErr_Occurred())
        record = PyObject_CallOneArg(encode_other, value);
    if (record && PyBytes_Check(record) && has_room_for(j, PyBytes_GET_SIZE(record)))
        append(j, PyBytes_GET_SIZE(record), PyBytes_AS_STRING(record), PyBytes_GET_SIZE(record));
    else if (record)
        PyErr_SetString(PyExc_ValueError, "a record must be bytes that fit in the journal");
    Py_XDECREF(record);
    return !PyErr_Occurred();
}

static PyObject *journal_write(Journal *self, PyObject *args)
{
    PyObject *value, *encode_other;
    if (!PyArg_ParseTuple(args, "OO:write", &value, &encode_other))
        return NULL;
    if (!has_room_for(self->shared, LONGEST_RECORD))
        return PyErr_Format(PyExc_ValueError, "the journal is full");
    return append_value(self->shared, value, encode_other) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *journal_run(Journal *self, PyObject *args)
{
    PyObject *calls, *encode_other;
    if (!PyArg_ParseTuple(args, "OO:run", &calls, &encode_other))
        return NULL;
    if (!PyIter_Check(calls))
        return PyErr_Format(PyExc_TypeError, "run takes an iterator");
    for (unsigned forks_before = forks; claim(self->shared);) {
        PyObject *value = Py_TYPE(calls)->tp_iternext(calls); /* a task may raise StopIteration */
        if (value && forks != forks_before) /* the task has forked, and returned in the child too */
            PyErr_SetNone(PyExc_SystemExit);
        else if (value)
            append_value(self->shared, value, encode_other);
        Py_XDECREF(value);
        if (PyErr_Occurred())
            return NULL;
    }
    Py_RETURN_NONE;
}

static PyObject *get_started(Journal *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLong((uint32_t)atomic_load(&self->shared->tasks));
}

static PyObject *get_is_loading(Journal *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(atomic_load(&self->shared->is_loading));
}

static int set_is_loading(Journal *self, PyObject *value, void *Py_UNUSED(closure))
{
    atomic_store(&self->shared->is_loading, value == Py_True);
    return 0;
}

static PyObject *get_order(Journal *self, void *Py_UNUSED(closure))
{
    return PyBytes_FromStringAndSize(self->shared->records,
                                     smaller(self->shared->order_bytes, LONGEST_RECORD));
}

static int set_order(Journal *self, PyObject *value, void *Py_UNUSED(closure))
{
    if (!value || !PyBytes_Check(value) || PyBytes_GET_SIZE(value) > LONGEST_RECORD) {
        PyErr_SetString(PyExc_ValueError, "an order must be bytes that fit in the journal");
        return -1;
    }
    self->shared->order_bytes = PyBytes_GET_SIZE(value);
    memcpy(self->shared->records, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    return 0;
}

static PyMethodDef methods[] = {
    {"open", METHOD(journal_open), METH_O, NULL},
    {"take_back", METHOD(journal_take_back), METH_NOARGS, NULL},
    {"read", METHOD(journal_read), METH_O, NULL},
    {"decode", journal_decode, METH_VARARGS | METH_STATIC, NULL},
    {"run", METHOD(journal_run), METH_VARARGS, NULL},
    {"write", METHOD(journal_write), METH_VARARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"started", (getter)get_started, NULL, NULL, NULL},
    {"order", (getter)get_order, (setter)set_order, NULL, NULL},
    {"is_loading", (getter)get_is_loading, (setter)set_is_loading, NULL, NULL},
    {0},
};

PyTypeObject journal_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Journal",
    .tp_doc = "What a pool's caller and a worker share about one batch of tasks.",
    .tp_basicsize = sizeof(Journal),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = journal_new,
    .tp_dealloc = (destructor)journal_dealloc,
    .tp_methods = methods,
    .tp_getset = properties,
};

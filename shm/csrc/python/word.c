/* The Word type: an atomic 64-bit integer at the start of a buffer. */
#include "python/objects.h"

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
} Word;

static _Atomic int64_t *word_of_object(Word *self) { return self->memory.buf; }

static PyObject *word_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Word *self = (Word *)type->tp_alloc(type, 0);
    if (self && PyArg_ParseTuple(args, "w*:Word", &self->memory) &&
        (self->memory.len < 8 || (uintptr_t)self->memory.buf % 8))
        PyErr_SetString(PyExc_ValueError, "expected eight aligned bytes");
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void word_dealloc(Word *self)
{
    PyBuffer_Release(&self->memory);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *word_load(Word *self, PyObject *Py_UNUSED(none))
{
    return PyLong_FromLong(atomic_load(word_of_object(self)));
}

static PyObject *word_fetch_add(Word *self, PyObject *number)
{
    int64_t step = PyLong_AsLong(number), before = atomic_load(word_of_object(self)), after;
    if (step == -1 && PyErr_Occurred())
        return NULL;
    do {
        if (__builtin_add_overflow(before, step, &after))
            return PyErr_Format(PyExc_OverflowError, "%ld + %ld needs over 64 bits", before, step);
    } while (!atomic_compare_exchange_weak(word_of_object(self), &before, after));
    return PyLong_FromLong(before);
}

static PyMethodDef methods[] = {
    {"load", METHOD(word_load), METH_NOARGS, NULL},
    {"fetch_add", METHOD(word_fetch_add), METH_O, NULL},
    {0},
};

PyTypeObject word_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Word",
    .tp_doc = "An atomic 64-bit integer at the start of a buffer.",
    .tp_basicsize = sizeof(Word),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = word_new,
    .tp_dealloc = (destructor)word_dealloc,
    .tp_methods = methods,
};

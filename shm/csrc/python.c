#include "python.h"

static void release_gil(waiter *base)
{
    python_waiter *self = (python_waiter *)base;
    if (!self->released)
        self->released = PyEval_SaveThread();
}

void python_waiter_finish(python_waiter *self)
{
    if (self->released)
        PyEval_RestoreThread(self->released);
    self->released = NULL;
}

static int64_t ask_watcher(waiter *base, int64_t waited_ns)
{
    python_waiter *self = (python_waiter *)base;
    if (!self->watcher)
        return self->limit_ns - waited_ns;
    python_waiter_finish(self);
    if (PyErr_CheckSignals() < 0)
        return -1;
    PyObject *answer = PyObject_CallMethod(self->watcher, "check", "d", waited_ns * 1e-9);
    double seconds = answer ? PyFloat_AsDouble(answer) : -1;
    Py_XDECREF(answer);
    if (PyErr_Occurred())
        return -1;
    release_gil(base);
    return nanoseconds(seconds);
}

python_waiter python_waiter_for(PyObject *watcher, bool crowded)
{
    return (python_waiter){{crowded, release_gil, ask_watcher}, watcher, 0, NULL};
}

bool takes_arguments(const char *name, Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted)
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", name, wanted, given);
    return given == wanted;
}

bool take_names(long *names, PyObject *tuple, int rank)
{
    Py_ssize_t size = PyTuple_GET_SIZE(tuple);
    if (size > MAX_RANKS || rank < 0 || rank >= size)
        PyErr_Format(PyExc_ValueError, "there is no rank %d among %zd (at most %d)", rank, size,
                     MAX_RANKS);
    for (int i = 0; i < size && !PyErr_Occurred(); i++)
        names[i] = PyLong_AsLong(PyTuple_GET_ITEM(tuple, i));
    return !PyErr_Occurred();
}

int rank_named(PyObject *name, const long *names, int size)
{
    int overflow;
    long number = PyLong_CheckExact(name) ? PyLong_AsLongAndOverflow(name, &overflow) : -1;
    for (int rank = 0; rank < size; rank++)
        if (names[rank] == number)
            return rank;
    return -1;
}

int checked_rank(PyObject *object, int size)
{
    long rank = PyLong_AsLong(object);
    if (rank >= 0 && rank < size)
        return rank;
    if (!PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "there is no rank %ld", rank);
    return -1;
}

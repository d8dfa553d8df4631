/* The methods of Exchange that run rounds. */
#include "exchange.h"

#include <pthread.h>

#include "copy.h"

static bool enter(exchange *self, const char *operation)
{
    unsigned long thread = (unsigned long)pthread_self();
    bool usable = !self->closed && self->board.size; /* no size once the memory is released */
    if (!usable || self->runner || (self->owner && self->owner != thread))
        return false;
    self->runner = thread;
    self->operation = operation;
    self->started++;
    return true;
}

/* A rank that stops between two rounds can never catch up, so it tells the others. */
static PyObject *abandon(exchange *self)
{
    self->closed = true;
    seat_leave(&self->board);
    return NULL;
}

static PyObject *tuple_of(PyObject *const *items, Py_ssize_t count)
{
    PyObject *tuple = PyTuple_New(count);
    for (Py_ssize_t i = 0; tuple && i < count; i++)
        PyTuple_SET_ITEM(tuple, i, Py_NewRef(items[i]));
    return tuple;
}

/* All ranks saw the mismatch in the same round, so they are still in step afterwards. */
static PyObject *raise_mismatch(exchange *self, PyObject *const *args, Py_ssize_t count)
{
    PyObject *error = PyObject_CallMethod(self->hooks, "explain", "(N)", tuple_of(args, count));
    if (!error)
        return abandon(self);
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_DECREF(error);
    return NULL;
}

static PyObject *views_of(const piece *pieces, int count, PyObject *keeper)
{
    PyObject *list = PyList_New(count);
    for (int i = 0; list && i < count; i++) {
        npy_intp bytes = pieces[i].bytes;
        PyObject *view =
            PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, bytes ? pieces[i].data : NULL);
        PyList_SET_ITEM(list, i, view);
        if (!view || PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(keeper)) < 0)
            Py_CLEAR(list);
    }
    return list;
}

static bool hand_to_courier(exchange *self, const call *c, size_t largest)
{
    const plan *p = &c->plan;
    piece sends[MAX_RANKS];
    for (int to = 0; to < c->size; to++) {
        bool listening = p->audience == EVERYONE || p->audience == to;
        sends[to] = listening ? p->sends[p->routed ? to : c->rank] : (piece){NULL, 0};
    }
    PyObject *keeper = tuple_of(c->held, c->held_count);
    if (!keeper)
        return false;
    PyObject *done =
        PyObject_CallMethod(self->hooks, "carry", "NNnOi", views_of(sends, c->size, keeper),
                            views_of(p->receives, c->size, keeper), (Py_ssize_t)largest,
                            PyArray_DESCR(c->sample), c->op);
    Py_DECREF(keeper);
    Py_XDECREF(done);
    return done != NULL;
}

static void count(exchange *self, outcome transport, size_t bytes)
{
    self->carried[transport].calls++;
    self->carried[transport].bytes += bytes;
}

static size_t bytes_handled(const call *c)
{
    size_t sent = 0, received = 0;
    for (int i = 0; i < c->size; i++) {
        sent += c->plan.sends[i].bytes;
        received += c->plan.receives[i].bytes;
    }
    return sent ? sent : received;
}

static PyObject *run_planned(exchange *self, const call *c, PyObject *const *args, Py_ssize_t given)
{
    size_t largest;
    python_waiter waiter = python_waiter_for(self->hooks, self->crowded);
    outcome result = plan_run(&c->plan, &self->board, &self->tuning, &waiter.base, &largest);
    python_waiter_finish(&waiter);

    if (result == MISMATCHED)
        return raise_mismatch(self, args, given);
    if (result == ABANDONED ||
        (result == BY_COURIER && largest && !hand_to_courier(self, c, largest)))
        return abandon(self);
    count(self, result, bytes_handled(c));
    Py_RETURN_TRUE;
}

static PyObject *run(exchange *self, const collective *kind, PyObject *const *args,
                     Py_ssize_t given)
{
    if (given != kind->arguments && !takes_arguments(kind->name, given, kind->arguments))
        return NULL;
    if (self->closed || !self->board.size)
        Py_RETURN_FALSE;
    call c;
    PyObject *result;
    if (call_plan(&c, kind, args, &self->board, self->names) && enter(self, kind->name)) {
        result = run_planned(self, &c, args, given);
        self->runner = 0;
    } else {
        result = PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    }
    call_release(&c);
    return result;
}

#define DEFINE(name, arguments)                                                                    \
    PyObject *exchange_##name(exchange *self, PyObject *const *args, Py_ssize_t given)             \
    {                                                                                              \
        return run(self, &name##_collective, args, given);                                         \
    }
COLLECTIVES(DEFINE)

/* ---- Short byte strings of any length, in one round ---- */

static bool fits_mailbox(exchange *self, PyObject *blob)
{
    if (PyBytes_Check(blob) && (size_t)PyBytes_GET_SIZE(blob) <= self->board.mailbox_bytes)
        return true;
    PyErr_Format(PyExc_ValueError, "expected at most %zu bytes", self->board.mailbox_bytes);
    return false;
}

static outcome post_bytes(exchange *self, PyObject *blob, uint64_t signature)
{
    board *b = &self->board;
    size_t bytes = PyBytes_GET_SIZE(blob), largest;
    copy(mailbox_of(b, b->rank, b->round + 1), PyBytes_AS_STRING(blob), bytes);

    python_waiter waiter = python_waiter_for(self->hooks, self->crowded);
    outcome result = plan_agree(b, &waiter.base, signature, 0, bytes, &largest);
    python_waiter_finish(&waiter);
    return result;
}

static PyObject *posted_by(const board *b, int rank)
{
    size_t bytes = header_of(b, rank, b->round)->largest;
    return PyBytes_FromStringAndSize(mailbox_of(b, rank, b->round), bytes);
}

static PyObject *read_bytes(const board *b, PyObject *own)
{
    PyObject *list = PyList_New(b->size);
    for (int i = 0; list && i < b->size; i++) {
        PyObject *blob = i == b->rank ? Py_NewRef(own) : posted_by(b, i);
        PyList_SET_ITEM(list, i, blob);
        if (!blob)
            Py_CLEAR(list);
    }
    return list;
}

PyObject *exchange_all_gather_bytes(exchange *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("all_gather_bytes", given, 2) || !fits_mailbox(self, args[1]))
        return NULL;
    const char *operation = PyUnicode_AsUTF8(args[0]);
    if (!operation)
        return NULL;
    if (!enter(self, operation))
        Py_RETURN_NONE;

    outcome result = post_bytes(self, args[1], hash_text(operation));
    PyObject *blobs = result == MISMATCHED  ? raise_mismatch(self, NULL, 0)
                      : result == ABANDONED ? abandon(self)
                                            : read_bytes(&self->board, args[1]);
    if (blobs && !self->tuning.courier_below)
        count(self, BY_MAILBOX, PyBytes_GET_SIZE(args[1]));
    self->runner = 0;
    return blobs;
}

PyObject *exchange_swap(exchange *self, PyObject *blob)
{
    if (self->runner != (unsigned long)pthread_self())
        return PyErr_Format(PyExc_RuntimeError, "swap() is for hooks, inside a collective");
    if (!fits_mailbox(self, blob) || post_bytes(self, blob, 0) == ABANDONED)
        return NULL;
    return read_bytes(&self->board, blob);
}

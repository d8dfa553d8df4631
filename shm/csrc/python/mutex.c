/* The Mutex type, which is the base of zmqdist's Lock: the steps that Ctrl-C must not come between.
 *
 * Its word is 0 while it is free. Otherwise it holds the holder's thread and rank, and in its
 * lowest bit whether anybody may be asleep on it. */
#include "python/steps.h"

enum { HAS_WAITERS = 1, RANK_SHIFT = 1, THREAD_SHIFT = 11 };
_Static_assert(MAX_RANKS < 1 << (THREAD_SHIFT - RANK_SHIFT), "a rank must fit below the thread");

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    Engine *engine;
} Mutex;

static _Atomic uint64_t *word_of_mutex(const Mutex *self) { return self->memory.buf; }
static int rank_in(uint64_t word) { return (int)(word % (1 << THREAD_SHIFT) >> RANK_SHIFT) - 1; }

static uint64_t own_word(const Mutex *self)
{
    return (uint64_t)this_thread() << THREAD_SHIFT | (self->engine->rank + 1) << RANK_SHIFT;
}

static PyObject *mutex_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    Mutex *self = (Mutex *)type->tp_alloc(type, 0);
    Engine *engine;
    if (self && PyArg_ParseTuple(args, "w*O!:Mutex", &self->memory, &engine_type, &engine)) {
        self->engine = (Engine *)Py_NewRef(engine);
        if (self->memory.len < 8 || (uintptr_t)self->memory.buf % 8)
            PyErr_SetString(PyExc_ValueError, "expected eight aligned bytes");
    }
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void mutex_dealloc(Mutex *self)
{
    PyBuffer_Release(&self->memory);
    Py_XDECREF(self->engine);
    Py_TYPE(self)->tp_free(self);
}

static bool try_to_take(Mutex *self, uint64_t flags)
{
    return atomic_compare_exchange_strong(word_of_mutex(self), &(uint64_t){0},
                                          own_word(self) | flags);
}

/* A holder is usually gone within a microsecond. */
static bool spin_to_take(Mutex *self)
{
    for (int spin = 0; spin < 2000; spin++)
        if (!atomic_load(word_of_mutex(self)) && try_to_take(self, 0))
            return true;
    return false;
}

static PyObject *mutex_enter(Mutex *self, PyObject *Py_UNUSED(none))
{
    if (!self->engine->forked && spin_to_take(self))
        Py_RETURN_TRUE;
    return PyObject_CallMethod((PyObject *)self, "acquire", NULL);
}

static PyObject *mutex_take(Mutex *self, PyObject *seconds)
{
    int64_t ns = nanoseconds(PyFloat_AsDouble(seconds));
    if (PyErr_Occurred() || !refuse_if_forked(self->engine))
        return NULL;
    if (spin_to_take(self))
        Py_RETURN_TRUE;
    _Atomic uint64_t *word = word_of_mutex(self);
    uint64_t found = atomic_load(word);
    if (ns && found && atomic_compare_exchange_strong(word, &found, found | HAS_WAITERS)) {
        Py_BEGIN_ALLOW_THREADS
        futex_sleep((futex){self->memory.buf, found | HAS_WAITERS}, ns);
        Py_END_ALLOW_THREADS
    }
    /* One who may have been woken cannot know whether others still sleep, so it sets the bit. */
    while (!try_to_take(self, HAS_WAITERS))
        if ((found = atomic_load(word)) &&
            atomic_compare_exchange_strong(word, &found, found | HAS_WAITERS))
            Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

static PyObject *mutex_release(Mutex *self, PyObject *const *Py_UNUSED(args),
                               Py_ssize_t Py_UNUSED(given))
{
    if (!refuse_if_forked(self->engine))
        return NULL;
    uint64_t found = atomic_load(word_of_mutex(self));
    do {
        if (rank_in(found) != self->engine->rank)
            return PyErr_Format(PyExc_RuntimeError, "this rank does not hold the lock");
    } while (!atomic_compare_exchange_weak(word_of_mutex(self), &found, 0));
    if (found & HAS_WAITERS)
        futex_wake(self->memory.buf, 1);
    Py_RETURN_NONE;
}

static PyObject *mutex_release_alone(Mutex *self, PyObject *Py_UNUSED(none))
{
    return mutex_release(self, NULL, 0);
}

static PyObject *get_holder(Mutex *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(rank_in(atomic_load(word_of_mutex(self))));
}

static PyObject *get_is_mine(Mutex *self, void *Py_UNUSED(closure))
{
    uint64_t holder = atomic_load(word_of_mutex(self)) & ~(uint64_t)HAS_WAITERS;
    return PyBool_FromLong(holder == own_word(self) && !self->engine->forked);
}

static PyMethodDef methods[] = {
    {"__enter__", METHOD(mutex_enter), METH_NOARGS, NULL},
    {"__exit__", METHOD(mutex_release), METH_FASTCALL, NULL},
    {"release", METHOD(mutex_release_alone), METH_NOARGS,
     "release($self)\n--\n\nLet go of the lock.\n\n"
     "Raises:\n    RuntimeError: This rank does not hold it."},
    {"_take", METHOD(mutex_take), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {"_holder", (getter)get_holder, NULL, NULL, NULL},
    {"_is_mine", (getter)get_is_mine, NULL, NULL, NULL},
    {0},
};

PyTypeObject mutex_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Mutex",
    .tp_doc = "A lock in shared memory, for the ranks of an engine's group.",
    .tp_basicsize = sizeof(Mutex),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = mutex_new,
    .tp_dealloc = (destructor)mutex_dealloc,
    .tp_methods = methods,
    .tp_getset = properties,
};

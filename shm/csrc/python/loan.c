#include "python/loan.h"

#include <pthread.h>
#include <stdatomic.h>
#include <structmember.h>
#include <sys/mman.h>

#include "base/list.h"

typedef struct {
    PyObject_HEAD
    char *data;
    Py_ssize_t bytes;
    bool is_borrowed;
    /* Only the borrower uses the rest, under `lock`. */
    char *copy_on_write; /* a second mapping, made while the file is open; NULL once it is used */
    Py_ssize_t views;
    list node;
} LoanSegment;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static list viewed = {&viewed, &viewed}; /* the borrowed segments that are shared and have views */

static _Atomic uint32_t *state_word(const LoanSegment *self)
{
    return (_Atomic uint32_t *)self->data;
}

static void before_fork(void)
{
    pthread_mutex_lock(&lock);
    for (LoanSegment *s; (s = FIRST(&viewed, LoanSegment, node));) {
        list_remove(&s->node);
        atomic_store(state_word(s), RETIRED);
        /* One call replaces the mapping, so other threads may go on using the arrays. */
        int flags = MREMAP_MAYMOVE | MREMAP_FIXED;
        if (mremap(s->copy_on_write, s->bytes, s->bytes, flags, s->data) != MAP_FAILED)
            s->copy_on_write = NULL;
    }
}

static void after_fork(void) { pthread_mutex_unlock(&lock); }
static void handle_forks(void) { pthread_atfork(before_fork, after_fork, after_fork); }

static PyObject *segment_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static char *keywords[] = {"fd", "size", "borrowed", NULL};
    int fd, borrowed, protection = PROT_READ | PROT_WRITE;
    Py_ssize_t bytes;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "inp:LoanSegment", keywords, &fd, &bytes,
                                     &borrowed))
        return NULL;
    LoanSegment *self = (LoanSegment *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    pthread_once(&once, handle_forks);
    list_init(&self->node);
    self->bytes = bytes;
    self->is_borrowed = borrowed;
    if ((self->data = map_file(fd, bytes, protection, MAP_SHARED)) && borrowed)
        self->copy_on_write = map_file(fd, bytes, protection, MAP_PRIVATE | MAP_NORESERVE);
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void segment_dealloc(LoanSegment *self)
{
    if (self->data)
        munmap(self->data, self->bytes);
    if (self->copy_on_write)
        munmap(self->copy_on_write, self->bytes);
    Py_TYPE(self)->tp_free(self);
}

static int segment_get_buffer(LoanSegment *self, Py_buffer *view, int flags)
{
    if (PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->bytes, false, flags) < 0)
        return -1;
    if (self->is_borrowed) {
        pthread_mutex_lock(&lock);
        if (self->views++ == 0 &&
            atomic_load_explicit(state_word(self), memory_order_acquire) != FREE && /* [loan] */
            self->copy_on_write)
            list_append(&viewed, &self->node);
        pthread_mutex_unlock(&lock);
    }
    return 0;
}

static void segment_release_buffer(LoanSegment *self, Py_buffer *Py_UNUSED(view))
{
    if (!self->is_borrowed)
        return;
    pthread_mutex_lock(&lock);
    if (--self->views == 0) {
        list_remove(&self->node);
        atomic_compare_exchange_strong_explicit(state_word(self), &(uint32_t){LENT}, FREE,
                                                memory_order_release, /* [loan] */
                                                memory_order_relaxed);
    }
    pthread_mutex_unlock(&lock);
}

static PyObject *get_state(LoanSegment *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(
        atomic_load_explicit(state_word(self), memory_order_acquire)); /* [loan] */
}

static int set_state(LoanSegment *self, PyObject *value, void *Py_UNUSED(closure))
{
    long state = value ? exact_int(value) : -1;
    if (state < FREE || state > RETIRED) {
        PyErr_SetString(PyExc_ValueError, "the state must be FREE, LENT or RETIRED");
        return -1;
    }
    atomic_store_explicit(state_word(self), state, memory_order_release); /* [loan] */
    return 0;
}

static PyGetSetDef properties[] = {
    {"state", (getter)get_state, (setter)set_state, NULL, NULL},
    {0},
};

static PyMemberDef members[] = {
    {"size", T_PYSSIZET, offsetof(LoanSegment, bytes), READONLY, NULL},
    {"views", T_PYSSIZET, offsetof(LoanSegment, views), READONLY, NULL},
    {0},
};

PyTypeObject loan_segment_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.LoanSegment",
    .tp_doc = "The lender's or the borrower's mapping of a segment that is lent.",
    .tp_basicsize = sizeof(LoanSegment),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = segment_new,
    .tp_dealloc = (destructor)segment_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)segment_get_buffer,
                                     (releasebufferproc)segment_release_buffer},
    .tp_getset = properties,
    .tp_members = members,
};

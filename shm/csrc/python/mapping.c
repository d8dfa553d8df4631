#include "python/mapping.h"

#include <fcntl.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

#include "core/direct.h"
#include "python/loan.h"
#include "python/tensors.h"

typedef struct {
    PyObject_HEAD
    char *data;
    Py_ssize_t bytes;
    bool is_writable, is_shared;
    PyObject *weak_references;
} Mapping;

static PyObject *owner_of_memory(PyObject *array)
{
    for (PyObject *owner = array;;) {
        PyObject *base = PyArray_Check(owner)        ? PyArray_BASE((PyArrayObject *)owner)
                         : PyMemoryView_Check(owner) ? PyMemoryView_GET_BASE(owner)
                                                     : NULL;
        if (!base)
            return owner;
        owner = base;
    }
}

/* The bits of a page's entry in /proc/self/pagemap. */
#define IS_FILES_OR_SHARED (1ull << 61)
#define IS_SWAPPED_OR_PRESENT (3ull << 62)

static bool read_page_entries(const char *data, uint64_t *entries, size_t pages)
{
    int fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
    ssize_t bytes = pages * sizeof *entries;
    off_t offset = (uintptr_t)data / getpagesize() * sizeof *entries;
    bool is_known = fd >= 0 && pread(fd, entries, bytes, offset) == bytes;
    if (fd >= 0)
        close(fd);
    return is_known;
}

static bool may_be_shared_page(const char *data)
{
    (void)*(const volatile char *)data; /* so that the page is present */
    uint64_t entry;
    return !read_page_entries(data, &entry, 1) || entry & IS_FILES_OR_SHARED;
}

/* The heap starts after the program's own data, and nothing else is mapped between the two. */
static bool is_in_heap(const char *data)
{
    static _Atomic uintptr_t program;
    if (!program)
        program = getauxval(AT_PHDR);
    return (uintptr_t)data >= program && (uintptr_t)data < (uintptr_t)sbrk(0);
}

bool may_be_shared(PyObject *array, const char *data)
{
    PyObject *owner = owner_of_memory(array);
    if (PyArray_CheckExact(owner) || Py_IS_TYPE(owner, &loan_segment_type))
        return false;
    /* This comes second, because an MPI library in the process makes `sbrk` a system call. */
    uint64_t offset;
    if (is_in_heap(data) || arena_holds(data, 1, &offset))
        return false;
    if (Py_IS_TYPE(owner, &mapping_type))
        return ((Mapping *)owner)->is_shared;
    return !(is_tensor(owner) && owns_its_memory(owner)) && may_be_shared_page(data);
}

static PyObject *mapping_new(PyTypeObject *type, PyObject *args, PyObject *kwargs)
{
    static char *keywords[] = {"fd", "size", "writable", "shared", NULL};
    int fd, writable = true, shared = true;
    Py_ssize_t bytes;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "in|$pp:Mapping", keywords, &fd, &bytes,
                                     &writable, &shared))
        return NULL;
    Mapping *self = (Mapping *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->bytes = bytes;
    self->is_writable = writable;
    self->is_shared = shared;
    self->data = map_file(fd, bytes, PROT_READ | (writable ? PROT_WRITE : 0),
                          shared ? MAP_SHARED : MAP_PRIVATE);
    if (!self->data)
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void mapping_dealloc(Mapping *self)
{
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    if (self->data)
        munmap(self->data, self->bytes);
    Py_TYPE(self)->tp_free(self);
}

static int mapping_get_buffer(Mapping *self, Py_buffer *view, int flags)
{
    return PyBuffer_FillInfo(view, (PyObject *)self, self->data, self->bytes, !self->is_writable,
                             flags);
}

static PyObject *mapping_is_unwritten(Mapping *self, PyObject *Py_UNUSED(none))
{
    size_t pages = (self->bytes + getpagesize() - 1) / getpagesize();
    uint64_t *entries = malloc(pages * sizeof *entries);
    bool is_unwritten = entries && read_page_entries(self->data, entries, pages);
    for (size_t i = 0; is_unwritten && i < pages; i++)
        is_unwritten = entries[i] & IS_FILES_OR_SHARED || !(entries[i] & IS_SWAPPED_OR_PRESENT);
    free(entries);
    return PyBool_FromLong(is_unwritten);
}

static PyMethodDef methods[] = {
    {"is_unwritten", METHOD(mapping_is_unwritten), METH_NOARGS, NULL},
    {0},
};

PyTypeObject mapping_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Mapping",
    .tp_doc = "The start of a file, mapped for as long as this object lives.",
    .tp_basicsize = sizeof(Mapping),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = mapping_new,
    .tp_dealloc = (destructor)mapping_dealloc,
    .tp_as_buffer = &(PyBufferProcs){(getbufferproc)mapping_get_buffer, NULL},
    .tp_methods = methods,
    .tp_weaklistoffset = offsetof(Mapping, weak_references),
};

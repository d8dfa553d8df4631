/* shm._core: its functions, and the types that it offers. _core.pyi documents them. */
#define IMPORTS_NUMPY
#include "python/objects.h"

#include "kernels/copy.h"
#include "kernels/vector.h"

bool import_numpy(void) { return PyArray_ImportNumPyAPI() == 0; }

static bool are_sizes(int size, size_t first, size_t second)
{
    bool sane = size >= 1 && size <= MAX_RANKS && larger(first, second) <= (size_t)1 << 40;
    if (!sane)
        PyErr_Format(PyExc_ValueError, "expected 1 to %d ranks, and sizes from 0 to 1 TiB",
                     MAX_RANKS);
    return sane;
}

static PyObject *core_board_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int size;
    Py_ssize_t mailbox_bytes, slot_bytes;
    if (!PyArg_ParseTuple(args, "inn:board_bytes", &size, &mailbox_bytes, &slot_bytes) ||
        !are_sizes(size, mailbox_bytes, slot_bytes))
        return NULL;
    return PyLong_FromSize_t(control_bytes(size, mailbox_bytes, slot_bytes));
}

static PyObject *core_rings_bytes(PyObject *Py_UNUSED(module), PyObject *args)
{
    int size;
    Py_ssize_t ring_bytes;
    if (!PyArg_ParseTuple(args, "in:rings_bytes", &size, &ring_bytes) ||
        !are_sizes(size, ring_bytes, 0))
        return NULL;
    return Py_BuildValue("nn", senders_bytes(size), rings_bytes(size, ring_bytes));
}

static PyObject *core_adopt_arena(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer memory; /* never released, so that the mapping cannot be closed */
    int fd;
    if (!PyArg_ParseTuple(args, "w*i:adopt_arena", &memory, &fd))
        return NULL;
    return arena_adopt(memory.buf, memory.len, fd) ? Py_NewRef(Py_None)
                                                   : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *core_copy(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer to, from;
    int streaming = 0;
    if (!PyArg_ParseTuple(args, "w*y*|p:copy", &to, &from, &streaming))
        return NULL;
    void (*move)(char *, const char *, size_t) = streaming ? copy_streaming : copy;
    if (to.len != from.len) {
        PyErr_Format(PyExc_ValueError, "cannot copy %zd bytes into %zd", from.len, to.len);
    } else if (overlap((piece){to.buf, to.len}, (piece){from.buf, from.len})) {
        PyErr_SetString(PyExc_ValueError, "cannot copy between buffers that overlap");
    } else {
        Py_BEGIN_ALLOW_THREADS
        move(to.buf, from.buf, to.len);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&to);
    PyBuffer_Release(&from);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyObject *core_sleep_on(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer word;
    unsigned int expected;
    double seconds;
    if (!PyArg_ParseTuple(args, "y*Id:sleep_on", &word, &expected, &seconds))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    futex_sleep((futex){word.buf, expected}, nanoseconds(seconds));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&word);
    Py_RETURN_NONE;
}

static PyObject *core_wake(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer word;
    if (!PyArg_ParseTuple(args, "y*:wake", &word))
        return NULL;
    futex_wake(word.buf);
    PyBuffer_Release(&word);
    Py_RETURN_NONE;
}

static PyObject *core_choose_vectors(PyObject *Py_UNUSED(module), PyObject *args)
{
    int portable;
    if (!PyArg_ParseTuple(args, "p:choose_vectors", &portable))
        return NULL;
    vector_choose(portable);
    Py_RETURN_NONE;
}

static PyObject *core_vector_level(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(none))
{
    return PyUnicode_FromString(use_avx2 ? "avx2" : "portable");
}

static PyMethodDef functions[] = {
    {"board_bytes", core_board_bytes, METH_VARARGS,
     "board_bytes($module, size, mailbox_bytes, slot_bytes, /)\n--\n\n"
     "Compute how much shared memory an `Exchange` needs.\n\n"
     "Args:\n"
     "    size: The number of ranks, up to `MAX_RANKS`.\n"
     "    mailbox_bytes: As for `Exchange`.\n"
     "    slot_bytes: As for `Exchange`.\n\n"
     "Returns:\n    The number of bytes, which must start as zeros."},
    {"rings_bytes", core_rings_bytes, METH_VARARGS, NULL},
    {"adopt_arena", core_adopt_arena, METH_VARARGS, NULL},
    {"details", core_details, METH_O, NULL},
    {"pieces", core_pieces, METH_O, NULL},
    {"is_plain", core_is_plain, METH_O, NULL},
    {"move_memory", core_move_memory, METH_VARARGS, NULL},
    {"copy", core_copy, METH_VARARGS,
     "copy($module, to, source, streaming=False, /)\n--\n\n"
     "Copy bytes with the engine's tuned loop, without holding the GIL.\n\n"
     "Args:\n"
     "    to: A writable, contiguous buffer.\n"
     "    source: A contiguous buffer of the same length.\n"
     "    streaming: Write past the cache, which is faster for very large buffers.\n\n"
     "Raises:\n    ValueError: The buffers differ in length, or overlap."},
    {"sleep_on", core_sleep_on, METH_VARARGS, NULL},
    {"wake", core_wake, METH_VARARGS, NULL},
    {"choose_vectors", core_choose_vectors, METH_VARARGS, NULL},
    {"vector_level", core_vector_level, METH_NOARGS,
     "vector_level($module, /)\n--\n\n"
     "Return which copy and reduction loops are in use: 'avx2' or 'portable'."},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "shm._core",
    .m_doc = "The C extension: the engine, and the copy loop. _core.pyi documents all of it.",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__core(void)
{
    vector_choose(false);
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddType(module, &engine_type) < 0 ||
                   PyModule_AddType(module, &request_type) < 0 ||
                   PyModule_AddIntMacro(module, MAX_RANKS) < 0))
        Py_CLEAR(module);
    return module;
}

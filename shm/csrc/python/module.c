/* shm._core: its functions, and the types that it offers. _core.pyi documents them. */
#define IMPORTS_NUMPY
#include "python/objects.h"

#include "core/reserve.h"
#include "kernels/copy.h"
#include "kernels/vector.h"
#include "python/journal.h"
#include "python/loan.h"
#include "python/mapping.h"

bool import_numpy(void) { return PyArray_ImportNumPyAPI() == 0; }

static PyObject *core_adopt_arena(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer memory; /* never released, so that the mapping cannot be closed */
    int fd;
    if (!PyArg_ParseTuple(args, "w*i:adopt_arena", &memory, &fd))
        return NULL;
    return arena_adopt(memory.buf, memory.len, fd) ? Py_NewRef(Py_None)
                                                   : PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *core_reserve(PyObject *Py_UNUSED(module), PyObject *args)
{
    int fd, error;
    Py_ssize_t offset, bytes;
    if (!PyArg_ParseTuple(args, "inn:reserve", &fd, &offset, &bytes))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    error = offset < 0 || bytes < 0 ? EINVAL : reserve_range(fd, offset, bytes);
    Py_END_ALLOW_THREADS
    return (errno = error) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *core_may_be_shared(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *owner, *array;
    if (!import_numpy() ||
        !PyArg_ParseTuple(args, "OO!:may_be_shared", &owner, &PyArray_Type, &array))
        return NULL;
    PyArrayObject *view = (PyArrayObject *)array;
    return PyBool_FromLong(PyArray_SIZE(view) > 0 && may_be_shared(owner, PyArray_DATA(view)));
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

static PyObject *core_reduce(PyObject *Py_UNUSED(module), PyObject *args)
{
    int op, kind;
    Py_buffer out, rows;
    if (!PyArg_ParseTuple(args, "iiw*y*:reduce", &op, &kind, &out, &rows))
        return NULL;
    reducer r;
    bool has_meaning =
        op >= 0 && op < OPS && kind >= 0 && kind < ELEMENTS && reducer_find(&r, kind, op);
    int count = has_meaning && out.len ? rows.len / out.len : 0;
    const char **sources = PyMem_Calloc(count, sizeof *sources);
    for (int i = 0; sources && i < count; i++)
        sources[i] = (char *)rows.buf + i * out.len;
    if (sources && count) {
        Py_BEGIN_ALLOW_THREADS
        reduce(&r, out.buf, sources, count, out.len);
        Py_END_ALLOW_THREADS
    }
    PyMem_Free(sources);
    PyBuffer_Release(&out);
    PyBuffer_Release(&rows);
    return sources ? PyBool_FromLong(has_meaning) : PyErr_NoMemory();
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
    futex_wake(word.buf, INT_MAX);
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
    return PyUnicode_FromString(use_vectors ? VECTOR_LEVEL : "portable");
}

static PyMethodDef functions[] = {
    {"segment_bytes", core_segment_bytes, METH_O, NULL},
    {"adopt_arena", core_adopt_arena, METH_VARARGS, NULL},
    {"reserve", core_reserve, METH_VARARGS, NULL},
    {"may_be_shared", core_may_be_shared, METH_VARARGS, NULL},
    {"await_any", core_await_any, METH_VARARGS, NULL},
    {"details", core_details, METH_O, NULL},
    {"pieces", core_pieces, METH_O, NULL},
    {"encode_plain", core_encode_plain, METH_O, NULL},
    {"are_constants", core_are_constants, METH_O, NULL},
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
    {"reduce", core_reduce, METH_VARARGS, NULL},
    {"sleep_on", core_sleep_on, METH_VARARGS, NULL},
    {"wake", core_wake, METH_VARARGS, NULL},
    {"choose_vectors", core_choose_vectors, METH_VARARGS, NULL},
    {"vector_level", core_vector_level, METH_NOARGS,
     "vector_level($module, /)\n--\n\n"
     "Return which copy and reduction loops are in use: 'avx2', 'neon' or 'portable'."},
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
    callback_scope = PyContextVar_New("shm.callback_scope", Py_None);
    PyObject *module = callback_scope ? PyModule_Create(&definition) : NULL;
    if (module &&
        (PyModule_AddObjectRef(module, "callback_scope", callback_scope) < 0 ||
         PyModule_AddType(module, &engine_type) < 0 ||
         PyModule_AddType(module, &request_type) < 0 ||
         PyModule_AddType(module, &mapping_type) < 0 || PyModule_AddType(module, &entry_type) < 0 ||
         PyModule_AddType(module, &word_type) < 0 || PyModule_AddType(module, &mutex_type) < 0 ||
         PyModule_AddIntMacro(module, PROC_NULL) < 0 ||
         PyModule_AddType(module, &journal_type) < 0 ||
         PyModule_AddIntMacro(module, JOURNAL_BYTES) < 0 ||
         PyModule_AddIntMacro(module, LONGEST_RECORD) < 0 ||
         PyModule_AddType(module, &loan_segment_type) < 0 ||
         PyModule_AddIntMacro(module, FREE) < 0 || PyModule_AddIntMacro(module, LENT) < 0 ||
         PyModule_AddIntMacro(module, RETIRED) < 0 || PyModule_AddIntMacro(module, MAX_RANKS) < 0))
        Py_CLEAR(module);
#ifdef Py_GIL_DISABLED
    if (module && PyUnstable_Module_SetGIL(module, Py_MOD_GIL_NOT_USED) < 0)
        Py_CLEAR(module);
#endif
    return module;
}

#include "arrays.h"

uint64_t hash_text(const char *text)
{
    uint64_t hash = 0;
    while (*text)
        hash = mix(hash, (unsigned char)*text++);
    return hash;
}

PyArrayObject *plain_array(PyObject *object, access_mode mode)
{
    if (!PyArray_CheckExact(object))
        return NULL;
    PyArrayObject *array = (PyArrayObject *)object;
    int flags = mode == WRITE ? NPY_ARRAY_CARRAY : NPY_ARRAY_CARRAY_RO;
    return PyArray_CHKFLAGS(array, flags) && !PyDataType_REFCHK(PyArray_DESCR(array)) ? array
                                                                                      : NULL;
}

piece piece_of(PyArrayObject *array)
{
    size_t bytes = PyArray_ITEMSIZE(array);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        bytes *= PyArray_DIM(array, axis);
    return (piece){PyArray_DATA(array), bytes};
}

static_assert(sizeof(long) == 8, "the table below is for 64-bit Linux");
static const element native_elements[NPY_HALF + 1] = {
    [NPY_BOOL] = BOOL,
    [NPY_BYTE] = INT8,
    [NPY_UBYTE] = UINT8,
    [NPY_SHORT] = INT16,
    [NPY_USHORT] = UINT16,
    [NPY_INT] = INT32,
    [NPY_UINT] = UINT32,
    [NPY_LONG] = INT64,
    [NPY_ULONG] = UINT64,
    [NPY_LONGLONG] = INT64,
    [NPY_ULONGLONG] = UINT64,
    [NPY_HALF] = FLOAT16,
    [NPY_FLOAT] = FLOAT32,
    [NPY_CFLOAT] = COMPLEX64,
    [NPY_DOUBLE] = FLOAT64,
    [NPY_CDOUBLE] = COMPLEX128,
    [NPY_LONGDOUBLE] = FLOAT_LONG,
    [NPY_CLONGDOUBLE] = COMPLEX_LONG,
};

/* Any other dtype is known by how numpy prints it. That is slow, so the last answer is kept. */
static bool code_by_name(PyObject *dtype, dtype_code *code)
{
    static PyObject *last_dtype;
    static dtype_code last_code;
    if (dtype == last_dtype) {
        *code = last_code;
        return true;
    }
    PyObject *printed = PyObject_Str(dtype);
    const char *name = printed ? PyUnicode_AsUTF8(printed) : NULL;
    if (name) {
        /* numpy has no bfloat16: it comes from ml_dtypes, or as a one-field stand-in. */
        bool brain = !strcmp(name, "bfloat16") || !strcmp(name, "[('bfloat16', '<u2')]");
        last_code = *code =
            brain ? (dtype_code){BFLOAT16, BFLOAT16} : (dtype_code){OPAQUE, hash_text(name)};
        Py_XSETREF(last_dtype, Py_NewRef(dtype));
    }
    Py_XDECREF(printed);
    PyErr_Clear();
    return name != NULL;
}

bool dtype_code_of(PyArrayObject *array, dtype_code *code)
{
    int number = PyArray_TYPE(array);
    if (number < 0 || number > NPY_HALF || !native_elements[number] || !PyArray_ISNOTSWAPPED(array))
        return code_by_name((PyObject *)PyArray_DESCR(array), code);
    *code = (dtype_code){native_elements[number], native_elements[number]};
    return true;
}

uint64_t shape_hash(PyArrayObject *array)
{
    uint64_t hash = mix(0, PyArray_NDIM(array));
    for (int axis = 0; axis < PyArray_NDIM(array); axis++)
        hash = mix(hash, PyArray_DIM(array, axis));
    return hash;
}

uint64_t piece_hash(PyArrayObject *array, int parts)
{
    uint64_t hash = mix(0, 1);
    for (int axis = 0; axis < PyArray_NDIM(array); axis++) {
        npy_intp length = PyArray_DIM(array, axis) / (axis == 0 ? parts : 1);
        if (length == 0)
            return 0;
        if (length > 1)
            hash = mix(hash, length);
    }
    return hash;
}

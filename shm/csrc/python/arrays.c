#include "python/arrays.h"

static_assert(sizeof(long) == 8 && sizeof(npy_intp) == 8, "this file is for 64-bit Linux");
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

static bool describe_other_dtype(PyArray_Descr *dtype, array_view *view)
{
    static PyObject *_Atomic module;
    if (!module && !(module = PyImport_ImportModule("shm.dtypes")))
        return false;
    view->dtype_info = PyObject_CallMethod(module, "describe", "O", dtype);
    int number;
    Py_ssize_t field_bytes;
    if (!view->dtype_info ||
        !PyArg_ParseTuple(view->dtype_info, "Kiny#", &view->dtype, &number,
                          &view->layout.swap_bytes, &view->layout.fields, &field_bytes)) {
        Py_CLEAR(view->dtype_info);
        return false;
    }
    view->element = number;
    view->layout.field_count = field_bytes / sizeof(field);
    return true;
}

bool view_ndarray(PyObject *object, access_mode mode, array_view *view)
{
    PyArrayObject *array = (PyArrayObject *)object;
    if (!PyArray_CheckExact(object) || PyDataType_REFCHK(PyArray_DESCR(array)) ||
        (mode & WRITE && !PyArray_ISWRITEABLE(array)))
        return false;
    view->layout = (array_layout){PyArray_DATA(array),
                                  PyArray_NDIM(array),
                                  PyArray_DIMS(array),
                                  PyArray_STRIDES(array),
                                  1,
                                  .item_bytes = PyArray_ITEMSIZE(array)};
    view->contiguous = PyArray_CHKFLAGS(array, NPY_ARRAY_CARRAY_RO);
    view->dtype_info = NULL;
    int number = PyArray_TYPE(array);
    if (number < 0 || number > NPY_HALF || !native_elements[number] || !PyArray_ISNOTSWAPPED(array))
        return describe_other_dtype(PyArray_DESCR(array), view);
    view->dtype = view->element = native_elements[number];
    return true;
}

/* In a slice of a contiguous array, each axis steps over all those with shorter steps. */
bool may_repeat_items(const array_layout *a)
{
    for (int axis = 0; axis < a->ndim; axis++) {
        size_t step = llabs(a->strides[axis]) * a->stride_unit, span = a->item_bytes;
        for (int other = 0; other < a->ndim; other++) {
            size_t other_step = llabs(a->strides[other]) * a->stride_unit;
            if (other != axis && other_step <= step && a->shape[other] > 1)
                span += other_step * (a->shape[other] - 1);
        }
        if (a->shape[axis] > 1 && step < span)
            return true;
    }
    return false;
}

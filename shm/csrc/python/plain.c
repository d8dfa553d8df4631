/* Plain values: small trees of None, numbers, strings, bytes, lists, tuples and dicts. They need no
 * pickler of ours, and between ranks they travel in marshal's format without any Python code. */
#include "python/objects.h"

#include <marshal.h>

enum {
    MOST_OBJECTS = 200,  /* which also bounds the depth, and ends a cycle */
    MARSHAL_VERSION = 4, /* every supported Python reads this one */
    PLAIN = 'P',         /* the first byte; see zmqdist/process_group/object_exchange.py */
};

/* Returns what is left of the budget, or a negative number if the value is not plain or too big. */
static Py_ssize_t spend_on_plain(PyObject *value, Py_ssize_t budget, Py_ssize_t longest_string)
{
    if ((PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) &&
        PyObject_Length(value) > longest_string)
        return -1;
    if (--budget < 0 || value == Py_None || PyBool_Check(value) || PyLong_CheckExact(value) ||
        PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) || PyBytes_CheckExact(value))
        return budget;
    if (PyList_CheckExact(value) || PyTuple_CheckExact(value)) {
        for (Py_ssize_t i = 0; budget >= 0 && i < PySequence_Fast_GET_SIZE(value); i++)
            budget = spend_on_plain(PySequence_Fast_GET_ITEM(value, i), budget, longest_string);
        return budget;
    }
    if (!PyDict_CheckExact(value))
        return -1;
    PyObject *key, *entry;
    for (Py_ssize_t position = 0; budget >= 0 && PyDict_Next(value, &position, &key, &entry);)
        budget = spend_on_plain(entry, spend_on_plain(key, budget, longest_string), longest_string);
    return budget;
}

PyObject *core_is_plain(PyObject *Py_UNUSED(module), PyObject *value)
{
    return PyBool_FromLong(spend_on_plain(value, MOST_OBJECTS, PY_SSIZE_T_MAX) >= 0);
}

PyObject *plain_encode(PyObject *value, size_t most)
{
    if (spend_on_plain(value, MOST_OBJECTS, most) < 0)
        return NULL;
    PyObject *body = PyMarshal_WriteObjectToString(value, MARSHAL_VERSION), *string = NULL;
    size_t bytes = body ? (size_t)PyBytes_GET_SIZE(body) : most;
    if (bytes < most && (string = PyBytes_FromStringAndSize(NULL, 1 + bytes))) {
        PyBytes_AS_STRING(string)[0] = PLAIN;
        memcpy(PyBytes_AS_STRING(string) + 1, PyBytes_AS_STRING(body), bytes);
    }
    Py_XDECREF(body);
    return string;
}

bool is_plain_string(piece p) { return p.bytes && p.data[0] == PLAIN; }

PyObject *plain_decode(piece p) { return PyMarshal_ReadObjectFromString(p.data + 1, p.bytes - 1); }

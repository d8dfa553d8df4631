/* Plain values: small trees of None, numbers, strings, bytes, lists, tuples and dicts. They need no
 * pickler of ours, and between ranks they travel in marshal's format without any Python code. */
#include "python/objects.h"

#include <marshal.h>

enum {
    MOST_OBJECTS = 200,  /* which also bounds the depth, and ends a cycle */
    MARSHAL_VERSION = 4, /* every supported Python reads this one */
};

static bool is_constant(PyObject *value)
{
    return PyLong_CheckExact(value) || PyFloat_CheckExact(value) || PyUnicode_CheckExact(value) ||
           value == Py_None || PyBool_Check(value) || PyBytes_CheckExact(value);
}

static bool are_constants(PyObject *values)
{
    for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(values); i++)
        if (!is_constant(PySequence_Fast_GET_ITEM(values, i)))
            return false;
    return true;
}

PyObject *core_are_constants(PyObject *Py_UNUSED(module), PyObject *values)
{
    if (!PyList_Check(values) && !PyTuple_Check(values))
        return PyErr_Format(PyExc_TypeError, "expected a list or a tuple");
    return PyBool_FromLong(LOCKED(values, are_constants(values)));
}

/* Without the GIL, another thread could change a list or a dict while marshal reads it. Only the
 * outermost one can be locked for that time, so a value that has others is not plain there. */
#ifdef Py_GIL_DISABLED
enum { MAY_NEST = false };
#else
enum { MAY_NEST = true };
#endif

/* Returns what is left of the budget, or a negative number if the value is not plain or too big. */
static Py_ssize_t spend_on_plain(PyObject *value, Py_ssize_t budget, Py_ssize_t longest_string)
{
    bool may_change = MAY_NEST || budget == MOST_OBJECTS;
    if ((PyUnicode_CheckExact(value) || PyBytes_CheckExact(value)) &&
        PyObject_Length(value) > longest_string)
        return -1;
    if (--budget < 0 || is_constant(value))
        return budget;
    if (PyTuple_CheckExact(value) || (may_change && PyList_CheckExact(value))) {
        for (Py_ssize_t i = 0; budget >= 0 && i < PySequence_Fast_GET_SIZE(value); i++)
            budget = spend_on_plain(PySequence_Fast_GET_ITEM(value, i), budget, longest_string);
        return budget;
    }
    if (!may_change || !PyDict_CheckExact(value))
        return -1;
    PyObject *key, *entry;
    for (Py_ssize_t position = 0; budget >= 0 && PyDict_Next(value, &position, &key, &entry);)
        budget = spend_on_plain(entry, spend_on_plain(key, budget, longest_string), longest_string);
    return budget;
}

PyObject *core_is_plain(PyObject *Py_UNUSED(module), PyObject *value)
{
    return PyBool_FromLong(LOCKED(value, spend_on_plain(value, MOST_OBJECTS, PY_SSIZE_T_MAX)) >= 0);
}

static PyObject *encode_if_plain(PyObject *value, size_t most)
{
    bool is_plain = spend_on_plain(value, MOST_OBJECTS, most) >= 0;
    return is_plain ? PyMarshal_WriteObjectToString(value, MARSHAL_VERSION) : NULL;
}

PyObject *plain_encode(PyObject *value, size_t most)
{
    PyObject *string = LOCKED(value, encode_if_plain(value, most));
    if (string && (size_t)PyBytes_GET_SIZE(string) > most)
        Py_CLEAR(string);
    return string;
}

PyObject *core_encode_plain(PyObject *Py_UNUSED(module), PyObject *value)
{
    PyObject *string = plain_encode(value, PY_SSIZE_T_MAX);
    return string || PyErr_Occurred() ? string : Py_NewRef(Py_None);
}

/* marshal starts with a printable character, and may set its highest bit. */
bool is_plain_string(piece p) { return p.bytes && (p.data[0] & 0x7f) > ' '; }

PyObject *plain_decode(piece p) { return PyMarshal_ReadObjectFromString(p.data, p.bytes); }

/* The Entry type: a public function whose usual call reaches the engine with no Python frame.
 *
 * It wraps the Python function, which takes every other call. _core.pyi describes the arguments. */
#include "python/objects.h"

#include <structmember.h>

enum { MOST_PARAMETERS = 8 };

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    PyObject *dict, *weak_references;
    PyObject *function, *world, *engine_name, *names, *defaults;
    PyObject *(*method)(Engine *, PyObject *const *, Py_ssize_t);
    int positional, count;
    int order[MOST_PARAMETERS]; /* the parameter that each argument of the method comes from */
    unsigned passed_on;         /* a bit for each of those parameters */
} Entry;

/* False if the call is wrong, or gives a value to a parameter that the method does not take. */
static bool bind(const Entry *self, PyObject *const *args, Py_ssize_t given, PyObject *keywords,
                 PyObject **values)
{
    int total = PyTuple_GET_SIZE(self->names), required = total - PyTuple_GET_SIZE(self->defaults);
    if (given > self->positional)
        return false;
    for (int i = 0; i < total; i++)
        values[i] = i < given ? args[i] : NULL;
    for (Py_ssize_t k = 0; keywords && k < PyTuple_GET_SIZE(keywords); k++) {
        int i = given;
        while (i < total && PyTuple_GET_ITEM(self->names, i) != PyTuple_GET_ITEM(keywords, k))
            i++;
        if (i == total)
            return false;
        values[i] = args[given + k];
    }
    for (int i = 0; i < total; i++) {
        PyObject *usual = i < required ? NULL : PyTuple_GET_ITEM(self->defaults, i - required);
        if (!values[i])
            values[i] = usual;
        if (!values[i] || (values[i] != usual && !(self->passed_on >> i & 1)))
            return false;
    }
    return true;
}

static PyObject *entry_call(PyObject *object, PyObject *const *args, size_t flagged,
                            PyObject *keywords)
{
    Entry *self = (Entry *)object;
    PyObject *values[MOST_PARAMETERS], *arguments[MOST_PARAMETERS];
    if (!bind(self, args, PyVectorcall_NARGS(flagged), keywords, values))
        return PyObject_Vectorcall(self->function, args, flagged, keywords);
    PyObject *engine = PyObject_GetAttr(self->world, self->engine_name);
    if (!engine)
        return NULL;
    for (int i = 0; i < self->count; i++)
        arguments[i] = values[self->order[i]];
    PyObject *result = Py_IS_TYPE(engine, &engine_type)
                           ? self->method((Engine *)engine, arguments, self->count)
                           : PyObject_Vectorcall(self->function, args, flagged, keywords);
    Py_DECREF(engine);
    return result;
}

static bool take_order(Entry *self, const char *method, PyObject *passed)
{
    for (PyMethodDef *each = engine_type.tp_methods; each->ml_name; each++)
        if (each->ml_flags == METH_FASTCALL && !strcmp(each->ml_name, method))
            self->method = (void *)each->ml_meth;
    self->count = PyTuple_GET_SIZE(passed);
    if (!self->method || larger(self->count, PyTuple_GET_SIZE(self->names)) > MOST_PARAMETERS)
        return PyErr_Format(PyExc_ValueError, "%s cannot be called in this way", method);
    for (int i = 0; i < self->count; i++) {
        if ((self->order[i] = PySequence_Index(self->names, PyTuple_GET_ITEM(passed, i))) < 0)
            return false;
        self->passed_on |= 1u << self->order[i];
    }
    return true;
}

static PyObject *entry_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(kwargs))
{
    PyObject *function, *world, *names, *defaults, *passed;
    const char *method;
    int positional;
    if (!PyArg_ParseTuple(args, "OOO!iO!sO!:Entry", &function, &world, &PyTuple_Type, &names,
                          &positional, &PyTuple_Type, &defaults, &method, &PyTuple_Type, &passed))
        return NULL;
    Entry *self = (Entry *)type->tp_alloc(type, 0);
    if (!self)
        return NULL;
    self->vectorcall = entry_call;
    self->function = Py_NewRef(function);
    self->world = Py_NewRef(world);
    self->names = Py_NewRef(names);
    self->defaults = Py_NewRef(defaults);
    self->positional = positional;
    self->engine_name = PyUnicode_InternFromString("engine");
    if (!self->engine_name || !take_order(self, method, passed))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static int entry_traverse(Entry *self, visitproc visit, void *arg)
{
    Py_VISIT(self->dict);
    Py_VISIT(self->function);
    Py_VISIT(self->world);
    return 0;
}

static void entry_dealloc(Entry *self)
{
    PyObject_GC_UnTrack(self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    PyObject *held[] = {self->dict,        self->function, self->world,
                        self->engine_name, self->names,    self->defaults};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        Py_XDECREF(held[i]);
    Py_TYPE(self)->tp_free(self);
}

/* With this, `help` and `inspect` take it for a function. */
static PyObject *entry_get(PyObject *self, PyObject *instance, PyObject *Py_UNUSED(type))
{
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static PyObject *entry_repr(Entry *self) { return PyObject_Repr(self->function); }

static PyObject *entry_reduce(PyObject *self, PyObject *Py_UNUSED(none))
{
    return PyObject_GetAttrString(self, "__qualname__");
}

/* Calls do not look at this attribute, since the type's slot stays as it is. */
static PyObject *entry_set_call_method(PyObject *Py_UNUSED(type), PyObject *function)
{
    if (PyDict_SetItemString(entry_type.tp_dict, "__call__", function) < 0)
        return NULL;
    PyType_Modified(&entry_type);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"set_call_method", entry_set_call_method, METH_O | METH_STATIC, NULL},
    {"__reduce__", entry_reduce, METH_NOARGS, NULL},
    {0},
};

PyTypeObject entry_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Entry",
    .tp_basicsize = sizeof(Entry),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_new = entry_new,
    .tp_traverse = (traverseproc)entry_traverse,
    .tp_dealloc = (destructor)entry_dealloc,
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = entry_get,
    .tp_repr = (reprfunc)entry_repr,
    .tp_vectorcall_offset = offsetof(Entry, vectorcall),
    .tp_dictoffset = offsetof(Entry, dict),
    .tp_weaklistoffset = offsetof(Entry, weak_references),
    .tp_methods = methods,
    .tp_getset = (PyGetSetDef[]){{"__dict__", PyObject_GenericGetDict, NULL, NULL, NULL}, {0}},
};

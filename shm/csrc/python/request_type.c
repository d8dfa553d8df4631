/* The Request type: making and freeing one, its error, and its methods. */
#include "python/objects.h"

/* The memory of a blocking call's request, kept for the next one. */
static Request *spare;

#ifdef Py_GIL_DISABLED
enum { KEEPS_SPARE = false }; /* nothing would guard it */
#else
enum { KEEPS_SPARE = true };
#endif

static Request *allocate(Engine *e, bool asynchronous)
{
    if (asynchronous)
        return (Request *)PyType_GenericAlloc(e->work_type, 0);
    Request *r = spare ? (Request *)PyObject_Init((PyObject *)spare, &request_type)
                       : PyObject_GC_New(Request, &request_type);
    if (KEEPS_SPARE)
        spare = NULL;
    if (r) /* with a constant size gcc would use `rep stos`, which is slow to start */
        memset(&r->request, 0, request_type.tp_basicsize - offsetof(Request, request));
    return r;
}

Request *request_new(Engine *e, request_kind kind, PyObject *operation, bool asynchronous)
{
    Request *r = allocate(e, asynchronous);
    if (!r)
        return NULL;
    request_init(&r->request, kind);
    list_init(&r->node);
    r->request.background = asynchronous;
    r->request.is_delegated = e->spans_hosts && kind != RECEIVE;
    r->engine = (Engine *)Py_NewRef(e);
    r->operation = Py_NewRef(operation);
    r->op = r->root = -1;

    bool allocated = !e->traced || (r->request.waited_ns = PyMem_Calloc(e->size, sizeof(int64_t)));
    if (allocated && kind == COLLECTIVE) {
        plan *p = &r->request.plan;
        p->sends = e->size <= 2 ? r->few_pieces : PyMem_Calloc(2 * e->size, sizeof(piece));
        allocated = p->sends != NULL;
        p->receives = p->sends + e->size;
        p->audience = EVERYONE;
    }
    if (!allocated) {
        Py_DECREF(r);
        return (Request *)PyErr_NoMemory();
    }
    return r;
}

static int request_traverse(Request *r, visitproc visit, void *arg)
{
    PyObject *held[] = {(PyObject *)r->engine,
                        r->arguments[0],
                        r->arguments[1],
                        r->task,
                        r->views,
                        r->result,
                        r->error,
                        r->callbacks};
    for (size_t i = 0; i < sizeof held / sizeof *held; i++)
        Py_VISIT(held[i]);
    return 0;
}

/* The engine holds a reference to a pending request, so this is never called for one. */
static int request_clear(Request *r)
{
    Py_CLEAR(r->arguments[0]);
    Py_CLEAR(r->arguments[1]);
    Py_CLEAR(r->task);
    Py_CLEAR(r->views);
    Py_CLEAR(r->result);
    Py_CLEAR(r->error);
    Py_CLEAR(r->callbacks);
    return 0;
}

static void request_dealloc(Request *r)
{
    PyObject_GC_UnTrack(r);
    request_clear(r);
    unpin_all(&r->pins);
    staging_free(&r->request.staged);
    if (r->request.waited_ns)
        PyMem_Free(r->request.waited_ns);
    if (r->request.kind == COLLECTIVE) {
        if (r->request.plan.sends != r->few_pieces)
            PyMem_Free(r->request.plan.sends);
        if (r->request.plan.strings)
            free(r->request.plan.strings);
    } else if (r->request.message.any_size) {
        free(r->request.message.data);
    } else if (r->parts) {
        PyMem_Free(r->parts);
    }
    Py_DECREF(r->operation);
    Py_DECREF(r->engine);
    if (KEEPS_SPARE && !spare && Py_IS_TYPE(r, &request_type))
        spare = r;
    else
        Py_TYPE(r)->tp_free(r);
}

/* ---- Outcomes ---- */

PyObject *request_error(Request *r)
{
    if (r->error || r->request.outcome == SUCCEEDED)
        return r->error;
    Engine *e = r->engine;
    PyObject *error = r->request.outcome == ABORTED
                          ? PyObject_CallNoArgs(e->hooks.failure)
                          : PyObject_CallFunction(e->hooks.explain_message, "O", r);
    if (error && r->error) /* another thread has made the error meanwhile */
        Py_DECREF(error);
    else if (error)
        r->error = error;
    return error ? r->error : NULL;
}

bool request_check(Request *r)
{
    if (r->request.outcome == SUCCEEDED)
        return true;
    PyObject *error = request_error(r);
    if (error)
        raise_exception(error);
    if (!PyObject_GC_IsTracked((PyObject *)r)) /* its traceback may lead back here */
        Py_CLEAR(r->error);
    return false;
}

PyObject *request_view(Request *r, piece p)
{
    npy_intp bytes = p.bytes;
    PyObject *view = PyArray_SimpleNewFromData(1, &bytes, NPY_UINT8, bytes ? p.data : NULL);
    if (view && PyArray_SetBaseObject((PyArrayObject *)view, Py_NewRef(r)) < 0)
        Py_CLEAR(view);
    return view;
}

PyObject *request_strings(Request *r)
{
    PyObject *strings = PyList_New(r->engine->size);
    for (int i = 0; strings && i < r->engine->size; i++) {
        piece p = r->request.plan.receives[i];
        PyObject *string = i == r->engine->rank ? Py_NewRef(r->arguments[1])
                                                : PyBytes_FromStringAndSize(p.data, p.bytes);
        PyList_SET_ITEM(strings, i, string);
        if (!string)
            Py_CLEAR(strings);
    }
    return strings;
}

/* ---- Methods ---- */

static int await_for(Request *r, PyObject *seconds, bool with_callbacks)
{
    if (seconds == Py_None)
        return await_request(r, 0, with_callbacks);
    int64_t limit_ns = nanoseconds(PyFloat_AsDouble(seconds));
    return PyErr_Occurred() ? -1 : await_request(r, limit_ns ? limit_ns : 1, with_callbacks);
}

static PyObject *request_wait(Request *r, PyObject *const *args, Py_ssize_t given, PyObject *names)
{
    Py_ssize_t named = names ? PyTuple_GET_SIZE(names) : 0;
    if (given + named > 1 ||
        (named && PyUnicode_CompareWithASCIIString(PyTuple_GET_ITEM(names, 0), "timeout")))
        return PyErr_Format(PyExc_TypeError, "wait() takes only a timeout");
    PyObject *seconds = given + named && args[0] != Py_None
                            ? PyObject_CallFunction(r->engine->checks.seconds, "(O)", args[0])
                            : Py_NewRef(Py_None);
    int done = seconds ? await_for(r, seconds, false) : -1;
    if (done == 0)
        succeeded(PyObject_CallFunction(r->engine->hooks.refuse_to_wait, "OO", r, seconds));
    Py_XDECREF(seconds);
    return done > 0 && request_check(r) ? Py_NewRef(Py_True) : NULL;
}

static PyObject *request_await(Request *r, PyObject *seconds)
{
    int done = await_for(r, seconds, true);
    return done < 0 ? NULL : PyBool_FromLong(done);
}

static PyObject *request_is_completed(Request *r, PyObject *Py_UNUSED(none))
{
    if (state_of(&r->request) != DONE && poll_engine(r->engine) < 0)
        return NULL;
    return PyBool_FromLong(state_of(&r->request) == DONE);
}

static PyObject *request_exception(Request *r, PyObject *Py_UNUSED(none))
{
    PyObject *error = state_of(&r->request) == DONE ? request_error(r) : NULL;
    return PyErr_Occurred() ? NULL : Py_NewRef(error ? error : Py_None);
}

static PyObject *request_results(Request *r, PyObject *Py_UNUSED(none))
{
    bool is_object = r->request.kind != COLLECTIVE && r->request.message.header.dtype == PICKLED;
    if (is_object) /* a tuple, unlike every other result */
        return r->request.kind == RECEIVE && state_of(&r->request) == DONE &&
                       r->request.outcome == SUCCEEDED
                   ? sender_and_payload(r)
                   : Py_BuildValue("OO", Py_None, Py_None);
    PyObject *first = r->arguments[0];
    return r->result              ? Py_NewRef(r->result)
           : !first               ? PyList_New(0)
           : PyTuple_Check(first) ? PySequence_List(first)
                                  : Py_BuildValue("[O]", first);
}

static PyObject *request_add_callback(Request *r, PyObject *callback)
{
    if (state_of(&r->request) == DONE)
        Py_RETURN_FALSE;
    if (!refuse_if_forked(r->engine) || (!r->callbacks && !(r->callbacks = PyList_New(0))))
        return NULL;
    if (!engine_add_callback(&r->engine->core, &r->request))
        Py_RETURN_FALSE;
    if (PyList_Append(r->callbacks, callback) < 0)
        return NULL;
    pending_callbacks++;
    Py_RETURN_TRUE;
}

static PyObject *locked_wait(Request *r, PyObject *const *args, Py_ssize_t given, PyObject *names)
{
    return LOCKED(r->engine, request_wait(r, args, given, names));
}

#define LOCKED_METHOD(name)                                                                        \
    static PyObject *locked_##name(Request *r, PyObject *argument)                                 \
    {                                                                                              \
        return LOCKED(r->engine, request_##name(r, argument));                                     \
    }
LOCKED_METHOD(await)
LOCKED_METHOD(is_completed)
LOCKED_METHOD(exception)
LOCKED_METHOD(results)
LOCKED_METHOD(add_callback)

static PyMethodDef methods[] = {
    {"wait", METHOD(locked_wait), METH_FASTCALL | METH_KEYWORDS,
     "wait($self, timeout=None)\n--\n\n"
     "Wait until the operation has completed.\n\n"
     "Args:\n"
     "    timeout: Seconds or a `timedelta`. If it runs out, the operation goes on, and can be\n"
     "        waited for again. If None, only the group's timeout applies.\n\n"
     "Returns:\n    True.\n\n"
     "Raises:\n"
     "    DistTimeoutError: That timeout, or the group's, passed.\n"
     "    DistBackendError: The operation failed, as its blocking form would have."},
    {"is_completed", METHOD(locked_is_completed), METH_NOARGS,
     "is_completed($self)\n--\n\n"
     "Move the operation along without waiting, and say whether it has succeeded or failed."},
    {"exception", METHOD(locked_exception), METH_NOARGS,
     "exception($self)\n--\n\nReturn the operation's error, or None if it has not failed so far."},
    {"_await", METHOD(locked_await), METH_O, NULL},
    {"_results", METHOD(locked_results), METH_NOARGS, NULL},
    {"_add_callback", METHOD(locked_add_callback), METH_O, NULL},
    {0},
};

static PyObject *request_hooks(Request *r, void *Py_UNUSED(closure))
{
    return Py_NewRef(r->engine->owner);
}

static PyObject *request_is_latest(Request *r, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(r->serial && r->serial == LOCKED(r->engine, r->engine->latest));
}

static PyObject *request_is_message(Request *r, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(r->request.kind != COLLECTIVE);
}

static PyGetSetDef properties[] = {
    {"_is_message", (getter)request_is_message, NULL, NULL, NULL},
    {"_hooks", (getter)request_hooks, NULL, NULL, NULL},
    {"_is_latest", (getter)request_is_latest, NULL, NULL, NULL},
    {0},
};

PyTypeObject request_type = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "shm._core.Request",
    .tp_doc = "A collective, a send or a receive that an engine has been asked for.",
    .tp_basicsize = sizeof(Request),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
    .tp_traverse = (traverseproc)request_traverse,
    .tp_clear = (inquiry)request_clear,
    .tp_dealloc = (destructor)request_dealloc,
    .tp_free = PyObject_GC_Del,
    .tp_methods = methods,
    .tp_getset = properties,
};

#include "python/steps.h"

atomic_size_t pending_callbacks;

/* ---- Frames ---- */

void push_frame(Request *r)
{
    list_remove(&r->node);
    list_append(&r->engine->frames, &r->node);
    r->thread = this_thread();
}

void move_to_pending(Request *r)
{
    list_remove(&r->node);
    list_append(&r->engine->pending, &r->node);
}

Request *innermost_frame(Engine *e, bool collectives_only)
{
    for (list *node = e->frames.previous; node != &e->frames; node = node->previous) {
        Request *r = CONTAINER(node, Request, node);
        if (r->thread == this_thread() && (!collectives_only || r->request.kind == COLLECTIVE))
            return r;
    }
    return NULL;
}

Request *current_frame(Engine *e) { return innermost_frame(e, true); }

/* ---- Done requests ---- */

bool pin_tensors(Request *r, PyObject *argument)
{
    if (!argument || !PyTuple_Check(argument))
        return !argument || !is_tensor(argument) || pin_tensor(&r->pins, argument);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(argument); i++)
        if (!pin_tensors(r, PyTuple_GET_ITEM(argument, i)))
            return false;
    return true;
}

static bool trace(Request *r)
{
    PyObject *type, *raised, *traceback;
    PyErr_Fetch(&type, &raised, &traceback);
    PyErr_NormalizeException(&type, &raised, &traceback);
    PyObject *error = raised ? raised : request_error(r);
    if (!PyErr_Occurred())
        succeeded(PyObject_CallFunction(r->engine->hooks.trace, "OO", r, error ? error : Py_None));
    if (type)
        PyErr_Restore(type, raised, traceback);
    return !PyErr_Occurred();
}

/* Leaks the arrays' memory, so that it is never handed out again. */
static void keep_for_ever(Request *r)
{
    PyObject *type, *raised, *traceback;
    PyErr_Fetch(&type, &raised, &traceback);
    for (int i = 0; i < 2; i++)
        pin_tensors(r, Py_XNewRef(r->arguments[i]));
    Py_XINCREF(r->views);
    r->pins = NULL;
    PyErr_Restore(type, raised, traceback);
}

bool settle(Request *r)
{
    list_remove(&r->node);
    if (r->request.has_late_writer)
        keep_for_ever(r);
    if (r->pins)
        unpin_all(&r->pins);
    Py_CLEAR(r->task);
    bool traced = !r->request.waited_ns || r->request.is_step || trace(r);
    if (!r->has_been_viewed) {
        staging_free(&r->request.staged);
        Py_CLEAR(r->views);
    }
    return traced;
}

bool settle_finished(Engine *e)
{
    bool settled = true;
    for (request *done; settled && e->core.has_finished;) {
        if ((done = engine_take(&e->core, &e->core.finished))) {
            settled = settle(owner_of(done));
            Py_DECREF(owner_of(done));
        }
    }
    return settled;
}

static void run_callbacks(Request *r)
{
    if (!settle(r))
        PyErr_WriteUnraisable((PyObject *)r);
    push_frame(r);
    r->admits_nested = true;
    r->deadline_ns = 0;
    PyObject *callbacks = r->callbacks;
    r->callbacks = NULL;
    for (Py_ssize_t i = 0; callbacks && i < PyList_GET_SIZE(callbacks); i++)
        if (!succeeded(UNLOCKED(PyObject_CallNoArgs(PyList_GET_ITEM(callbacks, i)))))
            PyErr_WriteUnraisable((PyObject *)r);
    pending_callbacks -= callbacks ? PyList_GET_SIZE(callbacks) : 0;
    Py_XDECREF(callbacks);
    list_remove(&r->node);
    engine_release(&r->engine->core, &r->request);
    Py_DECREF(r);
}

/* ---- Steps ---- */

static PyObject *call_step(Request *r)
{
    Engine *e = r->engine;
    if (r->request.kind == RECEIVE)
        return PyObject_CallFunction(e->hooks.fetch_payload, "O", r);
    if (r->request.outcome == MISMATCHED)
        return PyObject_CallFunction(e->hooks.explain, "O", r);
    if (r->request.plan.phase == DOUBTFUL)
        return PyObject_CallFunction(e->hooks.find_overlap, "O", r);
    if (!r->task)
        return PyObject_CallFunction(e->hooks.carry, "O", r);
    r->admits_nested = true;
    PyObject *task = Py_NewRef(r->task);
    PyObject *strings = r->request.plan.of_strings ? request_strings(r) : NULL;
    PyObject *answer =
        PyErr_Occurred() ? NULL : UNLOCKED(PyObject_CallFunctionObjArgs(task, strings, NULL));
    Py_XDECREF(strings);
    Py_DECREF(task);
    return answer;
}

bool take_step(Request *r)
{
    PyObject *answer = call_step(r);
    r->admits_nested = false;
    if (!answer) {
        engine_cancel(&r->engine->core, &r->request);
        return false;
    }
    if (PyExceptionInstance_Check(answer))
        r->error = answer;
    else if (r->task)
        r->result = answer;
    else
        Py_DECREF(answer);
    if (!r->error && r->request.kind == COLLECTIVE && r->request.plan.phase == DOUBTFUL)
        engine_approve(&r->engine->core, &r->request);
    else
        engine_finish(&r->engine->core, &r->request, r->error ? MISMATCHED : SUCCEEDED);
    return true;
}

static void take_background_step(Request *r)
{
    Py_INCREF(r);
    push_frame(r);
    if (!take_step(r)) {
        PyObject *type, *traceback;
        PyErr_Fetch(&type, &r->error, &traceback);
        PyErr_NormalizeException(&type, &r->error, &traceback);
        if (traceback)
            PyException_SetTraceback(r->error, traceback);
        Py_XDECREF(type);
        Py_XDECREF(traceback);
    }
    if (!list_is_empty(&r->node))
        move_to_pending(r);
    Py_DECREF(r);
}

bool do_reported_work(Engine *e, const waiter *w)
{
    request *r;
    if ((r = engine_take(&e->core, &e->core.suspended)))
        take_background_step(owner_of(r));
    else if ((r = engine_take_callbacks(&e->core, w)))
        run_callbacks(owner_of(r));
    return settle_finished(e);
}

/* Starts a request, here or in the background. */
#include "python/waiting.h"

PyObject *callback_scope;

/* Keeps track of the latest collective, inside the running callback or outside all callbacks. */
static bool take_place_in_order(Request *r)
{
    Engine *e = r->engine;
    PyObject *scope;
    if (PyContextVar_Get(callback_scope, Py_None, &scope) < 0)
        return false;
    PyObject *is_inside =
        scope == Py_None ? Py_NewRef(Py_False) : PyObject_CallMethod(scope, "admit", "O", r);
    Py_DECREF(scope);
    r->serial = ++e->asked;
    if (is_inside && is_inside != Py_True)
        e->latest = r->serial;
    if (is_inside == Py_None)
        r->request.plan.caveats |= FROM_CALLBACK;
    else if (is_inside == Py_False && pending_callbacks)
        r->request.plan.caveats |= AMID_CALLBACKS;
    return succeeded(is_inside);
}

static bool start_thread(Engine *e)
{
    if (e->has_thread || e->core.ended)
        return true;
    e->has_thread = true;
    bool started = succeeded(PyObject_CallNoArgs(e->hooks.start_thread));
    e->has_thread = started || e->server;
    return started;
}

/* With no shared memory, Python moves each send, and must listen for what a receive awaits. */
static bool hand_over_message(Request *r)
{
    if (!r->engine->spans_hosts || r->request.kind == COLLECTIVE || state_of(&r->request) == DONE)
        return true;
    return succeeded(PyObject_CallFunction(r->engine->hooks.transfer, "O", r));
}

static bool run_in_background(Request *r)
{
    Engine *e = r->engine;
    if (!start_thread(e))
        return false;
    python_waiter w = waiter_for(e, NULL);
    move_to_pending((Request *)Py_NewRef(r));
    bool done = engine_start(&e->core, &r->request, NULL, &w.base);
    take_gil(&w);
    if (done) {
        Py_DECREF(r); /* the caller has another reference */
        return settle(r);
    }
    bool pinned =
        !r->has_tensors || (pin_tensors(r, r->arguments[0]) && pin_tensors(r, r->arguments[1]));
    if (!pinned || !hand_over_message(r))
        engine_cancel(&e->core, &r->request);
    if (state_of(&r->request) == DONE) /* perhaps it has been settled before it was pinned */
        unpin_all(&r->pins);
    return !PyErr_Occurred();
}

/* The rest of a cancelled send needs the background thread, if one can be had. With no shared
 * memory, only Python can tell the other ranks that the engine has ended. */
void cancel(Request *r)
{
    PyObject *type, *raised, *traceback;
    PyErr_Fetch(&type, &raised, &traceback);
    engine_cancel(&r->engine->core, &r->request);
    if (r->request.kind == SEND && r->request.message.header_sent)
        start_thread(r->engine);
    else if (r->engine->spans_hosts && r->engine->core.ended)
        succeeded(PyObject_CallNoArgs(r->engine->hooks.disconnect));
    PyErr_Restore(type, raised, traceback);
}

static bool run_here(Request *r, Request *holder)
{
    Engine *e = r->engine;
    request *position = holder ? &holder->request : NULL;
    python_waiter w = waiter_for(e, r);
    w.base.takes_callbacks &= !holder; /* or another thread's would interleave */
    if (r->request.kind == RECEIVE) {
        r->request.message.outlasts_engine = !e->closed;
        w.base.deadline_ns = r->deadline_ns; /* only a probe has one */
    }
    r->request.background = false;
    push_frame(r);

    bool healthy;
    if (e->spans_hosts && r->request.kind != COLLECTIVE) {
        engine_start(&e->core, &r->request, NULL, &w.base);
        take_gil(&w);
        healthy = hand_over_message(r) && wait_with(e, &w) > 0;
    } else {
        healthy = resume_wait(e, &w, engine_run(&e->core, position, &w.base)) > 0;
    }
    while (healthy && state_of(&r->request) == SUSPENDED && engine_claim(&e->core, &r->request))
        healthy = take_step(r) && (state_of(&r->request) == DONE || wait_with(e, &w) > 0);
    if (!healthy)
        cancel(r);
    return settle(r) && healthy;
}

bool run(Request *r)
{
    Engine *e = r->engine;
    if (!enter(e))
        return false;
    r->submitted = true;
    Request *holder = r->request.kind == COLLECTIVE ? current_frame(e) : NULL;
    if (holder && !r->deadline_ns) {
        r->timeout_ns = holder->timeout_ns;
        r->deadline_ns = holder->deadline_ns;
    }
    bool is_swap = r->request.is_step && r->request.plan.of_strings;
    bool is_in_task = holder && state_of(&holder->request) != DONE;
    bool ran = holder && !holder->admits_nested && !is_swap ? refuse_nested(r)
               : r->request.kind == COLLECTIVE && !is_in_task && !take_place_in_order(r) ? false
               : r->request.background && !holder ? run_in_background(r)
                                                  : run_here(r, holder);
    leave(e);
    return ran && settle_finished(e);
}

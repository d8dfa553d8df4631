/* Starts requests, waits for them, and takes the steps that the engine leaves to Python.
 *
 * The steps of a blocking request run on its caller's thread. Those of an asynchronous one, and all
 * callbacks, run on the background thread, so that an interrupted `wait` cannot cut one short.
 */
#include "python/objects.h"

/* A signal that arrives while a waiter spins does not interrupt it, so the first check is early. */
enum { FIRST_CHECK_NS = 12 * MILLISECOND_NS };

typedef struct {
    waiter base;
    PyThreadState *released;
} python_waiter;

static void release_gil(waiter *base)
{
    python_waiter *w = (python_waiter *)base;
    if (!w->released)
        w->released = PyEval_SaveThread();
}

static void take_gil(python_waiter *w)
{
    if (w->released)
        PyEval_RestoreThread(w->released);
    w->released = NULL;
}

static unsigned long this_thread(void) { return (unsigned long)pthread_self(); }

/* The background thread must go on taking steps and callbacks while it waits inside one. */
static python_waiter waiter_for(const Engine *e, Request *awaited)
{
    bool serves = e->server && e->server == this_thread();
    static const python_waiter fresh = {
        .base = {.unblock = release_gil, .check_after_ns = FIRST_CHECK_NS}};
    python_waiter w;
    memcpy(&w, &fresh, sizeof w); /* quicker than the `rep stos` that gcc would clear it with */
    w.base.awaited = awaited ? &awaited->request : NULL;
    w.base.takes_suspended = w.base.takes_callbacks = serves;
    return w;
}

bool refuse_if_forked(Engine *e)
{
    PyObject *error = e->forked ? PyObject_CallMethod(e->hooks, "failure", NULL) : NULL;
    if (error)
        raise_exception(error);
    Py_XDECREF(error);
    return !e->forked;
}

static bool enter(Engine *e) { return refuse_if_forked(e) && ++e->users; }

static void leave(Engine *e)
{
    if (--e->users == 0 && e->closed)
        engine_release_memory(e);
}

/* ---- Frames ---- */

static void push_frame(Request *r)
{
    list_remove(&r->node);
    list_append(&r->engine->frames, &r->node);
    r->thread = this_thread();
}

static void move_to_pending(Request *r)
{
    list_remove(&r->node);
    list_append(&r->engine->pending, &r->node);
}

static Request *innermost_frame(Engine *e, bool collectives_only)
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

static bool trace(Request *r)
{
    PyObject *type, *raised, *traceback;
    PyErr_Fetch(&type, &raised, &traceback);
    PyErr_NormalizeException(&type, &raised, &traceback);
    PyObject *error = raised ? raised : request_error(r);
    if (!PyErr_Occurred())
        succeeded(PyObject_CallMethod(r->engine->hooks, "trace", "OO", r, error ? error : Py_None));
    if (type)
        PyErr_Restore(type, raised, traceback);
    return !PyErr_Occurred();
}

/* Releases what only a pending request needs. Returns false if tracing it raised. */
static bool settle(Request *r)
{
    list_remove(&r->node);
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

static bool settle_finished(Engine *e)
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
        if (!succeeded(PyObject_CallNoArgs(PyList_GET_ITEM(callbacks, i))))
            PyErr_WriteUnraisable((PyObject *)r);
    Py_XDECREF(callbacks);
    list_remove(&r->node);
    engine_release(&r->engine->core, &r->request);
    Py_DECREF(r);
}

/* ---- Steps ---- */

static PyObject *call_step(Request *r)
{
    PyObject *hooks = r->engine->hooks;
    if (r->request.kind == RECEIVE)
        return PyObject_CallMethod(hooks, "fetch_payload", "O", r);
    if (r->request.outcome == MISMATCHED)
        return PyObject_CallMethod(hooks, "explain", "O", r);
    if (!r->task)
        return PyObject_CallMethod(hooks, "carry", "O", r);
    r->admits_nested = true;
    return r->request.plan.of_strings ? PyObject_CallFunction(r->task, "N", request_strings(r))
                                      : PyObject_CallNoArgs(r->task);
}

/* A step that returns an exception fails only its request, as it does on every rank. One that
 * raises has stopped half way, so the request is cancelled. */
static bool take_step(Request *r)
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

static bool do_reported_work(Engine *e, const waiter *w)
{
    request *r;
    if ((r = engine_take(&e->core, &e->core.suspended)))
        take_background_step(owner_of(r));
    else if ((r = engine_take_callbacks(&e->core, w)))
        run_callbacks(owner_of(r));
    return settle_finished(e);
}

/* ---- Waiting ---- */

static bool check(Engine *e, waiter *w)
{
    if (PyErr_CheckSignals() < 0 || !settle_finished(e))
        return false;
    PyObject *awaited = w->awaited ? (PyObject *)owner_of(w->awaited) : Py_None;
    double waited = w->deadline_ns ? 0 : (clock_ns() - w->since_ns) * 1e-9;
    PyObject *pause = PyObject_CallMethod(e->hooks, "check", "Od", awaited, waited);
    w->check_after_ns = pause ? nanoseconds(PyFloat_AsDouble(pause)) : 0;
    Py_XDECREF(pause);
    return !PyErr_Occurred();
}

/* Goes on with a wait that the engine has interrupted. Returns as `await_request`. */
static int resume_wait(Engine *e, python_waiter *w, wait_result result)
{
    for (;; result = engine_wait(&e->core, &w->base)) {
        take_gil(w);
        if (result == WAIT_OVER || result == WAIT_EXPIRED)
            return result == WAIT_OVER;
        if (!(result == WAIT_CHECK ? check(e, &w->base) : do_reported_work(e, &w->base)))
            return -1;
    }
}

static int wait_with(Engine *e, python_waiter *w)
{
    return resume_wait(e, w, engine_wait(&e->core, &w->base));
}

/* A callback may wait for a later collective, which must then go ahead of the callback's own. */
static void let_pass(Engine *e, Request *later)
{
    for (list *node = e->frames.next; node != &e->frames; node = node->next) {
        Request *frame = CONTAINER(node, Request, node);
        bool calls_back = frame->request.kind == COLLECTIVE && state_of(&frame->request) == DONE;
        if (calls_back && frame->thread == this_thread())
            engine_give_way(&e->core, &frame->request, &later->request);
    }
}

int await_request(Request *r, int64_t limit_ns, bool with_callbacks)
{
    Engine *e = r->engine;
    with_callbacks |= r->request.kind == COLLECTIVE; /* until then it holds up the queue */
    bool must_call_back = with_callbacks && r->callbacks && e->server == this_thread();
    if (state_of(&r->request) == DONE && !must_call_back)
        return e->forked || settle_finished(e) ? 1 : -1;
    if (!enter(e))
        return -1;
    if (r->request.kind == COLLECTIVE)
        let_pass(e, r);
    python_waiter w = waiter_for(e, r);
    w.base.takes_callbacks &= with_callbacks;
    w.base.deadline_ns = limit_ns ? clock_ns() + limit_ns : 0;
    int result = wait_with(e, &w);
    leave(e);
    return result < 0 || !settle_finished(e) ? -1 : result;
}

int await_any(Engine *e, request *const *requests, size_t count, int64_t limit_ns)
{
    if (!enter(e))
        return -1;
    python_waiter w = waiter_for(e, owner_of(requests[0]));
    w.base.others = requests;
    w.base.other_count = count;
    w.base.deadline_ns = limit_ns ? clock_ns() + limit_ns : 0;
    int result = wait_with(e, &w);
    leave(e);
    return result < 0 || !settle_finished(e) ? -1 : result;
}

int poll_engine(Engine *e)
{
    if (!enter(e))
        return -1;
    python_waiter w = waiter_for(e, NULL);
    bool more = engine_poll(&e->core, &w.base);
    take_gil(&w);
    leave(e);
    return settle_finished(e) ? more : -1;
}

PyObject *engine_method_drain(Engine *e, PyObject *seconds)
{
    int64_t limit_ns = nanoseconds(PyFloat_AsDouble(seconds));
    if (PyErr_Occurred())
        return NULL;
    if (innermost_frame(e, false)) /* the work under way includes this thread's own */
        Py_RETURN_TRUE;
    if (!enter(e))
        return NULL;
    python_waiter w = waiter_for(e, NULL);
    w.base.deadline_ns = clock_ns() + limit_ns;
    int result = wait_with(e, &w);
    leave(e);
    return result < 0 || !settle_finished(e) ? NULL : PyBool_FromLong(result);
}

/* ---- Starting ---- */

static bool pin_tensors(Request *r, PyObject *argument)
{
    if (!argument || !PyTuple_Check(argument))
        return !argument || !is_tensor(argument) || pin_tensor(&r->pins, argument);
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(argument); i++)
        if (!pin_tensors(r, PyTuple_GET_ITEM(argument, i)))
            return false;
    return true;
}

static bool start_thread(Engine *e)
{
    if (e->has_thread || e->core.ended)
        return true;
    e->has_thread = true;
    bool started = succeeded(PyObject_CallMethod(e->hooks, "start_thread", NULL));
    e->has_thread = started || e->server;
    return started;
}

/* With no shared memory, Python moves each send, and must listen for what a receive awaits. */
static bool hand_over_message(Request *r)
{
    if (!r->engine->external || r->request.kind == COLLECTIVE || state_of(&r->request) == DONE)
        return true;
    return succeeded(PyObject_CallMethod(r->engine->hooks, "transfer", "O", r));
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
static void cancel(Request *r)
{
    PyObject *type, *raised, *traceback;
    PyErr_Fetch(&type, &raised, &traceback);
    engine_cancel(&r->engine->core, &r->request);
    if (r->request.kind == SEND && r->request.message.header_sent)
        start_thread(r->engine);
    else if (r->engine->external && r->engine->core.ended)
        succeeded(PyObject_CallMethod(r->engine->hooks, "disconnect", NULL));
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
    if (e->external && r->request.kind != COLLECTIVE) {
        engine_start(&e->core, &r->request, NULL, &w.base);
        take_gil(&w);
        healthy = hand_over_message(r) && wait_with(e, &w) > 0;
    } else {
        healthy = resume_wait(e, &w, engine_run(&e->core, position, &w.base)) > 0;
    }
    if (healthy && state_of(&r->request) == SUSPENDED && engine_claim(&e->core, &r->request))
        healthy = take_step(r);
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
    bool ran = holder && !holder->admits_nested && !is_swap
                   ? succeeded(PyObject_CallMethod(e->checks, "refuse_nested", "O", r->operation))
               : r->request.background && !holder ? run_in_background(r)
                                                  : run_here(r, holder);
    leave(e);
    return ran && settle_finished(e);
}

/* ---- The background thread ---- */

PyObject *engine_method_serve(Engine *e, PyObject *Py_UNUSED(none))
{
    if (e->server || !enter(e))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    e->server = this_thread();
    e->has_thread = true;
    python_waiter w = waiter_for(e, NULL);
    for (;;) {
        wait_result result = engine_serve(&e->core, &w.base);
        take_gil(&w);
        if (!(result == WAIT_CHECK ? check(e, &w.base) : do_reported_work(e, &w.base))) {
            PyErr_WriteUnraisable(e->hooks);
            engine_end(&e->core);
        }
        if (result == WAIT_OVER && list_is_empty(&e->pending))
            break;
    }
    e->server = e->has_thread = 0;
    leave(e);
    Py_RETURN_NONE;
}

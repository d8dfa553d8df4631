#include "python/waiting.h"

/* A signal that arrives while a waiter spins does not interrupt it, so the first check is early. */
enum { FIRST_CHECK_NS = 12 * MILLISECOND_NS };

static void release_gil(waiter *base)
{
    python_waiter *w = (python_waiter *)base;
    if (!w->released)
        w->released = PyEval_SaveThread();
}

void take_gil(python_waiter *w)
{
    if (w->released)
        PyEval_RestoreThread(w->released);
    w->released = NULL;
}

/* The background thread must go on taking steps and callbacks while it waits inside one. */
python_waiter waiter_for(const Engine *e, Request *awaited)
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
    PyObject *error = e->forked ? PyObject_CallNoArgs(e->hooks.failure) : NULL;
    if (error)
        raise_exception(error);
    Py_XDECREF(error);
    return !e->forked;
}

bool enter(Engine *e) { return refuse_if_forked(e) && ++e->users; }

void leave(Engine *e)
{
    if (--e->users == 0 && e->closed)
        engine_release_memory(e);
}

/* ---- Waiting ---- */

bool refuse_nested(Request *r)
{
    return succeeded(PyObject_CallFunction(r->engine->checks.refuse_nested, "O", r->operation));
}

/* A signal handler may wait for a collective that is behind the one which it has interrupted. That
 * wait cannot end if the interrupted call's next step is in Python. */
static bool waits_behind_itself(Engine *e, const request *awaited)
{
    Request *frame = current_frame(e);
    if (!frame || !awaited || awaited->kind != COLLECTIVE || !awaited->background)
        return false;
    request_state state = state_of(&frame->request);
    return (state == SUSPENDED || state == CLAIMED) && state_of(awaited) != DONE;
}

static bool check(Engine *e, waiter *w)
{
    if (PyErr_CheckSignals() < 0 || !settle_finished(e))
        return false;
    if (waits_behind_itself(e, w->awaited))
        return refuse_nested(owner_of(w->awaited));
    PyObject *awaited = w->awaited ? (PyObject *)owner_of(w->awaited) : Py_None;
    double waited = w->deadline_ns ? 0 : (clock_ns() - w->since_ns) * 1e-9;
    PyObject *pause = PyObject_CallFunction(e->hooks.check, "Od", awaited, waited);
    w->check_after_ns = pause ? nanoseconds(PyFloat_AsDouble(pause)) : 0;
    Py_XDECREF(pause);
    return !PyErr_Occurred();
}

int resume_wait(Engine *e, python_waiter *w, wait_result result)
{
    for (;; result = engine_wait(&e->core, &w->base)) {
        take_gil(w);
        if (result == WAIT_OVER || result == WAIT_EXPIRED)
            return result == WAIT_OVER;
        if (!(result == WAIT_CHECK ? check(e, &w->base) : do_reported_work(e, &w->base)))
            return -1;
    }
}

int wait_with(Engine *e, python_waiter *w)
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

/* The index of the first request that is done, or else NONE_DONE, SEVERAL_ENGINES or RAISED. */
enum { NONE_DONE = -1, SEVERAL_ENGINES = -2, RAISED = -3 };

static Py_ssize_t first_done(PyObject *requests, Engine **engine)
{
    Py_ssize_t verdict = NONE_DONE;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(requests); i++) {
        Request *r = (Request *)PyList_GET_ITEM(requests, i);
        if (!(*engine && Py_IS_TYPE(r, (*engine)->work_type)) &&
            !PyObject_TypeCheck(r, &request_type)) {
            PyErr_Format(PyExc_TypeError,
                         "expected Work objects, as from isend or async_op=True, not %s",
                         Py_TYPE(r)->tp_name);
            return RAISED;
        }
        if (state_of(&r->request) == DONE)
            return i;
        if (!*engine)
            *engine = r->engine;
        else if (*engine != r->engine)
            verdict = SEVERAL_ENGINES;
    }
    return verdict;
}

static Py_ssize_t await_first_done(Request *first, PyObject *requests, int64_t deadline_ns)
{
    Engine *e = first->engine;
    if (!enter(e))
        return RAISED;
    if (first->request.kind == COLLECTIVE)
        let_pass(e, first);
    python_waiter w = waiter_for(e, first);
    w.base.deadline_ns = deadline_ns;
    Py_ssize_t found;
    for (int result = 1;; result = wait_with(e, &w)) {
        w.base.finishes = e->core.finishes + 1;
        found = result < 0 ? RAISED : first_done(requests, &e);
        if (found != NONE_DONE || !result)
            break;
    }
    leave(e);
    return found == RAISED || !settle_finished(e) ? RAISED : found;
}

PyObject *core_await_any(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *requests;
    double seconds;
    if (!PyArg_ParseTuple(args, "O!d:await_any", &PyList_Type, &requests, &seconds))
        return NULL;
    Engine *e = NULL;
    Py_ssize_t found = first_done(requests, &e);
    if (found == NONE_DONE && e) {
        Request *first = (Request *)Py_NewRef(PyList_GET_ITEM(requests, 0));
        int64_t deadline_ns = isinf(seconds) ? 0 : clock_ns() + nanoseconds(seconds);
        found = LOCKED(first->engine, await_first_done(first, requests, deadline_ns));
        Py_DECREF(first);
    }
    return found == RAISED ? NULL : PyLong_FromSsize_t(found);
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

static PyObject *await_all(Engine *e, PyObject *seconds, bool sends)
{
    int64_t limit_ns = nanoseconds(PyFloat_AsDouble(seconds));
    if (PyErr_Occurred())
        return NULL;
    Request *frame = innermost_frame(e, false);
    if (frame && !(sends && state_of(&frame->request) == DONE)) /* it would wait for itself */
        Py_RETURN_TRUE;
    if (!enter(e))
        return NULL;
    python_waiter w = waiter_for(e, NULL);
    w.base.awaits_sends = sends;
    w.base.deadline_ns = clock_ns() + limit_ns;
    int result = wait_with(e, &w);
    leave(e);
    return result < 0 || !settle_finished(e) ? NULL : PyBool_FromLong(result);
}

PyObject *engine_method_drain(Engine *e, PyObject *seconds) { return await_all(e, seconds, false); }

PyObject *engine_method_flush(Engine *e, PyObject *seconds)
{
    if (!e->forked && e->memory.obj && !e->core.ended)
        engine_begin_leaving(&e->core);
    return await_all(e, seconds, true);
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
            PyErr_WriteUnraisable(e->owner);
            engine_end(&e->core);
        }
        if (result == WAIT_OVER && list_is_empty(&e->pending))
            break;
    }
    e->server = e->has_thread = 0;
    leave(e);
    Py_RETURN_NONE;
}

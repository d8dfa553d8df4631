/* The methods of Engine that start a send or a receive. */
#include "python/arguments.h"

static Request *new_message(Engine *self, request_kind kind, bool asynchronous)
{
    static PyObject *names[RECEIVE + 1];
    if (!names[kind] && !(names[kind] = PyUnicode_InternFromString(kind == SEND ? "send" : "recv")))
        return NULL;
    if (!self->external && !self->core.rings.size)
        return (Request *)PyErr_Format(PyExc_RuntimeError, "this engine has no rings for messages");
    Request *r = request_new(self, kind, names[kind], asynchronous);
    if (r)
        r->request.message.is_asynchronous = asynchronous;
    return r;
}

static bool take_peer(Request *r, PyObject *const *pair)
{
    bool sends = r->request.kind == SEND;
    if (!sends && pair[0] == Py_None && pair[1] == Py_None) {
        r->request.message.peer = ANY_SOURCE;
        return true;
    }
    r->request.message.peer = take_rank(r->engine, sends ? "dst" : "src", pair[0], pair[1]);
    return r->request.message.peer >= 0;
}

/* Negative tags are reserved for `send_bytes`. */
static bool take_tag(call *c, PyObject *object)
{
    int64_t *tag = &c->request->request.message.header.tag;
    *tag = exact_int(object);
    if (*tag >= 0)
        return true;
    if (object == Py_None && c->request->request.kind == RECEIVE) {
        *tag = ANY_TAG;
        return true;
    }
    PyObject *answer = ask(c, "tag", "(O)", object);
    *tag = answer ? PyLong_AsLong(answer) : -1;
    Py_XDECREF(answer);
    return !PyErr_Occurred();
}

static bool take_payload(call *c, PyObject *object)
{
    Request *r = c->request;
    message *m = &r->request.message;
    array a;
    r->arguments[0] = Py_NewRef(object);
    if (!take_array(c, object, (label){"tensor", -1}, r->request.kind == SEND ? READ : WRITE, &a))
        return false;
    m->data = a.piece.data;
    m->header.bytes = a.piece.bytes;
    m->header.dtype = c->dtype;
    m->header.item_bytes = c->item_bytes;
    return true;
}

/* The arguments are the array, the peer's global rank and group rank, and the tag. */
static Request *prepare(Engine *self, request_kind kind, bool asynchronous, PyObject *const *args,
                        Py_ssize_t given)
{
    if (!takes_arguments(kind == SEND ? "send" : "recv", given, 4, 4))
        return NULL;
    call c = {.request = new_message(self, kind, asynchronous)};
    if (c.request &&
        !(take_peer(c.request, args + 1) && take_payload(&c, args[0]) && take_tag(&c, args[3])))
        Py_CLEAR(c.request);
    return c.request;
}

/* A payload below the threshold goes ahead through Python, and only its header through the ring. */
static bool run_message(Request *r)
{
    Engine *e = r->engine;
    message_header *header = &r->request.message.header;
    if (r->request.kind == SEND && (e->external || header->bytes < e->core.tuning.external_below)) {
        header->lane = EXTERNAL;
        header->serial = ++e->serial;
        staging_pack(r->request.staged);
        if (!e->external && !e->core.ended &&
            !(refuse_if_forked(e) &&
              succeeded(PyObject_CallMethod(e->hooks, "send_payload", "O", r))))
            return false;
    }
    return run(r);
}

static PyObject *started(Request *r)
{
    if (r && !run_message(r))
        Py_CLEAR(r);
    return (PyObject *)r;
}

static bool completed(Request *r) { return r && run_message(r) && request_check(r); }

PyObject *call_isend(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    return started(prepare(self, SEND, true, args, given));
}

PyObject *call_irecv(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    return started(prepare(self, RECEIVE, true, args, given));
}

PyObject *call_send(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = prepare(self, SEND, false, args, given);
    bool sent = r && r->request.message.peer == self->rank
                    ? REFUSE(&(call){.request = r}, "refuse_send_to_self", "()")
                    : completed(r);
    Py_XDECREF(r);
    return sent ? Py_NewRef(Py_None) : NULL;
}

PyObject *call_recv(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = prepare(self, RECEIVE, false, args, given);
    PyObject *source = NULL;
    if (completed(r))
        source = Py_NewRef(PyTuple_GET_ITEM(self->global_ranks_tuple, r->request.message.peer));
    Py_XDECREF(r);
    return source;
}

/* ---- In two steps, so that a batch can check all its messages before it starts one ---- */

PyObject *call_prepare(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("prepare", given, 5, 5))
        return NULL;
    return (PyObject *)prepare(self, args[0] == Py_True ? SEND : RECEIVE, true, args + 1, 4);
}

static Request *own_message(Engine *self, PyObject *object)
{
    Request *r = (Request *)object;
    if (PyObject_TypeCheck(object, &request_type) && r->engine == self &&
        r->request.kind != COLLECTIVE)
        return r;
    return (Request *)PyErr_Format(PyExc_TypeError, "expected a send or a receive of this engine");
}

PyObject *call_start(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = takes_arguments("start", given, 1, 1) ? own_message(self, args[0]) : NULL;
    if (r && r->submitted)
        return PyErr_Format(PyExc_RuntimeError, "the request has been started already");
    return started((Request *)Py_XNewRef(r));
}

/* ---- Bytes whose length only the sender knows, with any tag ---- */

/* In place of a dtype, so that these never pass for an array; see shm/dtypes.py. */
enum { PICKLED = 255 };

static bool address(Request *r, PyObject *peer, PyObject *tag)
{
    r->request.message.header.tag = tag == Py_None ? ANY_TAG : PyLong_AsLong(tag);
    r->request.message.header.dtype = PICKLED;
    return !PyErr_Occurred() && take_peer(r, (PyObject *[]){Py_None, peer});
}

PyObject *call_send_bytes(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("send_bytes", given, 3, 3))
        return NULL;
    call c = {.request = new_message(self, SEND, false)};
    bool sent = c.request && address(c.request, args[1], args[2]) && take_payload(&c, args[0]);
    if (sent)
        c.request->request.message.header.dtype = PICKLED;
    sent = sent && completed(c.request);
    Py_XDECREF(c.request);
    return sent ? Py_NewRef(Py_None) : NULL;
}

PyObject *call_recv_bytes(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r =
        takes_arguments("recv_bytes", given, 2, 2) ? new_message(self, RECEIVE, false) : NULL;
    if (!r)
        return NULL;
    message *m = &r->request.message;
    PyObject *result = NULL;
    m->any_size = true;
    if (address(r, args[0], args[1]) && completed(r))
        result = Py_BuildValue("iN", m->peer, request_view(r, (piece){m->data, m->received.bytes}));
    Py_DECREF(r);
    return result;
}

/* ---- Looking for a message, and waiting for one of several requests ---- */

PyObject *call_probe(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = takes_arguments("probe", given, 3, 3) ? new_message(self, RECEIVE, false) : NULL;
    if (!r)
        return NULL;
    message *m = &r->request.message;
    m->is_probe = true;
    PyObject *name = PyUnicode_InternFromString("probe");
    if (name)
        Py_SETREF(r->operation, name);
    if (args[2] != Py_None)
        r->deadline_ns = clock_ns() + nanoseconds(PyFloat_AsDouble(args[2]));
    PyObject *result = NULL;
    if (!PyErr_Occurred() && address(r, args[0], args[1])) {
        if (completed(r))
            result = Py_BuildValue("iL", m->peer, (long long)m->received.tag);
        else if (!PyErr_Occurred()) /* its time ran out */
            result = Py_NewRef(Py_None);
    }
    Py_DECREF(r);
    return result;
}

PyObject *call_await_any(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("await_any", given, 2, 2))
        return NULL;
    Py_ssize_t count = PyTuple_Check(args[0]) ? PyTuple_GET_SIZE(args[0]) : 0;
    if (!count)
        return PyErr_Format(PyExc_TypeError, "expected a tuple of requests");
    int64_t limit_ns = args[1] == Py_None ? 0 : 1 + nanoseconds(PyFloat_AsDouble(args[1]));
    request **requests = PyMem_Calloc(count, sizeof *requests);
    if (!requests)
        return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count && !PyErr_Occurred(); i++) {
        Request *r = (Request *)PyTuple_GET_ITEM(args[0], i);
        if (PyObject_TypeCheck(r, &request_type) && r->engine == self)
            requests[i] = &r->request;
        else
            PyErr_SetString(PyExc_TypeError, "expected requests of this engine");
    }
    int done = PyErr_Occurred() ? -1 : await_any(self, requests, count, limit_ns);
    PyMem_Free(requests);
    return done < 0 ? NULL : PyBool_FromLong(done);
}

/* ---- Messages whose payload Python has moved ---- */

PyObject *call_deliver(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = takes_arguments("deliver", given, 1, 2) ? own_message(self, args[0]) : NULL;
    if (!r || !refuse_if_forked(self))
        return NULL;
    if (r->request.kind == SEND && state_of(&r->request) == CLAIMED)
        engine_finish(&self->core, &r->request, SUCCEEDED);
    if (r->request.kind == SEND)
        Py_RETURN_NONE;

    Py_buffer payload;
    if (PyObject_GetBuffer(args[given - 1], &payload, PyBUF_SIMPLE) < 0)
        return NULL;
    if ((size_t)payload.len == r->request.message.received.bytes)
        engine_deliver(&self->core, &r->request, payload.buf);
    else
        PyErr_SetString(PyExc_ValueError, "the payload's size is not the one in its header");
    PyBuffer_Release(&payload);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

PyObject *call_inject(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Py_buffer payload;
    if (!takes_arguments("inject", given, 5, 5) || !refuse_if_forked(self))
        return NULL;
    int source = take_rank(self, "src", Py_None, args[0]);
    if (source < 0 || PyObject_GetBuffer(args[4], &payload, PyBUF_SIMPLE) < 0)
        return NULL;
    message_header header = {
        .tag = PyLong_AsLong(args[1]),
        .bytes = payload.len,
        .dtype = PyLong_AsUnsignedLongLongMask(args[2]),
        .item_bytes = PyLong_AsUnsignedLongMask(args[3]),
    };
    if (!PyErr_Occurred())
        engine_inject(&self->core, source, &header, payload.buf);
    PyBuffer_Release(&payload);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

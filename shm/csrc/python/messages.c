/* The methods of Engine that start a send or a receive. */
#include "python/arguments.h"

static Request *new_message(Engine *self, request_kind kind, bool asynchronous)
{
    static PyObject *_Atomic names[RECEIVE + 1];
    if (!names[kind] && !(names[kind] = PyUnicode_InternFromString(kind == SEND ? "send" : "recv")))
        return NULL;
    if (!self->spans_hosts && !self->core.rings.size)
        return (Request *)PyErr_Format(PyExc_RuntimeError, "this engine has no rings for messages");
    Request *r = request_new(self, kind, names[kind], asynchronous);
    if (r)
        r->request.message.is_asynchronous = asynchronous;
    return r;
}

static bool is_no_peer(PyObject *rank)
{
    if (PyLong_CheckExact(rank))
        return exact_int(rank) == PROC_NULL;
    return PyArray_IsScalar(rank, SignedInteger) && PyNumber_AsSsize_t(rank, NULL) == PROC_NULL;
}

static bool take_peer(Request *r, PyObject *const *pair)
{
    bool sends = r->request.kind == SEND;
    if (!sends && pair[0] == Py_None && pair[1] == Py_None) {
        r->request.message.peer = ANY_SOURCE;
        return true;
    }
    if (pair[0] == Py_None ? is_no_peer(pair[1]) : pair[1] == Py_None && is_no_peer(pair[0])) {
        r->request.message.peer = PROC_NULL;
        return true;
    }
    r->request.message.peer = take_rank(r->engine, sends ? "dst" : "src", pair[0], pair[1]);
    return r->request.message.peer >= 0;
}

/* Negative tags are reserved for `LIST_TAG`. */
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
    PyObject *answer = ASK(c, tag, "(O)", object);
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
    if (r->request.message.peer == PROC_NULL) {
        set_state(&r->request, DONE);
        return r->submitted = true;
    }
    if (r->request.kind == SEND &&
        (e->spans_hosts || header->bytes < e->core.tuning.socket_below)) {
        header->lane = SOCKET;
        header->serial = ++e->serial;
        staging_pack(r->request.staged);
        if (!e->spans_hosts && !e->core.ended &&
            !(refuse_if_forked(e) &&
              succeeded(PyObject_CallFunction(e->hooks.send_payload, "O", r))))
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
                    ? REFUSE(&(call){.request = r}, refuse_send_to_self, "()")
                    : completed(r);
    Py_XDECREF(r);
    return sent ? Py_NewRef(Py_None) : NULL;
}

static PyObject *sender_of(const Request *r)
{
    int peer = r->request.message.peer;
    return peer == PROC_NULL ? PyLong_FromLong(PROC_NULL)
                             : Py_NewRef(PyTuple_GET_ITEM(r->engine->global_ranks_tuple, peer));
}

PyObject *call_recv(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = prepare(self, RECEIVE, false, args, given);
    PyObject *source = completed(r) ? sender_of(r) : NULL;
    Py_XDECREF(r);
    return source;
}

/* The receive could otherwise overwrite what has yet to be sent. */
static bool copy_if_at_risk(Request *send, const Request *receive)
{
    message *m = &send->request.message;
    const message *other = &receive->request.message;
    piece payload = {m->data, m->header.bytes}, target = {other->data, other->header.bytes};
    if (!send->request.staged && !receive->request.staged && !overlap(payload, target))
        return true;
    staging_pack(send->request.staged);
    PyObject *copied = PyBytes_FromStringAndSize(payload.data, payload.bytes);
    staging_free(&send->request.staged);
    Py_XSETREF(send->views, copied);
    return copied && (m->data = PyBytes_AS_STRING(copied));
}

/* The arguments are the array to send and its receiver, that to fill and its sender, and the tag.
 */
PyObject *call_sendrecv(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("sendrecv", given, 5, 5))
        return NULL;
    Request *send =
        prepare(self, SEND, false, (PyObject *[]){args[0], args[1], Py_None, args[4]}, 4);
    Request *receive =
        send ? prepare(self, RECEIVE, true, (PyObject *[]){args[2], args[3], Py_None, args[4]}, 4)
             : NULL;
    PyObject *source = NULL;
    if (receive && copy_if_at_risk(send, receive) && run_message(receive)) {
        if (completed(send) && await_request(receive, 0, false) > 0 && request_check(receive))
            source = sender_of(receive);
        else if (state_of(&receive->request) != DONE && !self->forked)
            cancel(receive);
    }
    Py_XDECREF(receive);
    Py_XDECREF(send);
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

/* ---- Objects, whose length only the sender knows ---- */

/* Of torch's calls on lists of objects, which have no tag. They give `...` in its place. */
enum { LIST_TAG = -1 };

/* The arguments are the peer's global rank and group rank, and the tag. */
static bool address(Request *r, PyObject *const *args)
{
    message_header *header = &r->request.message.header;
    header->dtype = PICKLED;
    header->tag = LIST_TAG;
    return take_peer(r, args) &&
           (args[2] == Py_Ellipsis || take_tag(&(call){.request = r}, args[2]));
}

/* The request keeps a view of each part, and the array of their places. */
static bool take_parts(Request *r, PyObject *parts)
{
    message *m = &r->request.message;
    if (!(r->views = PySequence_List(parts)))
        return false;
    Py_ssize_t count = PyList_GET_SIZE(r->views);
    piece *places = r->parts = PyMem_Calloc(count, sizeof *places);
    for (Py_ssize_t i = 0; places && i < count; i++) {
        PyObject *view = PyMemoryView_GetContiguous(PyList_GET_ITEM(r->views, i), PyBUF_READ, 'C');
        if (!view || PyList_SetItem(r->views, i, view) < 0)
            return false;
        places[i] = (piece){PyMemoryView_GET_BUFFER(view)->buf, PyMemoryView_GET_BUFFER(view)->len};
        m->header.bytes += places[i].bytes;
    }
    m->parts = places;
    return places || PyErr_NoMemory();
}

static bool take_whole(Request *r, PyObject *bytes)
{
    r->arguments[0] = Py_NewRef(bytes);
    r->request.message.data = PyBytes_AS_STRING(bytes);
    r->request.message.header.bytes = PyBytes_GET_SIZE(bytes);
    return true;
}

/* Python, which moves a SOCKET payload, needs that in one piece. */
static bool take_bytes(Request *r, PyObject *payload)
{
    if (PyBytes_CheckExact(payload))
        return take_whole(r, payload);
    if (!r->engine->spans_hosts && !r->engine->core.tuning.socket_below)
        return take_parts(r, payload);
    PyObject *nothing = PyBytes_FromString("");
    PyObject *joined = nothing ? PyObject_CallMethod(nothing, "join", "(O)", payload) : NULL;
    bool taken = joined && take_whole(r, joined);
    Py_XDECREF(nothing);
    Py_XDECREF(joined);
    return taken;
}

PyObject *call_send_object(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r =
        takes_arguments("send_object", given, 4, 4) ? new_message(self, SEND, false) : NULL;
    bool sent = r && address(r, args + 1) && take_bytes(r, args[0]) && completed(r);
    Py_XDECREF(r);
    return sent ? Py_NewRef(Py_None) : NULL;
}

PyObject *call_isend_object(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r =
        takes_arguments("isend_object", given, 4, 4) ? new_message(self, SEND, true) : NULL;
    if (r && !(address(r, args + 1) && take_bytes(r, args[0])))
        Py_CLEAR(r);
    return started(r);
}

PyObject *call_irecv_object(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r =
        takes_arguments("irecv_object", given, 3, 3) ? new_message(self, RECEIVE, true) : NULL;
    if (r && !(r->request.message.any_size = address(r, args)))
        Py_CLEAR(r);
    return started(r);
}

PyObject *sender_and_payload(Request *r)
{
    const message *m = &r->request.message;
    if (m->peer == PROC_NULL)
        return Py_BuildValue("iO", PROC_NULL, Py_None);
    piece payload = {m->data, m->received.bytes};
    PyObject *value = is_plain_string(payload) ? plain_decode(payload) : request_view(r, payload);
    PyObject *sender = PyTuple_GET_ITEM(r->engine->global_ranks_tuple, m->peer);
    PyObject *pair = value ? PyTuple_Pack(2, sender, value) : NULL;
    Py_XDECREF(value);
    return pair;
}

PyObject *call_recv_object(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r =
        takes_arguments("recv_object", given, 4, 4) ? new_message(self, RECEIVE, false) : NULL;
    if (!r)
        return NULL;
    r->request.message.any_size = true;
    bool received = PyList_Append(args[3], (PyObject *)r) == 0 && address(r, args) && completed(r);
    PyObject *result = received ? sender_and_payload(r) : NULL;
    Py_DECREF(r);
    return result;
}

PyObject *call_put_back(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = takes_arguments("put_back", given, 1, 1) ? own_message(self, args[0]) : NULL;
    if (!r)
        return NULL;
    bool is_taken = state_of(&r->request) == DONE && r->request.outcome == SUCCEEDED;
    if (is_taken && r->request.message.any_size && r->request.message.matched && !self->closed &&
        !self->forked)
        engine_put_back(&self->core, &r->request);
    Py_RETURN_NONE;
}

/* ---- Looking for a message ---- */

PyObject *call_probe(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    Request *r = takes_arguments("probe", given, 4, 4) ? new_message(self, RECEIVE, false) : NULL;
    if (!r)
        return NULL;
    message *m = &r->request.message;
    m->is_probe = true;
    PyObject *name = PyUnicode_InternFromString("probe");
    if (name)
        Py_SETREF(r->operation, name);
    if (args[3] != Py_None)
        r->deadline_ns = clock_ns() + nanoseconds(PyFloat_AsDouble(args[3]));
    PyObject *result = NULL;
    if (!PyErr_Occurred() && address(r, args)) {
        if (completed(r))
            result = Py_BuildValue("NLKKI", sender_of(r), (long long)m->received.tag,
                                   (unsigned long long)m->received.bytes,
                                   (unsigned long long)m->received.dtype, m->received.item_bytes);
        else if (!PyErr_Occurred()) /* its time ran out */
            result = Py_NewRef(Py_None);
    }
    Py_DECREF(r);
    return result;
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

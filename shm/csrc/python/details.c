/* What hooks may know about a request. These are functions, so that a Work has no such attributes.
 */
#include "python/objects.h"

static Request *as_request(PyObject *object)
{
    if (PyObject_TypeCheck(object, &request_type))
        return (Request *)object;
    return (Request *)PyErr_Format(PyExc_TypeError, "expected a Request");
}

static PyObject *or_none(PyObject *object) { return object ? object : Py_None; }

static PyObject *rank_or_none(int rank)
{
    return rank < 0 ? Py_NewRef(Py_None) : PyLong_FromLong(rank);
}

static PyObject *seconds_or_none(bool known, int64_t ns)
{
    return known ? PyFloat_FromDouble(ns * 1e-9) : Py_NewRef(Py_None);
}

static PyObject *waits_of(const Request *r)
{
    PyObject *waits = PyTuple_New(r->request.waited_ns ? r->engine->size : 0);
    for (Py_ssize_t i = 0; waits && i < PyTuple_GET_SIZE(waits); i++) {
        PyObject *seconds = PyFloat_FromDouble(r->request.waited_ns[i] * 1e-9);
        PyTuple_SET_ITEM(waits, i, seconds);
        if (!seconds)
            Py_CLEAR(waits);
    }
    return waits;
}

static PyObject *collective_details(Request *r)
{
    const request *q = &r->request;
    const plan *p = &q->plan;
    return Py_BuildValue(
        "{sN sO sK sN s(OO) sN sN si sK sK sn sN sN sN sn sN sN}", "is_from_callback",
        PyBool_FromLong(p->caveats & FROM_CALLBACK), "operation", r->operation, "number",
        (unsigned long long)q->number, "is_step", PyBool_FromLong(q->is_step), "arguments",
        or_none(r->arguments[0]), or_none(p->of_strings ? NULL : r->arguments[1]), "op",
        rank_or_none(r->op), "root", rank_or_none(r->root), "element", r->element, "signature",
        (unsigned long long)p->signature, "balance", (unsigned long long)p->balance, "largest",
        (Py_ssize_t)p->largest, "timeout", seconds_or_none(r->deadline_ns, r->timeout_ns),
        "deadline", seconds_or_none(r->deadline_ns, r->deadline_ns), "transport",
        rank_or_none(q->has_stats ? (int)q->transport : -1), "size", (Py_ssize_t)q->bytes, "waits",
        waits_of(r), "scan_sources", rank_or_none(p->is_scan ? p->scan_sources : -1));
}

static PyObject *message_details(Request *r)
{
    const message *m = &r->request.message;
    const message_header *h = m->matched ? &m->received : &m->header;
    return Py_BuildValue("{sO sN sL sO sK sK sI sI sN si}", "operation", r->operation, "peer",
                         m->peer == PROC_NULL ? PyLong_FromLong(PROC_NULL) : rank_or_none(m->peer),
                         "tag", (long long)h->tag, "array", or_none(r->arguments[0]), "size",
                         (unsigned long long)h->bytes, "dtype", (unsigned long long)h->dtype,
                         "item_size", h->item_bytes, "serial", (unsigned)h->serial, "awaits_socket",
                         PyBool_FromLong(m->matched && h->lane == SOCKET), "direct_method",
                         h->lane == DIRECT ? (int)m->method : 0);
}

static PyObject *details_of(Request *r)
{
    const request *q = &r->request;
    PyObject *own = q->kind == COLLECTIVE ? collective_details(r) : message_details(r);
    return Py_BuildValue("NN{sO sN sN sN sL sL}", PyBool_FromLong(q->kind == COLLECTIVE), own,
                         "hooks", r->engine->owner, "has_begun", PyBool_FromLong(q->started),
                         "is_done", PyBool_FromLong(state_of(q) == DONE), "is_suspended",
                         PyBool_FromLong(state_of(q) == SUSPENDED), "started_ns",
                         (long long)q->started_ns, "finished_ns", (long long)q->finished_ns);
}

PyObject *core_details(PyObject *Py_UNUSED(module), PyObject *object)
{
    Request *r = as_request(object);
    return r ? LOCKED(r->engine, details_of(r)) : NULL;
}

static piece sent_to(const Request *r, int rank)
{
    const plan *p = &r->request.plan;
    return is_listening(p, rank) ? p->sends[p->routed ? rank : r->engine->rank] : (piece){NULL, 0};
}

static piece received_from(const Request *r, int rank) { return r->request.plan.receives[rank]; }

static PyObject *views_of(Request *r, piece (*piece_for)(const Request *, int))
{
    PyObject *views = PyList_New(r->engine->size);
    for (int i = 0; views && i < r->engine->size; i++) {
        PyObject *view = request_view(r, piece_for(r, i));
        PyList_SET_ITEM(views, i, view);
        if (!view)
            Py_CLEAR(views);
    }
    return views;
}

static PyObject *pieces_of(Request *r)
{
    r->has_been_viewed = true;
    if (r->request.kind == COLLECTIVE)
        return Py_BuildValue("NN", views_of(r, sent_to), views_of(r, received_from));
    const message *m = &r->request.message;
    return Py_BuildValue("[N][]", request_view(r, (piece){m->data, m->header.bytes}));
}

PyObject *core_pieces(PyObject *Py_UNUSED(module), PyObject *object)
{
    Request *r = as_request(object);
    return r ? LOCKED(r->engine, pieces_of(r)) : NULL;
}

/* The methods of Engine that start a collective. */
#include "python/planners.h"

#define NUMBER(name, arguments) name##_number,
enum { COLLECTIVES(NUMBER) };

static bool take_timeout(Request *r, PyObject *seconds)
{
    if (seconds == Py_None)
        return true;
    r->timeout_ns = nanoseconds(PyFloat_AsDouble(seconds));
    r->deadline_ns = clock_ns() + r->timeout_ns;
    return !PyErr_Occurred();
}

/* `options` are `async_op` and, if there are two, the timeout. */
static Request *new_collective(Engine *self, PyObject *operation, PyObject *const *options,
                               Py_ssize_t count)
{
    int asynchronous = options[0] != Py_False ? PyObject_IsTrue(options[0]) : 0;
    Request *r = asynchronous < 0 ? NULL : request_new(self, COLLECTIVE, operation, asynchronous);
    if (r && count == 2 && !take_timeout(r, options[1]))
        Py_CLEAR(r);
    return r;
}

/* Returns the request if it is asynchronous, and otherwise a task's result or None. */
static PyObject *run_and_return(Request *r)
{
    bool asynchronous = r->request.background;
    PyObject *result = NULL;
    if (run(r) && (asynchronous || request_check(r)))
        result = asynchronous ? Py_NewRef(r) : Py_NewRef(r->result ? r->result : Py_None);
    Py_DECREF(r);
    return result;
}

/* ---- On arrays ---- */

/* A rank's own piece may already be in place. Any other overlap would overwrite unsent bytes. */
static bool would_be_overwritten(const plan *p, const Engine *e, int to)
{
    piece sent = p->sends[to];
    for (int from = 0; sent.bytes && from < e->size; from++) {
        piece target = p->receives[from];
        bool in_place = to == e->rank && from == e->rank && sent.data == target.data;
        if (!in_place && overlap(sent, target))
            return true;
    }
    return false;
}

static bool protect_inputs(Request *r)
{
    plan *p = &r->request.plan;
    for (int to = 0; to < r->engine->size; to++) {
        if (!would_be_overwritten(p, r->engine, to))
            continue;
        array_layout bytes = {.data = p->sends[to].data, .item_bytes = p->sends[to].bytes};
        if (!(p->sends[to].data = staging_add(&r->request.staged, &bytes, READ)))
            return PyErr_NoMemory();
    }
    return true;
}

typedef struct {
    const char *name;
    int number, arguments;
    bool (*planner)(call *, PyObject *const *);
    PyObject *operation;
} collective;

static inline PyObject *start(Engine *self, collective *kind, PyObject *const *args,
                              Py_ssize_t given)
{
    if (!takes_arguments(kind->name, given, kind->arguments + 1, kind->arguments + 2) ||
        (!kind->operation && !(kind->operation = PyUnicode_InternFromString(kind->name))))
        return NULL;
    Request *r =
        new_collective(self, kind->operation, args + kind->arguments, given - kind->arguments);
    if (!r)
        return NULL;
    plan *p = &r->request.plan;
    call c = {.request = r};
    p->signature = mix(0, kind->number);
    if (!kind->planner(&c, args) || !protect_inputs(r)) {
        Py_DECREF(r);
        return NULL;
    }
    p->signature = mix(p->signature, c.reducing ? c.element : c.dtype);
    p->largest = plan_largest_sent(p, self->rank, self->size);
    r->element = c.element;
    return run_and_return(r);
}

#define DEFINE(name, arguments)                                                                    \
    PyObject *call_##name(Engine *self, PyObject *const *args, Py_ssize_t given)                   \
    {                                                                                              \
        static collective kind = {#name, name##_number, arguments, plan_##name, NULL};             \
        return start(self, &kind, args, given);                                                    \
    }
COLLECTIVES(DEFINE)

/* ---- On short byte strings of any length, in one round ---- */

/* Python's own hash of a string differs between processes. */
static uint64_t hash_text(const char *text, size_t length)
{
    uint64_t hash = length, word;
    for (; length >= sizeof word; text += sizeof word, length -= sizeof word) {
        memcpy(&word, text, sizeof word);
        hash = mix(hash, word);
    }
    while (length--)
        hash = mix(hash, (unsigned char)*text++);
    return hash;
}

static Request *new_strings(Engine *self, PyObject *operation, PyObject *string)
{
    size_t most = self->core.control.mailbox_bytes;
    if (!PyBytes_Check(string) || (size_t)PyBytes_GET_SIZE(string) > most)
        return (Request *)PyErr_Format(PyExc_ValueError, "expected at most %zu bytes", most);
    Request *r = request_new(self, COLLECTIVE, operation, false);
    if (r) {
        plan *p = &r->request.plan;
        r->arguments[1] = Py_NewRef(string);
        p->of_strings = true;
        p->sends[self->rank] = (piece){PyBytes_AS_STRING(string), PyBytes_GET_SIZE(string)};
    }
    return r;
}

static PyObject *gather_strings(Request *r)
{
    PyObject *result = NULL;
    if (run(r) && request_check(r))
        result = r->result ? Py_NewRef(r->result) : request_strings(r);
    Py_DECREF(r);
    return result;
}

/* `then` is the task that follows if any rank has more to send. */
static Request *new_checked_strings(Engine *self, PyObject *name, PyObject *string, PyObject *then)
{
    Py_ssize_t length;
    const char *operation = PyUnicode_AsUTF8AndSize(name, &length);
    Request *r = operation ? new_strings(self, name, string) : NULL;
    if (r) {
        r->request.plan.signature = hash_text(operation, length);
        r->task = Py_NewRef(then);
    }
    return r;
}

PyObject *call_all_gather_bytes(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("all_gather_bytes", given, 4, 4))
        return NULL;
    Request *r = new_checked_strings(self, args[0], args[1], args[3]);
    if (!r)
        return NULL;
    r->request.plan.continues = args[2] == Py_True;
    return gather_strings(r);
}

static piece string_of(const Request *r, int rank)
{
    const plan *p = &r->request.plan;
    return rank == r->engine->rank ? p->sends[rank] : p->receives[rank];
}

/* The values of the ranks from `first` up to `end` as a tuple, or all the strings as a list. */
static PyObject *values_or_strings(Request *r, int first, int end)
{
    for (int rank = first; rank < end; rank++)
        if (!is_plain_string(string_of(r, rank)))
            return request_strings(r);
    PyObject *values = PyTuple_New(end - first);
    for (int rank = first; values && rank < end; rank++) {
        PyObject *value = plain_decode(string_of(r, rank));
        PyTuple_SET_ITEM(values, rank - first, value);
        if (!value)
            Py_CLEAR(values);
    }
    return values;
}

PyObject *call_all_gather_plain(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("all_gather_plain", given, 4, 4))
        return NULL;
    long root = exact_int(args[2]);
    bool everyone = root < 0 || root >= self->size;
    PyObject *string = everyone || root == self->rank
                           ? plain_encode(args[1], self->core.control.mailbox_bytes)
                           : PyBytes_FromStringAndSize("N", 1);
    if (!string)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Request *r = new_checked_strings(self, args[0], string, args[3]);
    Py_DECREF(string);
    PyObject *result = NULL;
    if (r && run(r) && request_check(r))
        result = r->result  ? Py_NewRef(r->result)
                 : everyone ? values_or_strings(r, 0, self->size)
                            : values_or_strings(r, root, root + 1);
    Py_XDECREF(r);
    return result;
}

PyObject *call_swap(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("swap", given, 1, 1))
        return NULL;
    Request *frame = current_frame(self);
    if (!frame || state_of(&frame->request) != CLAIMED)
        return PyErr_Format(PyExc_RuntimeError, "swap() is for hooks, inside a collective");
    Request *r = new_strings(self, frame->operation, args[0]);
    if (!r)
        return NULL;
    r->request.is_step = true;
    return gather_strings(r);
}

/* ---- A Python function that makes several collectives, with no others between them ---- */

PyObject *call_run_task(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("run_task", given, 3, 4))
        return NULL;
    Request *r = new_collective(self, args[0], args + 2, given - 2);
    if (!r)
        return NULL;
    r->task = Py_NewRef(args[1]);
    r->request.external = r->request.is_step = true;
    return run_and_return(r);
}

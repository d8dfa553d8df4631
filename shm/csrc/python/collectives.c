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

/* The receives do not overlap each other, and are sorted by address. */
static bool overlaps_any(piece sent, const piece *receives, int count)
{
    int low = 0, high = count; /* to find the first that ends after `sent` starts */
    while (low < high) {
        int middle = (low + high) / 2;
        if (receives[middle].data + receives[middle].bytes <= sent.data)
            low = middle + 1;
        else
            high = middle;
    }
    return low < count && overlap(sent, receives[low]);
}

/* A rank's own piece may already be in place. Any other overlap would overwrite unsent bytes. */
static bool protect_inputs(Request *r)
{
    plan *p = &r->request.plan;
    int rank = r->engine->rank, size = r->engine->size;
    piece receives[size], own = p->receives[rank];
    int count = sort_pieces(receives, p->receives, size);
    for (int to = 0; to < size; to++) {
        piece sent = p->sends[to];
        bool in_place = to == rank && sent.data == own.data && sent.bytes <= own.bytes;
        if (!sent.bytes ||
            (!p->scaled_pieces && (in_place || !overlaps_any(sent, receives, count))))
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
    PyObject *_Atomic operation;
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
    p->signature = mix(p->signature, c.reducing && c.element < DATETIME ? c.element : c.dtype);
    p->caveats = c.writes_shared && self->size > 1 ? WRITES_SHARED : 0;
    plan_measure(p, self->size);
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
        plan_measure(p, self->size);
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

/* The fields of a `Route`; see zmqdist/process_group/object_exchange.py. */
enum { OPERATION, SENDER, RECEIVES, IS_DIVIDED, REST, ROUTE_FIELDS };

static PyObject *value_from(Request *r, int rank, bool is_divided)
{
    PyObject *value = plain_decode(string_of(r, rank));
    if (value && is_divided)
        Py_SETREF(value, PySequence_GetItem(value, r->engine->rank));
    return value;
}

/* The values of the ranks from `first` up to `end` as a tuple, or all the strings as a list. */
static PyObject *values_or_strings(Request *r, int first, int end, bool is_divided)
{
    for (int rank = first; rank < end; rank++)
        if (!is_plain_string(string_of(r, rank)))
            return request_strings(r);
    PyObject *values = PyTuple_New(end - first);
    for (int rank = first; values && rank < end; rank++) {
        PyObject *value = value_from(r, rank, is_divided);
        PyTuple_SET_ITEM(values, rank - first, value);
        if (!value)
            Py_CLEAR(values);
    }
    return values;
}

PyObject *call_exchange_plain(Engine *self, PyObject *const *args, Py_ssize_t given)
{
    if (!takes_arguments("exchange_plain", given, 2, 2))
        return NULL;
    if (!PyTuple_Check(args[0]) || PyTuple_GET_SIZE(args[0]) < ROUTE_FIELDS)
        return PyErr_Format(PyExc_TypeError, "expected a route");
    PyObject *const *route = &PyTuple_GET_ITEM(args[0], 0);
    long sender = exact_int(route[SENDER]);
    bool from_all = sender < 0 || sender >= self->size;
    PyObject *string = from_all || sender == self->rank
                           ? plain_encode(args[1], self->core.control.mailbox_bytes)
                           : PyBytes_FromStringAndSize(NULL, 0);
    if (!string)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Request *r = new_checked_strings(self, route[OPERATION], string, route[REST]);
    Py_DECREF(string);
    int first = from_all ? 0 : sender, end = from_all ? self->size : sender + 1;
    PyObject *result = NULL;
    if (r && run(r) && request_check(r))
        result = r->result ? Py_NewRef(r->result)
                           : values_or_strings(r, first, route[RECEIVES] == Py_True ? end : first,
                                               route[IS_DIVIDED] == Py_True);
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
    r->request.is_delegated = r->request.is_step = true;
    return run_and_return(r);
}

#include "call.h"

/* ---- Taking arguments ---- */

static void sign(call *c, uint64_t value) { c->plan.signature = mix(c->plan.signature, value); }

static PyArrayObject *take_array(call *c, PyObject *object, access_mode mode)
{
    PyArrayObject *array = plain_array(object, mode);
    if (!array)
        return NULL;
    c->held[c->held_count++] = Py_NewRef(object);
    if (c->sample && PyArray_DESCR(array) == PyArray_DESCR(c->sample))
        return array;

    dtype_code code;
    if (!dtype_code_of(array, &code) || (c->sample && code.hash != c->dtype.hash))
        return NULL;
    c->sample = array;
    c->dtype = code;
    return array;
}

/* A list of one array for each rank. */
static bool take_list(call *c, PyObject *list, access_mode mode, PyArrayObject **arrays,
                      piece *pieces)
{
    for (int i = 0; i < c->size; i++) {
        if (!PyList_CheckExact(list) || PyList_GET_SIZE(list) != c->size)
            return false;
        if (!(arrays[i] = take_array(c, PyList_GET_ITEM(list, i), mode)))
            return false;
        pieces[i] = piece_of(arrays[i]);
    }
    return true;
}

/* One array that holds a piece of `bytes` for each rank. */
static bool split(const call *c, PyArrayObject *array, size_t bytes, piece *pieces)
{
    piece whole = piece_of(array);
    if (whole.bytes != bytes * c->size)
        return false;
    for (int i = 0; i < c->size; i++)
        pieces[i] = (piece){whole.data + i * bytes, bytes};
    return true;
}

static int take_root(call *c, PyObject *name)
{
    int root = rank_named(name, c->names, c->size);
    sign(c, root);
    return root;
}

static bool take_op(call *c, PyObject *object)
{
    int overflow;
    bool is_number = PyLong_Check(object) && !PyBool_Check(object);
    long op = is_number ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
    sign(c, op);
    c->op = op;
    c->plan.reducing = true;
    return op >= 0 && op < OPS && reducer_find(&c->plan.reducer, c->dtype.element, op);
}

/* For pieces that only their two ends know: what one adds, the other must take away. */
static void book_sent(call *c, int to, uint64_t shape)
{
    c->plan.balance += mix(mix(mix(shape, 0), c->rank), to);
}

static void book_expected(call *c, int from, uint64_t shape)
{
    c->plan.balance -= mix(mix(mix(shape, 0), from), c->rank);
}

/* The array that a rank passes beside a list must fit its own entry there. */
static bool fits_list(call *c, PyArrayObject *own, PyArrayObject **list)
{
    for (int i = 0; i < c->size; i++)
        sign(c, shape_hash(list[i]));
    if (shape_hash(own) != shape_hash(list[c->rank]))
        sign(c, shape_hash(own));
    return piece_of(own).bytes == piece_of(list[c->rank]).bytes;
}

/* ---- The collectives; _core.pyi names their arguments ---- */

static bool plan_barrier(call *Py_UNUSED(c), PyObject *const *Py_UNUSED(args)) { return true; }

static bool plan_broadcast(call *c, PyObject *const *args)
{
    int root = take_root(c, args[1]);
    PyArrayObject *array = take_array(c, args[0], root == c->rank ? READ : WRITE);
    if (root < 0 || !array)
        return false;
    sign(c, shape_hash(array));
    c->plan.one_way = true;
    (root == c->rank ? c->plan.sends : c->plan.receives)[root] = piece_of(array);
    return true;
}

static bool plan_all_reduce(call *c, PyObject *const *args)
{
    bool listening = c->plan.audience == EVERYONE || c->plan.audience == c->rank;
    PyArrayObject *array = take_array(c, args[0], listening ? WRITE : READ);
    if (!array)
        return false;
    sign(c, shape_hash(array));
    c->plan.sends[c->rank] = piece_of(array);
    if (listening)
        c->plan.receives[c->rank] = c->plan.sends[c->rank];
    return take_op(c, args[1]);
}

static bool plan_reduce(call *c, PyObject *const *args)
{
    c->plan.audience = take_root(c, args[2]);
    return c->plan.audience >= 0 && plan_all_reduce(c, args);
}

static bool plan_all_gather(call *c, PyObject *const *args)
{
    PyArrayObject *outputs[MAX_RANKS], *input = take_array(c, args[1], READ);
    if (!input || !take_list(c, args[0], WRITE, outputs, c->plan.receives))
        return false;
    c->plan.sends[c->rank] = piece_of(input);
    return fits_list(c, input, outputs);
}

static bool plan_all_gather_single(call *c, PyObject *const *args)
{
    PyArrayObject *output = take_array(c, args[0], WRITE), *input = take_array(c, args[1], READ);
    if (!output || !input)
        return false;
    sign(c, shape_hash(input));
    c->plan.sends[c->rank] = piece_of(input);
    return split(c, output, c->plan.sends[c->rank].bytes, c->plan.receives);
}

static bool plan_gather(call *c, PyObject *const *args)
{
    int root = c->plan.audience = take_root(c, args[2]);
    PyArrayObject *outputs[MAX_RANKS], *input = take_array(c, args[1], READ);
    if (root < 0 || !input)
        return false;
    c->plan.sends[c->rank] = piece_of(input);
    book_sent(c, root, piece_hash(input, 1));
    if (root != c->rank)
        return args[0] == Py_None;

    if (!take_list(c, args[0], WRITE, outputs, c->plan.receives))
        return false;
    for (int i = 0; i < c->size; i++)
        book_expected(c, i, piece_hash(outputs[i], 1));
    return true;
}

static bool plan_scatter(call *c, PyObject *const *args)
{
    int root = take_root(c, args[2]);
    PyArrayObject *inputs[MAX_RANKS], *output = take_array(c, args[0], WRITE);
    if (root < 0 || !output)
        return false;
    c->plan.routed = true;
    c->plan.receives[root] = piece_of(output);
    book_expected(c, root, piece_hash(output, 1));
    if (root != c->rank)
        return args[1] == Py_None;

    if (!take_list(c, args[1], READ, inputs, c->plan.sends))
        return false;
    for (int i = 0; i < c->size; i++)
        book_sent(c, i, piece_hash(inputs[i], 1));
    return true;
}

static bool plan_reduce_scatter(call *c, PyObject *const *args)
{
    PyArrayObject *inputs[MAX_RANKS], *output = take_array(c, args[0], WRITE);
    if (!output || !take_list(c, args[1], READ, inputs, c->plan.sends))
        return false;
    c->plan.routed = true;
    c->plan.receives[c->rank] = piece_of(output);
    return fits_list(c, output, inputs) && take_op(c, args[2]);
}

static bool plan_reduce_scatter_single(call *c, PyObject *const *args)
{
    PyArrayObject *output = take_array(c, args[0], WRITE), *input = take_array(c, args[1], READ);
    if (!output || !input)
        return false;
    sign(c, shape_hash(input));
    c->plan.routed = true;
    c->plan.receives[c->rank] = piece_of(output);
    return split(c, input, c->plan.receives[c->rank].bytes, c->plan.sends) && take_op(c, args[2]);
}

static bool plan_all_to_all(call *c, PyObject *const *args)
{
    PyArrayObject *outputs[MAX_RANKS], *inputs[MAX_RANKS];
    if (!take_list(c, args[0], WRITE, outputs, c->plan.receives) ||
        !take_list(c, args[1], READ, inputs, c->plan.sends))
        return false;
    c->plan.routed = true;
    for (int i = 0; i < c->size; i++) {
        book_sent(c, i, piece_hash(inputs[i], 1));
        book_expected(c, i, piece_hash(outputs[i], 1));
    }
    return true;
}

/* Equal runs of rows. Uneven ones come as two lists of views, and the two forms match. */
static bool plan_all_to_all_single(call *c, PyObject *const *args)
{
    if (PyList_CheckExact(args[0]))
        return plan_all_to_all(c, args);
    PyArrayObject *output = take_array(c, args[0], WRITE), *input = take_array(c, args[1], READ);
    if (!output || !input || shape_hash(input) != shape_hash(output) || PyArray_NDIM(input) == 0 ||
        PyArray_DIM(input, 0) % c->size)
        return false;
    c->plan.routed = true;
    uint64_t shape = piece_hash(input, c->size);
    for (int i = 0; i < c->size; i++) {
        book_sent(c, i, shape);
        book_expected(c, i, shape);
    }
    size_t bytes = piece_of(input).bytes / c->size;
    return split(c, input, bytes, c->plan.sends) && split(c, output, bytes, c->plan.receives);
}

#define NUMBER(name, arguments) name##_number,
enum { COLLECTIVES(NUMBER) };

#define DEFINE(name, arguments)                                                                    \
    const collective name##_collective = {#name, name##_number, arguments, plan_##name};
COLLECTIVES(DEFINE)

/* ---- Inputs that overlap outputs ---- */

/* A rank's own piece may already be in place. Any other overlap would overwrite unsent bytes. */
static bool would_be_overwritten(const call *c, int to)
{
    piece sent = c->plan.sends[to];
    for (int from = 0; sent.bytes && from < c->size; from++) {
        piece target = c->plan.receives[from];
        bool in_place = to == c->rank && from == c->rank && sent.data == target.data;
        if (!in_place && overlap(sent, target))
            return true;
    }
    return false;
}

static bool protect_inputs(call *c)
{
    for (int to = 0; to < c->size; to++) {
        if (!would_be_overwritten(c, to))
            continue;
        piece *sent = &c->plan.sends[to];
        PyObject *saved = PyByteArray_FromStringAndSize(sent->data, sent->bytes);
        if (!saved)
            return false;
        c->held[c->held_count++] = saved;
        sent->data = PyByteArray_AS_STRING(saved);
    }
    return true;
}

bool call_plan(call *c, const collective *kind, PyObject *const *args, const board *b,
               const long *names)
{
    /* Field by field, because clearing the arrays for 64 ranks would double a small call. */
    c->rank = b->rank;
    c->size = b->size;
    c->names = names;
    c->op = -1;
    c->sample = NULL;
    c->dtype = (dtype_code){OPAQUE, 0};
    c->held_count = 0;
    c->plan.signature = mix(0, kind->number);
    c->plan.balance = 0;
    c->plan.routed = c->plan.one_way = c->plan.reducing = false;
    c->plan.audience = EVERYONE;
    for (int i = 0; i < c->size; i++)
        c->plan.sends[i] = c->plan.receives[i] = (piece){NULL, 0};

    if (!kind->planner(c, args))
        return false;
    sign(c, c->dtype.hash);
    return protect_inputs(c);
}

void call_release(call *c)
{
    while (c->held_count)
        Py_DECREF(c->held[--c->held_count]);
}

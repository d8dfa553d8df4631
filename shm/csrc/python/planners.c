#include "python/planners.h"

#define NAMED(name) ((label){name, -1})

static plan *plan_of(const call *c) { return &c->request->request.plan; }
static int own_rank(const call *c) { return c->request->engine->rank; }
static int group_size(const call *c) { return c->request->engine->size; }

/* ---- What the ranks compare ---- */

static void add_to_signature(call *c, uint64_t value)
{
    plan_of(c)->signature = mix(plan_of(c)->signature, value);
}

static uint64_t piece_term(uint64_t from, uint64_t to, uint64_t shape)
{
    return mix(shape, from << 32 | to);
}

/* Only a piece's two ends know its shape. The sender adds a hash of it to the balance, and the
 * receiver subtracts one, so the ranks' balances sum to zero only if all the ends agree. */
static void balance_sent(call *c, int to, uint64_t shape)
{
    plan_of(c)->balance += piece_term(own_rank(c), to, shape);
}

static void balance_expected(call *c, int from, uint64_t shape)
{
    plan_of(c)->balance -= piece_term(from, own_rank(c), shape);
}

static uint64_t piece_hash(const array *a) { return rows_hash(a, a->rows); }

/* ---- Arguments ---- */

/* The first argument is the one that `Work.result` returns. */
enum { RESULT, OTHER };

static bool take(call *c, int place, PyObject *object, const char *name, access_mode mode, array *a)
{
    c->request->arguments[place] = Py_NewRef(object);
    return take_array(c, object, NAMED(name), mode, a);
}

static bool take_each(call *c, PyObject *values, const char *name, access_mode mode, array *arrays)
{
    PyObject **kept = &c->request->arguments[mode & WRITE ? RESULT : OTHER];
    if (!take_list(c, values, name, mode, kept, arrays))
        return false;
    piece *pieces = mode & WRITE ? plan_of(c)->receives : plan_of(c)->sends;
    for (int i = 0; i < group_size(c); i++)
        pieces[i] = arrays[i].piece;
    return true;
}

static int take_root(call *c, const char *name, PyObject *const *pair)
{
    int root = c->request->root = take_rank(c->request->engine, name, pair[0], pair[1]);
    add_to_signature(c, root);
    return root;
}

/* For the calls whose root is global rank 0 unless one is given. */
static int take_optional_root(call *c, const char *name, PyObject *const *pair)
{
    if (pair[0] != Py_None || pair[1] != Py_None)
        return take_root(c, name, pair);
    PyObject *zero = PyLong_FromLong(0); /* which is cached, so this cannot fail */
    int root = take_root(c, name, (PyObject *[]){zero, Py_None});
    Py_DECREF(zero);
    return root;
}

static bool is_absent(call *c, PyObject *values, const char *name)
{
    const long *ranks = c->request->engine->global_ranks;
    return values == Py_None || succeeded(ASK(c, check_absent, "(sOll)", name, values,
                                              ranks[c->request->root], ranks[own_rank(c)]));
}

static bool take_op(call *c, PyObject *object)
{
    int overflow;
    bool is_number = PyLong_Check(object) && !PyBool_Check(object);
    long op = is_number ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
    if (op < 0 || op >= PREMUL_SUM) {
        PyObject *answer = ASK(c, reduce_op, "(O)", object);
        bool is_known = answer && PyArg_ParseTuple(answer, "ld", &op, &plan_of(c)->factor);
        Py_XDECREF(answer);
        if (!is_known)
            return false;
        plan_of(c)->scaled_pieces = op == PREMUL_SUM ? group_size(c) : 0;
    }
    if (op < 0 || op >= OPS || !reducer_find(&plan_of(c)->reducer, c->element, op))
        return REFUSE(c, refuse_op, "(lO)", op, c->sample);
    add_to_signature(c, c->request->op = op);
    return plan_of(c)->reducing = true;
}

/* One array that holds a piece like `part` for each rank. */
static bool split_evenly(call *c, const array *whole, const array *part, piece *pieces)
{
    for (int i = 0; i < group_size(c); i++)
        pieces[i] = (piece){whole->piece.data + i * part->piece.bytes, part->piece.bytes};
    return whole->items == part->items * group_size(c);
}

/* The array that a rank passes beside a list must fit its own entry there. */
static bool fits_list(call *c, const array *own, const array *list)
{
    for (int i = 0; i < group_size(c); i++)
        add_to_signature(c, list[i].shape);
    if (own->shape != list[own_rank(c)].shape)
        add_to_signature(c, own->shape);
    return own->items == list[own_rank(c)].items;
}

/* Autograd refuses to use a saved tensor that has changed. Call this only in the collectives in
 * which gloo marks its outputs as changed. Programs such as DDP rely on the others not doing so. */
static bool tell_autograd(call *c)
{
    PyObject *result = c->request->arguments[RESULT];
    if (!c->request->has_tensors)
        return true;
    PyObject *outputs = PyTuple_Check(result) ? Py_NewRef(result) : PyTuple_Pack(1, result);
    bool told = outputs && mark_changed(outputs);
    Py_XDECREF(outputs);
    return told;
}

/* ---- The collectives ---- */

bool plan_barrier(call *Py_UNUSED(c), PyObject *const *Py_UNUSED(args)) { return true; }

bool plan_broadcast(call *c, PyObject *const *args)
{
    plan *p = plan_of(c);
    array a;
    int root = take_root(c, "src", args + 1);
    if (root < 0 || !take(c, RESULT, args[0], "tensor", root == own_rank(c) ? READ : WRITE, &a))
        return false;
    add_to_signature(c, a.shape);
    (root == own_rank(c) ? p->sends : p->receives)[root] = a.piece;
    return p->one_way = true;
}

bool plan_all_reduce(call *c, PyObject *const *args)
{
    plan *p = plan_of(c);
    array a;
    bool listening = is_listening(p, own_rank(c));
    c->reducing = true;
    if (!take(c, RESULT, args[0], "tensor", listening ? READ_WRITE : READ, &a))
        return false;
    add_to_signature(c, a.shape);
    p->sends[own_rank(c)] = a.piece;
    if (listening)
        p->receives[own_rank(c)] = a.piece;
    return take_op(c, args[1]);
}

bool plan_reduce(call *c, PyObject *const *args)
{
    return (plan_of(c)->audience = take_root(c, "dst", args + 2)) >= 0 && plan_all_reduce(c, args);
}

/* Asking Python takes longer than a small call does, so its answers are kept. */
static bool take_identity(call *c)
{
    static PyObject *_Atomic known[ELEMENTS][OPS];
    PyObject *identity = known[c->element][c->request->op];
    if (!identity && !(identity = ASK(c, identity, "(ii)", c->request->op, c->element)))
        return false;
    known[c->element][c->request->op] = identity;
    if (own_rank(c) == 0)
        plan_of(c)->identity = (piece){PyBytes_AS_STRING(identity), PyBytes_GET_SIZE(identity)};
    return true;
}

bool plan_scan(call *c, PyObject *const *args)
{
    int is_exclusive = PyObject_IsTrue(args[2]);
    add_to_signature(c, is_exclusive);
    plan_of(c)->is_scan = true;
    plan_of(c)->scan_sources = own_rank(c) + !is_exclusive;
    return is_exclusive >= 0 && plan_all_reduce(c, args) && (!is_exclusive || take_identity(c));
}

bool plan_all_gather(call *c, PyObject *const *args)
{
    int rank = own_rank(c);
    array input, outputs[group_size(c)];
    if (!take(c, OTHER, args[1], "tensor", READ, &input) ||
        !take_each(c, args[0], "tensor_list", WRITE, outputs))
        return false;
    if (!fits_list(c, &input, outputs))
        return REFUSE(c, refuse_size, "(NOOi)", PyUnicode_FromFormat("tensor_list[%d]", rank),
                      PyTuple_GET_ITEM(c->request->arguments[RESULT], rank), args[1], 1);
    plan_of(c)->sends[rank] = input.piece;
    return tell_autograd(c);
}

bool plan_all_gather_single(call *c, PyObject *const *args)
{
    array input, output;
    if (!take(c, OTHER, args[1], "input_tensor", READ, &input) ||
        !take(c, RESULT, args[0], "output_tensor", WRITE, &output))
        return false;
    if (!split_evenly(c, &output, &input, plan_of(c)->receives))
        return REFUSE(c, refuse_size, "(sOOi)", "output_tensor", args[0], args[1], group_size(c));
    add_to_signature(c, input.shape);
    plan_of(c)->sends[own_rank(c)] = input.piece;
    return tell_autograd(c);
}

bool plan_gather(call *c, PyObject *const *args)
{
    array input, outputs[group_size(c)];
    int root = plan_of(c)->audience = take_optional_root(c, "dst", args + 2);
    if (root < 0 || !take(c, OTHER, args[1], "tensor", READ, &input))
        return false;
    plan_of(c)->sends[own_rank(c)] = input.piece;
    balance_sent(c, root, piece_hash(&input));
    if (root != own_rank(c))
        return is_absent(c, args[0], "gather_list");

    if (!take_each(c, args[0], "gather_list", WRITE, outputs))
        return false;
    for (int i = 0; i < group_size(c); i++)
        balance_expected(c, i, piece_hash(&outputs[i]));
    return tell_autograd(c);
}

bool plan_scatter(call *c, PyObject *const *args)
{
    array output, inputs[group_size(c)];
    int root = take_optional_root(c, "src", args + 2);
    if (root < 0 || !take(c, RESULT, args[0], "tensor", WRITE, &output))
        return false;
    plan_of(c)->routed = true;
    plan_of(c)->receives[root] = output.piece;
    balance_expected(c, root, piece_hash(&output));
    if (root != own_rank(c))
        return is_absent(c, args[1], "scatter_list");

    if (!take_each(c, args[1], "scatter_list", READ, inputs))
        return false;
    for (int i = 0; i < group_size(c); i++)
        balance_sent(c, i, piece_hash(&inputs[i]));
    return true;
}

bool plan_reduce_scatter(call *c, PyObject *const *args)
{
    array output, inputs[group_size(c)];
    c->reducing = plan_of(c)->routed = true;
    if (!take(c, RESULT, args[0], "output", WRITE, &output) ||
        !take_each(c, args[1], "input_list", READ, inputs))
        return false;
    if (!fits_list(c, &output, inputs))
        return REFUSE(c, refuse_size, "(sOOi)", "output", args[0],
                      PyTuple_GET_ITEM(c->request->arguments[OTHER], own_rank(c)), 1);
    plan_of(c)->receives[own_rank(c)] = output.piece;
    return take_op(c, args[2]) && tell_autograd(c);
}

bool plan_reduce_scatter_single(call *c, PyObject *const *args)
{
    array output, input;
    c->reducing = plan_of(c)->routed = true;
    if (!take(c, RESULT, args[0], "output", WRITE, &output) ||
        !take(c, OTHER, args[1], "input", READ, &input))
        return false;
    if (!split_evenly(c, &input, &output, plan_of(c)->sends))
        return REFUSE(c, refuse_size, "(sOOi)", "input", args[1], args[0], group_size(c));
    add_to_signature(c, input.shape);
    plan_of(c)->receives[own_rank(c)] = output.piece;
    return take_op(c, args[2]) && tell_autograd(c);
}

bool plan_all_to_all(call *c, PyObject *const *args)
{
    array outputs[group_size(c)], inputs[group_size(c)];
    if (!take_each(c, args[0], "output_tensor_list", WRITE, outputs) ||
        !take_each(c, args[1], "input_tensor_list", READ, inputs))
        return false;
    plan_of(c)->routed = true;
    for (int i = 0; i < group_size(c); i++) {
        balance_sent(c, i, piece_hash(&inputs[i]));
        balance_expected(c, i, piece_hash(&outputs[i]));
    }
    return tell_autograd(c);
}

/* ---- all_to_all_single, which splits its arrays into runs of rows ---- */

static bool read_counts(PyObject *sizes, const array *a, int ranks, int64_t *counts)
{
    bool listed = PyList_CheckExact(sizes);
    bool even = sizes == Py_None || (listed && !PyList_GET_SIZE(sizes));
    if (a->rows < 0 || (!even && (!listed || PyList_GET_SIZE(sizes) != ranks)))
        return false;
    int64_t rest = a->rows;
    for (int i = 0; i < ranks; rest -= counts[i++]) {
        counts[i] = even ? a->rows / ranks : exact_int(PyList_GET_ITEM(sizes, i));
        if (counts[i] < 0 || counts[i] > rest)
            return false;
    }
    return rest == 0;
}

static bool take_counts(call *c, const char *name, PyObject *object, PyObject *sizes,
                        const array *a, int64_t *counts)
{
    if (LOCKED(sizes, read_counts(sizes, a, group_size(c), counts)))
        return true;
    PyObject *answer = ASK(c, split_sizes, "(sOOi)", name, object, sizes, group_size(c));
    if (answer && !read_counts(answer, a, group_size(c), counts))
        PyErr_SetString(PyExc_ValueError, "checks.split_sizes() must return counts that fit");
    Py_XDECREF(answer);
    return !PyErr_Occurred();
}

/* If the rows of the input and the output differ in shape, only the numbers of items must match. */
static void split_rows(call *c, const array *a, const int64_t *counts, bool flat, piece *pieces,
                       void (*book)(call *, int, uint64_t))
{
    size_t row_items = a->rows ? a->items / a->rows : 0;
    array items = {.items = a->items, .row = mix(0, 1)};
    char *next = a->piece.data;
    for (int i = 0; i < group_size(c); next += pieces[i++].bytes) {
        pieces[i] = (piece){next, counts[i] * row_items * c->item_bytes};
        book(c, i, flat ? rows_hash(&items, counts[i] * row_items) : rows_hash(a, counts[i]));
    }
}

bool plan_all_to_all_single(call *c, PyObject *const *args)
{
    array output, input;
    int64_t output_counts[group_size(c)], input_counts[group_size(c)];
    if (!take(c, RESULT, args[0], "output", WRITE, &output) ||
        !take(c, OTHER, args[1], "input", READ, &input) ||
        !take_counts(c, "output", args[0], args[2], &output, output_counts) ||
        !take_counts(c, "input", args[1], args[3], &input, input_counts))
        return false;
    bool flat = output.row != input.row && output.items && input.items;
    split_rows(c, &output, output_counts, flat, plan_of(c)->receives, balance_expected);
    split_rows(c, &input, input_counts, flat, plan_of(c)->sends, balance_sent);
    return plan_of(c)->routed = true;
}

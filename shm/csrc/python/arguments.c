#include "python/arguments.h"

#include "python/mapping.h"

PyObject *ask(const call *c, PyObject *check, const char *format, ...)
{
    va_list rest;
    va_start(rest, format);
    PyObject *others = Py_VaBuildValue(format, rest);
    va_end(rest);
    PyObject *first = others ? PyTuple_Pack(1, c->request->operation) : NULL;
    PyObject *arguments = first ? PySequence_Concat(first, others) : NULL;
    PyObject *answer = arguments ? PyObject_Call(check, arguments, NULL) : NULL;
    Py_XDECREF(arguments);
    Py_XDECREF(first);
    Py_XDECREF(others);
    return answer;
}

static PyObject *text_of(label l)
{
    return l.index < 0 ? PyUnicode_FromString(l.name)
                       : PyUnicode_FromFormat("%s[%d]", l.name, l.index);
}

/* ---- Arrays ---- */

static bool view_directly(call *c, PyObject *object, access_mode mode, array_view *view)
{
    if (PyArray_CheckExact(object)) {
        if (!view_ndarray(object, mode, view))
            return false;
    } else {
        if (!is_tensor(object))
            return false;
        if (!c->request->has_tensors && may_be_traced() &&
            !succeeded(ASK(c, check_not_traced, "()")))
            return false;
        c->request->has_tensors = true;
        if (!view_tensor(object, view))
            return false;
    }
    if (view->contiguous || !(mode & WRITE) || !may_repeat_items(&view->layout))
        return true;
    Py_CLEAR(view->dtype_info);
    return false;
}

/* Returns the numpy array that has been viewed in the object's place, which the request keeps. */
static PyObject *view_through_python(call *c, PyObject *object, label l, access_mode mode,
                                     array_view *view)
{
    Request *r = c->request;
    if (PyErr_Occurred() || (!r->views && !(r->views = PyList_New(0))))
        return NULL;
    PyObject *converted = ASK(c, array, "(NON)", text_of(l), object, PyBool_FromLong(mode & WRITE));
    bool viewed =
        converted && PyList_Append(r->views, converted) == 0 && view_ndarray(converted, mode, view);
    Py_XDECREF(converted);
    if (!viewed && !PyErr_Occurred())
        PyErr_SetString(PyExc_TypeError, "checks.array() must return a usable numpy array");
    return viewed ? converted : NULL;
}

static void measure(const array_layout *layout, array *a)
{
    *a = (array){.items = 1, .rows = -1, .shape = mix(0, layout->ndim), .row = mix(0, 1)};
    for (int axis = layout->ndim - 1; axis >= 0; axis--) {
        int64_t length = a->rows = layout->shape[axis];
        a->items *= length;
        a->shape = mix(a->shape, length);
        if (axis && length > 1)
            a->row = mix(a->row, length);
    }
    a->piece = (piece){layout->data, a->items * layout->item_bytes};
}

uint64_t rows_hash(const array *a, int64_t rows)
{
    return !a->items || !rows ? 0 : rows > 1 ? mix(a->row, rows) : a->row;
}

static bool take_view(call *c, PyObject *object, label l, access_mode mode, array_view *view,
                      array *a)
{
    if (!c->sample) {
        c->sample = object;
        c->element = view->element;
        c->dtype = view->dtype;
        c->item_bytes = view->layout.item_bytes;
    } else if (view->dtype != c->dtype) {
        return REFUSE(c, refuse_dtype, "(NOO)", text_of(l), object, c->sample);
    }
    measure(&view->layout, a);
    if (!c->reducing)
        view->layout.swap_bytes = 0;
    bool has_gaps = mode & WRITE && view->layout.field_count;
    a->staged = a->piece.bytes && (!view->contiguous || view->layout.swap_bytes || has_gaps);
    if (a->staged &&
        !(a->piece.data = staging_add(&c->request->request.staged, &view->layout, mode)))
        return PyErr_NoMemory();
    return true;
}

bool take_array(call *c, PyObject *object, label l, access_mode mode, array *a)
{
    array_view view;
    PyObject *viewed = object;
    if (!view_directly(c, object, mode, &view) &&
        !(viewed = view_through_python(c, object, l, mode, &view)))
        return false;
    bool taken = take_view(c, object, l, mode, &view, a);
    if (taken && mode & WRITE && a->piece.bytes && c->request->request.kind == COLLECTIVE)
        c->writes_shared |= may_be_shared(viewed, view.layout.data);
    Py_XDECREF(view.dtype_info);
    return taken;
}

static int by_address(const void *a, const void *b)
{
    uintptr_t first = (uintptr_t)((const piece *)a)->data,
              second = (uintptr_t)((const piece *)b)->data;
    return (first > second) - (first < second);
}

int sort_pieces(piece *sorted, const piece *pieces, int count)
{
    int kept = 0;
    bool is_sorted = true; /* as the parts of one array are */
    for (int i = 0; i < count; i++) {
        if (pieces[i].bytes) {
            is_sorted &= !kept || by_address(&sorted[kept - 1], &pieces[i]) <= 0;
            sorted[kept++] = pieces[i];
        }
    }
    if (!is_sorted)
        qsort(sorted, kept, sizeof *sorted, by_address);
    return kept;
}

static bool may_overlap(const array *arrays, int count)
{
    piece pieces[count];
    for (int i = 0; i < count; i++) {
        if (arrays[i].staged)
            return count > 1;
        pieces[i] = arrays[i].piece;
    }
    for (int i = sort_pieces(pieces, pieces, count) - 1; i > 0; i--)
        if (overlap(pieces[i - 1], pieces[i]))
            return true;
    return false;
}

bool take_list(call *c, PyObject *values, const char *name, access_mode mode, PyObject **kept,
               array *arrays)
{
    Engine *e = c->request->engine;
    if ((PyList_Check(values) || PyTuple_Check(values)) && Py_SIZE(values) == e->size)
        *kept = PySequence_Tuple(values);
    else
        *kept = ASK(c, rows, "(sOli)", name, values, e->global_ranks[e->rank], e->size);
    if (!*kept)
        return false;
    if (!PyTuple_Check(*kept) || PyTuple_GET_SIZE(*kept) != e->size)
        return PyErr_Format(PyExc_ValueError, "expected an array for each rank");
    for (int i = 0; i < e->size; i++)
        if (!take_array(c, PyTuple_GET_ITEM(*kept, i), (label){name, i}, mode, &arrays[i]))
            return false;
    return !(mode & WRITE) || !may_overlap(arrays, e->size) ||
           succeeded(ASK(c, check_disjoint, "(sO)", name, *kept));
}

/* ---- Ranks ---- */

int take_rank(Engine *e, const char *name, PyObject *global_rank, PyObject *group_rank)
{
    long number = exact_int(global_rank == Py_None ? group_rank : global_rank);
    if (global_rank == Py_None && number >= 0 && number < e->size)
        return number;
    for (int rank = 0; group_rank == Py_None && number >= 0 && rank < e->size; rank++)
        if (e->global_ranks[rank] == number)
            return rank;

    PyObject *answer = PyObject_CallFunction(e->checks.group_rank, "OsOO", e->global_ranks_tuple,
                                             name, global_rank, group_rank);
    number = answer ? exact_int(answer) : -1;
    Py_XDECREF(answer);
    if (answer && (number < 0 || number >= e->size))
        PyErr_SetString(PyExc_ValueError, "checks.group_rank() must return a group rank");
    return PyErr_Occurred() ? -1 : number;
}

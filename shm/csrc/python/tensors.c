#include "python/tensors.h"

#include "python/dlpack.h"

static struct {
    PyTypeObject *tensor_type;
    const dlpack_exchange *exchange; /* NULL if this torch is too old to have one */
    PyObject *module, *is_neg, *is_conj, *storage_offset, *untyped_storage, *cdata;
    PyObject *increment_version;
} torch;

static const dlpack_exchange *exchange_of(PyObject *type)
{
    PyObject *capsule = PyObject_GetAttrString(type, "__dlpack_c_exchange_api__");
    const dlpack_exchange *api =
        capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    PyErr_Clear();
    return api && api->major_version == DLPACK_MAJOR_VERSION && api->describe ? api : NULL;
}

static void find_torch(void)
{
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    PyObject *type = module ? PyObject_GetAttrString(module, "Tensor") : NULL;
    PyObject *core = type && PyType_Check(type) ? PyObject_GetAttrString(module, "_C") : NULL;
    if (core && (torch.is_neg = PyObject_GetAttrString(type, "is_neg")) &&
        (torch.is_conj = PyObject_GetAttrString(type, "is_conj")) &&
        (torch.storage_offset = PyObject_GetAttrString(type, "storage_offset")) &&
        (torch.untyped_storage = PyObject_GetAttrString(type, "untyped_storage")) &&
        (torch.increment_version = PyObject_GetAttrString(core, "_increment_version")) &&
        (torch.cdata = PyUnicode_InternFromString("_cdata"))) {
        torch.module = Py_NewRef(module);
        torch.exchange = exchange_of(type);
        torch.tensor_type = (PyTypeObject *)Py_NewRef(type);
    }
    Py_XDECREF(core);
    Py_XDECREF(type);
    PyErr_Clear();
}

bool is_tensor(PyObject *object)
{
    if (!torch.tensor_type && !PyArray_Check(object))
        find_torch();
    return torch.tensor_type && PyObject_TypeCheck(object, torch.tensor_type);
}

/* ---- Viewing ---- */

static element element_of(const dlpack_tensor *t)
{
    static const element by_code_and_bytes[][5] = {
        [DLPACK_INT] = {INT8, INT16, INT32, INT64},
        [DLPACK_UINT] = {UINT8, UINT16, UINT32, UINT64},
        [DLPACK_FLOAT] = {OPAQUE, FLOAT16, FLOAT32, FLOAT64},
        [DLPACK_BFLOAT] = {OPAQUE, BFLOAT16},
        [DLPACK_COMPLEX] = {OPAQUE, OPAQUE, OPAQUE, COMPLEX64, COMPLEX128},
        [DLPACK_BOOL] = {BOOL},
    };
    bool whole_bytes = t->type_bits >= 8 && __builtin_popcount(t->type_bits) == 1;
    if (t->type_code > DLPACK_BOOL || t->type_lanes != 1 || !whole_bytes)
        return OPAQUE;
    return by_code_and_bytes[t->type_code][__builtin_ctz(t->type_bits / 8)];
}

static bool says_no(PyObject *method, PyObject *tensor)
{
    PyObject *answer = PyObject_CallOneArg(method, tensor);
    Py_XDECREF(answer);
    return answer == Py_False;
}

/* A view of a freed storage reports its offset as its address, and a wrapper subclass zero. */
static bool has_memory(PyObject *tensor, const dlpack_tensor *t)
{
    uintptr_t address = (uintptr_t)t->data + t->byte_offset;
    if (address >> 40 || !address)
        return address;
    PyObject *offset = PyObject_CallOneArg(torch.storage_offset, tensor);
    bool found = offset && PyLong_AsSize_t(offset) * (t->type_bits / 8) != address;
    Py_XDECREF(offset);
    return found;
}

static bool is_contiguous(const dlpack_tensor *t)
{
    int64_t expected = 1;
    for (int axis = t->ndim - 1; t->strides && axis >= 0; expected *= t->shape[axis--])
        if (t->shape[axis] != 1 && t->strides[axis] != expected)
            return false;
    return true;
}

bool view_tensor(PyObject *tensor, array_view *view)
{
    /* DLPack has no way to say that torch negates or conjugates a tensor's values on access. */
    dlpack_tensor t;
    bool usable = torch.exchange && says_no(torch.is_neg, tensor) &&
                  torch.exchange->describe(tensor, &t) == 0 && t.device_type == DLPACK_CPU &&
                  element_of(&t) != OPAQUE && (t.strides || !t.ndim) && has_memory(tensor, &t) &&
                  (t.type_code != DLPACK_COMPLEX || says_no(torch.is_conj, tensor));
    if (!usable) {
        if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        return false;
    }
    char *data = (char *)t.data + t.byte_offset;
    size_t bytes = t.type_bits / 8;
    view->layout = (array_layout){data, t.ndim, t.shape, t.strides, bytes, .item_bytes = bytes};
    view->contiguous = is_contiguous(&t) && ((uintptr_t)data & (bytes - 1)) == 0;
    view->dtype = view->element = element_of(&t);
    view->dtype_info = NULL;
    return true;
}

bool mark_changed(PyObject *values)
{
    Py_ssize_t count = 0;
    PyObject *tensors = PyTuple_New(PyTuple_GET_SIZE(values));
    for (Py_ssize_t i = 0; tensors && i < PyTuple_GET_SIZE(values); i++)
        if (is_tensor(PyTuple_GET_ITEM(values, i)))
            PyTuple_SET_ITEM(tensors, count++, Py_NewRef(PyTuple_GET_ITEM(values, i)));
    if (!tensors || _PyTuple_Resize(&tensors, count) < 0)
        return false;
    bool marked = succeeded(PyObject_CallOneArg(torch.increment_version, tensors));
    Py_DECREF(tensors);
    return marked;
}

/* ---- Pinning ----
 *
 * Holding the storage covers an assignment to `data`, but `resize_` frees a storage's memory, and
 * torch has no call that prevents this and can be undone. So while a request is pending, the
 * storage's deleter is replaced by one that counts references. That relies on where a storage
 * keeps its deleter, so it is done only if a storage made for the purpose looks as expected. */

typedef struct {
    void *vtable, *reference_counts;
    void *data;
    void (*deleter)(void *context);
    void *context;
} storage_impl;

typedef struct {
    atomic_int references; /* the storage's, and one for each pin */
    void (*deleter)(void *);
    void *context;
} shared_block;

struct pin {
    pin *next;
    PyObject *storage;
    storage_impl *impl;
    shared_block *block;
};

static void release_block(void *context)
{
    shared_block *block = context;
    if (--block->references == 0) {
        block->deleter(block->context);
        free(block);
    }
}

static storage_impl *impl_of(PyObject *storage)
{
    PyObject *address = PyObject_GetAttr(storage, torch.cdata);
    storage_impl *impl = address ? PyLong_AsVoidPtr(address) : NULL;
    Py_XDECREF(address);
    return impl;
}

/* The deleter of ordinary CPU memory, or NULL if storages are not laid out as above. */
static void (*usual_deleter(void))(void *)
{
    static bool probed;
    static void (*deleter)(void *);
    if (probed)
        return deleter;
    probed = true;
    PyObject *storage = PyObject_CallMethod(torch.module, "UntypedStorage", "i", 64);
    PyObject *address = storage ? PyObject_CallMethod(storage, "data_ptr", NULL) : NULL;
    storage_impl *impl = address ? impl_of(storage) : NULL;
    if (impl && impl->data && impl->data == PyLong_AsVoidPtr(address) &&
        impl->context == impl->data)
        deleter = impl->deleter;
    Py_XDECREF(address);
    Py_XDECREF(storage);
    PyErr_Clear();
    return deleter;
}

static bool count_references(storage_impl *impl)
{
    shared_block *block = malloc(sizeof *block);
    if (!block)
        return false;
    *block = (shared_block){1, impl->deleter, impl->context};
    impl->deleter = release_block;
    impl->context = block;
    return true;
}

static shared_block *share_block(storage_impl *impl)
{
    if (impl->deleter == usual_deleter() && !count_references(impl))
        return NULL;
    if (impl->deleter != release_block) /* borrowed memory, which torch refuses to resize */
        return NULL;
    shared_block *block = impl->context;
    block->references++;
    return block;
}

bool pin_tensor(pin **chain, PyObject *tensor)
{
    PyObject *storage = PyObject_CallOneArg(torch.untyped_storage, tensor);
    pin *p = storage ? PyMem_Malloc(sizeof *p) : NULL;
    if (!p) {
        if (storage)
            PyErr_NoMemory();
        Py_XDECREF(storage);
        return false;
    }
    *p = (pin){*chain, storage, usual_deleter() ? impl_of(storage) : NULL, NULL};
    if (p->impl)
        p->block = share_block(p->impl);
    *chain = p;
    return !PyErr_Occurred();
}

void unpin_all(pin **chain)
{
    while (*chain) {
        pin *p = *chain;
        *chain = p->next;
        bool was_last = p->block && p->impl->context == p->block && p->block->references == 2;
        if (was_last && p->block->deleter == usual_deleter()) {
            p->impl->deleter = p->block->deleter;
            p->impl->context = p->block->context;
            free(p->block);
        } else if (p->block) {
            release_block(p->block);
        }
        Py_DECREF(p->storage);
        PyMem_Free(p);
    }
}

/* ---- Handing memory to a tensor ----
 *
 * A storage that torch makes around other memory can never be resized. One of its own can, and
 * stays so when the two exchange their memory. */

static storage_impl *impl_of_tensor(PyObject *tensor)
{
    PyObject *storage = PyObject_CallOneArg(torch.untyped_storage, tensor);
    storage_impl *impl = storage ? impl_of(storage) : NULL;
    Py_XDECREF(storage); /* the tensor holds it too */
    return impl;
}

static void take_memory(storage_impl *to, const storage_impl *from)
{
    to->data = from->data;
    to->deleter = from->deleter;
    to->context = from->context;
}

PyObject *core_move_memory(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *donor, *tensor;
    if (!PyArg_ParseTuple(args, "OO:move_memory", &donor, &tensor) || !import_numpy())
        return NULL;
    if (!is_tensor(donor) || !is_tensor(tensor) || !usual_deleter())
        Py_RETURN_FALSE;
    storage_impl *from = impl_of_tensor(donor), *to = from ? impl_of_tensor(tensor) : NULL;
    if (!to || to->deleter != usual_deleter() || !count_references(from))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_False);
    storage_impl fresh = {.data = to->data, .deleter = to->deleter, .context = to->context};
    take_memory(to, from);
    take_memory(from, &fresh);
    Py_RETURN_TRUE;
}

#include "python/tensors.h"

#include <pthread.h>

#include "python/dlpack.h"

/* Guards setting `torch`, and every change to a storage's deleter. No Python code runs under it. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static PyTypeObject *_Atomic tensor_type; /* set once `torch` is */
static struct torch {
    const dlpack_exchange *exchange; /* NULL if this torch is too old to have one */
    PyObject *module, *is_neg, *is_conj, *storage_offset, *untyped_storage, *cdata;
    PyObject *increment_version, *resizable, *is_tracing, *count_modes;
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

/* NULL, with no exception, if there is none. */
static PyObject *attribute(PyObject *object, const char *name)
{
    PyObject *found = object ? PyObject_GetAttrString(object, name) : NULL;
    PyErr_Clear();
    return found;
}

/* Three of these names are private. Without one, its user takes a slower path. */
static void find_torch(void)
{
    PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    PyObject *type = attribute(module, "Tensor");
    struct torch found;
    if (type && PyType_Check(type) && (found.is_neg = attribute(type, "is_neg")) &&
        (found.is_conj = attribute(type, "is_conj")) &&
        (found.storage_offset = attribute(type, "storage_offset")) &&
        (found.untyped_storage = attribute(type, "untyped_storage")) &&
        (found.resizable = PyUnicode_InternFromString("resizable")) &&
        (found.cdata = PyUnicode_InternFromString("_cdata"))) {
        PyObject *core = attribute(module, "_C");
        found.increment_version = attribute(core, "_increment_version");
        found.is_tracing = attribute(core, "_is_tracing");
        found.count_modes = attribute(core, "_len_torch_dispatch_stack");
        Py_XDECREF(core);
        found.module = Py_NewRef(module);
        found.exchange = exchange_of(type);
        pthread_mutex_lock(&lock);
        if (!tensor_type) {
            torch = found;
            tensor_type = (PyTypeObject *)Py_NewRef(type);
        }
        pthread_mutex_unlock(&lock);
    }
    Py_XDECREF(type);
    PyErr_Clear();
}

bool is_tensor(PyObject *object)
{
    if (!tensor_type && !PyArray_Check(object))
        find_torch();
    PyTypeObject *type = tensor_type;
    return type && PyObject_TypeCheck(object, type);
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
    bool whole_bytes = t->type_bits >= 8 && (t->type_bits & (t->type_bits - 1)) == 0;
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

bool owns_its_memory(PyObject *tensor)
{
    PyObject *storage = PyObject_CallOneArg(torch.untyped_storage, tensor);
    PyObject *answer = storage ? PyObject_CallMethodNoArgs(storage, torch.resizable) : NULL;
    Py_XDECREF(storage);
    Py_XDECREF(answer);
    PyErr_Clear();
    return answer == Py_True;
}

static bool is_falsy(PyObject *function)
{
    PyObject *answer = function ? PyObject_CallNoArgs(function) : NULL;
    bool falsy = answer && (answer == Py_False || exact_int(answer) == 0);
    Py_XDECREF(answer);
    if (!answer)
        PyErr_Clear();
    return falsy;
}

bool may_be_traced(void) { return !is_falsy(torch.is_tracing) || !is_falsy(torch.count_modes); }

bool mark_changed(PyObject *values)
{
    Py_ssize_t count = 0;
    PyObject *tensors = PyTuple_New(PyTuple_GET_SIZE(values));
    for (Py_ssize_t i = 0; tensors && i < PyTuple_GET_SIZE(values); i++)
        if (is_tensor(PyTuple_GET_ITEM(values, i)))
            PyTuple_SET_ITEM(tensors, count++, Py_NewRef(PyTuple_GET_ITEM(values, i)));
    if (!tensors || _PyTuple_Resize(&tensors, count) < 0)
        return false;
    PyObject *graph =
        torch.increment_version ? NULL : PyImport_ImportModule("torch.autograd.graph");
    bool marked = graph ? succeeded(PyObject_CallMethod(graph, "increment_version", "(O)", tensors))
                        : torch.increment_version &&
                              succeeded(PyObject_CallOneArg(torch.increment_version, tensors));
    Py_XDECREF(graph);
    Py_DECREF(tensors);
    return marked;
}

/* ---- Pinning ----
 *
 * Holding the storage covers an assignment to `data`, but `resize_` frees a storage's memory, and
 * torch has no call that prevents this and can be undone. So while a request is pending, the
 * storage's deleter is replaced by one that counts references. That relies on where a storage
 * keeps its deleter, so it is done only if a storage made for the purpose looks as expected. Any
 * other storage that could be resized loses that ability for good. */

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
    static atomic_bool probed;
    static void (*_Atomic deleter)(void *);
    if (probed)
        return deleter;
    PyObject *storage = PyObject_CallMethod(torch.module, "UntypedStorage", "i", 64);
    PyObject *address = storage ? PyObject_CallMethod(storage, "data_ptr", NULL) : NULL;
    storage_impl *impl = address ? impl_of(storage) : NULL;
    if (impl && impl->data && impl->data == PyLong_AsVoidPtr(address) &&
        impl->context == impl->data)
        deleter = impl->deleter;
    Py_XDECREF(address);
    Py_XDECREF(storage);
    PyErr_Clear();
    probed = true;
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
    void (*usual)(void *) = usual_deleter();
    pthread_mutex_lock(&lock);
    if (impl->deleter == usual)
        count_references(impl);
    shared_block *block = impl->deleter == release_block ? impl->context : NULL;
    if (block)
        block->references++;
    pthread_mutex_unlock(&lock);
    return block;
}

/* After its last pin, an ordinary storage gets its own deleter back. */
static void unshare_block(storage_impl *impl, shared_block *block)
{
    bool is_usual = block->deleter == usual_deleter();
    pthread_mutex_lock(&lock);
    bool restores = is_usual && impl->context == block && block->references == 2;
    if (restores) {
        impl->deleter = block->deleter;
        impl->context = block->context;
    }
    pthread_mutex_unlock(&lock);
    if (restores)
        free(block);
    else
        release_block(block);
}

/* torch does that to a storage once a numpy array has been made of it. */
static bool forbid_resizing(PyObject *storage)
{
    PyObject *sample = PyObject_CallMethod(torch.module, "ByteTensor", "O", storage);
    bool forbidden = sample && succeeded(PyObject_CallMethod(sample, "numpy", NULL));
    Py_XDECREF(sample);
    return forbidden;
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
    *p = (pin){NULL, storage, usual_deleter() ? impl_of(storage) : NULL, NULL};
    if (p->impl)
        p->block = share_block(p->impl);
    p->next = *chain; /* only now, since another thread may have run in the meantime */
    *chain = p;
    return !PyErr_Occurred() && (p->block || !owns_its_memory(tensor) || forbid_resizing(storage));
}

void unpin_all(pin **chain)
{
    while (*chain) {
        pin *p = *chain;
        *chain = p->next;
        if (p->block)
            unshare_block(p->impl, p->block);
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

/* torch's tensors, through DLPack's C exchange API. Nothing here imports torch or links to it. */
#pragma once

#include "python/arrays.h"

bool is_tensor(PyObject *);

/* False, with no exception set, unless the tensor's memory holds its values as they are. */
bool view_tensor(PyObject *tensor, array_view *);

/* Whether torch's own allocator gave the tensor its memory. Only such a storage is resizable. */
bool owns_its_memory(PyObject *tensor);

/* Whether torch may be recording this thread's operators. */
bool may_be_traced(void);

/* Tells autograd that the tensors in a tuple change. Other entries are ignored. */
bool mark_changed(PyObject *values);

/* Keeps tensors' present memory from being freed, even by `resize_` or an assignment to `data`. */
typedef struct pin pin;
bool pin_tensor(pin **chain, PyObject *tensor);
void unpin_all(pin **chain);

PyObject *core_move_memory(PyObject *module, PyObject *args);

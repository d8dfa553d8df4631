/* Mappings of files that, unlike those of Python's `mmap`, hold no descriptor. */
#pragma once

#include "python/python.h"

extern PyTypeObject mapping_type;

/* Whether an array or a tensor may lie in memory that other processes write to. It costs next to
 * nothing for ordinary memory, and a few microseconds for any whose origin is not known. */
bool may_be_shared(PyObject *array, const char *data);

/* The bindings. Only the files that include this header use Python; the others need only libc.
 *
 *   module.c       shm._core and its functions
 *   engine_type.c  the Engine type: making and closing one, and its queries
 *   settings.c     reads an engine's settings, and lays out its memory
 *   request_type.c Request, which is the base of zmqdist's Work
 *   details.c      what hooks may know about a request
 *   collectives.c  Engine's collectives; planners.c turns their arguments into plans
 *   messages.c     Engine's sends and receives
 *   arguments.c    takes arrays, ranks and operations, and has Python word what is wrong with them
 *   arrays.c       finds an array's memory; tensors.c does that for torch
 *   mapping.c      the Mapping type; loan.c has the one for segments that are lent
 *   entry.c        the Entry type, which the public functions on arrays are
 *   word.c         the Word type, for counters; mutex.c has the one for locks
 *   journal.c      the Journal type, for the process pool
 *   plain.c         recognises and encodes small values of built-in types
 *   locking.h      stands in for the GIL in a free-threaded Python
 *   run.c          starts requests
 *   waiting.c      waits for them, on the caller's thread or on the background thread
 *   steps.c        takes the steps that need Python, runs callbacks, and cleans up
 *
 * _core.pyi documents what Python sees.
 */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shm_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <stdbool.h>
#include <sys/mman.h>

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* Seconds as nanoseconds. A negative time gives 0, and an infinite one gives some years. */
static inline int64_t nanoseconds(double seconds)
{
    return seconds > 0 ? (seconds < 1e9 ? seconds : 1e9) * 1e9 : 0;
}

/* Sets TypeError unless the count is within the bounds. */
static inline bool takes_arguments(const char *name, Py_ssize_t given, Py_ssize_t least,
                                   Py_ssize_t most)
{
    if (given >= least && given <= most)
        return true;
    PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", name, most, given);
    return false;
}

/* The value of a plain int that fits a long, and otherwise -1. Sets no exception. */
static inline long exact_int(PyObject *object)
{
    int overflow;
    return PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : -1;
}

static inline void raise_exception(PyObject *error)
{
    PyErr_SetObject((PyObject *)Py_TYPE(error), error);
}

/* For a call whose result does not matter: whether it returned one. */
static inline bool succeeded(PyObject *result)
{
    Py_XDECREF(result);
    return result != NULL;
}

/* The start of a file. NULL, with OSError set, if it cannot be mapped. */
static inline char *map_file(int fd, Py_ssize_t bytes, int protection, int flags)
{
    char *data = mmap(NULL, bytes, protection, flags, fd, 0);
    return data == MAP_FAILED ? (char *)PyErr_SetFromErrno(PyExc_OSError) : data;
}

/* Called when an engine is made, so that a launcher can use the rest of shm without numpy. */
bool import_numpy(void);

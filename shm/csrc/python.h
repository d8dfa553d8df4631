/* What the files that face Python share. The files without this header need only libc. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#define NPY_NO_DEPRECATED_API NPY_1_7_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL shm_numpy_api
#ifndef IMPORTS_NUMPY
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include "wait.h"

#define METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* A waiter that gives up the GIL when told to, and asks `watcher.check(seconds)` between sleeps.
 * When it gives up, the exception that made it do so is set. With no watcher it gives up
 * quietly after `limit_ns`. */
typedef struct {
    waiter base;
    PyObject *watcher;
    int64_t limit_ns;
    PyThreadState *released;
} python_waiter;

python_waiter python_waiter_for(PyObject *watcher, bool crowded);

/* From none for a negative time, up to some years for an infinite one. */
static inline int64_t nanoseconds(double seconds)
{
    return seconds > 0 ? (seconds < 1e9 ? seconds : 1e9) * 1e9 : 0;
}

/* Takes the GIL back if the waiter gave it up. */
void python_waiter_finish(python_waiter *);

/* Called by the types that take arrays, so that a launcher can use the rest without numpy. */
bool import_numpy(void);

/* Sets TypeError unless the count is right. */
bool takes_arguments(const char *name, Py_ssize_t given, Py_ssize_t wanted);

/* Reads the tuple of what callers call each rank. Sets ValueError unless `rank` is among them. */
bool take_names(long *names, PyObject *tuple, int rank);

/* The rank that callers know by this name, or -1. Sets no exception. */
int rank_named(PyObject *name, const long *names, int size);

/* -1, with an exception set, unless the object is a rank below `size`. */
int checked_rank(PyObject *, int size);

extern PyTypeObject exchange_type, rings_type;

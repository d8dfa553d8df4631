/* The Exchange type: one rank's place on a board. _core.pyi documents it. */
#pragma once

#include "call.h"

typedef struct {
    PyObject_HEAD
    Py_buffer memory;
    PyObject *hooks;
    board board;
    tuning tuning;
    long names[MAX_RANKS];
    int64_t waited_ns[MAX_RANKS];
    bool crowded;

    /* Only touched with the GIL held. */
    bool closed, contended;
    unsigned long runner; /* the thread inside a call, or 0 */
    unsigned long owner;  /* the only thread that may start one, or 0 for any */
    const char *operation;
    unsigned long long started;
    struct {
        unsigned long long calls, bytes;
    } carried[BY_SEGMENT + 1];
} exchange;

/* collectives.c */
#define DECLARE(name, arguments)                                                                   \
    PyObject *exchange_##name(exchange *, PyObject *const *, Py_ssize_t);
COLLECTIVES(DECLARE)
DECLARE(all_gather_bytes, 2)
#undef DECLARE
PyObject *exchange_swap(exchange *, PyObject *);

/* The two types of shm._core. The GIL guards every field here, except `core` and `request`. */
#pragma once

#include "python/tensors.h"

#include "engine/engine.h"

typedef struct {
    PyObject_HEAD
    engine core;
    int rank, size;
    long *global_ranks;
    PyObject *global_ranks_tuple;
    bool external; /* there is no shared memory, and Python carries everything */
    bool traced, forked;
    uint32_t serial; /* of the last EXTERNAL payload */

    PyObject *hooks, *checks;
    PyTypeObject *work_type;
    Py_buffer memory;
    int users; /* the calls that may touch that memory; after `close` the last one frees it */
    bool closed;

    list frames;  /* the requests that some thread blocks on, takes a step of or calls back for */
    list pending; /* the others that `settle` has yet to clean up; holds a reference to each */
    bool has_thread;
    unsigned long server; /* the thread that is inside `serve` */
} Engine;

typedef struct {
    PyObject_HEAD
    request request;
    Engine *engine;
    PyObject *operation;
    PyObject *arguments[2]; /* arrays or tuples of arrays, the result first; or NULL */
    PyObject *task;         /* called in place of a plan, or after a plan of strings */
    int op, root;           /* -1 if there is none */
    element element;
    piece few_pieces[4];             /* the plan's, in a group of up to two */
    int64_t timeout_ns, deadline_ns; /* 0 unless the call has a timeout of its own */

    bool has_tensors, submitted;
    bool has_been_viewed; /* Python may still have numpy arrays on its pieces */
    PyObject *views;      /* a list of the numpy views of arguments that C could not use directly */
    pin *pins;

    PyObject *result, *error, *callbacks;
    list node;
    unsigned long thread; /* the one whose frame this is */
    bool admits_nested;   /* that thread may now start collectives, which then run at once */
} Request;

extern PyTypeObject engine_type, request_type;

static inline Request *owner_of(request *r) { return CONTAINER(r, Request, request); }

/* ---- engine_type.c ---- */

void engine_release_memory(Engine *);

/* ---- request_type.c ---- */

/* A blocking call's request is never seen by users, so only an asynchronous one is a Work. */
Request *request_new(Engine *, request_kind, PyObject *operation, bool asynchronous);

/* A borrowed reference to a done request's error. NULL if it has none, or if making it raised. */
PyObject *request_error(Request *);

/* Sets the error of a done request, and returns whether there was none. */
bool request_check(Request *);

/* A numpy array of bytes that keeps the request alive. */
PyObject *request_view(Request *, piece);

/* What each rank sent in a finished plan of strings. */
PyObject *request_strings(Request *);

/* ---- plain.c ---- */

PyObject *core_is_plain(PyObject *module, PyObject *value);

/* A plain value as a string of at most `most` bytes. NULL, with no exception, if it cannot be. */
PyObject *plain_encode(PyObject *value, size_t most);
PyObject *plain_decode(piece);
bool is_plain_string(piece);

/* ---- details.c ---- */

PyObject *core_details(PyObject *module, PyObject *request);
PyObject *core_pieces(PyObject *module, PyObject *request);

/* ---- run.c ---- */

/* Starts a request, and waits for it unless it is asynchronous. False if that raised. */
bool run(Request *);

/* 1 if the request is done, 0 if the time ran out, -1 if that raised. 0 ns is no limit.
 * `with_callbacks` has the background thread run the request's callbacks before it returns. */
int await_request(Request *, int64_t limit_ns, bool with_callbacks);

/* The same, until one of several asynchronous requests is done. */
int await_any(Engine *, request *const *, size_t count, int64_t limit_ns);

/* 1 if more might move, 0 if not, -1 if that raised. */
int poll_engine(Engine *);
bool refuse_if_forked(Engine *);

/* The innermost collective that this thread is inside, or NULL. */
Request *current_frame(Engine *);

PyObject *engine_method_drain(Engine *, PyObject *seconds);
PyObject *engine_method_serve(Engine *, PyObject *none);

/* ---- collectives.c and messages.c ---- */

/* Each with the number of its arguments, which `async_op` and an optional timeout follow. */
#define COLLECTIVES(X)                                                                             \
    X(barrier, 0)                                                                                  \
    X(broadcast, 3)                                                                                \
    X(all_reduce, 2)                                                                               \
    X(reduce, 4)                                                                                   \
    X(all_gather, 2)                                                                               \
    X(all_gather_single, 2)                                                                        \
    X(gather, 4)                                                                                   \
    X(scatter, 4)                                                                                  \
    X(reduce_scatter, 3)                                                                           \
    X(reduce_scatter_single, 3)                                                                    \
    X(all_to_all, 2)                                                                               \
    X(all_to_all_single, 4)

#define OTHER_CALLS(X)                                                                             \
    X(all_gather_bytes, )                                                                          \
    X(all_gather_plain, )                                                                          \
    X(await_any, )                                                                                 \
    X(probe, )                                                                                     \
    X(swap, )                                                                                      \
    X(run_task, )                                                                                  \
    X(send, )                                                                                      \
    X(recv, )                                                                                      \
    X(isend, )                                                                                     \
    X(irecv, )                                                                                     \
    X(send_bytes, )                                                                                \
    X(recv_bytes, )                                                                                \
    X(prepare, )                                                                                   \
    X(start, )                                                                                     \
    X(deliver, )                                                                                   \
    X(inject, )

#define DECLARE(name, arguments) PyObject *call_##name(Engine *, PyObject *const *, Py_ssize_t);
COLLECTIVES(DECLARE)
OTHER_CALLS(DECLARE)
#undef DECLARE

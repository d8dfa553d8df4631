/* The engine and its requests. The GIL, or the engine's critical section (locking.h), guards every
 * field here except `core` and `request`. */
#pragma once

#include "python/locking.h"
#include "python/tensors.h"

#include "engine/engine.h"

/* The methods of the two protocols in shm/boundary.py. */
/* clang-format off */
#define HOOKS(X)                                                                                   \
    X(carry) X(check) X(disconnect) X(explain) X(explain_message) X(failure) X(fetch_payload)      \
    X(find_overlap) X(refuse_to_wait) X(send_payload) X(start_thread) X(trace) X(transfer)
#define CHECKS(X)                                                                                  \
    X(array) X(check_absent) X(check_disjoint) X(check_not_traced) X(group_rank) X(identity)       \
    X(reduce_op) X(refuse_dtype) X(refuse_nested) X(refuse_op) X(refuse_send_to_self)              \
    X(refuse_size) X(rows) X(seconds) X(split_sizes) X(tag)
/* clang-format on */
#define FIELD(name) PyObject *name;

typedef struct {
    PyObject_HEAD
    engine core;
    int rank, size;
    long *global_ranks;
    PyObject *global_ranks_tuple;
    bool spans_hosts; /* there is no shared memory, so every request is delegated to Python */
    bool traced, forked;
    uint32_t serial;        /* of the last SOCKET payload */
    uint64_t asked, latest; /* serials: of the last collective, and the last outside a callback */

    struct {
        HOOKS(FIELD)
    } hooks;
    struct {
        CHECKS(FIELD)
    } checks;
    PyObject *owner; /* the object that the hooks are methods of */
    PyTypeObject *work_type;
    Py_buffer memory, wide_memory, wide_state;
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
    piece *parts;                    /* those of a send that has several */
    uint64_t serial;                 /* counts the collectives that have been asked for */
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

#undef FIELD

extern PyTypeObject engine_type, request_type, entry_type, mutex_type, word_type;

/* As a peer, it makes a message do nothing. No rank that is off by a few has this number. */
enum { PROC_NULL = -32768 };

/* In place of a dtype, so that an object never passes for an array; see shm/dtypes.py. */
enum { PICKLED = 255 };

static inline Request *owner_of(request *r) { return CONTAINER(r, Request, request); }

/* ---- engine_type.c ---- */

void engine_release_memory(Engine *);

/* ---- settings.c ---- */

/* Lays the engine out in its memory, as a `Settings` says. */
bool apply_settings(Engine *, PyObject *settings);
PyObject *core_segment_bytes(PyObject *module, PyObject *settings);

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

/* ---- messages.c ---- */

/* What a finished receive of an object has got: the sender's global rank, and the payload. */
PyObject *sender_and_payload(Request *);

/* ---- plain.c ---- */

PyObject *core_are_constants(PyObject *module, PyObject *values);
PyObject *core_is_plain(PyObject *module, PyObject *value);
PyObject *core_encode_plain(PyObject *module, PyObject *value);

/* A plain value as a string of at most `most` bytes. NULL, with no exception, if it cannot be. */
PyObject *plain_encode(PyObject *value, size_t most);
PyObject *plain_decode(piece);
bool is_plain_string(piece);

/* ---- details.c ---- */

PyObject *core_details(PyObject *module, PyObject *request);
PyObject *core_pieces(PyObject *module, PyObject *request);

/* ---- run.c, steps.c and waiting.c ---- */

/* Starts a request, and waits for it unless it is asynchronous. False if that raised. */
bool run(Request *);

/* 1 if the request is done, 0 if the time ran out, -1 if that raised. 0 ns is no limit.
 * `with_callbacks` has the background thread run the request's callbacks before it returns. */
int await_request(Request *, int64_t limit_ns, bool with_callbacks);

/* After this the engine does not touch the request. An exception that is set stays so. */
void cancel(Request *);

PyObject *core_await_any(PyObject *module, PyObject *args);

/* A context variable; see `callback_scope` in _core.pyi. */
extern PyObject *callback_scope;

/* How many callbacks of this process's requests have been added, and have not returned. */
extern atomic_size_t pending_callbacks;

/* 1 if more might move, 0 if not, -1 if that raised. */
int poll_engine(Engine *);
bool refuse_if_forked(Engine *);

/* The innermost collective that this thread is inside, or NULL. */
Request *current_frame(Engine *);

PyObject *engine_method_drain(Engine *, PyObject *seconds);
PyObject *engine_method_flush(Engine *, PyObject *seconds);
PyObject *engine_method_serve(Engine *, PyObject *none);

/* ---- collectives.c and messages.c ---- */

/* Each with the number of its arguments, which `async_op` and an optional timeout follow. */
#define COLLECTIVES(X)                                                                             \
    X(barrier, 0)                                                                                  \
    X(broadcast, 3)                                                                                \
    X(all_reduce, 2)                                                                               \
    X(scan, 3)                                                                                     \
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
    X(exchange_plain, )                                                                            \
    X(probe, )                                                                                     \
    X(swap, )                                                                                      \
    X(run_task, )                                                                                  \
    X(send, )                                                                                      \
    X(recv, )                                                                                      \
    X(sendrecv, )                                                                                  \
    X(isend, )                                                                                     \
    X(irecv, )                                                                                     \
    X(send_object, )                                                                               \
    X(recv_object, )                                                                               \
    X(isend_object, )                                                                              \
    X(irecv_object, )                                                                              \
    X(put_back, )                                                                                  \
    X(prepare, )                                                                                   \
    X(start, )                                                                                     \
    X(deliver, )                                                                                   \
    X(inject, )

#define DECLARE(name, arguments) PyObject *call_##name(Engine *, PyObject *const *, Py_ssize_t);
COLLECTIVES(DECLARE)
OTHER_CALLS(DECLARE)
#undef DECLARE

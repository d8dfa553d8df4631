/* A request is one collective, send or receive, with all that is needed to resume it. */
#pragma once

#include "base/list.h"
#include "engine/plan.h"
#include "engine/staging.h"

enum { ANY_SOURCE = -1 };

/* Matches every tag from 0 up. Negative tags are reserved for the library. */
#define ANY_TAG INT64_MIN

typedef enum { COLLECTIVE, SEND, RECEIVE } request_kind;

typedef enum {
    PENDING,   /* the engine is at work on it, or will be */
    SUSPENDED, /* the next step is the caller's: see `engine_claim` */
    CLAIMED,   /* some thread is taking that step */
    DONE,      /* the engine will not touch its arrays again */
} request_state;

typedef enum { SUCCEEDED, MISMATCHED, ABORTED, NO_ROOM } request_outcome;

/* The part of a request that only a send or a receive has. */
typedef struct {
    int peer; /* ANY_SOURCE until such a receive has been matched */
    char *data;
    /* A send may take its payload from several parts instead, which the engine steps through. */
    const piece *parts;
    size_t part_start;       /* where the first of those lies in the payload */
    message_header header;   /* what is sent, or expected */
    message_header received; /* what a receive was matched with */
    bool any_size;           /* a receive with no array: the engine allocates `data` */
    bool is_probe;           /* it only finds a message, and leaves that for a receive */
    bool outlasts_engine;    /* a receive that may take what was sent before the engine ended */
    bool is_asynchronous;    /* a send that no interrupt will cancel */
    access_method method;    /* how a DIRECT send is to be read */
    bool matched, header_sent, needs_receipt;
    size_t moved;   /* how much of a send's payload has been written */
    uint64_t order; /* counts the posted receives, so that the earliest can be found */
} message;

typedef struct {
    request_kind kind;
    _Atomic request_state state;
    request_outcome outcome;
    bool has_stats;       /* the next two are set: it has succeeded, and was not delegated */
    transport transport;  /* how the payload travelled */
    size_t bytes;         /* how much this rank put in or, if nothing, got out */
    bool background;      /* nobody has promised to wait for it */
    bool urgent;          /* the background thread should not leave it to occasional waiters */
    bool is_delegated;    /* the caller does all the work, and the engine only keeps the order */
    bool is_step;         /* a step of another collective, which takes no number of its own */
    bool has_callbacks;   /* see `engine_add_callback` */
    bool orphan;          /* the rest of a cancelled send; the engine frees it */
    bool started;         /* its inputs have been packed */
    bool has_late_writer; /* it has failed, and a stopped peer may yet write to its arrays */
    uint64_t number; /* counts the group's collectives, from 1, in the order in which they start */
    list queue;      /* in the collective queue, a send queue, or among the posted receives */
    list report;     /* in one of the engine's completion queues */
    staging *staged;

    /* Set only if `waited_ns` is not NULL. Its entry i is how long this rank waited in the rounds
     * at which rank i arrived last. */
    int64_t *waited_ns, started_ns, finished_ns;

    union {
        plan plan;
        message message;
    };
} request;

/* The rest of the request must be zero. */
static inline void request_init(request *r, request_kind kind)
{
    r->kind = kind;
    list_init(&r->queue);
    list_init(&r->report);
}

static inline request_state state_of(const request *r)
{
    return atomic_load_explicit(&r->state, memory_order_acquire); /* [state] */
}

static inline void set_state(request *r, request_state state)
{
    atomic_store_explicit(&r->state, state, memory_order_release); /* [state] */
}

/* The engine's state, and that of a thread which calls it. engine.h has the functions. */
#pragma once

#include <pthread.h>

#include "core/ring.h"
#include "engine/matching.h"

/* What this rank has under way with one peer. */
typedef struct {
    list sends;
    bool has_eager_ring;
    enum { BULK_UNTRIED, BULK_RESERVED, BULK_UNAVAILABLE } bulk;
    size_t backlog; /* SOCKET bytes sent since the peer last emptied its ring */

    enum { BETWEEN_MESSAGES, HEADER_READ, READING } phase;
    message_header header;
    payload_location location; /* of a DIRECT message */
    size_t moved;
    /* Where the payload goes. With neither, it is discarded. */
    request *receive;
    unexpected *held;
} channel;

typedef struct {
    /* The caller sets these before `engine_init`, and leaves the rest zero. */
    control control;
    rings rings; /* zero if there will be no messages through shared memory */
    tuning tuning;
    size_t eager_limit; /* larger payloads go through the bulk ring */
    bool oversubscribed;

    pthread_mutex_t mutex;
    atomic_int contenders;
    bool ended;
    bool messages_lost; /* memory ran out, so no further message may be received */

    peer_memory peers;
    list collectives;
    uint64_t started, steps;
    int64_t arrived_ns; /* at the current round; kept only for a traced request */
    uint64_t stalled_at_step;
    int64_t stalled_since_ns;
    struct {
        uint64_t calls, bytes;
    } carried[TRANSPORTS];

    matcher matcher;
    channel channels[MAX_RANKS];
    rank_set sending, reading;
    rank_set blocked_on, intake, deadlocked; /* see `sends_stall` */
    int last_source;
    list delegated_messages; /* those whose payload the caller is moving */
    uint64_t messages_started;

    /* The completion queues, for background requests. */
    list finished, suspended, callbacks;
    atomic_bool has_finished;
    _Atomic uint64_t finishes; /* counts the requests that are done */

    int waiters, sleepers;
    size_t background, urgent; /* how many such requests are not done */
    uint64_t waits, submissions;
    doorbell thread_doorbell;
    bool thread_idle, thread_slowed, thread_wanted;
} engine;

/* One thread's call into the engine. The caller sets the first group of fields. */
typedef struct waiter {
    /* Called before anything slow, so that the caller can let its other threads run. */
    void (*unblock)(struct waiter *);
    request *awaited;
    bool awaits_sends;    /* with no such request, the wait is for all sends, or all collectives */
    uint64_t finishes;    /* if not 0, it is also over once the engine's count has reached this */
    bool takes_suspended; /* the wait stops for background requests that need a step, */
    bool takes_callbacks; /* and for those whose callbacks it depends on */
    int64_t deadline_ns;  /* 0 for none */
    int64_t check_after_ns; /* set again after each WAIT_CHECK */

    int64_t since_ns, check_at_ns;
    int departures; /* how many it has reported */
    backoff idle;
    /* Only the background thread uses the rest. */
    bool in_background;
    uint64_t waits_seen;
} waiter;

typedef enum {
    WAIT_OVER,     /* the awaited request is done, or is a blocking one that needs a step */
    WAIT_HAS_WORK, /* a completion queue has something for this thread */
    WAIT_CHECK,    /* time has passed, a signal has arrived, or a rank has left or died */
    WAIT_EXPIRED,
} wait_result;

/* One rank's progress engine for one group: it holds the pending requests and moves them along.
 *
 * Any thread may call these functions. Each takes the engine's lock, and none calls back into its
 * caller while it holds that, except through `waiter.unblock`. Whatever the engine cannot do
 * itself, such as wording an error or using ZeroMQ, it hands back as a SUSPENDED request.
 *
 *   engine.c       starts, finishes and cancels requests
 *   collectives.c  runs the queue of collectives, one step at a time
 *   messages.c     moves messages through the rings, by way of sends.c and receives.c
 *   progress.c     waits, and decides when the background thread takes over
 */
#pragma once

#include <pthread.h>

#include "core/ring.h"
#include "engine/matching.h"

/* What this rank has under way with one peer. */
typedef struct {
    list sends;
    bool has_eager_ring;
    enum { BULK_UNTRIED, BULK_RESERVED, BULK_UNAVAILABLE } bulk;
    size_t backlog; /* EXTERNAL bytes sent since the peer last emptied its ring */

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
    list external_messages; /* those whose payload the caller is moving */
    uint64_t messages_started;

    /* The completion queues, for background requests. */
    list finished, suspended, callbacks;
    atomic_bool has_finished;

    int waiters, sleepers;
    size_t background, urgent; /* how many such requests are not done */
    uint64_t waits, submissions;
    doorbell thread_doorbell;
    bool thread_idle, thread_wanted;
} engine;

/* One thread's call into the engine. The caller sets the first group of fields. */
typedef struct waiter {
    /* Called before anything slow, so that the caller can let its other threads run. */
    void (*unblock)(struct waiter *);
    request *awaited;       /* if NULL, the wait is for every collective and every send */
    request *const *others; /* the wait is also over once one of these is done */
    size_t other_count;
    bool takes_suspended;   /* the wait stops for background requests that need a step, */
    bool takes_callbacks;   /* and for those whose callbacks it depends on */
    int64_t deadline_ns;    /* 0 for none */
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

void engine_init(engine *);

/* Aborts every request that is not CLAIMED, refuses later ones, and tells the other ranks. Only a
 * receive with `outlasts_engine` may still succeed, if its message is there already. */
void engine_end(engine *);

/* No other thread may be inside the engine. After this it touches no shared memory. */
void engine_destroy(engine *);

/* ---- Requests ---- */

/* Takes the first step too, if that needs no waiting. A collective goes to the end of the queue,
 * or in front of `holder`, which is a request that this thread has claimed or runs callbacks for.
 * Returns whether it is done. If so it is in no completion queue, even as a background request. */
bool engine_start(engine *, request *, request *holder, waiter *);

/* After this the engine does not touch the request. A cancelled collective ends the engine, since
 * the other ranks count on it. A message that has begun to move stays whole. */
void engine_cancel(engine *, request *);

/* Turns SUSPENDED into CLAIMED. The thread that succeeds must call `engine_finish`. */
bool engine_claim(engine *, request *);
void engine_finish(engine *, request *, request_outcome);

/* Finishes a receive whose EXTERNAL payload the caller has fetched, unless it has been aborted. */
void engine_deliver(engine *, request *, const char *payload);

/* Takes a copy of a whole message that has come by another way than the rings, and matches it. */
void engine_inject(engine *, int source, const message_header *, const char *payload);

/* Has a background request go to the `callbacks` queue when it is done; false if it is done now.
 * A collective then holds up the later ones until `engine_release`, so that those which its
 * callbacks start take the same place in the order on every rank. */
bool engine_add_callback(engine *, request *);
void engine_release(engine *, request *);

/* Lets `later` go first, so that a callback of `holder` can wait for it. */
void engine_give_way(engine *, request *holder, request *later);

/* Removes the oldest request from a completion queue, or returns NULL. A suspended one is claimed.
 */
request *engine_take(engine *, list *completion_queue);

/* The same for a request whose callbacks this waiter should run. A wait inside a callback runs only
 * those that it depends on, or callbacks would nest without limit, and wait for those below them.
 */
request *engine_take_callbacks(engine *, const waiter *);

/* ---- Progress ---- */

/* Moves what can move without waiting, but only a few chunks. Returns whether more might move. */
bool engine_poll(engine *, waiter *);

wait_result engine_wait(engine *, waiter *);

/* `engine_start` and `engine_wait` for the awaited request, at the cost of one turn at the lock. */
wait_result engine_run(engine *, request *holder, waiter *);

/* The background thread's wait. WAIT_OVER means that the engine has ended or has long been idle. */
wait_result engine_serve(engine *, waiter *);

/* ---- What a failure detector needs to know ---- */

typedef struct {
    request *head;      /* the first collective in the queue, or NULL */
    rank_set missing;   /* the ranks that it waits for */
    int64_t stalled_ns; /* for how long no collective has moved */
} engine_status;

engine_status engine_inspect(engine *);

/* Lists the oldest unexpected messages from a source, or from any. Returns how many it listed. */
typedef struct {
    int source;
    int64_t tag;
} envelope;
int engine_list_unexpected(engine *, int source_or_any, envelope *, int most);

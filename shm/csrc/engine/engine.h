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

#include "engine/state.h"

void engine_init(engine *);

/* Aborts every request that is not CLAIMED, refuses later ones, and tells the other ranks. Only a
 * receive with `outlasts_engine` may still succeed, if its message is there already. */
void engine_end(engine *);

/* Says that this rank will do no more than finish its sends. */
void engine_begin_leaving(engine *);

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

/* In place of `engine_finish`, for a collective whose plan was DOUBTFUL and may go on. */
void engine_approve(engine *, request *);

/* Finishes a receive whose SOCKET payload the caller has fetched, unless it has been aborted. */
void engine_deliver(engine *, request *, const char *payload);

/* Takes a copy of a whole message that has come by another way than the rings, and matches it. */
void engine_inject(engine *, int source, const message_header *, const char *payload);

/* Has the next receive find the message of a finished one of `any_size` again. */
void engine_put_back(engine *, const request *);

/* Aborts the sends to one rank, and nothing else. */
void engine_drop_sends(engine *, int to);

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

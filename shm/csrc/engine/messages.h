/* What sends and receives share. A message is a header in the eager ring, and then its payload: in
 * the same ring if it is small, in the bulk ring if it is large, or elsewhere if it is SOCKET.
 *
 * A DIRECT message has only its payload's location in the ring. The receiver consumes that once it
 * has read the payload, which completes the send. If it cannot read it, it says so first, and both
 * ends go on through the bulk ring.
 */
#pragma once

#include "engine/internal.h"

/* A large payload moves in steps, so that the reader can start before the writer has finished. */
static inline size_t step_bytes(const engine *e, const message_header *header)
{
    size_t capacity = e->rings.capacity[header->lane];
    if (header->lane == EAGER)
        return capacity;
    return smaller(larger(round_up(header->bytes / 4, LINE), LEAST_PIPELINE_STEP), capacity / 4);
}

static inline bool is_long(const engine *e, const message_header *header)
{
    return header->bytes >= e->tuning.stream_from;
}

static inline size_t bytes_in_ring(const message_header *header)
{
    return header->lane >= SOCKET ? 0 : header->bytes;
}

/* Both directions stop after a quarter of a bulk ring, so that they take turns. */
static inline size_t budget(const engine *e) { return e->rings.capacity[BULK] / 4; }

void sends_start(engine *, request *, waiter *);
void sends_cancel(engine *, request *);
void sends_abort_to(engine *, int to);
void sends_abort(engine *);

void receives_start(engine *, request *, waiter *);
void receives_cancel(engine *, request *);
void receives_abort(engine *);

/* Each returns whether anything moved. */
bool sends_advance(engine *, int to, waiter *);
bool receives_advance(engine *, int source, waiter *);

static inline void abort_each(engine *e, list *requests)
{
    for (request *r; (r = FIRST(requests, request, queue));)
        finish(e, r, ABORTED);
}

/* Rounds: every rank fills its mailbox or slot, arrives, and waits until all have.
 *
 * Arriving hands the other ranks the right to read what this rank wrote for the round. It also
 * hands back what they wrote for the round before. So once a round is complete, the other
 * mailbox and slot are free to fill, and no call needs a closing barrier.
 *
 * A pair of ranks swaps instead: each fills the mailbox and slot that it has just read, whose lines
 * are then in its cache already. So no rank may read its own back once it has arrived, nor fill
 * any bytes before it has read what came in them.
 */
#pragma once

#include "handover.h"
#include "wait.h"

/* One rank's view of a board; see layout.h. */
typedef struct {
    int rank, size;
    uint32_t round; /* the last one that this rank arrived at */
    size_t mailbox_bytes, mailbox_stride, slot_bytes;
    bell *bell;
    seat *seats;
    char *mailboxes, *slots;
    handover handover;
    int64_t *waited_ns; /* for each rank, the time spent in rounds that it came last to; or NULL */
} board;

size_t board_bytes(int size, size_t mailbox_bytes, size_t slot_bytes);

/* `round` is where counting starts: 0, or three or more below the wrap to test that. */
board board_at(char *memory, int rank, int size, size_t mailbox_bytes, size_t slot_bytes,
               uint32_t round);

/* Which mailbox and slot a rank fills for a round. */
static inline size_t place_of(const board *b, int rank, uint32_t round)
{
    return b->size == 2 ? (rank + round) % 2 : 2 * rank + round % 2;
}

static inline header *header_of(const board *b, int rank, uint32_t round)
{
    return (header *)(b->mailboxes + place_of(b, rank, round) * b->mailbox_stride);
}

static inline char *mailbox_of(const board *b, int rank, uint32_t round)
{
    return (char *)(header_of(b, rank, round) + 1);
}

static inline char *slot_of(const board *b, int rank, uint32_t round)
{
    return b->slots + place_of(b, rank, round) * b->slot_bytes;
}

static inline bool has_arrived(const board *b, int rank)
{
    if (rank == b->rank)
        return true;
    header *theirs = header_of(b, rank, b->round);
    return atomic_load_explicit(&theirs->round, memory_order_acquire) == b->round; /* [round] */
}

/* Arrives at the next round and waits for the others. False if the waiter gave up. */
bool round_run(board *, waiter *);

void seat_leave(board *);
bool seat_is_empty(const board *, int rank);

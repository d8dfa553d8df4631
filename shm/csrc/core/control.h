/* One rank's view of the control block: rounds, sleeping, and which ranks are still there.
 *
 * In a round every rank fills its mailbox or slot and arrives. The round is complete once all have.
 * Arriving hands the other ranks the right to read what this rank wrote for the round. It also
 * hands back what they wrote for the round before. So once a round is complete, the other
 * mailbox and slot are free to fill, and no call needs a closing barrier.
 *
 * A pair of ranks swaps instead: each fills the mailbox and slot that it has just read, whose lines
 * are then in its cache already. So no rank may read its own back once it has arrived, nor fill
 * any bytes before it has read what came in them.
 *
 * In a small group each rank reads all the others' headers. In a large one that would move a number
 * of cache lines that grows with the square of its size. There the ranks count their arrivals in a
 * tree: the last to arrive at a node sums up the node's children, and goes on to its parent. All
 * then read only the root. Sleepers are woken through a tree too: the last rank to arrive wakes one
 * in each block of ranks, and that one wakes the rest of its block.
 */
#pragma once

#include "core/wait.h"
#include "core/wide_slots.h"
#include "kernels/handover.h"

typedef struct {
    int rank, size;
    uint32_t round;    /* the last one that this rank arrived at */
    int first_missing; /* every rank below this one is known to have arrived there too */
    int last_missed;   /* the last rank that was found missing in that round, or -1 */
    size_t mailbox_bytes, mailbox_stride, slot_bytes;
    int fan_in;         /* the children of a node in the tree; 0 for no tree */
    int ranks_per_node; /* 0 unless the ranks lie on several NUMA nodes, in runs of this length */
    uint64_t bytes_from_other_nodes;
    group_status *group;
    sleepers *sleepers;
    tree_node *tree; /* the root, and then each level from the leaves up */
    rank_status *statuses;
    wake_up *wake_ups;
    char *mailboxes, *slots;
    handover handover;
    wide_slots wide;
} control;

size_t slots_offset(int size, size_t mailbox_bytes);
size_t control_bytes(int size, size_t mailbox_bytes, size_t slot_bytes);

/* `round` starts the counter: 0, or up to UINT32_MAX - 2 in tests of its wrapping around. */
control control_at(char *memory, int rank, int size, size_t mailbox_bytes, size_t slot_bytes,
                   uint32_t round);

static inline doorbell *doorbell_of(const control *c, int rank)
{
    return &c->wake_ups[rank].doorbell;
}

/* ---- Rounds ---- */

/* Which mailbox and slot a rank fills for a round. */
static inline size_t place_of(const control *c, int rank, uint32_t round)
{
    return c->size == 2 ? (rank + round) % 2 : 2 * rank + round % 2;
}

static inline round_header *header_of(const control *c, int rank, uint32_t round)
{
    return (round_header *)(c->mailboxes + place_of(c, rank, round) * c->mailbox_stride);
}

static inline char *mailbox_of(const control *c, int rank, uint32_t round)
{
    return (char *)(header_of(c, rank, round) + 1);
}

static inline char *slot_of(const control *c, int rank, uint32_t round)
{
    if (c->wide.are_taken)
        return wide_slot_of(&c->wide, rank, round);
    return c->slots + place_of(c, rank, round) * c->slot_bytes;
}

static inline size_t slot_capacity(const control *c)
{
    return c->wide.are_taken ? c->wide.bytes : c->slot_bytes;
}

static inline bool is_on_own_node(const control *c, int rank)
{
    return !c->ranks_per_node || rank / c->ranks_per_node == c->rank / c->ranks_per_node;
}

static inline void count_read(control *c, int from, size_t bytes)
{
    if (!is_on_own_node(c, from))
        c->bytes_from_other_nodes += bytes;
}

/* Arrives at the next round. The round before must be complete. */
void round_arrive(control *);

bool round_is_complete(control *);
void round_missing(control *, rank_set *);

/* Adds the other ranks' headers in a complete round to this rank's own. */
void round_sum_up(const control *, round_header *own);

/* ---- Sleeping ---- */

/* As `doorbell_announce`. Messages and departures always ring; a complete round only if asked. */
uint32_t control_announce(const control *, bool awaits_round);

/* Sleeps until the doorbell rings, a rank dies, or the time is up. It does not sleep if the number
 * of departures is not the one known. Returns false if a signal arrived. */
bool control_sleep(const control *, uint32_t announced, int known_departures, int64_t ns);

/* ---- Departures ---- */

void control_begin_leaving(const control *);
bool is_leaving(const control *, int rank);

void control_leave(const control *);
bool has_left(const control *, int rank);
bool has_died(const control *, int rank);

static inline bool has_departed(const control *c, int rank)
{
    return has_left(c, rank) || has_died(c, rank);
}

int count_departures(const control *);

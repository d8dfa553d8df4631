/* Every collective is a plan: the pieces that a rank sends, and where it puts those it gets.
 *
 * A piece is the bytes that one rank sends to another. It moves in chunks, one a round, through
 * the sender's mailbox if it fits there and through its slots if not. When each peer gets a
 * different piece, the mailbox or slot is divided into one lane for each.
 */
#pragma once

#include "reduce.h"
#include "round.h"

enum { EVERYONE = -1 };

typedef struct {
    char *data;
    size_t bytes;
} piece;

static inline bool overlap(piece a, piece b)
{
    return a.bytes && b.bytes && (uintptr_t)a.data < (uintptr_t)b.data + b.bytes &&
           (uintptr_t)b.data < (uintptr_t)a.data + a.bytes;
}

typedef struct {
    uint64_t signature, balance; /* see `header` */
    bool routed;                 /* rank i gets sends[i]; otherwise all get sends[own rank] */
    int audience;                /* the one rank that receives, or EVERYONE */
    bool one_way;                /* a broadcast: one rank sends, and all know how much */
    bool reducing;               /* what arrives is combined into receives[own rank] */
    reducer reducer;
    piece sends[MAX_RANKS];
    piece receives[MAX_RANKS];
} plan;

/* Sizes in bytes at which the method changes. The first two must be equal on all ranks. */
typedef struct {
    size_t courier_below; /* smaller pieces are left to the caller, once the ranks agree */
    size_t slice_from;    /* larger reductions are shared out, one slice for each rank */
    size_t stream_from;   /* larger outputs are written past the cache */
} tuning;

typedef enum { BY_COURIER, BY_MAILBOX, BY_SEGMENT, MISMATCHED, ABANDONED } outcome;

/* Runs the plan together with the other ranks, and reports the largest piece on any of them.
 * Nothing is written to `receives` before all ranks are known to agree. */
outcome plan_run(const plan *, board *, const tuning *, waiter *, size_t *largest);

/* One round that only compares headers. BY_MAILBOX if they agree. */
outcome plan_agree(board *, waiter *, uint64_t signature, uint64_t balance, size_t own_largest,
                   size_t *largest);

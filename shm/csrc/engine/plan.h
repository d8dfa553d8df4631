/* Every collective is a plan: the pieces that a rank sends, and where it puts those it gets.
 *
 * A piece is the bytes that one rank sends to another. It moves in chunks, one a round, through
 * the sender's mailbox if it fits there and through its slots if not. When each peer gets a
 * different piece, the mailbox or slot is divided into one share for each.
 */
#pragma once

#include "core/direct.h"
#include "kernels/reduce.h"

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

typedef enum { BY_EXTERNAL, BY_MAILBOX, BY_SEGMENT, BY_ARENA, BY_KERNEL, TRANSPORTS } transport;

typedef struct {
    /* The caller sets these, and leaves the rest zero. */
    piece *sends, *receives;     /* one for each rank */
    uint64_t signature, balance; /* see `round_header` */
    int audience;                /* the one rank that receives, or EVERYONE */
    bool routed;                 /* rank i gets sends[i]; otherwise all get sends[own rank] */
    bool one_way;                /* a broadcast: one rank sends, and all know how much */
    bool reducing;               /* what arrives is combined into receives[own rank] */
    reducer reducer;

    /* Instead, each rank sends a string of any length that fits its mailbox. The plan points
     * `receives` into `strings`, which the caller frees, and sets `continues` if any has more. */
    bool of_strings, continues;
    char *strings;

    enum {
        UNSTARTED,
        CHOOSING, /* in a round that finds out whether the pieces are below `external_below` */
        AGREEING, /* in the round that compares the calls */
        MOVING,   /* through the mailboxes or slots */
        /* The rest are those of direct_plan.h. */
        MAPPING,   /* in a round that finds out whether every rank can map the others' arenas */
        ON_ARRAYS, /* between rounds */
        CLOSING,   /* in the round after which nobody touches the arrays */
        ABANDONED, /* a rank has left, so its arrays cannot be trusted, and the call cannot end */
    } phase;
    bool sliced, streaming;
    uint32_t offer;              /* OFFERS_ARENA, OFFERS_ADDRESS or 0 */
    uint32_t flags, offer_round; /* the flags of this rank's header, and then of all the ranks' */
    size_t largest; /* the largest piece: this rank's at first, and anybody's once they agree */
    size_t mailbox_share, slot_share;
    size_t chunk; /* the number of the one that is on its way */
} plan;

static inline bool is_listening(const plan *p, int rank)
{
    return p->audience == EVERYONE || p->audience == rank;
}

/* Sizes in bytes at which the method changes. All but the last two must be equal on all ranks. */
typedef struct {
    size_t external_below; /* smaller pieces are left to the caller, once the ranks agree */
    size_t slice_from;     /* from this size, each rank reduces one slice */
    size_t direct_from;    /* from this size, pieces in an arena are not staged */
    size_t stream_from;    /* a call that reads and writes this much writes past the cache */
    size_t kernel_from;    /* from this size, other pieces may be read through the kernel */
} tuning;

typedef enum {
    PLAN_CONTINUES,
    PLAN_FINISHED,
    PLAN_IS_EXTERNAL,
    PLAN_MISMATCHED, /* all ranks learn this in the same round, before any output is written */
    PLAN_OUT_OF_MEMORY,
} plan_status;

size_t plan_largest_sent(const plan *, int rank, int size);

/* Arrives at the next round with a header that describes the call, and has the plan's `flags`. */
void plan_arrive(plan *, control *);

/* Does the work up to the next round's arrival at most. The current round must be complete. */
plan_status plan_step(plan *, control *, peer_memory *, const tuning *);

/* How a finished plan's pieces travelled. */
transport plan_transport(const plan *);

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

static inline piece part_of(piece whole, size_t offset, size_t limit)
{
    if (offset >= whole.bytes)
        return (piece){NULL, 0};
    return (piece){whole.data + offset, smaller(limit, whole.bytes - offset)};
}

typedef enum { BY_SOCKET, BY_MAILBOX, BY_SEGMENT, BY_ARENA, BY_KERNEL, TRANSPORTS } transport;

typedef struct {
    /* The caller sets these, and leaves the rest zero. */
    piece *sends, *receives;     /* one for each rank */
    uint64_t signature, balance; /* see `round_header` */
    int audience;                /* the one rank that receives, or EVERYONE */
    bool routed;                 /* rank i gets sends[i]; otherwise all get sends[own rank] */
    bool one_way;                /* a broadcast: one rank sends, and all know how much */
    bool reducing;               /* what arrives is combined into receives[own rank] */
    uint32_t caveats;            /* any of WRITES_SHARED, FROM_CALLBACK and AMID_CALLBACKS */
    reducer reducer;
    bool is_scan; /* only the pieces of the first `scan_sources` ranks are combined */
    int scan_sources;
    piece identity;    /* one element, which fills the output if there are none */
    int scaled_pieces; /* so many pieces to send are copies, to be multiplied by `factor` first */
    double factor;

    /* Instead, each rank sends a string of any length that fits its mailbox. The plan points
     * `receives` into `strings`, which the caller frees, and sets `continues` if any has more. */
    bool of_strings, continues;
    char *strings;

    size_t sent, received, largest_sent; /* this rank's bytes, from `plan_measure` */

    enum {
        UNSTARTED,
        CHOOSING, /* in a round that finds out whether the pieces are below `socket_below` */
        AGREEING, /* in the round that compares the calls */
        DOUBTFUL, /* until the caller has checked that the ranks' arrays do not overlap */
        MOVING,   /* through the mailboxes or slots */
        /* The rest are those of direct_plan.h. */
        MAPPING,   /* in a round that finds out whether every rank can map the others' arenas */
        ON_ARRAYS, /* between rounds */
        CLOSING,   /* in the round after which nobody touches the arrays */
        ABANDONED, /* a rank has left, so its arrays cannot be trusted, and the call cannot end */
    } phase;
    bool sliced, streaming;
    bool by_nodes; /* each byte is to cross between NUMA nodes as seldom as it can */
    enum { WIDE_UNASKED, WIDE_ASKED, WIDE_REFUSED } wide;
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
    size_t socket_below; /* smaller pieces are left to the caller, once the ranks agree */
    size_t slice_from;   /* from this size, each rank reduces one slice */
    size_t direct_from;  /* from this size, pieces in an arena are not staged */
    size_t stream_from;  /* a call that reads and writes this much writes past the cache */
    size_t kernel_from;  /* from this size, other pieces may be read through the kernel */
} tuning;

/* Call this once the pieces are known. */
void plan_measure(plan *, int size);

void plan_fill_with_identity(const plan *);

/* Arrives at the next round with a header that describes the call, and has the plan's `flags`. */
void plan_arrive(plan *, control *);

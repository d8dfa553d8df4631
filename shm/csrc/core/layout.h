/* The memory that the ranks of one group share, and who writes each field.
 *
 *   control block
 *   +--------------------------------+
 *   | round_sleepers                 |  any rank
 *   +--------------------------------+
 *   | doorbell[rank]                 |  any rank
 *   +--------------------------------+
 *   | rank_status[rank]              |  that rank, and the kernel when that rank dies
 *   +--------------------------------+
 *   | mailbox[rank][round % 2]       |  that rank; a pair has only two, and swaps them
 *   |   header, then mailbox_bytes   |
 *   +--------------------------------+  (page boundary)
 *   | slot[rank][round % 2]          |  the same
 *   |   slot_bytes                   |
 *   +--------------------------------+
 *
 *   rings
 *   +--------------------------------+
 *   | bytes written [from][to]       |  rank `from`
 *   +--------------------------------+
 *   | bytes read [to][from]          |  rank `to`
 *   +--------------------------------+
 *   | eager ring[from][to]           |  rank `from`
 *   +--------------------------------+  (page boundary; the rest is reserved on first use)
 *   | bulk ring[from][to]            |  rank `from`
 *   +--------------------------------+
 *
 * Fresh memory is all zeros, and that is a valid start for both.
 */
#pragma once

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "core/tuning.h"

enum {
    MAX_RANKS = 64,
    LINE = 128, /* two 64-byte cache lines, because processors fetch them in pairs */
    PAGE = 4096,
    GRAIN = 32, /* chunks are multiples of the widest element, so none is ever split */
    RECORD_BYTES = 504,
};

/* Bit i stands for rank i. */
typedef uint64_t rank_set;

static inline rank_set only(int rank) { return (rank_set)1 << rank; }

/* Removes the lowest rank from a set that is not empty, and returns it. */
static inline int pop_rank(rank_set *ranks)
{
    int rank = __builtin_ctzll(*ranks);
    *ranks &= *ranks - 1;
    return rank;
}

/* The futex that threads sleep on. Bit 0 says that one sleeps; the other bits count wake-ups. */
typedef _Atomic uint32_t doorbell;

/* A robust futex, which the kernel marks when its owner dies; see liveness.h. */
typedef struct life_sign {
    struct life_sign *next; /* an address in the owner's process, for the kernel to follow */
    _Atomic uint32_t word;
} life_sign;

typedef struct {
    alignas(LINE) life_sign life;
    _Atomic rank_set blocked_on; /* the ranks that this one has stalled sends to */
    _Atomic uint32_t left;
    uint32_t record_bytes;
    char record[RECORD_BYTES]; /* whom this rank blames; final once it has left or died */
} rank_status;

/* Opens a mailbox. The first payload bytes share its cache line. */
typedef struct {
    _Atomic uint32_t round; /* wraps; only ever compared for equality */
    uint32_t continues;     /* this rank's byte string is not all that it has to send */
    uint64_t signature;     /* what must be equal on all ranks */
    uint64_t balance;       /* pieces sent minus pieces expected; sums to zero over all ranks */
    uint64_t largest;       /* bytes in the largest piece that this rank sends */
} round_header;

/* Where a message's payload travels. The engine does not move EXTERNAL ones itself. */
typedef enum { EAGER, BULK, EXTERNAL } lane;

/* How many bytes have ever passed one end of the eager ring and of the bulk ring. */
typedef struct {
    _Atomic uint64_t bytes[2];
} cursors;

/* Goes through the eager ring ahead of each message's payload. */
typedef struct {
    int64_t tag;
    uint64_t bytes, dtype;
    uint32_t item_bytes;
    uint32_t lane : 2;
    uint32_t serial : 30; /* identifies an EXTERNAL payload */
} message_header;

static_assert(MAX_RANKS <= 8 * sizeof(rank_set), "a set can hold every rank");
static_assert(sizeof(message_header) == 32, "a small payload fits in its header's cache line");
static_assert(sizeof(rank_status) % LINE == 0, "no two ranks' statuses share a line");
static_assert(sizeof(round_header) == GRAIN, "a mailbox is aligned for any element");
static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LONG_LOCK_FREE == 2,
              "only lock-free atomics work between processes");

static inline size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}
static inline size_t round_down(size_t bytes, size_t unit) { return bytes / unit * unit; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }

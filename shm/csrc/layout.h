/* The memory that the ranks of one group share, and who writes each field.
 *
 *   board
 *   +--------------------------------+
 *   | bell                           |  any rank
 *   +--------------------------------+
 *   | seat[rank]                     |  that rank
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
 *   | bell[rank]                     |  any rank
 *   +--------------------------------+
 *   | cursors[rank][peer]            |  that rank
 *   +--------------------------------+
 *   | narrow ring[from][to]          |  rank `from`
 *   +--------------------------------+  (page boundary; the rest is reserved on first use)
 *   | wide ring[from][to]            |  rank `from`
 *   +--------------------------------+
 *
 * Fresh memory is all zeros, and that is a valid start for both.
 */
#pragma once

#include <assert.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stddef.h>
#include <stdint.h>

enum {
    MAX_RANKS = 64,
    LINE = 128, /* two 64-byte cache lines, because processors fetch them in pairs */
    PAGE = 4096,
    GRAIN = 32, /* chunks are multiples of the widest element, so none is ever split */
    NOTE_BYTES = 504,
};

/* What sleepers sleep on. Bit 0: somebody sleeps. The other bits count the wake-ups. */
typedef struct {
    alignas(LINE) _Atomic uint32_t word;
} bell;

/* A rank's last words. The note is final once `left` is set or the rank is dead. */
typedef struct {
    _Atomic uint32_t left;
    uint32_t note_bytes;
    char note[NOTE_BYTES];
} seat;

/* Opens a mailbox. The first payload bytes share its cache line. */
typedef struct {
    _Atomic uint32_t round; /* wraps; only ever compared for equality */
    uint32_t unused;
    uint64_t signature; /* what must be equal on all ranks */
    uint64_t balance;   /* pieces sent minus pieces expected; sums to zero over all ranks */
    uint64_t largest;   /* bytes in the largest piece that this rank sends */
} header;

typedef enum { NARROW, WIDE, COURIER } lane_kind;

/* How many bytes a rank has ever written to a peer and read from it, in each ring. */
typedef struct {
    _Atomic uint64_t written[2], read[2];
} cursors;

/* Goes through the narrow ring ahead of each message's payload. */
typedef struct {
    int64_t tag;
    uint64_t bytes, dtype;
    uint32_t item_bytes; /* with `kind`, lets an error name the dtype */
    char kind;
    uint8_t lane;
    uint16_t unused;
} message;
#define MESSAGE_FORMAT "=qQQIcB2x"

static_assert(sizeof(message) == 32, "as MESSAGE_FORMAT says");
static_assert(LINE % sizeof(cursors) == 0, "no cursors straddle a line");
static_assert(sizeof(bell) == LINE, "a bell has its lines to itself");
static_assert(sizeof(seat) % LINE == 0, "no two seats share a line");
static_assert(sizeof(header) == GRAIN, "the payload after a header is aligned for any element");
static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LONG_LOCK_FREE == 2,
              "only lock-free atomics work between processes");

static inline size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}
static inline size_t round_down(size_t bytes, size_t unit) { return bytes / unit * unit; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }

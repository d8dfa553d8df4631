/* The memory that the ranks of one group share, and who writes each field.
 *
 *   control block
 *   +--------------------------------+
 *   | group_status                   |  any rank
 *   +--------------------------------+
 *   | tree_node[index]               |  the ranks below that node; only in a large group
 *   +--------------------------------+
 *   | sleepers[block]                |  the ranks of that block, and whoever wakes them
 *   +--------------------------------+
 *   | wake_up[rank]                  |  any rank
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
 *   | senders[to]                    |  each rank that has sent to `to`
 *   +--------------------------------+  (page boundary; the rest is reserved on first use)
 *   | pair[from][to]                 |
 *   |   cursors of bytes written     |  rank `from`
 *   |   cursors of bytes read        |  rank `to`
 *   |   eager ring                   |  rank `from`
 *   +--------------------------------+  (page boundary)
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

#include "base/sizes.h"
#include "base/tuning.h"
#include "core/rank_set.h"

enum {
    LINE = 128, /* two 64-byte cache lines, because processors fetch them in pairs */
    PAGE = 4096,
    GRAIN = 32, /* chunks are multiples of the widest element, so none is ever split */
    RECORD_BYTES = 504,
};

/* The futex that threads sleep on. Bit 0 says that one sleeps; the other bits count wake-ups. */
typedef _Atomic uint32_t doorbell;

/* A robust futex, which the kernel marks when its owner dies; see liveness.h. */
typedef struct life_sign {
    struct life_sign *next; /* an address in the owner's process, for the kernel to follow */
    _Atomic uint32_t word;
} life_sign;

typedef struct {
    alignas(LINE) _Atomic uint64_t blocks_with_sleepers;
    alignas(LINE) _Atomic uint32_t anyone_left;
} group_status;

/* The ranks of one block that sleep until the round is complete. */
typedef struct {
    alignas(LINE) _Atomic uint64_t ranks;
} sleepers;

typedef struct {
    alignas(LINE) doorbell doorbell;
    _Atomic uint64_t to_wake; /* the ranks of its block that this one must wake in turn */
} wake_up;

/* What a peer needs to reach a rank's own memory; see direct.h. */
typedef struct {
    int32_t pid;
    uint64_t cookie, cookie_address; /* the first is stored at the second, in that process */
    int32_t arena_fd;                /* this and the rest are written before their first use */
    uint64_t arena_inode, arena_bytes;
} memory_info;

typedef struct {
    alignas(LINE) life_sign life;
    _Atomic uint32_t left;
    _Atomic uint32_t leaving;               /* only its unfinished sends keep it from leaving */
    shared_set blocked_on;                  /* the ranks that this one has stalled sends to */
    alignas(LINE) _Atomic uint32_t writing; /* it may be writing to its peers' arrays */
    memory_info memory;
    uint32_t record_bytes;
    char record[RECORD_BYTES]; /* whom this rank blames; final once it has left or died */
} rank_status;

enum {
    CONTINUES = 1,        /* this rank's byte string is not all that it has to send */
    HAS_STAGED = 2,       /* it has put its first chunk in its mailbox or slot */
    OFFERS_ARENA = 4,     /* it has put its arrays' offsets in its arena there instead */
    OFFERS_ADDRESS = 8,   /* or their addresses, to be read through the kernel */
    CANNOT_REACH = 16,    /* it has failed to map a peer's arena, or to read at its address */
    WRITES_SHARED = 32,   /* an output of its call lies in memory that other ranks may map too */
    FROM_CALLBACK = 64,   /* a callback of a message, or of another group's work, has started it */
    AMID_CALLBACKS = 128, /* or it is from elsewhere, while such a callback may yet start one */
    CALLS_DIFFER = 256    /* only in a summary: not all the signatures are equal */
};

/* Opens a mailbox, whose first payload bytes share its cache line. The same type holds the summary
 * of several ranks' calls. */
typedef struct {
    uint64_t signature; /* what must be equal on all ranks */
    uint64_t balance;   /* pieces sent minus pieces expected; sums to zero over all ranks */
    uint64_t largest;   /* bytes in the largest piece that this rank sends */
    uint32_t flags;
    _Atomic uint32_t round; /* wraps; only ever compared for equality */
} round_header;

/* In a large group the ranks arrive at a tree of these, so that none reads every header. */
typedef struct {
    alignas(LINE) _Atomic uint32_t arrivals;
    alignas(LINE) round_header summary; /* its `round` is used only in the root */
    int last_to_arrive;
} tree_node;

/* Where a message's payload travels. The engine does not move SOCKET ones itself, and a DIRECT
 * one stays in the sender's memory until the receiver has read it. */
typedef enum { EAGER, BULK, SOCKET, DIRECT } lane;

/* The two ways to read another process's memory, as bits. */
typedef enum { THROUGH_ARENA = 1, THROUGH_KERNEL = 2 } access_method;

/* One end of a pair's eager ring and bulk ring. */
typedef struct {
    alignas(LINE) _Atomic uint64_t bytes[2]; /* how many have ever passed this end of each */
    _Atomic uint32_t refused_methods;        /* those that have failed; only at the reader's end */
} cursors;

/* Follows the header of a DIRECT message. */
typedef struct {
    uint64_t address; /* an offset in the sender's arena, or an address in its process */
    uint64_t method;
} payload_location;

/* Goes through the eager ring ahead of each message's payload. */
typedef struct {
    int64_t tag;
    uint64_t bytes, dtype;
    uint32_t item_bytes;
    uint32_t lane : 2;
    uint32_t serial : 30; /* identifies a SOCKET payload */
} message_header;

static_assert(sizeof(message_header) == 32, "a small payload fits in its header's cache line");
static_assert(sizeof(rank_status) % LINE == 0, "no two ranks' statuses share a line");
static_assert(sizeof(round_header) == GRAIN, "a mailbox is aligned for any element");
static_assert(ATOMIC_INT_LOCK_FREE == 2 && ATOMIC_LONG_LOCK_FREE == 2,
              "only lock-free atomics work between processes");

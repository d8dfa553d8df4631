/* Every tuned size that is compiled in. The sizes that depend on the machine or on the group come
 * from Python; see zmqdist/transports/tuning.py. The collective benchmarks in bench/ show each. */
#pragma once

enum {
    KIB = 1024,
    MIB = 1024 * KIB,

    /* A shorter copy is left to memcpy, which starts faster than our vector loop. */
    COPY_LOOP_FROM = 1 * KIB,
    /* A shorter copy is not timed, since reading the clock would slow it noticeably. */
    COPY_TIMED_FROM = 16 * KIB,
    /* A reduction keeps partial results in a block of this size, in the first-level cache. */
    REDUCE_BLOCK = 4 * KIB,

    /* A round among n ranks takes about as long as copying n * n times this many bytes. */
    ROUND_COST_BYTES = 1 * KIB,
    /* A broadcast or a large message is not pipelined in smaller steps than this. */
    LEAST_PIPELINE_STEP = 16 * KIB,

    /* A call of so many chunks asks for the wide slots, which costs it two more rounds. */
    WIDE_FROM_CHUNKS = 8,
    /* A chunk that is not divided into shares is no longer than this, so that it stays cached. */
    LONGEST_WHOLE_CHUNK = 256 * KIB,

    /* Direct access to a peer's array moves this much between checks that the peer is still there.
     */
    DIRECT_STEP = 512 * KIB,
    /* A direct reduction hands each result of this size on while it is in the cache. */
    DIRECT_BLOCK = 8 * KIB,

    /* Moving this much takes long enough to be worth releasing the GIL for. */
    SLOW_BYTES = 128 * KIB,
    /* The background thread takes over an asynchronous request of this size at once. */
    URGENT_BYTES = 1 * MIB,
    /* After this much SOCKET payload, a sender waits until its receiver has caught up. */
    BACKLOG_BYTES = 1 * MIB,
    /* How much a waiting rank takes in, unasked, from each blocked sender; see `sends_stall`. */
    INTAKE_BYTES = 16 * MIB,
};

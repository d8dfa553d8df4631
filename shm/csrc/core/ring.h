/* Byte streams with one writer and one reader, two for every ordered pair of ranks; see layout.h.
 *
 * Committing hands the reader the right to read those bytes. Consuming hands the writer the right
 * to overwrite them. Neither wakes the other end: the caller rings its doorbell.
 */
#pragma once

#include "core/layout.h"
#include "kernels/handover.h"

/* One rank's ends. Capacities are powers of two. Arrays of two are indexed by EAGER and BULK. */
typedef struct {
    int rank, size;
    size_t capacity[2];
    int fd;
    char *segment, *senders, *pairs, *bulk;
    rank_set known_senders;
    /* Private copies of the shared cursors, which save fetching a line from the other end. */
    struct {
        uint64_t written, read, known_read_by_peer;
    } ends[MAX_RANKS][2];
    handover handover;
} rings;

/* `senders_bytes` must be reserved from the start. `rings_bytes` adds all the eager rings. */
size_t senders_bytes(int size);
size_t rings_bytes(int size, size_t eager_bytes);

/* The struct must be zero. The rings start at `offset` in the segment, which maps the file `fd`. */
void rings_init(rings *, char *segment, int fd, size_t offset, int rank, int size,
                size_t eager_bytes, size_t bulk_bytes);

/* A writer does this before it first uses a ring, EAGER before BULK. False if memory is short. */
bool ring_reserve(rings *, int to, lane);

/* The ranks that have reserved a ring to this one. */
const rank_set *ring_senders(rings *);

/* A reader says that it cannot reach the writer's memory in this way, and the writer asks. */
void ring_refuse(const rings *, int from, access_method);
bool ring_is_refused(const rings *, int to, access_method);

/* How many of `wanted` bytes can be written now. */
size_t ring_room(rings *, int to, lane, size_t wanted);
size_t ring_unread(rings *, int from, lane);

/* Copy without telling the other end. The caller has checked that the bytes fit, or are there.
 * Reading into NULL skips them. `is_long` says that their message is too long for the cache. */
void ring_write(rings *, int to, lane, const void *data, size_t bytes, bool is_long);
void ring_read(rings *, int from, lane, void *data, size_t bytes, bool is_long);

/* Tell the other end about everything written, or read, so far. */
void ring_commit(const rings *, int to, lane);
void ring_consume(const rings *, int from, lane);

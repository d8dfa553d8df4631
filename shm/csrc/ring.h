/* Byte streams with one writer and one reader, between every two ranks; see layout.h.
 *
 * Moving `written` hands the reader the right to read those bytes. Moving `read` hands the
 * writer the right to overwrite them.
 */
#pragma once

#include "handover.h"
#include "wait.h"

/* One rank's view. Capacities are powers of two. */
typedef struct {
    int rank, size;
    size_t capacity[2];
    char *data[2];
    bell *bells;
    char *cursor_rows;
    handover handover;
} rings;

size_t rings_bytes(int size, size_t ring_bytes);
rings rings_at(char *memory, char *wide_memory, int rank, int size, size_t ring_bytes,
               size_t wide_bytes);

size_t ring_unread(const rings *, int from, int to, lane_kind);
size_t ring_room(const rings *, int to, lane_kind);

/* Copy `skip` bytes past the cursor, without moving it. The caller has checked that they fit. */
void ring_put(rings *, int to, lane_kind, size_t skip, const void *data, size_t bytes);
void ring_get(const rings *, int from, lane_kind, size_t skip, void *data, size_t bytes);

/* Move the cursor and wake the other end. */
void ring_commit(const rings *, int to, lane_kind, size_t bytes);
void ring_consume(const rings *, int from, lane_kind, size_t bytes);

/* Move bytes for as long as the other end keeps up, and return how many. Never sleep. */
size_t ring_write(rings *, int to, lane_kind, const char *data, size_t bytes, const waiter *);
size_t ring_read(const rings *, int from, lane_kind, char *data, size_t bytes, const waiter *);

/* Grows whenever a peer writes to this rank or reads from it. */
uint64_t rings_activity(const rings *);

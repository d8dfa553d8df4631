#include "core/ring.h"

#include "kernels/copy.h"

static size_t row_bytes(int size) { return round_up(size * sizeof(cursors), LINE); }
static size_t data_offset(int size) { return 2 * size * row_bytes(size); }

size_t rings_bytes(int size, size_t eager_bytes)
{
    return round_up(data_offset(size) + size * size * eager_bytes, PAGE);
}

void rings_init(rings *r, char *memory, char *bulk_memory, int rank, int size, size_t eager_bytes,
                size_t bulk_bytes)
{
    *r = (rings){
        .rank = rank,
        .size = size,
        .capacity = {eager_bytes, bulk_bytes},
        .row_bytes = row_bytes(size),
        .data = {memory + data_offset(size), bulk_memory},
        .written_rows = memory,
        .read_rows = memory + size * row_bytes(size),
    };
}

static _Atomic uint64_t *cursor(const rings *r, char *rows, int owner, int peer, lane lane)
{
    return &((cursors *)(rows + owner * r->row_bytes))[peer].bytes[lane];
}

static size_t ring_offset(const rings *r, int from, int to, lane lane)
{
    return (from * r->size + to) * r->capacity[lane];
}

size_t bulk_ring_offset(const rings *r, int to) { return ring_offset(r, r->rank, to, BULK); }

size_t ring_room(rings *r, int to, lane lane, size_t wanted)
{
    uint64_t written = r->ends[to][lane].written, *read = &r->ends[to][lane].known_read_by_peer;
    if (r->capacity[lane] - (written - *read) < wanted)
        *read = atomic_load_explicit(cursor(r, r->read_rows, to, r->rank, lane),
                                     memory_order_acquire); /* [ring] */
    return smaller(wanted, r->capacity[lane] - (written - *read));
}

size_t ring_unread(const rings *r, int from, lane lane)
{
    uint64_t written = atomic_load_explicit(cursor(r, r->written_rows, from, r->rank, lane),
                                            memory_order_acquire); /* [ring] */
    return written - r->ends[from][lane].read;
}

void ring_write(rings *r, int to, lane lane, const void *data, size_t bytes)
{
    char *ring = r->data[lane] + ring_offset(r, r->rank, to, lane);
    size_t start = r->ends[to][lane].written & (r->capacity[lane] - 1);
    size_t before_wrap = smaller(bytes, r->capacity[lane] - start);
    hand_over(&r->handover, ring + start, data, before_wrap);
    if (before_wrap < bytes)
        hand_over(&r->handover, ring, (const char *)data + before_wrap, bytes - before_wrap);
    r->ends[to][lane].written += bytes;
}

void ring_read(rings *r, int from, lane lane, void *data, size_t bytes)
{
    const char *ring = r->data[lane] + ring_offset(r, from, r->rank, lane);
    size_t start = r->ends[from][lane].read & (r->capacity[lane] - 1);
    size_t before_wrap = smaller(bytes, r->capacity[lane] - start);
    if (data) {
        copy(data, ring + start, before_wrap);
        copy((char *)data + before_wrap, ring, bytes - before_wrap);
    }
    r->ends[from][lane].read += bytes;
}

void ring_commit(const rings *r, int to, lane lane)
{
    atomic_store_explicit(cursor(r, r->written_rows, r->rank, to, lane), r->ends[to][lane].written,
                          memory_order_release); /* [ring] */
}

void ring_consume(const rings *r, int from, lane lane)
{
    atomic_store_explicit(cursor(r, r->read_rows, r->rank, from, lane), r->ends[from][lane].read,
                          memory_order_release); /* [ring] */
}

#include "ring.h"

#include "copy.h"

/* A long write is handed over in this many steps a lap, so that both ends copy at once. */
enum { STEPS = 4 };

static size_t row_bytes(int size) { return round_up(size * sizeof(cursors), LINE); }
static size_t data_offset(int size) { return size * (sizeof(bell) + row_bytes(size)); }

size_t rings_bytes(int size, size_t ring_bytes)
{
    return round_up(data_offset(size) + size * size * ring_bytes, PAGE);
}

rings rings_at(char *memory, char *wide_memory, int rank, int size, size_t ring_bytes,
               size_t wide_bytes)
{
    return (rings){
        .rank = rank,
        .size = size,
        .capacity = {ring_bytes, wide_bytes},
        .data = {memory + data_offset(size), wide_memory},
        .bells = (bell *)memory,
        .cursor_rows = memory + size * sizeof(bell),
    };
}

static cursors *cursors_of(const rings *r, int owner, int peer)
{
    return (cursors *)(r->cursor_rows + owner * row_bytes(r->size)) + peer;
}

static uint64_t written(const rings *r, int from, int to, lane_kind lane)
{
    return atomic_load_explicit(&cursors_of(r, from, to)->written[lane],
                                memory_order_acquire); /* [ring] */
}

static uint64_t taken(const rings *r, int from, int to, lane_kind lane)
{
    return atomic_load_explicit(&cursors_of(r, to, from)->read[lane],
                                memory_order_acquire); /* [ring] */
}

static void advance(const rings *r, _Atomic uint64_t *cursor, size_t bytes, int peer)
{
    uint64_t before = atomic_load_explicit(cursor, memory_order_relaxed);
    atomic_store_explicit(cursor, before + bytes, memory_order_release); /* [ring] */
    bell_ring(&r->bells[peer]);
}

size_t ring_unread(const rings *r, int from, int to, lane_kind lane)
{
    return written(r, from, to, lane) - taken(r, from, to, lane);
}

size_t ring_room(const rings *r, int to, lane_kind lane)
{
    return r->capacity[lane] - ring_unread(r, r->rank, to, lane);
}

static char *ring_of(const rings *r, int from, int to, lane_kind lane)
{
    return r->data[lane] + (from * r->size + to) * r->capacity[lane];
}

void ring_put(rings *r, int to, lane_kind lane, size_t skip, const void *data, size_t bytes)
{
    char *ring = ring_of(r, r->rank, to, lane);
    size_t start = (written(r, r->rank, to, lane) + skip) & (r->capacity[lane] - 1);
    size_t before_wrap = smaller(bytes, r->capacity[lane] - start);
    hand_over(&r->handover, ring + start, data, before_wrap);
    hand_over(&r->handover, ring, (const char *)data + before_wrap, bytes - before_wrap);
}

void ring_get(const rings *r, int from, lane_kind lane, size_t skip, void *data, size_t bytes)
{
    const char *ring = ring_of(r, from, r->rank, lane);
    size_t start = (taken(r, from, r->rank, lane) + skip) & (r->capacity[lane] - 1);
    size_t before_wrap = smaller(bytes, r->capacity[lane] - start);
    copy(data, ring + start, before_wrap);
    copy((char *)data + before_wrap, ring, bytes - before_wrap);
}

void ring_commit(const rings *r, int to, lane_kind lane, size_t bytes)
{
    advance(r, &cursors_of(r, r->rank, to)->written[lane], bytes, to);
}

void ring_consume(const rings *r, int from, lane_kind lane, size_t bytes)
{
    advance(r, &cursors_of(r, r->rank, from)->read[lane], bytes, from);
}

typedef struct {
    const rings *rings;
    int peer;
    lane_kind lane;
    size_t available;
} end;

static bool has_room(void *subject)
{
    end *e = subject;
    return (e->available = ring_room(e->rings, e->peer, e->lane)) > 0;
}

static bool has_bytes(void *subject)
{
    end *e = subject;
    return (e->available = ring_unread(e->rings, e->peer, e->rings->rank, e->lane)) > 0;
}

/* Waits a moment for the other end only once something has moved, that is, in mid-stream. */
static size_t next_step(end *e, condition ready, size_t done, size_t bytes, const waiter *w)
{
    if (done == bytes || !(done ? spin_until(ready, e, w) : ready(e)))
        return 0;
    return smaller(smaller(bytes - done, e->available), e->rings->capacity[e->lane] / STEPS);
}

size_t ring_write(rings *r, int to, lane_kind lane, const char *data, size_t bytes, const waiter *w)
{
    end e = {r, to, lane, 0};
    size_t done = 0;
    for (size_t step; (step = next_step(&e, has_room, done, bytes, w)); done += step) {
        ring_put(r, to, lane, 0, data + done, step);
        ring_commit(r, to, lane, step);
    }
    return done;
}

size_t ring_read(const rings *r, int from, lane_kind lane, char *data, size_t bytes,
                 const waiter *w)
{
    end e = {r, from, lane, 0};
    size_t done = 0;
    for (size_t step; (step = next_step(&e, has_bytes, done, bytes, w)); done += step) {
        ring_get(r, from, lane, 0, data + done, step);
        ring_consume(r, from, lane, step);
    }
    return done;
}

uint64_t rings_activity(const rings *r)
{
    uint64_t sum = 0;
    for (int peer = 0; peer < r->size; peer++)
        for (lane_kind lane = NARROW; lane <= WIDE; lane++)
            sum += written(r, peer, r->rank, lane) + taken(r, r->rank, peer, lane);
    return sum;
}

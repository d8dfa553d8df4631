#include "core/ring.h"

#include "core/reserve.h"
#include "kernels/copy.h"

static size_t pair_bytes(size_t eager_bytes) { return 2 * sizeof(cursors) + eager_bytes; }

size_t senders_bytes(int size) { return round_up(size * LINE, PAGE); }

size_t rings_bytes(int size, size_t eager_bytes)
{
    return senders_bytes(size) + round_up(size * size * pair_bytes(eager_bytes), PAGE);
}

void rings_init(rings *r, char *segment, int fd, size_t offset, int rank, int size,
                size_t eager_bytes, size_t bulk_bytes)
{
    r->rank = rank;
    r->size = size;
    r->capacity[EAGER] = eager_bytes;
    r->capacity[BULK] = bulk_bytes;
    r->segment = segment;
    r->fd = fd;
    r->senders = segment + offset;
    r->pairs = r->senders + senders_bytes(size);
    r->bulk = r->senders + rings_bytes(size, eager_bytes);
}

enum { WRITER, READER };

static cursors *cursors_of(const rings *r, int from, int to, int end)
{
    return (cursors *)(r->pairs + (from * r->size + to) * pair_bytes(r->capacity[EAGER])) + end;
}

static char *ring_of(const rings *r, int from, int to, lane lane)
{
    return lane == EAGER ? (char *)(cursors_of(r, from, to, READER) + 1)
                         : r->bulk + (from * r->size + to) * r->capacity[BULK];
}

static _Atomic uint64_t *senders_of(const rings *r, int to)
{
    return (_Atomic uint64_t *)(r->senders + to * LINE);
}

bool ring_reserve(rings *r, int to, lane lane)
{
    char *start =
        lane == EAGER ? (char *)cursors_of(r, r->rank, to, WRITER) : ring_of(r, r->rank, to, BULK);
    size_t bytes = lane == EAGER ? pair_bytes(r->capacity[EAGER]) : r->capacity[BULK];
    if (reserve_range(r->fd, start - r->segment, bytes) != 0)
        return false;
    shared_set_add(senders_of(r, to), r->rank);
    return true;
}

const rank_set *ring_senders(rings *r)
{
    set_add_shared(&r->known_senders, senders_of(r, r->rank), r->size);
    return &r->known_senders;
}

void ring_refuse(const rings *r, int from, access_method method)
{
    cursors_of(r, from, r->rank, READER)->refused_methods |= method;
}

bool ring_is_refused(const rings *r, int to, access_method method)
{
    return cursors_of(r, r->rank, to, READER)->refused_methods & method;
}

size_t ring_room(rings *r, int to, lane lane, size_t wanted)
{
    uint64_t written = r->ends[to][lane].written, *read = &r->ends[to][lane].known_read_by_peer;
    if (r->capacity[lane] - (written - *read) < wanted)
        *read = atomic_load_explicit(&cursors_of(r, r->rank, to, READER)->bytes[lane],
                                     memory_order_acquire); /* [ring] */
    return smaller(wanted, r->capacity[lane] - (written - *read));
}

size_t ring_unread(rings *r, int from, lane lane)
{
    if (!set_has(&r->known_senders, from) && !set_has(ring_senders(r), from))
        return 0;
    uint64_t written = atomic_load_explicit(&cursors_of(r, from, r->rank, WRITER)->bytes[lane],
                                            memory_order_acquire); /* [ring] */
    return written - r->ends[from][lane].read;
}

void ring_write(rings *r, int to, lane lane, const void *data, size_t bytes, bool is_long)
{
    char *ring = ring_of(r, r->rank, to, lane);
    size_t start = r->ends[to][lane].written & (r->capacity[lane] - 1);
    size_t before_wrap = smaller(bytes, r->capacity[lane] - start);
    (is_long ? hand_over_one_way : hand_over)(&r->handover, ring + start, data, before_wrap);
    if (before_wrap < bytes)
        hand_over(&r->handover, ring, (const char *)data + before_wrap, bytes - before_wrap);
    r->ends[to][lane].written += bytes;
}

void ring_read(rings *r, int from, lane lane, void *data, size_t bytes, bool is_long)
{
    const char *ring = ring_of(r, from, r->rank, lane);
    size_t start = r->ends[from][lane].read & (r->capacity[lane] - 1);
    size_t before_wrap = smaller(bytes, r->capacity[lane] - start);
    if (data) {
        (is_long ? copy_streaming : copy)(data, ring + start, before_wrap);
        copy((char *)data + before_wrap, ring, bytes - before_wrap);
    }
    r->ends[from][lane].read += bytes;
}

void ring_commit(const rings *r, int to, lane lane)
{
    atomic_store_explicit(&cursors_of(r, r->rank, to, WRITER)->bytes[lane],
                          r->ends[to][lane].written, memory_order_release); /* [ring] */
}

void ring_consume(const rings *r, int from, lane lane)
{
    atomic_store_explicit(&cursors_of(r, from, r->rank, READER)->bytes[lane],
                          r->ends[from][lane].read, memory_order_release); /* [ring] */
}

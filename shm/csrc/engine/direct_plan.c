#include "engine/direct_plan.h"

#include "kernels/copy.h"

bool offer_arrays(const plan *p, control *c, peer_memory *m, size_t least_bytes)
{
    size_t largest = 0, count = p->routed ? c->size : 1;
    uint64_t offset;
    for (int i = 0; i < 2 * c->size; i++) {
        piece each = i < c->size ? p->sends[i] : p->receives[i - c->size];
        if (each.bytes && !arena_holds(each.data, each.bytes, &offset))
            return false;
        largest = larger(largest, each.bytes);
    }
    if (largest < least_bytes || count * sizeof offset > c->mailbox_bytes)
        return false;

    direct_publish_arena(m, c);
    uint64_t *offsets = (uint64_t *)mailbox_of(c, c->rank, c->round + 1);
    for (size_t i = 0; i < count; i++) {
        piece offered = p->sends[p->routed ? i : (size_t)c->rank];
        for (int from = 0; p->one_way && !offered.bytes && from < c->size; from++)
            offered = p->receives[from]; /* the root writes a part of it */
        arena_holds(offered.data, offered.bytes, &offsets[i]);
    }
    return true;
}

bool map_arenas(const control *c, peer_memory *m)
{
    for (int rank = 0; rank < c->size; rank++)
        if (rank != c->rank && !direct_arena(m, c, rank))
            return false;
    return true;
}

/* What a rank has offered to this one. The offers stay in the mailboxes until the call ends. */
static char *array_of(const plan *p, const control *c, const peer_memory *m, int rank)
{
    if (rank == c->rank)
        return p->sends[rank].data;
    const uint64_t *offsets = (const uint64_t *)mailbox_of(c, rank, p->offer_round);
    return m->arenas[rank] + offsets[p->routed ? c->rank : 0];
}

typedef struct {
    size_t start, end;
} range;

static range slice_for(const control *c, size_t bytes, int rank)
{
    size_t share = round_up(bytes / c->size + 1, LINE);
    return (range){smaller(bytes, rank * share), smaller(bytes, (rank + 1) * share)};
}

/* The part of a range that this step moves. Sets `more` if there is any after it. */
static range current_part(const plan *p, range whole, bool *more)
{
    size_t start = smaller(whole.end, whole.start + p->chunk * DIRECT_STEP);
    *more |= start + DIRECT_STEP < whole.end;
    return (range){start, smaller(whole.end, start + DIRECT_STEP)};
}

static void copy_part(const plan *p, char *to, const char *from, range part)
{
    if (part.start < part.end && to != from)
        (p->streaming ? copy_streaming : copy)(to + part.start, from + part.start,
                                               part.end - part.start);
}

/* A reduce_scatter reduces this rank's piece into its output. Any other reduction reduces this
 * rank's slice of the arrays, and writes it to every rank that listens. */
static bool reduce_share(const plan *p, const control *c, const peer_memory *m)
{
    bool more = false;
    size_t bytes = p->sends[c->rank].bytes;
    range part =
        current_part(p, p->routed ? (range){0, bytes} : slice_for(c, bytes, c->rank), &more);
    char *sources[MAX_RANKS];
    for (size_t at = part.start; at < part.end; at += DIRECT_BLOCK) {
        size_t block = smaller(DIRECT_BLOCK, part.end - at);
        for (int rank = 0; rank < c->size; rank++)
            sources[rank] = array_of(p, c, m, rank) + at;
        bool to_all = !p->routed && p->audience == EVERYONE;
        char *out =
            p->routed ? p->receives[c->rank].data + at : sources[to_all ? c->rank : p->audience];
        reduce(&p->reducer, out, (const char *const *)sources, c->size, block);
        for (int rank = 0; to_all && rank < c->size; rank++)
            if (rank != c->rank)
                copy(sources[rank], out, block);
    }
    return more;
}

/* The root writes its own slice to every rank, and each of the others reads the rest. */
static bool broadcast_share(const plan *p, const control *c, const peer_memory *m)
{
    bool more = false;
    for (int rank = 0; rank < c->size; rank++) {
        piece sent = p->sends[c->rank], received = p->receives[rank];
        char *theirs = array_of(p, c, m, rank);
        if (sent.bytes) {
            copy_part(p, theirs, sent.data,
                      current_part(p, slice_for(c, sent.bytes, c->rank), &more));
        } else if (received.bytes) {
            range written = slice_for(c, received.bytes, rank);
            range before = {0, written.start}, after = {written.end, received.bytes};
            copy_part(p, received.data, theirs, current_part(p, before, &more));
            copy_part(p, received.data, theirs, current_part(p, after, &more));
        }
    }
    return more;
}

static bool read_pieces(const plan *p, const control *c, const peer_memory *m)
{
    bool more = false;
    for (int n = 0; n < c->size; n++) {
        int from = (c->rank + n) % c->size; /* so that the ranks do not all read one peer at once */
        piece target = p->receives[from];
        if (target.bytes)
            copy_part(p, target.data, array_of(p, c, m, from),
                      current_part(p, (range){0, target.bytes}, &more));
    }
    return more;
}

void step_on_arrays(plan *p, control *c, peer_memory *m)
{
    if (!direct_begin(c)) {
        p->phase = ABANDONED;
        return;
    }
    bool more = (p->reducing ? reduce_share : p->one_way ? broadcast_share : read_pieces)(p, c, m);
    p->chunk++;
    if (!direct_end(c)) {
        p->phase = ABANDONED;
    } else if (!more) {
        p->phase = CLOSING;
        round_arrive(c);
    }
}

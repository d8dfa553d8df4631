#include "engine/direct_plan.h"

#include "kernels/copy.h"

/* The kernel's copy is slower than each of the two that staging makes. It wins where a rank would
 * have to stage a different piece for each peer, as in a scatter or an all_to_all. It loses where
 * one rank would do all the reading, and between a pair that sends both ways, which swaps slots. */
static bool kernel_wins(const plan *p, const control *c)
{
    if (!p->routed || p->reducing)
        return false;
    int readers = 0, sources = 0;
    for (int rank = 0; rank < c->size; rank++) {
        readers += rank != c->rank && p->sends[rank].bytes;
        sources += p->receives[rank].bytes > 0;
    }
    bool gathers = !readers && sources > 1;
    bool swaps = c->size == 2 && readers && p->receives[!c->rank].bytes;
    return !gathers && !swaps;
}

static uint32_t choose_offer(const plan *p, const control *c, const peer_memory *m, const tuning *t)
{
    bool in_arena = m->group_state != ARENAS_UNAVAILABLE;
    size_t largest = 0;
    for (int i = 0; i < 2 * c->size; i++) {
        piece each = i < c->size ? p->sends[i] : p->receives[i - c->size];
        uint64_t offset;
        in_arena = in_arena && (!each.bytes || arena_holds(each.data, each.bytes, &offset));
        largest = larger(largest, each.bytes);
    }
    if (in_arena)
        return largest >= t->direct_from ? OFFERS_ARENA : 0;
    return largest >= t->kernel_from && m->kernel_allows && kernel_wins(p, c) ? OFFERS_ADDRESS : 0;
}

uint32_t offer_arrays(const plan *p, control *c, peer_memory *m, const tuning *t)
{
    uint64_t *places = (uint64_t *)mailbox_of(c, c->rank, c->round + 1);
    size_t count = p->routed ? c->size : 1;
    uint32_t offer = count * sizeof *places <= c->mailbox_bytes ? choose_offer(p, c, m, t) : 0;
    if (offer == OFFERS_ARENA)
        direct_publish_arena(m, c);
    for (size_t i = 0; offer && i < count; i++) {
        piece offered = p->sends[p->routed ? i : (size_t)c->rank];
        for (int from = 0; p->one_way && !offered.bytes && from < c->size; from++)
            offered = p->receives[from]; /* the root writes a part of it */
        if (offer == OFFERS_ARENA)
            arena_holds(offered.data, offered.bytes, &places[i]);
        else
            places[i] = (uintptr_t)offered.data;
    }
    return offer;
}

bool map_arenas(const control *c, peer_memory *m)
{
    for (int rank = 0; rank < c->size; rank++)
        if (rank != c->rank && !direct_arena(m, c, rank))
            return false;
    return true;
}

/* What a rank has offered to this one. The offers stay in the mailboxes until the call ends. */
static uint64_t place_offered(const plan *p, const control *c, int rank)
{
    return ((const uint64_t *)mailbox_of(c, rank, p->offer_round))[p->routed ? c->rank : 0];
}

static char *array_of(const plan *p, const control *c, const peer_memory *m, int rank)
{
    return rank == c->rank ? p->sends[rank].data : m->arenas[rank] + place_offered(p, c, rank);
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

static bool read_through_kernel(const plan *p, const control *c, peer_memory *m, int from,
                                range part)
{
    payload_location location = {place_offered(p, c, from), THROUGH_KERNEL};
    char *target = p->receives[from].data + part.start;
    /* Once a rank has died, its process id may be another's. */
    return direct_read(m, c, from, location, part.start, target, part.end - part.start) &&
           !has_died(c, from);
}

static bool read_pieces(plan *p, const control *c, peer_memory *m)
{
    bool more = false;
    for (int n = 0; n < c->size; n++) {
        int from = (c->rank + n) % c->size; /* so that the ranks do not all read one peer at once */
        range part = current_part(p, (range){0, p->receives[from].bytes}, &more);
        if (part.start == part.end)
            continue;
        if (p->offer == OFFERS_ARENA || from == c->rank) {
            copy_part(p, p->receives[from].data, array_of(p, c, m, from), part);
        } else if (!read_through_kernel(p, c, m, from, part)) {
            p->flags = CANNOT_REACH;
            return false;
        }
    }
    return more;
}

void step_on_arrays(plan *p, control *c, peer_memory *m)
{
    if (!direct_begin(c)) {
        p->phase = ABANDONED;
        return;
    }
    bool more = p->reducing  ? reduce_share(p, c, m)
                : p->one_way ? broadcast_share(p, c, m)
                             : read_pieces(p, c, m);
    p->chunk++;
    if (!direct_end(c)) {
        p->phase = ABANDONED;
    } else if (!more) {
        p->phase = CLOSING;
        plan_arrive(p, c);
    }
}

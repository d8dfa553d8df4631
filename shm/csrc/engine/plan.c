#include "engine/plan.h"

#include <stdlib.h>

#include "engine/direct_plan.h"
#include "kernels/copy.h"

static piece part_of(piece whole, size_t offset, size_t limit)
{
    if (offset >= whole.bytes)
        return (piece){NULL, 0};
    return (piece){whole.data + offset, smaller(limit, whole.bytes - offset)};
}

size_t plan_largest_sent(const plan *p, int rank, int size)
{
    size_t largest = p->sends[rank].bytes;
    for (int i = 0; p->routed && i < size; i++)
        largest = larger(largest, p->sends[i].bytes);
    return largest;
}

/* ---- Agreement: the first round of a call carries a header that describes the call. ---- */

void plan_arrive(plan *p, control *c)
{
    round_header *mine = header_of(c, c->rank, c->round + 1);
    mine->flags = p->flags;
    mine->signature = p->signature;
    mine->balance = p->balance;
    mine->largest = plan_largest_sent(p, c->rank, c->size);
    round_arrive(c);
}

static bool headers_agree(plan *p, const control *c)
{
    round_header sum = {p->signature, p->balance, p->largest, p->flags, 0};
    round_sum_up(c, &sum);
    p->largest = sum.largest;
    p->flags = sum.flags;
    p->continues = sum.flags & CONTINUES;
    return !(sum.flags & CALLS_DIFFER) && !sum.balance;
}

/* ---- Whole: every rank reads each piece that is meant for it. ---- */

static piece current_chunk(const plan *p, piece whole)
{
    return part_of(whole, p->chunk * p->slot_share, p->slot_share);
}

static char *share_of(const plan *p, const control *c, int from, int to, uint32_t round,
                      bool in_mailbox)
{
    size_t index = p->routed ? to - (to > from) : 0;
    return in_mailbox ? mailbox_of(c, from, round) + index * p->mailbox_share
                      : slot_of(c, from, round) + index * p->slot_share;
}

static void stage_chunk(const plan *p, control *c, bool in_mailbox)
{
    for (int to = 0; to < c->size; to++) {
        if (to == c->rank || !is_listening(p, to))
            continue;
        piece chunk = current_chunk(p, p->sends[p->routed ? to : c->rank]);
        char *share = share_of(p, c, c->rank, to, c->round + 1, in_mailbox);
        hand_over(&c->handover, share, chunk.data, chunk.bytes);
        if (!p->routed)
            break;
    }
}

static const char *staged_by(const plan *p, const control *c, int from)
{
    if (from == c->rank)
        return current_chunk(p, p->sends[from]).data;
    bool in_mailbox = p->chunk == 0 && header_of(c, from, c->round)->largest <= p->mailbox_share;
    return share_of(p, c, from, c->rank, c->round, in_mailbox);
}

static void collect_chunk(const plan *p, const control *c)
{
    /* The own chunk goes first, while staging it has left it in the cache. */
    for (int n = 0, from = c->rank; n < c->size; n++, from = from + 1 == c->size ? 0 : from + 1) {
        piece chunk = current_chunk(p, p->receives[from]);
        if (chunk.bytes && chunk.data != staged_by(p, c, from))
            (p->streaming ? copy_streaming : copy)(chunk.data, staged_by(p, c, from), chunk.bytes);
    }
}

static void reduce_chunk(const plan *p, const control *c)
{
    piece chunk = current_chunk(p, p->receives[c->rank]);
    if (!chunk.bytes)
        return;
    const char *sources[MAX_RANKS];
    for (int from = 0; from < c->size; from++)
        sources[from] = staged_by(p, c, from);
    reduce(&p->reducer, chunk.data, sources, c->size, chunk.bytes);
}

static plan_status step_whole(plan *p, control *c)
{
    (p->reducing ? reduce_chunk : collect_chunk)(p, c);
    if (++p->chunk * p->slot_share >= p->largest)
        return PLAN_FINISHED;
    stage_chunk(p, c, false);
    round_arrive(c);
    return PLAN_CONTINUES;
}

/* ---- In slices: each rank reduces one slice of every chunk, and the others copy the result.
 *
 * Share i of a slot holds the writer's part of slice i. Its own share would be idle, so that
 * carries its result for the chunk before, and a chunk costs one round rather than two. ---- */

static piece slice_of(const plan *p, const control *c, size_t chunk, int rank)
{
    return part_of(p->sends[c->rank], (chunk * c->size + rank) * p->slot_share, p->slot_share);
}

static char *slice_share(const plan *p, const control *c, int writer, int slice, uint32_t round)
{
    return slot_of(c, writer, round) + slice * p->slot_share;
}

static void stage_slices(const plan *p, control *c)
{
    for (int to = 0; to < c->size; to++) {
        piece slice = slice_of(p, c, p->chunk, to);
        char *share = slice_share(p, c, c->rank, to, c->round + 1);
        if (to != c->rank)
            hand_over(&c->handover, share, slice.data, slice.bytes);
    }
}

static void reduce_own_slice(const plan *p, control *c)
{
    piece slice = slice_of(p, c, p->chunk, c->rank);
    if (!slice.bytes)
        return;
    const char *sources[MAX_RANKS];
    for (int from = 0; from < c->size; from++)
        sources[from] = from == c->rank ? slice.data : slice_share(p, c, from, c->rank, c->round);

    char *result = slice_share(p, c, c->rank, c->rank, c->round + 1);
    char *output = is_listening(p, c->rank) ? slice.data : result;
    reduce(&p->reducer, output, sources, c->size, slice.bytes);
    if (p->audience == EVERYONE)
        hand_over(&c->handover, result, slice.data, slice.bytes);
}

static void collect_slices(const plan *p, const control *c, size_t chunk)
{
    for (int from = 0; from < c->size; from++) {
        piece slice = slice_of(p, c, chunk, from);
        if (from != c->rank)
            copy(slice.data, slice_share(p, c, from, from, c->round), slice.bytes);
    }
}

static plan_status step_in_slices(plan *p, control *c)
{
    if (p->chunk > 0 && is_listening(p, c->rank))
        collect_slices(p, c, p->chunk - 1);
    if (!slice_of(p, c, p->chunk, 0).bytes)
        return PLAN_FINISHED;
    reduce_own_slice(p, c);
    p->chunk++;
    stage_slices(p, c);
    round_arrive(c);
    return PLAN_CONTINUES;
}

/* ---- Strings, whose lengths only their senders know ---- */

static plan_status collect_strings(plan *p, const control *c)
{
    size_t total = 0;
    for (int from = 0; from < c->size; from++)
        if (from != c->rank)
            total += p->receives[from].bytes = header_of(c, from, c->round)->largest;
    char *next = p->strings = malloc(total + 1);
    if (!next)
        return PLAN_OUT_OF_MEMORY;
    for (int from = 0; from < c->size; from++) {
        copy(p->receives[from].data = next, mailbox_of(c, from, c->round), p->receives[from].bytes);
        next += p->receives[from].bytes;
    }
    return PLAN_FINISHED;
}

/* ---- Choosing the method ---- */

/* A pipeline loses one chunk's time to filling, and one round's time for each chunk. The sum is
 * least where a chunk is the geometric mean of the whole and of the bytes that a round is worth. */
static size_t pipeline_chunk(const control *c, size_t bytes)
{
    size_t round_worth = ROUND_COST_BYTES * c->size * c->size;
    size_t chunk = larger(LEAST_PIPELINE_STEP, c->mailbox_bytes);
    while (chunk * chunk < bytes * round_worth)
        chunk *= 2;
    return chunk;
}

static void stage_first_chunk(plan *p, control *c, const tuning *t, size_t sent, size_t received)
{
    p->mailbox_share = c->mailbox_bytes;
    p->slot_share = p->of_strings ? c->mailbox_bytes : c->slot_bytes;
    if (p->routed && c->size > 2) {
        p->mailbox_share = round_down(p->mailbox_share / (c->size - 1), GRAIN);
        p->slot_share = round_down(p->slot_share / (c->size - 1), GRAIN);
    }
    /* With a tree, an extra round costs less than reading every rank's piece. */
    p->sliced = p->reducing && !p->routed && sent >= t->slice_from &&
                (sent > p->mailbox_share || c->fan_in);
    if (p->sliced) {
        size_t whole_slice = round_up(sent / c->size + 1, LINE);
        p->slot_share = smaller(round_down(c->slot_bytes / c->size, GRAIN), whole_slice);
        stage_slices(p, c);
        return;
    }
    if (p->one_way) /* the sender fills the next chunk while the others empty this one */
        p->slot_share = smaller(p->slot_share, pipeline_chunk(c, sent + received));
    stage_chunk(p, c, sent <= p->mailbox_share);
}

/* Arrives at the round that compares the calls, with a first chunk or with an offer of arrays. */
static plan_status open_call(plan *p, control *c, peer_memory *m, const tuning *t, bool may_offer)
{
    size_t sent = plan_largest_sent(p, c->rank, c->size), received = 0, touched = 0;
    for (int i = 0; i < c->size; i++) {
        received += p->receives[i].bytes;
        touched += p->receives[i].bytes + p->sends[i].bytes;
    }
    p->streaming = touched >= t->stream_from;
    p->chunk = 0;
    p->offer = may_offer && touched >= t->direct_from ? offer_arrays(p, c, m, t) : 0;
    if (!p->offer)
        stage_first_chunk(p, c, t, sent, received);
    p->flags = (p->offer ? p->offer : HAS_STAGED) | (p->continues ? CONTINUES : 0);
    p->phase = AGREEING;
    plan_arrive(p, c);
    p->offer_round = c->round;
    return PLAN_CONTINUES;
}

/* Some rank has offered its arrays. Unless all have, in the same way, the call starts again. */
static plan_status answer_offers(plan *p, control *c, peer_memory *m, const tuning *t)
{
    if (p->flags != p->offer)
        return open_call(p, c, m, t, false);
    if (p->offer == OFFERS_ARENA && m->group_state == ARENAS_UNTRIED) {
        p->flags = map_arenas(c, m) ? 0 : CANNOT_REACH;
        p->phase = MAPPING;
        plan_arrive(p, c);
    } else {
        p->phase = ON_ARRAYS;
    }
    return PLAN_CONTINUES;
}

plan_status plan_step(plan *p, control *c, peer_memory *m, const tuning *t)
{
    switch (p->phase) {
    case UNSTARTED:
        if (!t->external_below || p->of_strings)
            break;
        /* With uneven pieces no rank knows the largest, so finding it takes a round of its own. */
        p->phase = CHOOSING;
        plan_arrive(p, c);
        return PLAN_CONTINUES;
    case CHOOSING:
        if (!headers_agree(p, c))
            return PLAN_MISMATCHED;
        if (p->largest < t->external_below)
            return p->largest ? PLAN_IS_EXTERNAL : PLAN_FINISHED;
        break;
    case AGREEING:
        p->phase = MOVING;
        if (!headers_agree(p, c))
            return PLAN_MISMATCHED;
        if (p->flags & (OFFERS_ARENA | OFFERS_ADDRESS))
            return answer_offers(p, c, m, t);
        if (p->largest > c->mailbox_bytes) /* the caller may want to prepare for a long copy */
            return PLAN_CONTINUES;
        __attribute__((fallthrough));
    case MOVING:
        return p->of_strings ? collect_strings(p, c)
               : p->sliced   ? step_in_slices(p, c)
                             : step_whole(p, c);
    case MAPPING:
        headers_agree(p, c);
        m->group_state = p->flags & CANNOT_REACH ? ARENAS_UNAVAILABLE : ARENAS_MAPPED;
        if (m->group_state == ARENAS_UNAVAILABLE)
            return open_call(p, c, m, t, false);
        p->phase = ON_ARRAYS;
        return PLAN_CONTINUES;
    case ON_ARRAYS:
        step_on_arrays(p, c, m);
        return PLAN_CONTINUES;
    case CLOSING:
        headers_agree(p, c);
        if (!(p->flags & CANNOT_REACH))
            return PLAN_FINISHED;
        m->kernel_allows = false; /* no input has been changed, so the call can start again */
        return open_call(p, c, m, t, false);
    case ABANDONED:
        return PLAN_CONTINUES;
    }
    return open_call(p, c, m, t, c->size > 1 && !p->of_strings);
}

transport plan_transport(const plan *p)
{
    return p->phase == CHOOSING                           ? BY_EXTERNAL
           : p->offer == OFFERS_ARENA                     ? BY_ARENA
           : p->offer == OFFERS_ADDRESS                   ? BY_KERNEL
           : p->largest <= p->mailbox_share && !p->sliced ? BY_MAILBOX
                                                          : BY_SEGMENT;
}

#include "engine/plan_steps.h"

#include <stdlib.h>

#include "engine/direct_plan.h"
#include "engine/sliced_plan.h"
#include "kernels/copy.h"

/* ---- Agreement: the first round of a call carries a header that describes the call. ---- */

static bool headers_agree(plan *p, const control *c)
{
    round_header sum = {p->signature, p->balance, p->largest, p->flags | p->caveats, 0};
    round_sum_up(c, &sum);
    p->largest = sum.largest;
    p->flags = sum.flags & ~(FROM_CALLBACK | AMID_CALLBACKS);
    p->continues = sum.flags & CONTINUES;
    bool may_be_crossed = sum.flags & FROM_CALLBACK && sum.flags & AMID_CALLBACKS;
    return !(sum.flags & CALLS_DIFFER) && !sum.balance && !may_be_crossed;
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
        bool is_long = p->one_way && p->streaming;
        (is_long ? hand_over_one_way : hand_over)(&c->handover, share, chunk.data, chunk.bytes);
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

static void copy_out(const plan *p, piece chunk, const char *from)
{
    (p->streaming ? copy_streaming : copy)(chunk.data, from, chunk.bytes);
}

static void collect_chunk(const plan *p, control *c)
{
    /* The own chunk goes first, while staging it has left it in the cache. */
    for (int n = 0, from = c->rank; n < c->size; n++, from = from + 1 == c->size ? 0 : from + 1) {
        piece chunk = current_chunk(p, p->receives[from]);
        count_read(c, from, chunk.bytes);
        if (chunk.bytes && chunk.data != staged_by(p, c, from))
            copy_out(p, chunk, staged_by(p, c, from));
    }
}

static void reduce_chunk(const plan *p, control *c)
{
    piece chunk = current_chunk(p, p->receives[c->rank]);
    int count = p->is_scan ? p->scan_sources : c->size;
    if (!chunk.bytes || !count)
        return;
    const char *sources[MAX_RANKS];
    for (int from = 0; from < count; from++) {
        sources[from] = staged_by(p, c, from);
        count_read(c, from, chunk.bytes);
    }
    reduce(&p->reducer, chunk.data, sources, count, chunk.bytes);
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

/* ---- A broadcast on several NUMA nodes. The first rank of each node but the root's fetches each
 * chunk, and its neighbours read it from there a round later. ---- */

static plan_status step_with_relays(plan *p, control *c)
{
    int root = 0, relay = c->rank - c->rank % c->ranks_per_node;
    while (!p->sends[root].bytes && !p->receives[root].bytes)
        root++;
    bool is_near_root = is_on_own_node(c, root), is_behind = !is_near_root && c->rank != relay;
    size_t step = p->chunk++;
    if (step >= is_behind) {
        piece chunk = part_of(p->receives[root], (step - is_behind) * p->slot_share, p->slot_share);
        int from = is_behind ? relay : root;
        count_read(c, from, chunk.bytes);
        if (!is_near_root && !is_behind) {
            char *own = slot_of(c, c->rank, c->round + 1);
            copy(own, slot_of(c, from, c->round), chunk.bytes);
            copy_out(p, chunk, own);
        } else {
            copy_out(p, chunk, slot_of(c, from, c->round));
        }
    }
    if (step * p->slot_share >= p->largest)
        return PLAN_FINISHED;
    stage_chunk(p, c, false);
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
    while (chunk < slot_capacity(c) && chunk * chunk / round_worth < bytes)
        chunk *= 2;
    return chunk;
}

static void stage_first_chunk(plan *p, control *c, const tuning *t)
{
    size_t sent = p->largest_sent;
    p->mailbox_share = c->mailbox_bytes;
    p->slot_share = p->of_strings ? c->mailbox_bytes : slot_capacity(c);
    if (!p->routed && c->wide.are_taken)
        p->slot_share = smaller(p->slot_share, larger(c->slot_bytes, LONGEST_WHOLE_CHUNK));
    if (p->routed && c->size > 2) {
        p->mailbox_share = round_down(p->mailbox_share / (c->size - 1), GRAIN);
        p->slot_share = round_down(p->slot_share / (c->size - 1), GRAIN);
    }
    /* With a tree, an extra round costs less than reading every rank's piece. */
    p->sliced = p->reducing && !p->routed && !p->is_scan && c->size > 1 &&
                (p->by_nodes || (sent >= t->slice_from && (sent > p->mailbox_share || c->fan_in)));
    if (p->sliced) {
        open_slices(p, c);
        return;
    }
    if (p->one_way) /* the sender fills the next chunk while the others empty this one */
        p->slot_share = smaller(p->slot_share, pipeline_chunk(c, sent + p->received));
    stage_chunk(p, c, sent <= p->mailbox_share);
}

/* Arrives at the round that compares the calls, with a first chunk or with an offer of arrays. */
static plan_status open_call(plan *p, control *c, peer_memory *m, const tuning *t, bool may_offer)
{
    size_t touched = p->sent + p->received;
    p->streaming = touched >= t->stream_from;
    p->chunk = 0;
    p->by_nodes = c->ranks_per_node && (p->one_way || (p->reducing && !p->routed && !p->is_scan)) &&
                  larger(p->sent, p->received) > c->mailbox_bytes;
    may_offer &= touched >= t->direct_from && !p->by_nodes && !p->is_scan;
    p->offer = may_offer ? offer_arrays(p, c, m, t) : 0;
    if (!p->offer)
        stage_first_chunk(p, c, t);
    p->flags = (p->offer ? p->offer : HAS_STAGED) | (p->continues ? CONTINUES : 0) |
               (p->wide == WIDE_ASKED && !c->wide.are_taken ? CANNOT_REACH : 0);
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

static bool wants_wide_slots(const plan *p, const control *c)
{
    size_t staged = p->routed ? p->largest * (c->size - 1) : p->largest;
    return c->wide.bytes > c->slot_bytes && p->wide == WIDE_UNASKED &&
           staged >= WIDE_FROM_CHUNKS * c->slot_bytes;
}

static plan_status move_chunk(plan *p, control *c)
{
    plan_status status = p->of_strings ? collect_strings(p, c)
                         : p->sliced   ? (step_in_slices(p, c) ? PLAN_FINISHED : PLAN_CONTINUES)
                         : p->by_nodes ? step_with_relays(p, c)
                                       : step_whole(p, c);
    if (!c->wide.are_taken || status != PLAN_FINISHED)
        return status;
    /* A rank that has left may have given its wide slots to another group while we read them. */
    atomic_thread_fence(memory_order_seq_cst);
    p->phase = atomic_load(&c->group->anyone_left) ? ABANDONED : CLOSING; /* [writing] */
    if (p->phase == CLOSING)
        plan_arrive(p, c);
    return PLAN_CONTINUES;
}

static plan_status doubt(plan *p)
{
    p->phase = DOUBTFUL;
    return PLAN_IS_DOUBTFUL;
}

void plan_approve(plan *p)
{
    p->phase = UNSTARTED;
    p->sliced = false;
    p->caveats = p->flags = p->offer = 0;
}

plan_status plan_step(plan *p, control *c, peer_memory *m, const tuning *t)
{
    switch (p->phase) {
    case UNSTARTED:
        if (!t->socket_below || p->of_strings)
            break;
        /* With uneven pieces no rank knows the largest, so finding it takes a round of its own. */
        p->phase = CHOOSING;
        plan_arrive(p, c);
        return PLAN_CONTINUES;
    case CHOOSING:
        if (!headers_agree(p, c))
            return PLAN_MISMATCHED;
        if (p->flags & WRITES_SHARED)
            return doubt(p);
        if (p->largest < t->socket_below)
            return p->largest ? PLAN_IS_DELEGATED : PLAN_FINISHED;
        break;
    case AGREEING:
        p->phase = MOVING;
        if (!headers_agree(p, c))
            return PLAN_MISMATCHED;
        if (p->flags & WRITES_SHARED)
            return doubt(p);
        if (p->flags & (OFFERS_ARENA | OFFERS_ADDRESS))
            return answer_offers(p, c, m, t);
        if (p->largest <= c->mailbox_bytes)
            return move_chunk(p, c);
        if (wants_wide_slots(p, c)) {
            p->wide = WIDE_ASKED;
            wide_slots_take(&c->wide, c->rank);
        } else if (p->flags & CANNOT_REACH) {
            p->wide = WIDE_REFUSED;
            wide_slots_release(&c->wide);
        } else {
            return PLAN_CONTINUES; /* the caller may want to prepare for a long copy */
        }
        return open_call(p, c, m, t, false);
    case MOVING:
        return move_chunk(p, c);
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
        wide_slots_release(&c->wide);
        if (!(p->flags & CANNOT_REACH))
            return PLAN_FINISHED;
        m->kernel_allows = false; /* no input has been changed, so the call can start again */
        return open_call(p, c, m, t, false);
    case DOUBTFUL:
    case ABANDONED:
        return PLAN_CONTINUES;
    }
    return open_call(p, c, m, t, c->size > 1 && !p->of_strings);
}

transport plan_transport(const plan *p)
{
    return p->phase == CHOOSING                           ? BY_SOCKET
           : p->offer == OFFERS_ARENA                     ? BY_ARENA
           : p->offer == OFFERS_ADDRESS                   ? BY_KERNEL
           : p->largest <= p->mailbox_share && !p->sliced ? BY_MAILBOX
                                                          : BY_SEGMENT;
}

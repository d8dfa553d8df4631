#include "plan.h"

#include "copy.h"

/* A plan in progress. */
typedef struct {
    const plan *plan;
    board *board;
    size_t mailbox_lane, slot_lane;
    void (*deliver)(char *to, const char *from, size_t bytes);
} run;

static piece chunk_of(piece whole, size_t offset, size_t limit)
{
    if (offset >= whole.bytes)
        return (piece){NULL, 0};
    return (piece){whole.data + offset, smaller(limit, whole.bytes - offset)};
}

static void stage_in(const run *r, char *lane, piece chunk)
{
    hand_over(&r->board->handover, lane, chunk.data, chunk.bytes);
}

static bool is_listening(const plan *p, int rank)
{
    return p->audience == EVERYONE || p->audience == rank;
}

static size_t largest_sent(const plan *p, const board *b)
{
    size_t largest = p->sends[b->rank].bytes;
    for (int i = 0; p->routed && i < b->size; i++)
        largest = larger(largest, p->sends[i].bytes);
    return largest;
}

static size_t total_received(const plan *p, const board *b)
{
    size_t total = 0;
    for (int i = 0; i < b->size; i++)
        total += p->receives[i].bytes;
    return total;
}

outcome plan_agree(board *b, waiter *w, uint64_t signature, uint64_t balance, size_t own_largest,
                   size_t *largest)
{
    header *mine = header_of(b, b->rank, b->round + 1);
    mine->signature = signature;
    mine->balance = balance;
    mine->largest = *largest = own_largest;
    if (!round_run(b, w))
        return ABANDONED;

    uint64_t differences = 0;
    for (int i = 0; i < b->size; i++) {
        if (i == b->rank)
            continue;
        const header *theirs = header_of(b, i, b->round);
        differences |= theirs->signature ^ signature;
        balance += theirs->balance;
        *largest = larger(*largest, theirs->largest);
    }
    return differences || balance ? MISMATCHED : BY_MAILBOX;
}

/* ---- Directly: every rank reads each piece that is meant for it. ---- */

static char *lane(const run *r, int from, int to, uint32_t round, bool in_mailbox)
{
    const board *b = r->board;
    size_t index = r->plan->routed ? to - (to > from) : 0;
    return in_mailbox ? mailbox_of(b, from, round) + index * r->mailbox_lane
                      : slot_of(b, from, round) + index * r->slot_lane;
}

static void stage(const run *r, size_t offset, bool in_mailbox)
{
    const plan *p = r->plan;
    const board *b = r->board;
    for (int to = 0; to < b->size; to++) {
        if (to == b->rank || !is_listening(p, to))
            continue;
        piece chunk = chunk_of(p->sends[p->routed ? to : b->rank], offset, r->slot_lane);
        stage_in(r, lane(r, b->rank, to, b->round + 1, in_mailbox), chunk);
        if (!p->routed)
            break;
    }
}

static const char *staged_by(const run *r, int from, size_t offset)
{
    const board *b = r->board;
    if (from == b->rank)
        return r->plan->sends[from].data + offset;
    bool in_mailbox = offset == 0 && header_of(b, from, b->round)->largest <= r->mailbox_lane;
    return lane(r, from, b->rank, b->round, in_mailbox);
}

static void collect(const run *r, size_t offset)
{
    const board *b = r->board;
    /* The own chunk goes first, while staging it has left it in the cache. */
    for (int n = 0, from = b->rank; n < b->size; n++, from = from + 1 == b->size ? 0 : from + 1) {
        piece chunk = chunk_of(r->plan->receives[from], offset, r->slot_lane);
        if (chunk.bytes && chunk.data != staged_by(r, from, offset))
            r->deliver(chunk.data, staged_by(r, from, offset), chunk.bytes);
    }
}

static void combine(const run *r, size_t offset)
{
    const board *b = r->board;
    piece chunk = chunk_of(r->plan->receives[b->rank], offset, r->slot_lane);
    if (!chunk.bytes)
        return;
    const char *sources[MAX_RANKS];
    for (int from = 0; from < b->size; from++)
        sources[from] = staged_by(r, from, offset);
    reduce(&r->plan->reducer, chunk.data, sources, b->size, chunk.bytes);
}

static outcome run_directly(const run *r, waiter *w, size_t own_largest, size_t *largest)
{
    stage(r, 0, own_largest <= r->mailbox_lane);
    outcome agreement =
        plan_agree(r->board, w, r->plan->signature, r->plan->balance, own_largest, largest);
    if (agreement != BY_MAILBOX)
        return agreement;
    if (*largest >= UNBLOCK_FROM)
        w->unblock(w);

    for (size_t offset = 0;;) {
        (r->plan->reducing ? combine : collect)(r, offset);
        offset += r->slot_lane;
        if (offset >= *largest)
            return *largest <= r->mailbox_lane ? BY_MAILBOX : BY_SEGMENT;
        stage(r, offset, false);
        if (!round_run(r->board, w))
            return ABANDONED;
    }
}

/* ---- In slices: each rank reduces one slice of every chunk, and the others copy the result.
 *
 * Lane i of a slot holds the writer's share of slice i. Its own lane would be idle, so that
 * carries its result for the chunk before, and a chunk costs one round rather than two. ---- */

static piece slice_of(const run *r, size_t chunk, int rank)
{
    const board *b = r->board;
    return chunk_of(r->plan->sends[b->rank], (chunk * b->size + rank) * r->slot_lane, r->slot_lane);
}

static char *slice_lane(const run *r, int writer, int slice, uint32_t round)
{
    return slot_of(r->board, writer, round) + slice * r->slot_lane;
}

static void stage_slices(const run *r, size_t chunk)
{
    const board *b = r->board;
    for (int to = 0; to < b->size; to++) {
        piece slice = slice_of(r, chunk, to);
        if (to != b->rank)
            stage_in(r, slice_lane(r, b->rank, to, b->round + 1), slice);
    }
}

static void reduce_own_slice(const run *r, size_t chunk)
{
    const board *b = r->board;
    piece slice = slice_of(r, chunk, b->rank);
    if (!slice.bytes)
        return;
    const char *sources[MAX_RANKS];
    for (int from = 0; from < b->size; from++)
        sources[from] = from == b->rank ? slice.data : slice_lane(r, from, b->rank, b->round);

    char *result = slice_lane(r, b->rank, b->rank, b->round + 1);
    bool listening = is_listening(r->plan, b->rank);
    reduce(&r->plan->reducer, listening ? slice.data : result, sources, b->size, slice.bytes);
    if (r->plan->audience == EVERYONE)
        stage_in(r, result, slice);
}

static void collect_slices(const run *r, size_t chunk)
{
    const board *b = r->board;
    for (int from = 0; from < b->size; from++) {
        piece slice = slice_of(r, chunk, from);
        if (from != b->rank)
            copy(slice.data, slice_lane(r, from, from, b->round), slice.bytes);
    }
}

static outcome run_in_slices(run *r, waiter *w, size_t bytes, size_t *largest)
{
    board *b = r->board;
    r->slot_lane =
        smaller(round_down(b->slot_bytes / b->size, GRAIN), round_up(bytes / b->size + 1, LINE));
    stage_slices(r, 0);
    outcome agreement = plan_agree(b, w, r->plan->signature, r->plan->balance, bytes, largest);
    if (agreement != BY_MAILBOX)
        return agreement;

    for (size_t chunk = 0; slice_of(r, chunk, 0).bytes; chunk++) {
        reduce_own_slice(r, chunk);
        stage_slices(r, chunk + 1);
        if (!round_run(b, w))
            return ABANDONED;
        if (is_listening(r->plan, b->rank))
            collect_slices(r, chunk);
    }
    return BY_SEGMENT;
}

/* A pipeline loses one chunk's time to filling, and one round's time for each chunk. The sum is
 * least where a chunk is the geometric mean of the whole and of the bytes that a round is worth. */
static size_t pipeline_chunk(const board *b, size_t bytes)
{
    size_t round_worth = 1024 * b->size * b->size, chunk = larger(16 * 1024, b->mailbox_bytes);
    while (chunk < bytes / chunk * round_worth)
        chunk *= 2;
    return chunk;
}

outcome plan_run(const plan *p, board *b, const tuning *t, waiter *w, size_t *largest)
{
    size_t own_largest = largest_sent(p, b);
    if (t->courier_below) {
        /* With uneven pieces no rank knows the largest, so that takes a round of its own. */
        outcome agreement = plan_agree(b, w, p->signature, p->balance, own_largest, largest);
        if (agreement != BY_MAILBOX)
            return agreement;
        if (*largest < t->courier_below)
            return BY_COURIER;
    }
    if (own_largest >= UNBLOCK_FROM)
        w->unblock(w);

    run r = {p, b, b->mailbox_bytes, b->slot_bytes, copy};
    if (p->routed && b->size > 2) {
        r.mailbox_lane = round_down(r.mailbox_lane / (b->size - 1), GRAIN);
        r.slot_lane = round_down(r.slot_lane / (b->size - 1), GRAIN);
    }
    if (p->reducing && !p->routed && own_largest >= t->slice_from && own_largest > r.mailbox_lane)
        return run_in_slices(&r, w, own_largest, largest);
    size_t received = total_received(p, b);
    if (p->one_way) /* the sender fills the next chunk while the others empty this one */
        r.slot_lane = smaller(r.slot_lane, pipeline_chunk(b, own_largest + received));
    if (received >= t->stream_from)
        r.deliver = copy_streaming;
    return run_directly(&r, w, own_largest, largest);
}

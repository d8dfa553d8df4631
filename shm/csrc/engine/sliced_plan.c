#include "engine/sliced_plan.h"

#include "kernels/copy.h"

/* A partial result of half precision is float32, so it takes two shares, after all the others. */
enum { PARTIAL_SHARES = 2 };

/* The ranks that divide a chunk among them: a node's, or else the whole group's. */
typedef struct {
    int size, first, own; /* `own` counts from `first` */
    int number, count;    /* among the teams */
} team;

static team team_of(const plan *p, const control *c)
{
    if (!p->by_nodes)
        return (team){c->size, 0, c->rank, 0, 1};
    int size = c->ranks_per_node, number = c->rank / size;
    return (team){size, number * size, c->rank % size, number, c->size / size};
}

static piece slice_of(const plan *p, team t, piece whole, long chunk, int index)
{
    if (chunk < 0)
        return (piece){NULL, 0};
    return part_of(whole, (chunk * t.size + index) * p->slot_share, p->slot_share);
}

static char *share_to_fill(const plan *p, const control *c, int index)
{
    return slot_of(c, c->rank, c->round + 1) + index * p->slot_share;
}

static const char *share_from(const plan *p, control *c, int writer, int index, size_t bytes)
{
    count_read(c, writer, bytes);
    return slot_of(c, writer, c->round) + index * p->slot_share;
}

static void stage_slices(const plan *p, control *c, team t, long chunk)
{
    for (int index = 0; index < t.size; index++) {
        piece slice = slice_of(p, t, p->sends[c->rank], chunk, index);
        if (index != t.own)
            hand_over(&c->handover, share_to_fill(p, c, index), slice.data, slice.bytes);
    }
}

static void reduce_own_slice(const plan *p, control *c, team t, long chunk)
{
    piece slice = slice_of(p, t, p->sends[c->rank], chunk, t.own);
    if (!slice.bytes)
        return;
    const char *sources[MAX_RANKS];
    for (int i = 0; i < t.size; i++)
        sources[i] = i == t.own ? slice.data : share_from(p, c, t.first + i, t.own, slice.bytes);
    bool is_last = t.number == t.count - 1;
    reduction_part part = {.sources = sources, .count = t.size, .total = is_last ? c->size : 0};
    if (t.number)
        part.so_far =
            share_from(p, c, c->rank - t.size, t.size, partial_bytes(&p->reducer, slice.bytes));

    char *share = share_to_fill(p, c, is_last ? t.own : t.size);
    char *output = is_last && is_listening(p, c->rank)
                       ? slice_of(p, t, p->receives[c->rank], chunk, t.own).data
                       : share;
    reduce_part(&p->reducer, output, &part, slice.bytes);
    if (is_last && p->audience == EVERYONE)
        hand_over(&c->handover, share, output, slice.bytes);
}

/* Copies a slice's result from the rank that has it in its own share. */
static piece collect_slice(const plan *p, control *c, team t, long chunk, int from)
{
    piece slice = slice_of(p, t, p->receives[c->rank], chunk, from % t.size);
    if (from != c->rank)
        copy(slice.data, share_from(p, c, from, from % t.size, slice.bytes), slice.bytes);
    return slice;
}

void open_slices(plan *p, control *c)
{
    team t = team_of(p, c);
    size_t shares = t.size + (p->by_nodes ? PARTIAL_SHARES : 0);
    size_t whole_slice = round_up(p->largest_sent / t.size + 1, LINE);
    p->slot_share = smaller(round_down(slot_capacity(c) / shares, GRAIN), whole_slice);
    stage_slices(p, c, t, -t.number);
}

bool step_in_slices(plan *p, control *c)
{
    team t = team_of(p, c);
    long step = p->chunk++, reduced = step - t.count; /* the chunk that the last team has ready */
    int last_team = c->size - t.size;
    bool is_relayed = p->by_nodes && p->audience == EVERYONE;
    bool relays = is_relayed && t.first != last_team;

    for (int i = 0; is_listening(p, c->rank) && i < t.size; i++)
        collect_slice(p, c, t, reduced - relays, (relays ? t.first : last_team) + i);
    long next = reduced - is_relayed + 1;
    if (next > 0 && !slice_of(p, t, p->sends[c->rank], next, 0).bytes)
        return true;
    if (relays) {
        piece slice = collect_slice(p, c, t, reduced, last_team + t.own);
        hand_over(&c->handover, share_to_fill(p, c, t.own), slice.data, slice.bytes);
    }
    reduce_own_slice(p, c, t, step - t.number);
    stage_slices(p, c, t, step + 1 - t.number);
    round_arrive(c);
    return false;
}

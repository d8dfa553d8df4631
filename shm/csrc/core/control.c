#include "core/control.h"

#include "core/liveness.h"

static size_t mailbox_stride(size_t mailbox_bytes)
{
    return round_up(sizeof(round_header) + mailbox_bytes, LINE);
}

static size_t places(int size) { return size == 2 ? 2 : 2 * size; }

/* With two children or more for each node, a tree has fewer nodes than this. */
static size_t sleepers_offset(int size)
{
    return sizeof(group_status) + (size + 8) * sizeof(tree_node);
}

static size_t wake_ups_offset(int size)
{
    return sleepers_offset(size) + (size / 4 + 1) * sizeof(sleepers);
}

static size_t statuses_offset(int size) { return wake_ups_offset(size) + size * sizeof(wake_up); }

static size_t mailboxes_offset(int size)
{
    return statuses_offset(size) + size * sizeof(rank_status);
}

size_t slots_offset(int size, size_t mailbox_bytes)
{
    return round_up(mailboxes_offset(size) + places(size) * mailbox_stride(mailbox_bytes), PAGE);
}

size_t control_bytes(int size, size_t mailbox_bytes, size_t slot_bytes)
{
    return round_up(slots_offset(size, mailbox_bytes) + places(size) * slot_bytes, PAGE);
}

control control_at(char *memory, int rank, int size, size_t mailbox_bytes, size_t slot_bytes,
                   uint32_t round)
{
    return (control){
        .rank = rank,
        .size = size,
        .round = round,
        .first_missing = size,
        .last_missed = -1,
        .mailbox_bytes = mailbox_bytes,
        .mailbox_stride = mailbox_stride(mailbox_bytes),
        .slot_bytes = slot_bytes,
        .group = (group_status *)memory,
        .tree = (tree_node *)(memory + sizeof(group_status)),
        .sleepers = (sleepers *)(memory + sleepers_offset(size)),
        .wake_ups = (wake_up *)(memory + wake_ups_offset(size)),
        .statuses = (rank_status *)(memory + statuses_offset(size)),
        .mailboxes = memory + mailboxes_offset(size),
        .slots = memory + slots_offset(size, mailbox_bytes),
    };
}

static void ring_everyone(const control *c)
{
    for (int rank = 0; rank < c->size; rank++)
        doorbell_ring(doorbell_of(c, rank));
}

/* A block has 4 to 64 ranks, and a group has at most 64 blocks. */
static int block_size(const control *c)
{
    return c->fan_in ? larger(smaller(2 * c->fan_in, 64), (c->size + 63) / 64) : 64;
}

static void ring_block(const control *c, int block, uint64_t ranks)
{
    for (; ranks; ranks &= ranks - 1)
        doorbell_ring(doorbell_of(c, block * block_size(c) + __builtin_ctzll(ranks)));
}

/* Only a rank that the kernel has really woken is sure to look at `to_wake`. */
static void wake_block(const control *c, int block)
{
    uint64_t ranks = atomic_exchange(&c->sleepers[block].ranks, 0);
    while (c->fan_in && ranks) {
        wake_up *first = &c->wake_ups[block * block_size(c) + __builtin_ctzll(ranks)];
        atomic_fetch_or(&first->to_wake, ranks & (ranks - 1));
        ranks = doorbell_ring(&first->doorbell) ? 0 : atomic_exchange(&first->to_wake, 0);
    }
    ring_block(c, block, ranks);
}

static void wake_round_sleepers(const control *c)
{
    _Atomic uint64_t *blocks = &c->group->blocks_with_sleepers;
    if (atomic_load_explicit(blocks, memory_order_relaxed))
        for (uint64_t bits = atomic_exchange(blocks, 0); bits; bits &= bits - 1)
            wake_block(c, __builtin_ctzll(bits));
}

/* ---- Rounds ---- */

static void publish(const control *c, round_header *header)
{
    atomic_store_explicit(&header->round, c->round, memory_order_release); /* [round] */
}

static bool is_published(const control *c, const round_header *header)
{
    return atomic_load_explicit(&header->round, memory_order_acquire) == c->round; /* [round] */
}

static bool has_arrived(const control *c, int rank)
{
    return rank == c->rank || is_published(c, header_of(c, rank, c->round));
}

bool round_is_complete(control *c)
{
    if (c->fan_in && c->first_missing < c->size) {
        if (!is_published(c, &c->tree->summary))
            return false;
        c->first_missing = c->size;
        c->last_missed = c->tree->last_to_arrive == c->rank ? -1 : c->tree->last_to_arrive;
    }
    for (; c->first_missing < c->size; c->first_missing++) {
        if (!has_arrived(c, c->first_missing)) {
            c->last_missed = c->first_missing;
            return false;
        }
    }
    return true;
}

static void start_sum(round_header *sum, const round_header *first)
{
    sum->signature = first->signature;
    sum->balance = first->balance;
    sum->largest = first->largest;
    sum->flags = first->flags;
}

static void add_to_sum(round_header *sum, const round_header *next)
{
    sum->balance += next->balance;
    sum->largest = larger(sum->largest, next->largest);
    sum->flags |= next->flags | (next->signature != sum->signature ? CALLS_DIFFER : 0);
}

void round_sum_up(const control *c, round_header *own)
{
    if (c->fan_in)
        start_sum(own, &c->tree->summary);
    for (int rank = 0; !c->fan_in && rank < c->size; rank++)
        if (rank != c->rank)
            add_to_sum(own, header_of(c, rank, c->round));
}

/* Climbs for as long as this rank is the last to arrive at a node. */
static void arrive_in_tree(const control *c)
{
    const tree_node *children = NULL; /* at first they are the ranks' own headers */
    tree_node *level = c->tree + 1;
    for (int index = c->rank, count = c->size;;) {
        int parents = (count + c->fan_in - 1) / c->fan_in, first = index - index % c->fan_in;
        uint32_t siblings = smaller(c->fan_in, count - first);
        tree_node *node = parents == 1 ? c->tree : &level[index / c->fan_in];
        if (atomic_fetch_add_explicit(&node->arrivals, 1, memory_order_acq_rel) + 1 < siblings)
            return;
        atomic_store_explicit(&node->arrivals, 0, memory_order_relaxed);
        for (uint32_t i = 0; i < siblings; i++) {
            const round_header *child =
                children ? &children[first + i].summary : header_of(c, first + i, c->round);
            (i ? add_to_sum : start_sum)(&node->summary, child);
        }
        if (parents == 1) {
            node->last_to_arrive = c->rank;
            publish(c, &node->summary);
            return;
        }
        children = level;
        level += parents;
        index /= c->fan_in;
        count = parents;
    }
}

void round_arrive(control *c)
{
    c->round++;
    c->first_missing = 0;
    c->last_missed = -1;
    /* The tree comes first, so that a rank which dies while it climbs is still found missing. */
    if (c->fan_in)
        arrive_in_tree(c);
    publish(c, header_of(c, c->rank, c->round));

    round_is_complete(c); /* prefetch the peers' headers while the fence waits for our own write */

    /* The last rank to arrive must wake the sleepers now, since it may not look at the round again
     * for some time. Whichever rank passes this fence last sees every arrival. [doorbell] */
    atomic_thread_fence(memory_order_seq_cst);
    if (round_is_complete(c))
        wake_round_sleepers(c);
}

void round_missing(control *c, rank_set *missing)
{
    for (int rank = c->first_missing; rank < c->size; rank++)
        if (!has_arrived(c, rank))
            set_add(missing, rank);
    if (c->fan_in && round_is_complete(c)) /* a header may lag behind the tree */
        set_clear(missing);
}

/* ---- Sleeping ---- */

uint32_t control_announce(const control *c, bool awaits_round)
{
    /* In this order, because whoever clears our bit in the set goes on to ring the doorbell. */
    uint32_t announced = doorbell_announce(doorbell_of(c, c->rank));
    if (awaits_round) {
        int block = c->rank / block_size(c);
        atomic_fetch_or(&c->sleepers[block].ranks, bit_of(c->rank % block_size(c)));
        if (!(atomic_load(&c->group->blocks_with_sleepers) & bit_of(block)))
            atomic_fetch_or(&c->group->blocks_with_sleepers, bit_of(block));
        atomic_thread_fence(memory_order_seq_cst); /* [doorbell] */
    }
    return announced;
}

/* The kernel limits the number of futexes in one sleep. So each rank watches only the next so many,
 * and whichever rank sees a death wakes all the others. */
enum { MOST_WATCHED = 63 };

bool control_sleep(const control *c, uint32_t announced, int known_departures, int64_t ns)
{
    futex words[1 + MOST_WATCHED] = {{doorbell_of(c, c->rank), announced}};
    int count = 1;
    for (int n = 1; n < c->size && count <= MOST_WATCHED; n++) {
        int rank = (c->rank + n) % c->size;
        life_sign *life = &c->statuses[rank].life;
        uint32_t word = atomic_load(&life->word);
        if (word && !liveness_is_death(word) && !has_left(c, rank))
            words[count++] = (futex){&life->word, word};
    }
    if (count_departures(c) != known_departures)
        return true;
    bool undisturbed = futex_sleep_on_any(words, count, ns), saw_death = false;
    if (c->fan_in)
        ring_block(c, c->rank / block_size(c), atomic_exchange(&c->wake_ups[c->rank].to_wake, 0));
    for (int i = 1; i < count; i++)
        saw_death |= liveness_is_death(atomic_load((_Atomic uint32_t *)words[i].word));
    if (saw_death)
        ring_everyone(c);
    return undisturbed;
}

/* ---- Departures ---- */

void control_begin_leaving(const control *c)
{
    atomic_store(&c->statuses[c->rank].leaving, 1);
    ring_everyone(c);
}

bool is_leaving(const control *c, int rank) { return atomic_load(&c->statuses[rank].leaving); }

void control_leave(const control *c)
{
    atomic_store(&c->statuses[c->rank].left, 1); /* [left] */
    atomic_store(&c->group->anyone_left, 1);     /* [writing] */
    ring_everyone(c);
}

bool has_left(const control *c, int rank)
{
    return atomic_load(&c->statuses[rank].left); /* [left] */
}

bool has_died(const control *c, int rank)
{
    return liveness_is_death(atomic_load(&c->statuses[rank].life.word));
}

int count_departures(const control *c)
{
    int count = 0;
    for (int rank = 0; rank < c->size; rank++)
        count += has_departed(c, rank);
    return count;
}

#include "core/control.h"

#include "core/liveness.h"

static size_t mailbox_stride(size_t mailbox_bytes)
{
    return round_up(sizeof(round_header) + mailbox_bytes, LINE);
}

static size_t places(int size) { return size == 2 ? 2 : 2 * size; }

static size_t statuses_offset(int size) { return LINE + size * LINE; }

static size_t mailboxes_offset(int size)
{
    return statuses_offset(size) + size * sizeof(rank_status);
}

static size_t slots_offset(int size, size_t mailbox_bytes)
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
        .round_sleepers = (_Atomic rank_set *)memory,
        .doorbells = memory + LINE,
        .statuses = (rank_status *)(memory + statuses_offset(size)),
        .mailboxes = memory + mailboxes_offset(size),
        .slots = memory + slots_offset(size, mailbox_bytes),
    };
}

static void ring_each(const control *c, rank_set ranks)
{
    while (ranks)
        doorbell_ring(doorbell_of(c, pop_rank(&ranks)));
}

static rank_set everyone(const control *c) { return ~(rank_set)0 >> (MAX_RANKS - c->size); }

/* ---- Rounds ---- */

static bool has_arrived(const control *c, int rank)
{
    if (rank == c->rank)
        return true;
    round_header *theirs = header_of(c, rank, c->round);
    return atomic_load_explicit(&theirs->round, memory_order_acquire) == c->round; /* [round] */
}

bool round_is_complete(control *c)
{
    for (; c->first_missing < c->size; c->first_missing++) {
        if (!has_arrived(c, c->first_missing)) {
            c->last_missed = c->first_missing;
            return false;
        }
    }
    return true;
}

void round_arrive(control *c)
{
    round_header *mine = header_of(c, c->rank, ++c->round);
    atomic_store_explicit(&mine->round, c->round, memory_order_release); /* [round] */
    c->first_missing = 0;
    c->last_missed = -1;

    round_is_complete(c); /* prefetch the peers' headers while the fence waits for our own write */

    /* The last rank to arrive must wake the sleepers now, since it may not look at the round again
     * for some time. Whichever rank passes this fence last sees every arrival. [doorbell] */
    atomic_thread_fence(memory_order_seq_cst);
    if (round_is_complete(c) && atomic_load_explicit(c->round_sleepers, memory_order_relaxed))
        ring_each(c, atomic_exchange(c->round_sleepers, 0));
}

rank_set round_missing(const control *c)
{
    rank_set missing = 0;
    for (int rank = c->first_missing; rank < c->size; rank++)
        if (!has_arrived(c, rank))
            missing |= only(rank);
    return missing;
}

/* ---- Sleeping ---- */

uint32_t control_announce(const control *c, bool awaits_round)
{
    /* In this order, because whoever clears our bit in the set goes on to ring the doorbell. */
    uint32_t announced = doorbell_announce(doorbell_of(c, c->rank));
    if (awaits_round) {
        atomic_fetch_or(c->round_sleepers, only(c->rank));
        atomic_thread_fence(memory_order_seq_cst); /* [doorbell] */
    }
    return announced;
}

bool control_sleep(const control *c, uint32_t announced, rank_set departed, int64_t ns)
{
    futex words[MAX_RANKS] = {{doorbell_of(c, c->rank), announced}};
    int count = 1;
    for (rank_set peers = everyone(c) & ~departed & ~only(c->rank); peers;) {
        life_sign *life = &c->statuses[pop_rank(&peers)].life;
        uint32_t word = atomic_load(&life->word);
        if (liveness_is_death(word))
            return true;
        if (word)
            words[count++] = (futex){&life->word, word};
    }
    bool undisturbed = futex_sleep_on_any(words, count, ns);
    if (ranks_that_died(c) & ~departed) /* the kernel wakes only one sleeper, so wake the rest */
        ring_each(c, everyone(c));
    return undisturbed;
}

/* ---- Departures ---- */

void control_leave(const control *c)
{
    atomic_store_explicit(&c->statuses[c->rank].left, 1, memory_order_release); /* [left] */
    ring_each(c, everyone(c));
}

rank_set ranks_that_left(const control *c)
{
    rank_set ranks = 0;
    for (int rank = 0; rank < c->size; rank++)
        if (atomic_load_explicit(&c->statuses[rank].left, memory_order_acquire)) /* [left] */
            ranks |= only(rank);
    return ranks;
}

rank_set ranks_that_died(const control *c)
{
    rank_set ranks = 0;
    for (int rank = 0; rank < c->size; rank++)
        if (liveness_is_death(atomic_load(&c->statuses[rank].life.word)))
            ranks |= only(rank);
    return ranks;
}

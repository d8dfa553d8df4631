/* Drives the part of the core that needs no Python, with a thread for each rank.
 *
 * Usage: drive CALLS. Checks every result, and prints how often a rank fell asleep.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "plan.h"
#include "ring.h"
#include "vector.h"

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { MOST_RANKS = 5, MAILBOX = 256, SLOT = 4096, RING = 256, WIDE_RING = 8192 };

/* So long that a sleeper who is not woken fails the run, rather than being saved by a timeout. */
static const int64_t PATIENCE_NS = 20000000000;

typedef struct {
    waiter waiter;
    board board;
    rings rings;
    uint64_t shared_random, own_random; /* the first runs in step on all ranks */
    long calls, sleeps;
} rank;

static uint32_t below(uint64_t *state, uint32_t limit)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

static void stay(waiter *w) { (void)w; }

static int64_t be_patient(waiter *w, int64_t waited_ns)
{
    ((rank *)w)->sleeps++;
    CHECK(waited_ns < PATIENCE_NS);
    return PATIENCE_NS;
}

/* Now and then, for about as long as the others spin or yield, or past their first check. */
static void dawdle(rank *self)
{
    uint32_t dice = below(&self->own_random, 400);
    if (dice < 20)
        usleep(dice == 0 ? 2 * FIRST_SLEEP_NS / 1000 : below(&self->own_random, 300));
}

/* ---- Collectives ---- */

static uint32_t value(uint32_t call, int from, int to, size_t i)
{
    return (call * 64 + from * 8 + to) * 2654435761u + i * 40503;
}

static piece filled(uint32_t call, int from, int to, size_t count)
{
    uint32_t *data = malloc(count * 4 + !count); /* exactly, for ASan */
    for (size_t i = 0; i < count; i++)
        data[i] = value(call, from, to, i);
    return (piece){(char *)data, count * 4};
}

static void run_collective(rank *self, uint32_t call)
{
    static const tuning tuning = {0, 2 * SLOT, 3 * SLOT};
    uint64_t *random = &self->shared_random;
    int me = self->board.rank, size = self->board.size;
    plan p = {.signature = call, .audience = EVERYONE};
    p.routed = below(random, 2);
    p.reducing = below(random, 2);
    if (!p.routed && below(random, 3) == 0)
        p.audience = below(random, size);
    CHECK(reducer_find(&p.reducer, UINT32, SUM));
    size_t count = below(random, 2 << below(random, 13)), counts[MOST_RANKS];
    for (int from = 0; from < size; from++)
        counts[from] = p.reducing || below(random, 2) ? count : below(random, count + 1);
    bool mismatched = below(random, 20) == 0 && size > 1;
    p.signature += mismatched && me == size - 1;

    bool listening = p.audience == EVERYONE || p.audience == me, in_place = p.reducing && !p.routed;
    for (int i = 0; i < size; i++) {
        if (p.routed || i == me)
            p.sends[i] = filled(call, me, p.routed ? i : 0, counts[me]);
        if (listening && (!p.reducing || i == me))
            p.receives[i] = in_place ? p.sends[me] : filled(call, me, 0, counts[i]);
    }

    size_t largest;
    outcome result = plan_run(&p, &self->board, &tuning, &self->waiter, &largest);
    CHECK(mismatched ? result == MISMATCHED : result == BY_MAILBOX || result == BY_SEGMENT);

    for (int from = 0, to = p.routed ? me : 0; from < size; from++) {
        for (size_t i = 0; i < p.receives[from].bytes / 4; i++) {
            uint32_t expected = p.reducing ? 0 : value(call, from, to, i);
            for (int other = 0; p.reducing && other < size; other++)
                expected += value(call, other, to, i);
            uint32_t got = ((uint32_t *)p.receives[from].data)[i];
            CHECK(got == (mismatched ? value(call, me, 0, i) : expected));
        }
        free(p.sends[from].data);
        if (!in_place)
            free(p.receives[from].data);
    }
}

/* ---- Rings: each rank streams to the next while it reads from the one before ---- */

typedef struct {
    const rings *rings;
    uint64_t activity;
} lookout;

static bool something_happened(void *subject)
{
    lookout *l = subject;
    return rings_activity(l->rings) != l->activity;
}

static void pass_around(rank *self, uint32_t call)
{
    rings *r = &self->rings;
    int next = (r->rank + 1) % r->size, previous = (r->rank + r->size - 1) % r->size;
    lane_kind lane = below(&self->shared_random, 2);
    size_t count = below(&self->shared_random, r->capacity[lane]), bytes = 4 * count;
    piece out = filled(call, r->rank, next, count), in = filled(0, 0, 0, count);
    for (size_t sent = 0, got = 0;;) {
        lookout l = {r, rings_activity(r)};
        sent += ring_write(r, next, lane, out.data + sent, bytes - sent, &self->waiter);
        got += ring_read(r, previous, lane, in.data + got, bytes - got, &self->waiter);
        if (sent == bytes && got == bytes)
            break;
        CHECK(wait_until(something_happened, &l, &r->bells[r->rank], &self->waiter));
    }
    for (size_t i = 0; i < count; i++)
        CHECK(((uint32_t *)in.data)[i] == value(call, previous, r->rank, i));
    free(out.data);
    free(in.data);
}

/* ---- Jobs ---- */

static int64_t give_up(waiter *w, int64_t waited_ns) { return (void)w, (void)waited_ns, -1; }

static void *run_rank(void *argument)
{
    rank *self = argument;
    for (long call = 1; call <= self->calls; call++) {
        int64_t start = clock_ns();
        dawdle(self);
        bool by_ring = self->board.size > 1 && below(&self->shared_random, 4) == 0;
        (by_ring ? pass_around : run_collective)(self, call);
        CHECK(clock_ns() - start < PATIENCE_NS);
    }

    board *b = &self->board;
    if (b->rank > 0) {
        strcpy(b->seats[b->rank].note, "done");
        seat_leave(b);
        return NULL;
    }
    self->waiter.check = give_up;
    CHECK(round_run(b, &self->waiter) == (b->size == 1));
    for (int other = 1; other < b->size; other++) {
        while (!seat_is_empty(b, other))
            usleep(100);
        CHECK(!has_arrived(b, other) && !strcmp(b->seats[other].note, "done"));
    }
    return NULL;
}

static char *zeroed(size_t bytes) { return memset(aligned_alloc(PAGE, bytes), 0, bytes); }

static long run_job(int size, bool crowded, long calls)
{
    char *board_memory = zeroed(board_bytes(size, MAILBOX, SLOT));
    char *narrow = zeroed(rings_bytes(size, RING)), *wide = zeroed(size * size * WIDE_RING);
    uint32_t first_round = UINT32_MAX - 2 - calls / 4;
    ((bell *)board_memory)->word = UINT32_MAX - 5; /* the count of wake-ups wraps too */

    rank ranks[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    for (int i = 0; i < size; i++) {
        ranks[i] = (rank){
            .waiter = {crowded, stay, be_patient},
            .board = board_at(board_memory, i, size, MAILBOX, SLOT, first_round),
            .rings = rings_at(narrow, wide, i, size, RING, WIDE_RING),
            .shared_random = 2 * size + use_avx2,
            .own_random = 100 + i,
            .calls = calls,
        };
        CHECK(pthread_create(&threads[i], NULL, run_rank, &ranks[i]) == 0);
    }
    long sleeps = 0;
    for (int i = 0; i < size; i++) {
        CHECK(pthread_join(threads[i], NULL) == 0);
        CHECK(ranks[i].board.round < first_round);
        sleeps += ranks[i].sleeps;
    }
    free(board_memory), free(narrow), free(wide);
    return sleeps;
}

void check_reductions(void); /* reductions.c */

int main(int count, char **arguments)
{
    CHECK(count == 2);
    long calls = atol(arguments[1]), sleeps = 0;
    for (int portable = 0; portable < 2; portable++) {
        vector_choose(portable);
        check_reductions();
        sleeps += run_job(portable ? 1 : 2, false, calls);
        sleeps += run_job(portable ? 3 : MOST_RANKS, !portable, calls);
    }
    printf("%ld\n", sleeps);
    return 0;
}

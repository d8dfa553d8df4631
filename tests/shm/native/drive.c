/* Drives the part of the core that needs no Python. Each rank is an engine with two threads: one
 * that makes calls, and the background thread.
 *
 * Usage: drive CALLS. Checks every result, and prints how often a sleeper was woken.
 */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "engine/engine.h"
#include "kernels/vector.h"

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(1)))

enum { MOST_RANKS = 6, BATCH = 4, MAILBOX = 256, SLOT = 1024, EAGER_RING = 256, BULK_RING = 8192 };

enum { WIDE_SLOT = 2 * SLOT };
enum { ARENA_PART = 4 << 20 };
static char *arena;

/* So long that a sleeper who is not woken fails the run, rather than being saved by a timeout. */
static const int64_t TIMEOUT_NS = 20000000000;

typedef struct {
    engine engine;
    int rank, size;
    uint64_t shared_random, own_random; /* the first runs in step on all ranks */
    long calls;
    bool uses_arena;   /* for the arrays of the call that is being made */
    size_t arena_used; /* wraps round within this rank's part */
    atomic_bool finished;
    _Atomic uint32_t wide_state;
} rank;

typedef struct {
    request request;
    piece sends[MOST_RANKS], receives[MOST_RANKS];
    uint32_t call;
    bool mismatched, in_place;
    atomic_bool settled; /* it is done, and in none of the engine's queues */
} operation;

static uint32_t below(uint64_t *state, uint32_t limit)
{
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (*state >> 33) % limit;
}

/* Now and then, for about as long as the others spin or yield, or until they sleep. */
static void dawdle(rank *self)
{
    uint32_t dice = below(&self->own_random, 400);
    if (dice < 20)
        usleep(dice == 0 ? 5000 : below(&self->own_random, 300));
}

static uint32_t value(uint32_t call, int from, int to, size_t i)
{
    return (call * 64 + from * 8 + to) * 2654435761u + i * 40503;
}

static void *allocate(rank *self, size_t bytes)
{
    if (!self->uses_arena)
        return malloc(bytes + !bytes); /* exactly, for ASan */
    if (self->arena_used + bytes >= ARENA_PART)
        self->arena_used = 0;
    char *data = arena + self->rank * ARENA_PART + self->arena_used;
    self->arena_used += bytes;
    return data;
}

static void release(char *data)
{
    uint64_t offset;
    if (!arena_holds(data, 0, &offset))
        free(data);
}

/* In a third of the calls, nearly every rank has its arrays in the arena. */
static void choose_memory(rank *self)
{
    self->uses_arena = below(&self->shared_random, 3) == 0 && below(&self->own_random, 20);
}

static piece filled(rank *self, uint32_t call, int from, int to, size_t count)
{
    uint32_t *data = allocate(self, count * 4);
    for (size_t i = 0; i < count; i++)
        data[i] = value(call, from, to, i);
    return (piece){(char *)data, count * 4};
}

/* ---- Starting and waiting ---- */

static void stay(waiter *w) { (void)w; }

static waiter waiter_for(request *awaited)
{
    return (waiter){.unblock = stay, .awaited = awaited, .check_after_ns = TIMEOUT_NS};
}

static void settle_finished(engine *e)
{
    for (request *r; (r = engine_take(e, &e->finished));)
        ((operation *)r)->settled = true;
}

static void *run_background_thread(void *argument)
{
    rank *self = argument;
    engine *e = &self->engine;
    for (waiter w = waiter_for(NULL); !self->finished;) {
        engine_serve(e, &w);
        for (request *r; (r = engine_take(e, &e->suspended));)
            engine_finish(e, r, r->outcome);
        for (request *r; (r = engine_take_callbacks(e, &w));) {
            engine_release(e, r);
            ((operation *)r)->settled = true;
        }
        settle_finished(e);
    }
    return NULL;
}

static void start(rank *self, operation *o, bool background)
{
    waiter w = waiter_for(NULL);
    o->request.background = background;
    if (engine_start(&self->engine, &o->request, NULL, &w) || !background)
        o->settled = true;
    else if (below(&self->own_random, 4) == 0)
        engine_add_callback(&self->engine, &o->request);
}

/* In one of three ways: by waiting, by polling, or by leaving it all to the background thread. */
static void complete(rank *self, operation *o)
{
    engine *e = &self->engine;
    request *r = &o->request;
    waiter w = waiter_for(r);
    int64_t since = clock_ns();
    uint32_t way = r->background ? below(&self->own_random, 30) : 2;
    while (state_of(r) != DONE || !o->settled) {
        if (way == 1)
            engine_poll(e, &w);
        if (way < 2 || state_of(r) == DONE)
            usleep(50);
        else if (engine_wait(e, &w) == WAIT_OVER && !r->background && engine_claim(e, r))
            engine_finish(e, r, r->outcome);
        settle_finished(e);
        CHECK(clock_ns() - since < TIMEOUT_NS);
    }
}

/* ---- Collectives ---- */

static void plan_collective(rank *self, operation *o)
{
    uint64_t *random = &self->shared_random;
    int me = self->rank, size = self->size;
    plan *p = &o->request.plan;
    request_init(&o->request, COLLECTIVE);
    *p = (plan){o->sends, o->receives, .signature = o->call, .audience = EVERYONE};
    choose_memory(self);
    p->routed = below(random, 2);
    p->reducing = below(random, 2);
    if (!p->routed && below(random, 3) == 0)
        p->audience = below(random, size);
    CHECK(reducer_find(&p->reducer, UINT32, SUM));
    size_t count = below(random, 2 << below(random, 13)), counts[MOST_RANKS];
    for (int from = 0; from < size; from++)
        counts[from] = p->reducing || below(random, 2) ? count : below(random, count + 1);
    o->mismatched = below(random, 20) == 0 && size > 1;
    p->signature += o->mismatched && me == size - 1;

    bool listening = p->audience == EVERYONE || p->audience == me;
    o->in_place = p->reducing && !p->routed;
    for (int i = 0; i < size; i++) {
        if (p->routed || i == me)
            p->sends[i] = filled(self, o->call, me, p->routed ? i : 0, counts[me]);
        if (listening && (!p->reducing || i == me))
            p->receives[i] = o->in_place ? p->sends[me] : filled(self, o->call, me, 0, counts[i]);
    }
    plan_measure(p, size);
}

static void check_collective(rank *self, operation *o)
{
    const plan *p = &o->request.plan;
    CHECK(o->request.outcome == (o->mismatched ? MISMATCHED : SUCCEEDED));
    for (int from = 0, to = p->routed ? self->rank : 0; from < self->size; from++) {
        for (size_t i = 0; i < p->receives[from].bytes / 4; i++) {
            uint32_t expected = p->reducing ? 0 : value(o->call, from, to, i);
            for (int other = 0; p->reducing && other < self->size; other++)
                expected += value(o->call, other, to, i);
            uint32_t got = ((uint32_t *)p->receives[from].data)[i];
            CHECK(got == (o->mismatched ? value(o->call, self->rank, 0, i) : expected));
        }
        release(p->sends[from].data);
        if (!o->in_place)
            release(p->receives[from].data);
    }
}

/* ---- Messages: each rank sends to the next, and only then receives from the one before ---- */

static void address(operation *o, request_kind kind, int peer, int64_t tag, piece data)
{
    memset(o, 0, sizeof *o);
    request_init(&o->request, kind);
    o->request.message = (message){peer, data.data, .header = {.tag = tag, .bytes = data.bytes}};
}

/* As if by Ctrl-C. Returns whether the message has yet to be sent, or received. */
static bool start_and_cancel(rank *self, operation *o)
{
    request *r = &o->request;
    waiter w = waiter_for(r);
    start(self, o, false);
    engine_poll(&self->engine, &w);
    engine_cancel(&self->engine, r);
    return r->outcome == ABORTED && !(r->kind == SEND && r->message.header_sent);
}

static void transfer(rank *self, request_kind kind, int peer, int64_t tag, piece data)
{
    operation o;
    address(&o, kind, peer, tag, data);
    bool may_cancel = kind == RECEIVE || !self->uses_arena; /* or that would end the engine */
    if (may_cancel && below(&self->own_random, 4) == 0 && !start_and_cancel(self, &o))
        return;
    address(&o, kind, peer, tag, data);
    start(self, &o, below(&self->own_random, 2));
    complete(self, &o);
    CHECK(o.request.outcome == SUCCEEDED);
}

static void probe(rank *self, int expected_source, int64_t expected_tag)
{
    operation o;
    address(&o, RECEIVE, ANY_SOURCE, ANY_TAG, (piece){0});
    o.request.message.is_probe = true;
    start(self, &o, false);
    complete(self, &o);
    const message *found = &o.request.message;
    CHECK(found->peer == expected_source && found->received.tag == expected_tag);
}

static void pass_around(rank *self, uint32_t call)
{
    int next = (self->rank + 1) % self->size, previous = (self->rank + self->size - 1) % self->size;
    size_t count = below(&self->shared_random, 2 << below(&self->shared_random, 13));
    choose_memory(self);
    piece out = filled(self, call, self->rank, next, count), in = filled(self, 0, 0, 0, count);
    transfer(self, SEND, next, call, out);
    release(out.data);
    if (below(&self->own_random, 4) == 0)
        probe(self, previous, call);
    transfer(self, RECEIVE, below(&self->own_random, 3) ? previous : ANY_SOURCE,
             below(&self->own_random, 3) ? call : ANY_TAG, in);
    for (size_t i = 0; i < count; i++)
        CHECK(((uint32_t *)in.data)[i] == value(call, previous, self->rank, i));
    release(in.data);
}

/* ---- Jobs ---- */

/* A few collectives, some of them pending together, with messages between them. */
static void run_batch(rank *self, uint32_t first_call)
{
    operation batch[BATCH] = {0};
    for (int i = 0; i < BATCH; i++) {
        operation *o = &batch[i];
        dawdle(self);
        o->call = first_call + i;
        plan_collective(self, o);
        start(self, o, below(&self->own_random, 2));
        if (!o->request.background)
            complete(self, o);
        if (below(&self->shared_random, 3) == 0)
            pass_around(self, o->call);
    }
    for (int i = BATCH - 1; i >= 0; i--) {
        complete(self, &batch[i]);
        check_collective(self, &batch[i]);
    }
}

/* The other ranks leave, which must wake rank 0 in a collective that they never come to. */
static void await_departures(rank *self)
{
    engine *e = &self->engine;
    operation o = {0};
    request_init(&o.request, COLLECTIVE);
    o.request.plan = (plan){o.sends, o.receives, .audience = EVERYONE};
    start(self, &o, false);
    waiter w = waiter_for(&o.request);
    int64_t since = clock_ns();
    while (w.departures < self->size - 1)
        CHECK(engine_wait(e, &w) == WAIT_CHECK && clock_ns() - since < TIMEOUT_NS);
    CHECK(engine_inspect(e).missing.words[0] == ((uint64_t)1 << self->size) - 2);
    for (int other = 1; other < self->size; other++)
        CHECK(!strcmp(e->control.statuses[other].record, "done"));
    engine_end(e);
    CHECK(o.request.outcome == (self->size > 1 ? ABORTED : SUCCEEDED));
}

static void *run_rank(void *argument)
{
    rank *self = argument;
    engine *e = &self->engine;
    pthread_t background;
    CHECK(pthread_create(&background, NULL, run_background_thread, self) == 0);
    for (long call = 1; call <= self->calls; call += BATCH)
        run_batch(self, call);

    waiter drain = waiter_for(NULL); /* for the rest of a cancelled send */
    drain.awaits_sends = true;
    while (engine_wait(e, &drain) != WAIT_OVER)
        ;
    self->finished = true;
    strcpy(e->control.statuses[self->rank].record, "done");
    self->rank ? engine_end(e) : await_departures(self);
    CHECK(pthread_join(background, NULL) == 0);
    return NULL;
}

static long run_job(int size, bool oversubscribed, long calls)
{
    size_t rings_offset = control_bytes(size, MAILBOX, SLOT);
    size_t wide_offset = rings_offset + rings_bytes(size, EAGER_RING) + size * size * BULK_RING;
    size_t bytes = wide_offset + size * 2 * WIDE_SLOT;
    int fd = memfd_create("drive", 0);
    CHECK(fd >= 0 && ftruncate(fd, bytes) == 0);
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    uint32_t first_round = UINT32_MAX - 2 - calls / 4,
             first_doorbell = UINT32_MAX - 5; /* both wrap */

    rank *ranks = calloc(size, sizeof *ranks);
    for (int i = 0; i < size; i++) {
        rank *r = &ranks[i];
        engine *e = &r->engine;
        *r = (rank){.rank = i, .size = size, .calls = calls};
        r->shared_random = 2 * size + use_vectors;
        r->own_random = 100 + i;
        e->control = control_at(memory, i, size, MAILBOX, SLOT, first_round);
        e->control.fan_in = size == MOST_RANKS ? 2 : 0;
        e->control.ranks_per_node = size == MOST_RANKS ? 2 : 0;
        e->control.wide =
            (wide_slots){WIDE_SLOT,     false, memory + wide_offset, wide_offset,
                         2 * WIDE_SLOT, fd,    &r->wide_state,       {0, 1, 2, 3, 4, 5}};
        rings_init(&e->rings, memory, fd, rings_offset, i, size, EAGER_RING, BULK_RING);
        e->tuning = (tuning){0, 2 * SLOT, 2 * MAILBOX, 3 * SLOT, SLOT};
        e->eager_limit = EAGER_RING / 4;
        e->oversubscribed = oversubscribed;
        *doorbell_of(&e->control, i) = first_doorbell;
        engine_init(e);
    }
    for (int i = 0; i < size; i++)
        direct_try_kernel(&ranks[i].engine.peers, &ranks[i].engine.control);
    pthread_t threads[MOST_RANKS];
    for (int i = 0; i < size; i++)
        CHECK(pthread_create(&threads[i], NULL, run_rank, &ranks[i]) == 0);
    for (int i = 0; i < size; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);

    long wake_ups = 0;
    for (int i = 0; i < size; i++) {
        engine *e = &ranks[i].engine;
        CHECK(e->control.round < first_round && !e->background);
        CHECK(size == 1 || e->carried[BY_ARENA].calls > 0);
        CHECK(size < 3 || !e->peers.kernel_allows || e->carried[BY_KERNEL].calls > 0);
        wake_ups += (uint32_t)(*doorbell_of(&e->control, i) - first_doorbell) / 2;
        engine_destroy(e);
    }
    free(ranks);
    munmap(memory, bytes);
    close(fd);
    return wake_ups;
}

void check_reductions(void), check_float16_rounding(void); /* reductions.c */

int main(int count, char **arguments)
{
    CHECK(count == 2);
    int fd = memfd_create("arena", 0);
    size_t bytes = MOST_RANKS * ARENA_PART;
    CHECK(fd >= 0 && ftruncate(fd, bytes) == 0);
    arena = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    CHECK(arena_adopt(arena, bytes, fd));
    check_float16_rounding();
    long calls = atol(arguments[1]), wake_ups = 0;
    for (int portable = 0; portable < 2; portable++) {
        vector_choose(portable);
        check_reductions();
        wake_ups += run_job(portable ? 1 : 2, false, calls);
        wake_ups += run_job(portable ? 3 : MOST_RANKS, !portable, calls);
    }
    printf("%ld\n", wake_ups);
    return 0;
}

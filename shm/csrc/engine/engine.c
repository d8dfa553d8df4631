#include "engine/engine.h"

#include <stdlib.h>

#include "core/liveness.h"
#include "engine/internal.h"
#include "engine/plan_steps.h"

static life_sign *own_life_sign(engine *e) { return &e->control.statuses[e->control.rank].life; }

void engine_init(engine *e)
{
    pthread_mutex_init(&e->mutex, NULL);
    list *lists[] = {&e->collectives, &e->delegated_messages, &e->finished, &e->suspended,
                     &e->callbacks};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++)
        list_init(lists[i]);
    for (int peer = 0; peer < e->rings.size; peer++)
        list_init(&e->channels[peer].sends);
    matcher_init(&e->matcher);
    direct_init(&e->peers, &e->control);
    if (e->control.size > 1)
        liveness_register(own_life_sign(e));
}

void engine_destroy(engine *e)
{
    liveness_unregister(own_life_sign(e));
    for (int source = 0; source < e->rings.size; source++)
        free_unexpected(e->channels[source].held);
    matcher_clear(&e->matcher);
    direct_destroy(&e->peers, &e->control);
}

/* ---- Changes of state ---- */

static void report(engine *e, list *completion_queue, request *r)
{
    list_append(completion_queue, &r->report);
    if (completion_queue == &e->finished)
        atomic_store_explicit(&e->has_finished, true, memory_order_relaxed);
    else
        doorbell_ring(&e->thread_doorbell);
}

void finish(engine *e, request *r, request_outcome outcome)
{
    if (outcome == SUCCEEDED && r->kind == COLLECTIVE && r->plan.identity.bytes)
        plan_fill_with_identity(&r->plan);
    if (outcome == SUCCEEDED && r->staged)
        staging_unpack(r->staged);
    if (outcome == SUCCEEDED && r->kind == COLLECTIVE)
        collectives_count(e, r);
    if (r->kind != COLLECTIVE || !r->has_callbacks || e->ended)
        list_remove(&r->queue);
    if (r->orphan) {
        e->background--;
        free(r);
        return;
    }
    r->outcome = outcome;
    if (r->waited_ns)
        r->finished_ns = clock_ns();
    if (r->background) {
        e->background--;
        e->urgent -= r->urgent;
        list_remove(&r->report);
        report(e, r->has_callbacks ? &e->callbacks : &e->finished, r);
    }
    set_state(r, DONE); /* last, because the owner of a blocking request may now free it */
    atomic_store_explicit(&e->finishes, e->finishes + 1, memory_order_release); /* [state] */
}

void suspend(engine *e, request *r)
{
    if (r->background)
        report(e, &e->suspended, r);
    set_state(r, SUSPENDED);
}

void end(engine *e)
{
    if (e->ended)
        return;
    e->ended = true;
    /* The peers must stop using this rank's arrays before any request gives them back. */
    control_leave(&e->control);
    wide_slots_release(&e->control.wide);
    request *head = FIRST(&e->collectives, request, queue);
    if (head && head->plan.offer == OFFERS_ARENA && state_of(head) == PENDING)
        head->has_late_writer = !direct_await_writers(&e->control);
    for (request *r; (r = FIRST(&e->collectives, request, queue));) {
        list_remove(&r->queue);
        if (state_of(r) == PENDING || state_of(r) == SUSPENDED)
            finish(e, r, ABORTED);
    }
    messages_abort(e);
    doorbell_ring(&e->thread_doorbell);
}

/* ---- Requests ---- */

static void unlock_and_wake(engine *e)
{
    wake_sleepers(e);
    unlock(e);
}

void engine_end(engine *e)
{
    lock(e);
    end(e);
    unlock(e);
}

void engine_begin_leaving(engine *e)
{
    lock(e);
    sends_stall(e); /* which tells the ranks that still have something to come */
    control_begin_leaving(&e->control);
    unlock(e);
}

static void hand_to_background(engine *e, request *r)
{
    size_t bytes = r->kind == COLLECTIVE ? r->plan.largest : r->message.header.bytes;
    r->background = true;
    r->urgent = bytes >= URGENT_BYTES;
    e->background++;
    e->urgent += r->urgent;
    e->submissions++;
    if (state_of(r) == SUSPENDED)
        report(e, &e->suspended, r);
    wake_idle_thread(e);
}

void start(engine *e, request *r, request *holder, waiter *w)
{
    if (r->waited_ns)
        r->started_ns = clock_ns();
    if (e->ended && r->kind == RECEIVE && r->message.outlasts_engine && !e->messages_lost) {
        messages_receive_now(e, r, w);
    } else if (e->ended) {
        finish(e, r, ABORTED);
    } else if (r->kind == COLLECTIVE) {
        list_insert_before(holder ? &holder->queue : &e->collectives, &r->queue);
        collectives_advance(e, w);
    } else {
        messages_start(e, r, w);
    }
    wake_sleepers(e);
}

bool engine_start(engine *e, request *r, request *holder, waiter *w)
{
    bool background = r->background;
    r->background = false;
    lock(e);
    start(e, r, holder, w);
    bool done = state_of(r) == DONE;
    if (background && !done)
        hand_to_background(e, r);
    unlock(e);
    return done;
}

void engine_cancel(engine *e, request *r)
{
    lock(e);
    if (state_of(r) != DONE)
        r->kind == COLLECTIVE ? end(e) : messages_cancel(e, r);
    if (state_of(r) != DONE)
        finish(e, r, ABORTED);
    unlock_and_wake(e);
}

bool engine_claim(engine *e, request *r)
{
    lock(e);
    bool claimed = state_of(r) == SUSPENDED;
    if (claimed)
        set_state(r, CLAIMED);
    unlock(e);
    return claimed;
}

void engine_finish(engine *e, request *r, request_outcome outcome)
{
    lock(e);
    e->steps += r->kind == COLLECTIVE;
    e->thread_wanted |= r->background;
    if (state_of(r) != DONE)
        finish(e, r, outcome);
    unlock_and_wake(e);
}

void engine_approve(engine *e, request *r)
{
    lock(e);
    e->steps++;
    e->thread_wanted |= r->background;
    if (e->ended) {
        finish(e, r, ABORTED);
    } else {
        plan_approve(&r->plan);
        set_state(r, PENDING);
    }
    unlock_and_wake(e);
}

void engine_deliver(engine *e, request *r, const char *payload)
{
    lock(e);
    if (state_of(r) == CLAIMED)
        receives_fill(e, r, payload);
    unlock_and_wake(e);
}

void engine_inject(engine *e, int source, const message_header *header, const char *payload)
{
    lock(e);
    if (!e->ended)
        receives_inject(e, source, header, payload, false);
    unlock_and_wake(e);
}

void engine_put_back(engine *e, const request *r)
{
    message_header header = r->message.received;
    header.lane = EAGER;
    lock(e);
    receives_inject(e, r->message.peer, &header, r->message.data, true);
    unlock_and_wake(e);
}

void engine_drop_sends(engine *e, int to)
{
    lock(e);
    messages_drop_sends(e, to);
    unlock_and_wake(e);
}

/* ---- Callbacks ---- */

bool engine_add_callback(engine *e, request *r)
{
    lock(e);
    bool pending = state_of(r) != DONE;
    if (pending && !r->has_callbacks) {
        e->urgent += !r->urgent;
        r->has_callbacks = r->urgent = e->thread_wanted = true;
        doorbell_ring(&e->thread_doorbell);
    }
    unlock(e);
    return pending;
}

void engine_release(engine *e, request *r)
{
    lock(e);
    e->steps += r->kind == COLLECTIVE;
    list_remove(&r->queue);
    e->thread_wanted = true;
    unlock_and_wake(e);
}

void engine_give_way(engine *e, request *holder, request *later)
{
    lock(e);
    list *node = holder->queue.next; /* which is itself if it has left the queue */
    while (node != &holder->queue && node != &e->collectives && node != &later->queue)
        node = node->next;
    if (node == &later->queue && holder != later) {
        list_remove(&holder->queue);
        list_insert_before(node->next, &holder->queue);
    }
    unlock_and_wake(e);
}

request *engine_take(engine *e, list *completion_queue)
{
    lock(e);
    request *r = FIRST(completion_queue, request, report);
    if (r)
        list_remove(&r->report);
    if (r && completion_queue == &e->suspended)
        set_state(r, CLAIMED);
    atomic_store_explicit(&e->has_finished, !list_is_empty(&e->finished), memory_order_relaxed);
    unlock(e);
    return r;
}

int engine_list_unexpected(engine *e, int source, envelope *found, int most)
{
    int count = 0;
    lock(e);
    list *all = &e->matcher.unexpected;
    for (list *node = all->next; node != all && count < most; node = node->next) {
        unexpected *u = CONTAINER(node, unexpected, in_order);
        if (source == ANY_SOURCE || source == u->source)
            found[count++] = (envelope){u->source, u->header.tag};
    }
    unlock(e);
    return count;
}

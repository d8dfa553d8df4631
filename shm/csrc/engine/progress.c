/* Waiting is making progress: a waiter moves every pending request along, not only its own. When
 * nothing moves it spins, then yields its core, and then sleeps on its rank's doorbell.
 *
 * The background thread is one more waiter, which steps in only when nobody else has waited for a
 * whole tick. So a request that is waited for promptly never crosses a thread. Each tick takes the
 * core from the program, so the ticks grow longer for as long as the program waits in every one.
 */
#include "engine/engine.h"
#include "engine/internal.h"

#include <sched.h>

enum {
    TICK_NS = MILLISECOND_NS,
    LONGEST_TICK_NS = 8 * MILLISECOND_NS,
    TICKS_BEFORE_IDLE = 100,
    IDLE_NS = 2 * SECOND_NS,
    MOVES_BETWEEN_CLOCK_READS = 64,
    PASSES_IN_A_POLL = 4,
};

static bool progress(engine *e, waiter *w)
{
    if (e->ended)
        return false;
    bool moved = collectives_advance(e, w);
    bool has_peers =
        e->sending.occupied | e->reading.occupied | e->intake.occupied | e->matcher.wanted.occupied;
    if (e->rings.size && (has_peers || e->matcher.posted_for_any))
        moved |= messages_advance(e, w);
    if (moved)
        wake_sleepers(e);
    return moved;
}

bool engine_poll(engine *e, waiter *w)
{
    int passes = 0;
    lock(e);
    while (passes < PASSES_IN_A_POLL && progress(e, w))
        passes++;
    unlock(e);
    return passes == PASSES_IN_A_POLL;
}

/* The time is read lazily, so a stall counts from when a waiter first notices it. */
static void note_stall(engine *e, int64_t now)
{
    if (e->stalled_at_step != e->steps) {
        e->stalled_at_step = e->steps;
        e->stalled_since_ns = now;
    }
}

engine_status engine_inspect(engine *e)
{
    int64_t now = clock_ns();
    lock(e);
    note_stall(e, now);
    engine_status status = {FIRST(&e->collectives, request, queue), {0}, now - e->stalled_since_ns};
    if (status.head && state_of(status.head) == PENDING)
        round_missing(&e->control, &status.missing);
    for (int rank = 0; status.head && rank < e->control.size; rank++)
        if (status.head->plan.phase == ABANDONED && has_left(&e->control, rank))
            set_add(&status.missing, rank);
    unlock(e);
    return status;
}

/* ---- Waiting ---- */

static bool has_delegated_send(const engine *e)
{
    for (list *node = e->delegated_messages.next; node != &e->delegated_messages; node = node->next)
        if (CONTAINER(node, request, queue)->kind == SEND)
            return true;
    return false;
}

static bool is_over(const engine *e, const waiter *w)
{
    if (w->awaited) {
        if (w->finishes && e->finishes >= w->finishes)
            return true;
        request_state state = state_of(w->awaited);
        return state == DONE || (state == SUSPENDED && !w->awaited->background);
    }
    if (w->in_background)
        return e->ended || !e->background || e->waiters || e->waits != w->waits_seen;
    return w->awaits_sends ? set_is_empty(&e->sending) && !has_delegated_send(e)
                           : list_is_empty(&e->collectives);
}

static bool has_callbacks_due(const request *r)
{
    return r && r->has_callbacks && state_of(r) == DONE && !list_is_empty(&r->report);
}

static request *callbacks_to_run(const engine *e, const waiter *w)
{
    if (!w->takes_callbacks || list_is_empty(&e->callbacks))
        return NULL;
    if (w->in_background)
        return FIRST(&e->callbacks, request, report);
    request *needed = w->awaited;
    if (!needed || (needed->kind == COLLECTIVE && state_of(needed) != DONE))
        needed = FIRST(&e->collectives, request, queue);
    return has_callbacks_due(needed) ? needed : NULL;
}

request *engine_take_callbacks(engine *e, const waiter *w)
{
    lock(e);
    request *r = callbacks_to_run(e, w);
    if (r)
        list_remove(&r->report);
    unlock(e);
    return r;
}

static bool has_work(const engine *e, const waiter *w)
{
    return (w->takes_suspended && !list_is_empty(&e->suspended)) || callbacks_to_run(e, w);
}

/* Returns true, and sets the reason, if the wait must stop now. Otherwise sets how long it may
 * go on. */
static bool is_due(engine *e, waiter *w, wait_result *why, int64_t *remaining_ns)
{
    int64_t now = clock_ns();
    note_stall(e, now);
    if (!w->since_ns)
        w->since_ns = now;
    if (!w->check_at_ns)
        w->check_at_ns = now + w->check_after_ns;

    int departures = count_departures(&e->control);
    bool expires_first = w->deadline_ns && w->deadline_ns < w->check_at_ns;
    *remaining_ns = (expires_first ? w->deadline_ns : w->check_at_ns) - now;
    *why = expires_first && departures == w->departures ? WAIT_EXPIRED : WAIT_CHECK;
    bool due = *remaining_ns <= 0 || departures != w->departures;
    w->departures = departures;
    return due;
}

static void yield_core(engine *e, waiter *w)
{
    w->unblock(w);
    unlock(e);
    sched_yield();
    lock(e);
}

/* A mutex is not fair, so unlocking alone would not let a blocked thread in. */
static void make_way(engine *e, waiter *w)
{
    w->unblock(w);
    unlock(e);
    while (e->contenders)
        sched_yield();
    lock(e);
}

/* Returns true, and sets the reason, if the wait must stop now. */
static bool fall_asleep(engine *e, waiter *w, wait_result *why)
{
    request *head = FIRST(&e->collectives, request, queue);
    uint32_t announced = control_announce(&e->control, head && state_of(head) == PENDING);
    if (!e->ended)
        sends_stall(e);
    if (progress(e, w) || is_over(e, w)) {
        w->idle = (backoff){0};
        return false;
    }
    int64_t remaining_ns;
    if (is_due(e, w, why, &remaining_ns))
        return true;

    e->sleepers++;
    w->unblock(w);
    unlock(e);
    bool undisturbed = control_sleep(&e->control, announced, w->departures, remaining_ns);
    lock(e);
    e->sleepers--;
    *why = WAIT_CHECK;
    return !undisturbed;
}

static wait_result drive(engine *e, waiter *w)
{
    wait_result why;
    int64_t remaining_ns;
    for (unsigned moves = 0;;) {
        if (has_work(e, w))
            return WAIT_HAS_WORK;
        if (is_over(e, w)) {
            set_clear(&e->intake);
            return WAIT_OVER;
        }
        if (atomic_load_explicit(&e->contenders, memory_order_relaxed)) {
            make_way(e, w);
            if (is_over(e, w))
                continue;
        }
        if (progress(e, w)) {
            w->idle = (backoff){0};
            if (++moves % MOVES_BETWEEN_CLOCK_READS == 0 && is_due(e, w, &why, &remaining_ns))
                break;
        } else if (!e->oversubscribed && backoff_spin(&w->idle)) {
            continue;
        } else if (backoff_may_yield(&w->idle)) {
            yield_core(e, w);
        } else if (!has_work(e, w) && fall_asleep(e, w, &why)) {
            break;
        }
    }
    w->check_at_ns = 0;
    return !is_over(e, w) ? why : has_work(e, w) ? WAIT_HAS_WORK : WAIT_OVER;
}

static wait_result attend(engine *e, waiter *w)
{
    e->waiters++;
    e->waits += !is_over(e, w);
    wait_result result = drive(e, w);
    e->waiters--;
    if (result != WAIT_CHECK)
        wake_idle_thread(e);
    return result;
}

wait_result engine_wait(engine *e, waiter *w)
{
    lock(e);
    wait_result result = attend(e, w);
    unlock(e);
    return result;
}

wait_result engine_run(engine *e, request *holder, waiter *w)
{
    lock(e);
    start(e, w->awaited, holder, w);
    wait_result result = state_of(w->awaited) == DONE ? WAIT_OVER : attend(e, w);
    unlock(e);
    return result;
}

/* ---- The background thread ---- */

/* Returns false if the whole time passed without anybody ringing. */
static bool rest(engine *e, int64_t ns)
{
    futex announced = {&e->thread_doorbell, doorbell_announce(&e->thread_doorbell)};
    unlock(e);
    futex_sleep(announced, ns);
    lock(e);
    return e->thread_doorbell != announced.expected;
}

static wait_result serve(engine *e, waiter *w)
{
    bool unattended = e->background && w->waits_seen == e->waits && w->since_ns;
    int64_t tick_ns = TICK_NS;
    for (int uneventful_ticks = 0;;) {
        if (has_work(e, w))
            return WAIT_HAS_WORK;
        if (e->ended)
            return WAIT_OVER;

        if (e->background && !e->waiters && (unattended || e->thread_wanted)) {
            e->thread_wanted = false;
            w->waits_seen = e->waits;
            w->idle = (backoff){0};
            wait_result result = drive(e, w);
            if (result != WAIT_OVER)
                return result;
            uneventful_ticks = 0;
        }
        if (!e->background) {
            w->since_ns = w->check_at_ns = w->departures = e->thread_wanted = 0;
            if (!list_is_empty(&e->finished) && w->waits_seen == e->waits)
                return WAIT_HAS_WORK;
        }

        uint64_t submissions = e->submissions;
        bool was_busy = e->background;
        w->waits_seen = e->waits;
        e->thread_idle = ++uneventful_ticks > TICKS_BEFORE_IDLE && (!was_busy || e->waiters);
        e->thread_slowed = tick_ns > TICK_NS && !e->urgent;
        int64_t rest_ns = e->thread_idle ? IDLE_NS : e->thread_slowed ? tick_ns : TICK_NS;
        bool rung = e->ended || rest(e, rest_ns);
        e->thread_slowed = false;
        if (e->thread_idle && !rung && !e->background) {
            e->thread_idle = false;
            return WAIT_OVER;
        }
        bool is_attended = w->waits_seen != e->waits && !e->urgent;
        unattended = was_busy && !rung && !is_attended;
        tick_ns = is_attended && !rung ? smaller(tick_ns + TICK_NS, LONGEST_TICK_NS) : TICK_NS;
        if (submissions != e->submissions || rung)
            uneventful_ticks = 0;
        e->thread_idle = false;
    }
}

wait_result engine_serve(engine *e, waiter *w)
{
    w->in_background = w->takes_suspended = w->takes_callbacks = true;
    w->unblock(w);
    lock(e);
    wait_result result = serve(e, w);
    unlock(e);
    return result;
}

/* The queue of collectives. Only the request at its head touches the control block. */
#include "engine/internal.h"
#include "engine/plan_steps.h"

static void begin(engine *e, request *r, waiter *w)
{
    r->started = true;
    r->number = r->is_step ? e->started : ++e->started;
    if (r->waited_ns)
        r->started_ns = clock_ns();
    if (r->staged) {
        unblock_for(w, r->plan.largest);
        staging_pack(r->staged);
    }
    for (int to = 0; to < r->plan.scaled_pieces; to++)
        scale(r->plan.reducer.element, r->plan.sends[to].data, r->plan.sends[to].bytes,
              r->plan.factor);
}

static void note_wait(engine *e, request *r)
{
    if (e->control.last_missed >= 0 && e->arrived_ns)
        r->waited_ns[e->control.last_missed] += clock_ns() - e->arrived_ns;
    e->arrived_ns = 0;
}

void collectives_count(engine *e, request *r)
{
    const plan *p = &r->plan;
    if (r->is_delegated || r->is_step || (p->of_strings && e->tuning.socket_below))
        return;
    r->has_stats = true;
    r->transport = plan_transport(p);
    e->carried[r->transport].calls++;
    e->carried[r->transport].bytes += r->bytes = p->sent ? p->sent : p->received;
}

static void conclude(engine *e, request *r, plan_status status)
{
    if (status == PLAN_OUT_OF_MEMORY) {
        end(e);
    } else if (status == PLAN_FINISHED && !r->plan.continues) {
        finish(e, r, SUCCEEDED);
    } else {
        r->outcome = status == PLAN_MISMATCHED ? MISMATCHED : SUCCEEDED;
        suspend(e, r);
    }
}

bool collectives_advance(engine *e, waiter *w)
{
    control *c = &e->control;
    uint64_t steps = e->steps;
    for (request *r; (r = FIRST(&e->collectives, request, queue));) {
        if (state_of(r) != PENDING || !round_is_complete(c) || r->plan.phase == ABANDONED)
            break;
        e->steps++;
        if (!r->started)
            begin(e, r, w);
        if (r->waited_ns)
            note_wait(e, r);
        unblock_for(w, r->plan.largest);

        uint32_t round = c->round;
        plan_status status =
            r->is_delegated ? PLAN_IS_DELEGATED : plan_step(&r->plan, c, &e->peers, &e->tuning);
        if (status != PLAN_CONTINUES) {
            conclude(e, r, status);
        } else if (r->plan.phase == ON_ARRAYS && r->plan.chunk) {
            break;
        } else if (c->round != round) {
            if (r->waited_ns)
                e->arrived_ns = clock_ns();
            if (r->plan.largest > c->mailbox_bytes)
                break; /* one chunk at a time, so that the caller is not held up */
        }
    }
    return e->steps != steps;
}

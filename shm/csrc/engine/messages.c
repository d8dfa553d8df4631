/* Hands each message to sends.c or receives.c, unless the caller moves all of it. */
#include "engine/messages.h"

void messages_start(engine *e, request *r, waiter *w)
{
    e->messages_started++;
    if (r->external) {
        list_append(&e->external_messages, &r->queue);
        set_state(r, CLAIMED);
    } else {
        (r->kind == SEND ? sends_start : receives_start)(e, r, w);
    }
}

bool messages_advance(engine *e, waiter *w)
{
    bool moved = false;
    for (rank_set peers = e->sending; peers;)
        moved |= sends_advance(e, pop_rank(&peers), w);
    if (e->matcher.posted_for_any) {
        /* In rotation, or one busy sender would keep a receive from any source to itself. */
        for (int n = 1, last = e->last_source; n <= e->rings.size; n++)
            moved |= receives_advance(e, (last + n) % e->rings.size, w);
    } else {
        for (rank_set sources = e->matcher.wanted | e->reading | e->intake; sources;)
            moved |= receives_advance(e, pop_rank(&sources), w);
    }
    return moved;
}

void messages_receive_now(engine *e, request *r, waiter *w)
{
    receives_start(e, r, w);
    while (state_of(r) == PENDING && e->rings.size && messages_advance(e, w))
        continue;
    receives_abort(e);
}

void messages_cancel(engine *e, request *r)
{
    if (r->external)
        end(e); /* Python may have moved any part of the payload */
    else
        (r->kind == SEND ? sends_cancel : receives_cancel)(e, r);
}

void messages_abort(engine *e)
{
    abort_each(e, &e->external_messages);
    receives_abort(e);
    sends_abort(e);
}

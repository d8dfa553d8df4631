/* Hands each message to sends.c or receives.c, unless the caller moves all of it. */
#include "engine/messages.h"

#include <stdlib.h>

void messages_start(engine *e, request *r, waiter *w)
{
    e->messages_started++;
    if (r->is_delegated) {
        list_append(&e->delegated_messages, &r->queue);
        set_state(r, CLAIMED);
    } else {
        (r->kind == SEND ? sends_start : receives_start)(e, r, w);
    }
}

bool messages_advance(engine *e, waiter *w)
{
    bool moved = false;
    FOR_EACH_RANK (to, &e->sending)
        moved |= sends_advance(e, to, w);
    if (e->matcher.posted_for_any) {
        /* In rotation, or one busy sender would keep a receive from any source to itself. */
        const rank_set *senders = ring_senders(&e->rings);
        int last = e->last_source;
        for (int source = last; (source = set_next(senders, source + 1)) >= 0;)
            moved |= receives_advance(e, source, w);
        for (int source = -1; (source = set_next(senders, source + 1)) >= 0 && source <= last;)
            moved |= receives_advance(e, source, w);
        return moved;
    }
    FOR_EACH_RANK (source, &e->reading)
        if (!set_has(&e->matcher.wanted, source))
            moved |= receives_advance(e, source, w);
    FOR_EACH_RANK (source, &e->matcher.wanted)
        moved |= receives_advance(e, source, w);
    FOR_EACH_RANK (source, &e->intake)
        moved |= receives_advance(e, source, w);
    return moved;
}

void messages_receive_now(engine *e, request *r, waiter *w)
{
    const message asked = r->message;
    for (;;) {
        receives_start(e, r, w);
        while (state_of(r) == PENDING && e->rings.size && messages_advance(e, w))
            continue;
        if (state_of(r) != PENDING || !r->message.matched || e->messages_lost)
            break;
        /* Its sender stopped half way, but another rank's message may be whole. */
        receives_cancel(e, r);
        if (r->message.data != asked.data)
            free(r->message.data);
        r->message = asked;
    }
    receives_abort(e);
}

void messages_cancel(engine *e, request *r)
{
    if (r->is_delegated)
        end(e); /* Python may have moved any part of the payload */
    else
        (r->kind == SEND ? sends_cancel : receives_cancel)(e, r);
}

void messages_abort(engine *e)
{
    abort_each(e, &e->delegated_messages);
    receives_abort(e);
    sends_abort(e);
}

void messages_drop_sends(engine *e, int to)
{
    for (list *node = e->delegated_messages.next; node != &e->delegated_messages;) {
        request *r = CONTAINER(node, request, queue);
        node = node->next;
        if (r->kind == SEND && r->message.peer == to)
            finish(e, r, ABORTED);
    }
    if (to < e->rings.size)
        sends_abort_to(e, to);
}

/* Reads messages from the rings into the receives that match them, or keeps them as unexpected.
 *
 * A rank reads a peer's ring only while it has a reason to, so a sender that runs ahead is held up
 * by a full ring rather than filling the receiver's memory.
 */
#include "engine/messages.h"

#include <stdlib.h>

#include "kernels/copy.h"

static void run_out_of_memory(engine *e)
{
    e->messages_lost = true;
    end(e);
}

static bool fits(const message *m)
{
    return m->received.dtype == m->header.dtype &&
           (m->any_size || m->received.bytes == m->header.bytes);
}

static bool allocate_if_any_size(message *m)
{
    return !m->any_size || m->data || (m->data = malloc(m->received.bytes + 1));
}

void receives_fill(engine *e, request *r, const char *payload)
{
    message *m = &r->message;
    if (!allocate_if_any_size(m)) {
        finish(e, r, ABORTED);
        run_out_of_memory(e);
        return;
    }
    if (fits(m))
        copy(m->data, payload, m->received.bytes);
    finish(e, r, fits(m) ? SUCCEEDED : MISMATCHED);
}

static void match(engine *e, request *r, int source, const message_header *header)
{
    r->message.peer = e->last_source = source;
    r->message.received = *header;
    if (header->lane == DIRECT)
        r->message.method = e->channels[source].location.method;
    r->message.matched = true;
}

static void receive_unexpected(engine *e, request *r, unexpected *u)
{
    match(e, r, u->source, &u->header);
    if (u->header.lane == SOCKET) {
        list_append(&e->delegated_messages, &r->queue);
        suspend(e, r);
    } else if (r->message.any_size && fits(&r->message)) {
        r->message.data = u->data;
        u->data = NULL;
        finish(e, r, SUCCEEDED);
    } else {
        receives_fill(e, r, u->data);
    }
    free_unexpected(u);
}

static void finish_probe(engine *e, request *r, const unexpected *u)
{
    match(e, r, u->source, &u->header);
    finish(e, r, SUCCEEDED);
}

/* Gives a whole message to a receive if one has been posted by now, and otherwise keeps it. */
static void offer(engine *e, unexpected *u, bool ahead_of_others)
{
    request *r = u ? matcher_take_receive(&e->matcher, u->source, u->header.tag) : NULL;
    if (r) {
        receive_unexpected(e, r, u);
    } else if (!u || !matcher_store(&e->matcher, u, ahead_of_others)) {
        free_unexpected(u);
        run_out_of_memory(e);
    } else {
        while ((r = matcher_take_probe(&e->matcher, u->source, u->header.tag)))
            finish_probe(e, r, u);
    }
}

void receives_inject(engine *e, int source, const message_header *header, const char *payload,
                     bool ahead_of_others)
{
    unexpected *u = new_unexpected(source, header);
    if (u)
        copy(u->data, payload, header->bytes);
    offer(e, u, ahead_of_others);
}

static bool is_wanted(const engine *e, int source)
{
    return e->matcher.posted_for_any || e->matcher.posted[source];
}

static bool may_take_in(const engine *e, int source)
{
    size_t bytes = e->matcher.held_bytes[source] + e->channels[source].header.bytes;
    return set_has(&e->intake, source) &&
           (set_has(&e->deadlocked, source) || bytes <= INTAKE_BYTES ||
            is_leaving(&e->control, source));
}

/* Decides where the next message from the source goes. False if there is none to read now. */
static bool open_message(engine *e, int source)
{
    channel *c = &e->channels[source];
    if (c->phase == BETWEEN_MESSAGES) {
        if (!(is_wanted(e, source) || set_has(&e->intake, source)) ||
            ring_unread(&e->rings, source, EAGER) < sizeof c->header)
            return false;
        ring_read(&e->rings, source, EAGER, &c->header, sizeof c->header, false);
        c->phase = HEADER_READ;
    }
    if (!is_wanted(e, source) && !may_take_in(e, source))
        return false;

    c->phase = READING;
    c->moved = 0;
    set_add(&e->reading, source);
    if (c->header.lane == DIRECT)
        ring_read(&e->rings, source, EAGER, &c->location, sizeof c->location, false);
    if (c->header.lane != SOCKET)
        c->receive = matcher_take_receive(&e->matcher, source, c->header.tag);
    if (c->receive)
        match(e, c->receive, source, &c->header);
    else
        c->held = new_unexpected(source, &c->header);
    if (c->receive ? !allocate_if_any_size(&c->receive->message) : !c->held)
        run_out_of_memory(e);
    return !e->messages_lost;
}

/* NULL if the payload is to be discarded. */
static char *target_of(const channel *c)
{
    if (c->held)
        return c->held->data;
    return c->receive && fits(&c->receive->message) ? c->receive->message.data : NULL;
}

static size_t read_payload(engine *e, int source, waiter *w)
{
    channel *c = &e->channels[source];
    size_t rest = bytes_in_ring(&c->header) - c->moved;
    if (!rest)
        return 0;
    size_t bytes = smaller(ring_unread(&e->rings, source, c->header.lane),
                           smaller(rest, step_bytes(e, &c->header)));
    if (!bytes)
        return 0;
    char *target = target_of(c);
    unblock_for(w, c->header.bytes);
    ring_read(&e->rings, source, c->header.lane, target ? target + c->moved : NULL, bytes,
              is_long(e, &c->header));
    c->moved += bytes;
    return bytes;
}

static void close_message(engine *e, int source)
{
    channel *c = &e->channels[source];
    request *r = c->receive;
    unexpected *u = c->held;
    c->phase = BETWEEN_MESSAGES;
    c->receive = NULL;
    c->held = NULL;
    set_remove(&e->reading, source);
    if (r)
        finish(e, r, fits(&r->message) ? SUCCEEDED : MISMATCHED);
    else if (u)
        offer(e, u, false);
}

/* One step of a DIRECT message. Returns whether anything moved. */
static bool read_from_sender(engine *e, int source, waiter *w)
{
    channel *c = &e->channels[source];
    if (has_departed(&e->control, source))
        return false;
    char *target = target_of(c);
    size_t bytes = smaller(c->header.bytes - c->moved, target ? DIRECT_STEP : SIZE_MAX);
    unblock_for(w, c->header.bytes);
    bool succeeded = !target || direct_read(&e->peers, &e->control, source, c->location, c->moved,
                                            target + c->moved, bytes);
    /* A sender that has left has its array back, and may have changed what was just read. */
    atomic_thread_fence(memory_order_seq_cst);
    if (has_departed(&e->control, source))
        return false;
    if (!succeeded) {
        ring_refuse(&e->rings, source, c->location.method);
        c->header.lane = BULK;
        c->moved = 0;
    } else if ((c->moved += bytes) < c->header.bytes) {
        return true;
    }
    ring_consume(&e->rings, source, EAGER);
    doorbell_ring(doorbell_of(&e->control, source));
    if (succeeded)
        close_message(e, source);
    return true;
}

bool receives_advance(engine *e, int source, waiter *w)
{
    channel *c = &e->channels[source];
    size_t read = 0;
    bool read_directly = false;
    while (read < budget(e) && !e->messages_lost) {
        bool opens = c->phase != READING;
        if (opens && !open_message(e, source))
            break;
        if (c->header.lane == DIRECT) {
            read_directly = read_from_sender(e, source, w);
            break;
        }
        size_t bytes = read_payload(e, source, w);
        if (bytes && c->header.lane == BULK)
            ring_consume(&e->rings, source, BULK);
        if (opens || (bytes && c->header.lane == EAGER))
            ring_consume(&e->rings, source, EAGER);
        read += bytes + opens * sizeof c->header;

        if (c->moved == bytes_in_ring(&c->header))
            close_message(e, source);
        else if (!bytes)
            break;
    }
    if (read)
        doorbell_ring(doorbell_of(&e->control, source));
    return read || read_directly;
}

void receives_start(engine *e, request *r, waiter *w)
{
    const message *m = &r->message;
    unexpected *u = m->is_probe ? matcher_find_message(&e->matcher, m->peer, m->header.tag)
                                : matcher_take_message(&e->matcher, m->peer, m->header.tag);
    if (u && m->is_probe) {
        finish_probe(e, r, u);
    } else if (u) {
        unblock_for(w, u->header.bytes);
        receive_unexpected(e, r, u);
    } else if (!matcher_post(&e->matcher, r)) {
        finish(e, r, ABORTED);
        run_out_of_memory(e);
    }
}

/* The message that a cancelled receive had begun to read is kept for the next one. */
static void give_back(engine *e, request *r)
{
    message *m = &r->message;
    channel *c = &e->channels[m->peer];
    if (m->received.lane == SOCKET) {
        offer(e, new_unexpected(m->peer, &m->received), true);
        return;
    }
    c->receive = NULL;
    if (!fits(m))
        return;
    if ((c->held = new_unexpected(m->peer, &m->received)))
        copy(c->held->data, m->data, c->moved);
    else
        run_out_of_memory(e);
}

void receives_cancel(engine *e, request *r)
{
    r->message.matched ? give_back(e, r) : matcher_unpost(&e->matcher, r);
}

void receives_abort(engine *e)
{
    list posted;
    list_init(&posted);
    matcher_unpost_all(&e->matcher, &posted);
    abort_each(e, &posted);
    for (int source = 0; source < e->rings.size; source++) {
        channel *c = &e->channels[source];
        if (c->receive)
            finish(e, c->receive, ABORTED);
        c->receive = NULL;
    }
}

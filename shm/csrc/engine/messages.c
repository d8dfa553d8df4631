/* Sends and receives. A message is a header in the eager ring, and then its payload: in the same
 * ring if it is small, in the bulk ring if it is large, or outside the engine if it is EXTERNAL.
 *
 * A rank reads a peer's ring only while it has a reason to, so a sender that runs ahead is held up
 * by a full ring rather than filling the receiver's memory.
 */
#define _GNU_SOURCE
#include "engine/internal.h"

#include <fcntl.h>
#include <stdlib.h>

#include "kernels/copy.h"

enum {
    INTAKE_BYTES = 16 << 20,    /* see `messages_stall` */
    BACKLOG_BYTES = 1 << 20,    /* past this much EXTERNAL payload, a sender waits to be read */
    LEAST_BULK_STEP = 16 << 10, /* see `step_bytes` */
};

/* A large payload moves in steps, so that the reader can start before the writer has finished. */
static size_t step_bytes(const engine *e, const message_header *header)
{
    size_t capacity = e->rings.capacity[header->lane];
    if (header->lane == EAGER)
        return capacity;
    return smaller(larger(round_up(header->bytes / 4, LINE), LEAST_BULK_STEP), capacity / 4);
}

static size_t bytes_in_ring(const message_header *header)
{
    return header->lane == EXTERNAL ? 0 : header->bytes;
}

/* ---- Sending ---- */

static bool has_bulk_ring(engine *e, int to)
{
    channel *c = &e->channels[to];
    if (c->bulk == BULK_UNTRIED) {
        size_t offset = e->bulk_offset + bulk_ring_offset(&e->rings, to);
        bool reserved = posix_fallocate(e->bulk_fd, offset, e->rings.capacity[BULK]) == 0;
        c->bulk = reserved ? BULK_RESERVED : BULK_UNAVAILABLE;
    }
    return c->bulk == BULK_RESERVED;
}

static bool peer_has_read_all(engine *e, int to)
{
    size_t capacity = e->rings.capacity[EAGER];
    return ring_room(&e->rings, to, EAGER, capacity) == capacity;
}

static bool write_header(engine *e, request *r, waiter *w)
{
    message *m = &r->message;
    channel *c = &e->channels[m->peer];
    if (ring_room(&e->rings, m->peer, EAGER, sizeof m->header) < sizeof m->header)
        return false;
    if (m->header.lane == EXTERNAL) {
        c->backlog = (peer_has_read_all(e, m->peer) ? 0 : c->backlog) + m->header.bytes;
        m->needs_receipt = c->backlog > BACKLOG_BYTES;
    } else {
        /* Without a bulk ring a large payload is slow, but it needs no more memory. */
        bool bulk = m->header.bytes > e->eager_limit && has_bulk_ring(e, m->peer);
        m->header.lane = bulk ? BULK : EAGER;
        unblock_for(w, m->header.bytes);
        staging_pack(r->staged);
    }
    ring_write(&e->rings, m->peer, EAGER, &m->header, sizeof m->header);
    return m->header_sent = true;
}

static size_t write_payload(engine *e, message *m, waiter *w)
{
    size_t rest = bytes_in_ring(&m->header) - m->moved;
    if (!rest)
        return 0;
    size_t wanted = smaller(rest, step_bytes(e, &m->header));
    size_t bytes = ring_room(&e->rings, m->peer, m->header.lane, wanted);
    if (!bytes)
        return 0;
    unblock_for(w, m->header.bytes);
    ring_write(&e->rings, m->peer, m->header.lane, m->data + m->moved, bytes);
    m->moved += bytes;
    return bytes;
}

static void set_blocked_on(engine *e, rank_set ranks)
{
    if (e->blocked_on != ranks)
        atomic_store(&e->control.statuses[e->control.rank].blocked_on, e->blocked_on = ranks);
    if (!ranks)
        e->deadlocked = 0;
}

static void note_if_all_sent(engine *e, int to)
{
    if (list_is_empty(&e->channels[to].sends)) {
        e->sending &= ~only(to);
        set_blocked_on(e, e->blocked_on & e->sending);
    }
}

/* Both directions stop after a quarter of a bulk ring, so that they take turns. */
static size_t budget(const engine *e) { return e->rings.capacity[BULK] / 4; }

static bool advance_sends(engine *e, int to, waiter *w)
{
    size_t written = 0;
    bool finished = false;
    for (request *r; written < budget(e) && (r = FIRST(&e->channels[to].sends, request, queue));) {
        message *m = &r->message;
        bool opens = !m->header_sent;
        if (opens && !write_header(e, r, w))
            break;
        size_t bytes = write_payload(e, m, w);
        if (bytes && m->header.lane == BULK)
            ring_commit(&e->rings, to, BULK);
        if (opens || (bytes && m->header.lane == EAGER))
            ring_commit(&e->rings, to, EAGER);
        written += bytes + opens * sizeof m->header;

        if (m->moved == bytes_in_ring(&m->header) &&
            (!m->needs_receipt || peer_has_read_all(e, to))) {
            finish(e, r, SUCCEEDED);
            finished = true;
        } else if (!bytes) {
            break;
        }
    }
    if (written)
        doorbell_ring(doorbell_of(&e->control, to));
    note_if_all_sent(e, to);
    return written || finished;
}

/* ---- Receiving ---- */

static bool fits(const message *m)
{
    return m->any_size ||
           (m->received.bytes == m->header.bytes && m->received.dtype == m->header.dtype);
}

static bool allocate_if_any_size(message *m)
{
    return !m->any_size || m->data || (m->data = malloc(m->received.bytes + 1));
}

void messages_fill(engine *e, request *r, const char *payload)
{
    message *m = &r->message;
    if (!allocate_if_any_size(m)) {
        finish(e, r, ABORTED);
        end(e);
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
    r->message.matched = true;
}

static void free_unexpected(unexpected *u)
{
    if (u)
        free(u->data);
    free(u);
}

static unexpected *new_unexpected(int source, const message_header *header)
{
    unexpected *u = malloc(sizeof *u);
    if (!u)
        return NULL;
    *u = (unexpected){.source = source, .header = *header};
    if (header->lane == EXTERNAL || (u->data = malloc(header->bytes + 1)))
        return u;
    free(u);
    return NULL;
}

static void receive_unexpected(engine *e, request *r, unexpected *u)
{
    match(e, r, u->source, &u->header);
    if (u->header.lane == EXTERNAL) {
        list_append(&e->external_messages, &r->queue);
        suspend(e, r);
    } else if (r->message.any_size) {
        r->message.data = u->data;
        u->data = NULL;
        finish(e, r, SUCCEEDED);
    } else {
        messages_fill(e, r, u->data);
    }
    free_unexpected(u);
}

/* Gives a whole message to a receive if one has been posted by now, and otherwise keeps it. */
static void offer(engine *e, unexpected *u, bool ahead_of_others)
{
    request *r = u ? matcher_take_receive(&e->matcher, u->source, u->header.tag) : NULL;
    if (r) {
        receive_unexpected(e, r, u);
    } else if (!u || !matcher_store(&e->matcher, u, ahead_of_others)) {
        free_unexpected(u);
        end(e);
    }
}

void messages_inject(engine *e, int source, const message_header *header, const char *payload)
{
    unexpected *u = new_unexpected(source, header);
    if (u)
        copy(u->data, payload, header->bytes);
    offer(e, u, false);
}

static bool is_wanted(const engine *e, int source)
{
    return e->matcher.posted_for_any || e->matcher.posted[source];
}

static bool may_take_in(const engine *e, int source)
{
    size_t bytes = e->matcher.held_bytes[source] + e->channels[source].header.bytes;
    return e->deadlocked & only(source) || (e->blocked_on && bytes <= INTAKE_BYTES);
}

/* Decides where the next message from the source goes. False if there is none to read now. */
static bool open_message(engine *e, int source)
{
    channel *c = &e->channels[source];
    if (c->phase == BETWEEN_MESSAGES) {
        if (!(is_wanted(e, source) || e->blocked_on) ||
            ring_unread(&e->rings, source, EAGER) < sizeof c->header)
            return false;
        ring_read(&e->rings, source, EAGER, &c->header, sizeof c->header);
        c->phase = HEADER_READ;
    }
    if (!is_wanted(e, source) && !may_take_in(e, source))
        return false;

    c->phase = READING;
    c->moved = 0;
    e->reading |= only(source);
    if (c->header.lane != EXTERNAL)
        c->receive = matcher_take_receive(&e->matcher, source, c->header.tag);
    if (c->receive)
        match(e, c->receive, source, &c->header);
    else
        c->held = new_unexpected(source, &c->header);
    if (c->receive ? !allocate_if_any_size(&c->receive->message) : !c->held)
        end(e);
    return !e->ended;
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
    char *target = c->held                                    ? c->held->data
                   : c->receive && fits(&c->receive->message) ? c->receive->message.data
                                                              : NULL;
    unblock_for(w, c->header.bytes);
    ring_read(&e->rings, source, c->header.lane, target ? target + c->moved : NULL, bytes);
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
    e->reading &= ~only(source);
    if (r)
        finish(e, r, fits(&r->message) ? SUCCEEDED : MISMATCHED);
    else if (u)
        offer(e, u, false);
}

static bool advance_receives(engine *e, int source, waiter *w)
{
    channel *c = &e->channels[source];
    size_t read = 0;
    while (read < budget(e) && !e->ended) {
        bool opens = c->phase != READING;
        if (opens && !open_message(e, source))
            break;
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
    return read;
}

/* ---- Both ---- */

void messages_start(engine *e, request *r, waiter *w)
{
    message *m = &r->message;
    unexpected *u;
    e->messages_started++;
    if (r->external) {
        list_append(&e->external_messages, &r->queue);
        set_state(r, CLAIMED);
    } else if (r->kind == SEND) {
        list_append(&e->channels[m->peer].sends, &r->queue);
        e->sending |= only(m->peer);
        advance_sends(e, m->peer, w);
    } else if ((u = matcher_take_message(&e->matcher, m->peer, m->header.tag))) {
        unblock_for(w, u->header.bytes);
        receive_unexpected(e, r, u);
    } else if (!matcher_post(&e->matcher, r)) {
        finish(e, r, ABORTED);
        end(e);
    }
}

bool messages_advance(engine *e, waiter *w)
{
    bool moved = false;
    for (rank_set peers = e->sending; peers;)
        moved |= advance_sends(e, pop_rank(&peers), w);
    if (e->matcher.posted_for_any || e->blocked_on) {
        /* In rotation, or one busy sender would keep a receive from any source to itself. */
        for (int n = 1, last = e->last_source; n <= e->rings.size; n++)
            moved |= advance_receives(e, (last + n) % e->rings.size, w);
    } else {
        for (rank_set sources = e->matcher.wanted | e->reading; sources;)
            moved |= advance_receives(e, pop_rank(&sources), w);
    }
    return moved;
}

/* Nobody waits for an orphan, so nobody else would notice that its receiver is gone. */
static void drop_hopeless_orphans(engine *e)
{
    rank_set peers = e->sending & (ranks_that_left(&e->control) | ranks_that_died(&e->control));
    while (peers) {
        int to = pop_rank(&peers);
        request *r = FIRST(&e->channels[to].sends, request, queue);
        if (r->orphan)
            finish(e, r, ABORTED);
        note_if_all_sent(e, to);
    }
}

/* Called when nothing has moved for a while. A rank whose sends are stuck then takes in messages
 * that it has not asked for, which may be what its receivers are waiting to get rid of. It takes
 * INTAKE_BYTES from each source, and any amount from those that it waits for itself, directly or
 * through other stuck senders. Of the ranks in such a cycle, the last to get stuck sees all of it.
 */
void messages_stall(engine *e)
{
    if (e->sending)
        drop_hopeless_orphans(e);
    set_blocked_on(e, e->sending);
    rank_set reached = e->sending;
    for (rank_set unvisited = reached; unvisited;) {
        rank_set further = atomic_load(&e->control.statuses[pop_rank(&unvisited)].blocked_on);
        unvisited |= further & ~reached;
        reached |= further;
    }
    e->deadlocked = reached & only(e->control.rank) ? reached : 0;
}

/* The receiver has seen the header, so the rest must follow: from a copy. */
static void orphan_send(engine *e, request *r)
{
    size_t rest = r->message.header.bytes - r->message.moved;
    request *orphan = malloc(sizeof *orphan + rest);
    if (!orphan) {
        end(e);
        return;
    }
    *orphan = (request){.orphan = true, .message = r->message};
    request_init(orphan, SEND);
    orphan->message.data = (char *)(orphan + 1);
    orphan->message.header.bytes = rest;
    orphan->message.moved = 0;
    copy(orphan->message.data, r->message.data + r->message.moved, rest);
    list_insert_before(&r->queue, &orphan->queue);
    e->background++;
    unpark_thread(e);
}

/* The message that a cancelled receive had begun to read is kept for the next one. */
static void give_back(engine *e, request *r)
{
    message *m = &r->message;
    channel *c = &e->channels[m->peer];
    if (m->received.lane == EXTERNAL) {
        offer(e, new_unexpected(m->peer, &m->received), true);
        return;
    }
    c->receive = NULL;
    if (!fits(m))
        return;
    if ((c->held = new_unexpected(m->peer, &m->received)))
        copy(c->held->data, m->data, c->moved);
    else
        end(e);
}

void messages_cancel(engine *e, request *r)
{
    message *m = &r->message;
    if (r->external) {
        end(e); /* there is no telling how far the caller's transport has got */
    } else if (r->kind == RECEIVE) {
        m->matched ? give_back(e, r) : matcher_unpost(&e->matcher, r);
    } else {
        if (m->header_sent && m->moved < bytes_in_ring(&m->header))
            orphan_send(e, r);
        list_remove(&r->queue);
        note_if_all_sent(e, m->peer);
    }
}

static void abort_each(engine *e, list *requests)
{
    for (request *r; (r = FIRST(requests, request, queue));)
        finish(e, r, ABORTED);
}

void messages_abort(engine *e)
{
    matcher_unpost_all(&e->matcher, &e->external_messages);
    abort_each(e, &e->external_messages);
    for (int peer = 0; peer < e->rings.size; peer++) {
        channel *c = &e->channels[peer];
        abort_each(e, &c->sends);
        if (c->receive)
            finish(e, c->receive, ABORTED);
        free_unexpected(c->held);
        c->receive = NULL;
        c->held = NULL;
    }
    e->sending = e->reading = 0;
    set_blocked_on(e, 0);
}

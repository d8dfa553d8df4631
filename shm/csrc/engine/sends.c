/* Writes each peer's sends into its rings, in the order in which they were started. */
#define _GNU_SOURCE
#include "engine/messages.h"

#include <fcntl.h>
#include <stdlib.h>

#include "kernels/copy.h"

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
    if (e->blocked_on == ranks)
        return;
    rank_set added = ranks & ~e->blocked_on;
    atomic_store(&e->control.statuses[e->control.rank].blocked_on, e->blocked_on = ranks);
    while (added)
        doorbell_ring(doorbell_of(&e->control, pop_rank(&added)));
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

bool sends_advance(engine *e, int to, waiter *w)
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

void sends_start(engine *e, request *r, waiter *w)
{
    int to = r->message.peer;
    list_append(&e->channels[to].sends, &r->queue);
    e->sending |= only(to);
    sends_advance(e, to, w);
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

static rank_set blocked_on(const engine *e, int rank)
{
    return atomic_load(&e->control.statuses[rank].blocked_on);
}

/* Called when nothing has moved for a while, whatever the rank waits for. It then takes in messages
 * that it has not asked for from the ranks whose sends to it are stuck, since they may be holding
 * up what it awaits. It takes INTAKE_BYTES from each, and any amount from those that its own sends
 * wait for, directly or through other stuck senders. Of the ranks in such a cycle, the last to get
 * stuck sees all of it. */
void sends_stall(engine *e)
{
    if (e->sending)
        drop_hopeless_orphans(e);
    set_blocked_on(e, e->sending);
    e->intake = 0;
    for (int source = 0; source < e->rings.size; source++)
        if (blocked_on(e, source) & only(e->control.rank))
            e->intake |= only(source);

    rank_set reached = e->sending;
    for (rank_set unvisited = reached; unvisited;) {
        rank_set further = blocked_on(e, pop_rank(&unvisited));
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
    wake_idle_thread(e);
}

void sends_cancel(engine *e, request *r)
{
    message *m = &r->message;
    if (m->header_sent && m->moved < bytes_in_ring(&m->header))
        orphan_send(e, r);
    list_remove(&r->queue);
    note_if_all_sent(e, m->peer);
}

void sends_abort(engine *e)
{
    for (int to = 0; to < e->rings.size; to++)
        abort_each(e, &e->channels[to].sends);
    e->sending = 0;
    set_blocked_on(e, 0);
}

/* Writes each peer's sends into its rings, in the order in which they were started. */
#include "engine/messages.h"

#include <stdlib.h>

#include "kernels/copy.h"

static bool has_bulk_ring(engine *e, int to)
{
    channel *c = &e->channels[to];
    if (c->bulk == BULK_UNTRIED)
        c->bulk = ring_reserve(&e->rings, to, BULK) ? BULK_RESERVED : BULK_UNAVAILABLE;
    return c->bulk == BULK_RESERVED;
}

static bool peer_has_read_all(engine *e, int to)
{
    size_t capacity = e->rings.capacity[EAGER];
    return ring_room(&e->rings, to, EAGER, capacity) == capacity;
}

/* Whether the receiver is to read the payload where it is.
 *
 * Staging copies twice, but on two cores at once. So the kernel's one copy, which is slower than
 * ours, wins only if this rank has a message of its own to read meanwhile. */
static bool locate_payload(engine *e, message *m, payload_location *location)
{
    if (m->header.bytes < e->tuning.direct_from || m->peer == e->control.rank || m->parts)
        return false;
    bool is_receiving = !set_is_empty(&e->matcher.wanted) || e->matcher.posted_for_any ||
                        !set_is_empty(&e->reading);
    if (arena_holds(m->data, m->header.bytes, &location->address)) {
        direct_publish_arena(&e->peers, &e->control);
        location->method = THROUGH_ARENA;
    } else if (e->peers.kernel_allows && m->header.bytes >= e->tuning.kernel_from &&
               m->is_asynchronous && is_receiving) {
        *location = (payload_location){(uintptr_t)m->data, THROUGH_KERNEL};
    } else {
        return false;
    }
    m->method = location->method;
    return !ring_is_refused(&e->rings, m->peer, m->method);
}

static bool write_header(engine *e, request *r, waiter *w)
{
    message *m = &r->message;
    channel *c = &e->channels[m->peer];
    payload_location location;
    size_t room = sizeof m->header + sizeof location;
    if (ring_room(&e->rings, m->peer, EAGER, room) < room)
        return false;
    if (m->header.lane == SOCKET) {
        c->backlog = (peer_has_read_all(e, m->peer) ? 0 : c->backlog) + m->header.bytes;
        m->needs_receipt = c->backlog > BACKLOG_BYTES;
    } else {
        /* Without a bulk ring a large payload is slow, but it needs no more memory. */
        bool bulk = m->header.bytes > e->eager_limit && has_bulk_ring(e, m->peer);
        m->needs_receipt = bulk && locate_payload(e, m, &location);
        m->header.lane = m->needs_receipt ? DIRECT : bulk ? BULK : EAGER;
        unblock_for(w, m->header.bytes);
        staging_pack(r->staged);
    }
    ring_write(&e->rings, m->peer, EAGER, &m->header, sizeof m->header, false);
    if (m->header.lane == DIRECT)
        ring_write(&e->rings, m->peer, EAGER, &location, sizeof location, false);
    return m->header_sent = true;
}

/* The receiver has answered a DIRECT send. Returns false if it must now go through the bulk ring.
 */
static bool was_read_directly(engine *e, message *m)
{
    if (ring_is_refused(&e->rings, m->peer, m->method)) {
        m->header.lane = BULK;
        return m->needs_receipt = false;
    }
    transport used = m->method == THROUGH_ARENA ? BY_ARENA : BY_KERNEL;
    e->carried[used].calls++;
    e->carried[used].bytes += m->header.bytes;
    return true;
}

/* The next bytes of the payload, as far as they are contiguous. There must be some. */
static piece unsent_run(message *m)
{
    if (!m->parts)
        return (piece){m->data + m->moved, m->header.bytes - m->moved};
    while (m->moved == m->part_start + m->parts->bytes)
        m->part_start += m->parts++->bytes;
    size_t done = m->moved - m->part_start;
    return (piece){m->parts->data + done, m->parts->bytes - done};
}

static size_t write_payload(engine *e, message *m, waiter *w)
{
    if (m->moved == bytes_in_ring(&m->header))
        return 0;
    piece run = unsent_run(m);
    size_t wanted = smaller(run.bytes, step_bytes(e, &m->header));
    size_t bytes = ring_room(&e->rings, m->peer, m->header.lane, wanted);
    if (!bytes)
        return 0;
    unblock_for(w, m->header.bytes);
    ring_write(&e->rings, m->peer, m->header.lane, run.data, bytes, is_long(e, &m->header));
    m->moved += bytes;
    return bytes;
}

static _Atomic uint64_t *blocked_on(const engine *e, int rank)
{
    return e->control.statuses[rank].blocked_on;
}

static void stop_sending(engine *e, int to)
{
    set_remove(&e->sending, to);
    if (!set_has(&e->blocked_on, to))
        return;
    set_remove(&e->blocked_on, to);
    shared_set_remove(blocked_on(e, e->control.rank), to);
    if (set_is_empty(&e->blocked_on))
        set_clear(&e->deadlocked);
}

static void note_if_all_sent(engine *e, int to)
{
    if (list_is_empty(&e->channels[to].sends))
        stop_sending(e, to);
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
            if (m->header.lane == DIRECT && !was_read_directly(e, m))
                continue;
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
    channel *c = &e->channels[to];
    if (!c->has_eager_ring && !(c->has_eager_ring = ring_reserve(&e->rings, to, EAGER))) {
        finish(e, r, NO_ROOM);
        return;
    }
    list_append(&c->sends, &r->queue);
    set_add(&e->sending, to);
    sends_advance(e, to, w);
}

/* Nobody waits for an orphan, so nobody else would notice that its receiver is gone. */
static void drop_hopeless_orphans(engine *e)
{
    FOR_EACH_RANK (to, &e->sending) {
        request *r = FIRST(&e->channels[to].sends, request, queue);
        if (r->orphan && has_departed(&e->control, to))
            finish(e, r, ABORTED);
        note_if_all_sent(e, to);
    }
}

/* Called when nothing has moved for a while, whatever the rank waits for. It then takes in messages
 * that it has not asked for from the ranks whose sends to it are stuck, since they may be holding
 * up what it awaits. It takes INTAKE_BYTES from each, and any amount from those that are leaving,
 * or that its own sends wait for, directly or through other stuck senders. Of the ranks in such a
 * cycle, the last to get stuck sees all of it. */
void sends_stall(engine *e)
{
    if (!e->rings.size)
        return;
    int own = e->control.rank;
    drop_hopeless_orphans(e);
    FOR_EACH_RANK (to, &e->sending) {
        if (!set_has(&e->blocked_on, to)) {
            set_add(&e->blocked_on, to);
            shared_set_add(blocked_on(e, own), to);
            doorbell_ring(doorbell_of(&e->control, to));
        }
    }
    set_clear(&e->intake);
    const rank_set *senders = ring_senders(&e->rings);
    FOR_EACH_RANK (source, senders)
        if (shared_set_has(blocked_on(e, source), own))
            set_add(&e->intake, source);

    rank_set reached = e->sending, visited = {0};
    for (bool grew = true; grew;) {
        grew = false;
        FOR_EACH_RANK (rank, &reached) {
            if (!set_has(&visited, rank)) {
                set_add(&visited, rank);
                set_add_shared(&reached, blocked_on(e, rank), e->rings.size);
                grew = true;
            }
        }
    }
    e->deadlocked = set_has(&reached, own) ? reached : (rank_set){0};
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
    orphan->message.parts = NULL;
    for (char *to = orphan->message.data; r->message.moved < r->message.header.bytes;) {
        piece run = unsent_run(&r->message);
        copy(to, run.data, run.bytes);
        to += run.bytes;
        r->message.moved += run.bytes;
    }
    list_insert_before(&r->queue, &orphan->queue);
    e->background++;
    wake_idle_thread(e);
}

void sends_cancel(engine *e, request *r)
{
    message *m = &r->message;
    /* The receiver may be reading the array. Only leaving the group makes it discard that. */
    if (m->header.lane == DIRECT) {
        end(e);
        return;
    }
    if (m->header_sent && m->moved < bytes_in_ring(&m->header))
        orphan_send(e, r);
    list_remove(&r->queue);
    note_if_all_sent(e, m->peer);
}

void sends_abort_to(engine *e, int to)
{
    abort_each(e, &e->channels[to].sends);
    stop_sending(e, to);
}

void sends_abort(engine *e)
{
    FOR_EACH_RANK (to, &e->sending)
        sends_abort_to(e, to);
}

#include "round.h"

static size_t mailbox_stride(size_t mailbox_bytes)
{
    return round_up(sizeof(header) + mailbox_bytes, LINE);
}

static size_t places(int size) { return size == 2 ? 2 : 2 * size; }

static size_t mailboxes_offset(int size) { return sizeof(bell) + size * sizeof(seat); }

static size_t slots_offset(int size, size_t mailbox_bytes)
{
    return round_up(mailboxes_offset(size) + places(size) * mailbox_stride(mailbox_bytes), PAGE);
}

size_t board_bytes(int size, size_t mailbox_bytes, size_t slot_bytes)
{
    return round_up(slots_offset(size, mailbox_bytes) + places(size) * slot_bytes, PAGE);
}

board board_at(char *memory, int rank, int size, size_t mailbox_bytes, size_t slot_bytes,
               uint32_t round)
{
    return (board){
        .rank = rank,
        .size = size,
        .round = round,
        .mailbox_bytes = mailbox_bytes,
        .mailbox_stride = mailbox_stride(mailbox_bytes),
        .slot_bytes = slot_bytes,
        .bell = (bell *)memory,
        .seats = (seat *)(memory + sizeof(bell)),
        .mailboxes = memory + mailboxes_offset(size),
        .slots = memory + slots_offset(size, mailbox_bytes),
    };
}

typedef struct {
    const board *board;
    int last_missed;
    int next; /* every rank below this one has arrived */
} roll_call;

static bool all_have_arrived(void *subject)
{
    roll_call *call = subject;
    const board *b = call->board;
    while (call->next < b->size && has_arrived(b, call->next))
        call->next++;
    if (call->next < b->size)
        call->last_missed = call->next;
    return call->next == b->size;
}

bool round_run(board *b, waiter *waiter)
{
    header *mine = header_of(b, b->rank, ++b->round);
    atomic_store_explicit(&mine->round, b->round, memory_order_release); /* [round] */

    roll_call call = {b, -1, 0};
    int64_t start = b->waited_ns ? clock_ns() : 0;
    bool complete = wait_until(all_have_arrived, &call, b->bell, waiter);
    if (b->waited_ns && call.last_missed >= 0)
        b->waited_ns[call.last_missed] += clock_ns() - start;
    if (!complete)
        return false;
    /* Ringing on arrival would wake sleepers for nothing. The last rank to arrive never sleeps,
     * so it gets here at once. */
    bell_ring(b->bell);
    return true;
}

void seat_leave(board *b)
{
    atomic_store_explicit(&b->seats[b->rank].left, 1, memory_order_release); /* [seat] */
}

bool seat_is_empty(const board *b, int rank)
{
    return atomic_load_explicit(&b->seats[rank].left, memory_order_acquire); /* [seat] */
}

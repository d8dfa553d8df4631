#include "core/wide_slots.h"

#include "core/reserve.h"

enum { UNRESERVED, IDLE, TAKEN };

bool wide_slots_take(wide_slots *w, int rank)
{
    uint32_t before = w->state ? atomic_exchange(w->state, TAKEN) : TAKEN;
    if (before == UNRESERVED &&
        reserve_range(w->fd, w->offset + w->places[rank] * w->stride, w->stride) != 0) {
        atomic_store(w->state, UNRESERVED);
        return false;
    }
    return w->are_taken = before != TAKEN;
}

void wide_slots_release(wide_slots *w)
{
    if (w->are_taken)
        atomic_store(w->state, IDLE);
    w->are_taken = false;
}

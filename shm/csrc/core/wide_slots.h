/* Larger slots, which all the groups of a job share.
 *
 * A group's own slots are small, so that many groups fit in memory. A large call would then take
 * very many rounds. So each process has one pair of wide slots, which every process maps. A call
 * uses them if each of its ranks can take its own, and ends with a round after which nobody reads
 * them. Taking never waits, so calls in different groups cannot hold each other up.
 */
#pragma once

#include "core/layout.h"

typedef struct {
    size_t bytes; /* of each slot in this group; equal on all its ranks */
    bool are_taken;
    /* The rest is zero if this rank has none. */
    char *memory;
    size_t offset, stride; /* of that memory in the file, and from one process's pair to the next */
    int fd;
    _Atomic uint32_t *state;    /* private to this process, and shared by its groups */
    uint16_t places[MAX_RANKS]; /* each rank's index in the memory */
} wide_slots;

/* The first time, this reserves their memory, which therefore lies on this rank's node. */
bool wide_slots_take(wide_slots *, int rank);
void wide_slots_release(wide_slots *);

static inline char *wide_slot_of(const wide_slots *w, int rank, uint32_t round)
{
    return w->memory + w->places[rank] * w->stride + round % 2 * w->bytes;
}

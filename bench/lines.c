/* Counts the different cache lines of shared memory that a rank touches in one collective.
 *
 * Usage: lines OPERATION BYTES RANKS MAILBOX SLOT SLICE_FROM FAN_IN. Prints the mean and the most.
 *
 * The ranks take turns on one thread. test_scale.py compiles the core so that every load, store and
 * memcpy calls a function here.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "engine/plan_steps.h"
#include "kernels/vector.h"

#define UNCOUNTED __attribute__((no_sanitize("kernel-address")))

static char *shared;
static size_t shared_bytes;
static uint64_t (*touched_by)[SET_WORDS]; /* for each line */
static long lines[MAX_RANKS];
static int running;

UNCOUNTED static void touch(const void *address, size_t bytes)
{
    size_t start = (uintptr_t)address - (uintptr_t)shared;
    if (start >= shared_bytes || !bytes)
        return;
    for (size_t line = start / 64; line <= (start + bytes - 1) / 64; line++) {
        uint64_t *word = &touched_by[line][running / 64], bit = (uint64_t)1 << running % 64;
        lines[running] += !(*word & bit);
        *word |= bit;
    }
}

#define HOOKS(n)                                                                                   \
    UNCOUNTED void __asan_load##n##_noabort(void *address) { touch(address, n); }                  \
    UNCOUNTED void __asan_store##n##_noabort(void *address) { touch(address, n); }
HOOKS(1) HOOKS(2) HOOKS(4) HOOKS(8) HOOKS(16);

UNCOUNTED void __asan_loadN_noabort(void *address, size_t bytes) { touch(address, bytes); }
UNCOUNTED void __asan_storeN_noabort(void *address, size_t bytes) { touch(address, bytes); }
UNCOUNTED void __asan_handle_no_return(void) {}

UNCOUNTED void *counted_memcpy(void *to, const void *from, size_t bytes)
{
    touch(to, bytes);
    touch(from, bytes);
    return memmove(to, from, bytes);
}

typedef struct {
    control control;
    peer_memory peers;
    plan plan;
    piece pieces[2 * MAX_RANKS];
    bool finished;
} rank;

int main(int count, char **arguments)
{
    if (count != 8)
        return 2;
    size_t bytes = atol(arguments[2]), mailbox = atol(arguments[4]), slot = atol(arguments[5]);
    int size = atoi(arguments[3]);
    tuning sizes = {0, atol(arguments[6]), SIZE_MAX, SIZE_MAX, SIZE_MAX};
    size_t needed = control_bytes(size, mailbox, slot);
    touched_by = calloc(needed / 64, sizeof *touched_by);
    shared = (char *)round_up((uintptr_t)calloc(needed + PAGE, 1), PAGE);
    shared_bytes = needed;
    vector_choose(true);
    rank *ranks = calloc(size, sizeof *ranks);
    for (int i = 0; i < size; i++) {
        rank *r = &ranks[i];
        piece array = {calloc(bytes + 1, 1), bytes};
        r->control = control_at(shared, i, size, mailbox, slot, 0);
        r->control.fan_in = atoi(arguments[7]);
        r->plan = (plan){r->pieces, r->pieces + size, .audience = EVERYONE};
        if (!strcmp(arguments[1], "all_reduce")) {
            r->plan.sends[i] = r->plan.receives[i] = array;
            r->plan.reducing = reducer_find(&r->plan.reducer, FLOAT32, SUM);
        } else if (!strcmp(arguments[1], "broadcast")) {
            (i ? r->plan.receives : r->plan.sends)[0] = array;
            r->plan.one_way = true;
        }
        plan_measure(&r->plan, size);
    }
    for (int finished = 0; finished < size;) {
        for (int i = 0; i < size; i++) {
            rank *r = &ranks[i];
            running = i;
            if (!r->finished && round_is_complete(&r->control))
                finished += r->finished =
                    plan_step(&r->plan, &r->control, &r->peers, &sizes) == PLAN_FINISHED;
        }
    }
    long total = 0, most = 0;
    for (int i = 0; i < size; i++) {
        total += lines[i];
        most = larger(most, lines[i]);
    }
    printf("%f %ld\n", (double)total / size, most);
    return 0;
}

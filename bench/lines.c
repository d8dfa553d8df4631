/* Steps the ranks of one collective in turn on a single thread, for test_scale.py to trace.
 *
 * Usage: lines OPERATION BYTES RANKS MAILBOX SLOT SLICE_FROM FAN_IN
 * The control block is at a fixed address. Before each rank's step, this writes to that rank's byte
 * in the page below it.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "engine/plan.h"
#include "kernels/vector.h"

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
    volatile char *marks =
        mmap((void *)0x2000000000, PAGE + control_bytes(size, mailbox, slot),
             PROT_READ | PROT_WRITE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    vector_choose(false);
    rank *ranks = calloc(size, sizeof *ranks);
    for (int i = 0; i < size; i++) {
        rank *r = &ranks[i];
        piece array = {calloc(bytes + 1, 1), bytes};
        r->control = control_at((char *)marks + PAGE, i, size, mailbox, slot, 0);
        r->control.fan_in = atoi(arguments[7]);
        r->plan = (plan){r->pieces, r->pieces + size, .audience = EVERYONE, .largest = bytes};
        if (!strcmp(arguments[1], "all_reduce")) {
            r->plan.sends[i] = r->plan.receives[i] = array;
            r->plan.reducing = reducer_find(&r->plan.reducer, FLOAT32, SUM);
        } else if (!strcmp(arguments[1], "broadcast")) {
            (i ? r->plan.receives : r->plan.sends)[0] = array;
            r->plan.one_way = true;
        }
    }
    for (int finished = 0; finished < size;) {
        for (int i = 0; i < size; i++) {
            rank *r = &ranks[i];
            marks[i] = 1;
            if (!r->finished && round_is_complete(&r->control))
                finished += r->finished =
                    plan_step(&r->plan, &r->control, &r->peers, &sizes) == PLAN_FINISHED;
        }
    }
    return 0;
}

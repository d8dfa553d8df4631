/* The parts of waiting for another process: spinning, yielding, and sleeping on a doorbell. */
#pragma once

#include "base/clock.h"
#include "core/layout.h"

/* How long a waiter has had nothing to do. It starts as all zeros. */
typedef struct {
    int spins, yields;
    int64_t yielding_since;
} backoff;

/* Each returns false, having done nothing, once it is time for the next stage. */
bool backoff_spin(backoff *);
bool backoff_may_yield(backoff *);

/* To sleep without missing a wake-up: announce, look at the awaited condition once more, and only
 * then sleep on the value returned. Whoever makes the condition true must ring afterwards. */
uint32_t doorbell_announce(doorbell *);

/* Wakes every sleeper, and says whether one was asleep. With none it costs no system call. */
bool doorbell_ring(doorbell *);

typedef struct {
    void *word;
    uint32_t expected;
} futex;

/* These return at once if a word is not as expected, and false if a signal arrived. Only the kernel
 * reads the words, so they may lie in a file that has shrunk. */
bool futex_sleep(futex, int64_t ns);
bool futex_sleep_on_any(const futex *, int count, int64_t ns);

bool futex_wake(void *word, int most);

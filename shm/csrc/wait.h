/* Waiting for another process: spin, then yield, then sleep on a futex. */
#pragma once

#include <stdbool.h>

#include "layout.h"

/* Shorter copies take less time than handing over the GIL. */
enum { UNBLOCK_FROM = 128 * 1024 };

/* A wait that ends sooner never calls `check`. */
enum { FIRST_SLEEP_NS = 12000000 };

typedef struct waiter waiter;
struct waiter {
    /* Ranks outnumber cores, so spinning would only keep the awaited rank from running. */
    bool crowded;
    /* Called before anything that takes long. The Python layer gives up the GIL here. */
    void (*unblock)(waiter *);
    /* Called between sleeps, to look at signals, peers and the deadline.
     * Returns the nanoseconds to sleep next, or a negative number to give up. */
    int64_t (*check)(waiter *, int64_t waited_ns);
};

typedef bool (*condition)(void *subject);

int64_t clock_ns(void);

/* Spins for a few microseconds at most, and never blocks. */
bool spin_until(condition ready, void *subject, const waiter *);

/* False if the waiter gave up. Whoever makes `ready` true must then ring the bell. */
bool wait_until(condition ready, void *subject, bell *, waiter *);

/* Wakes every sleeper. Costs no system call when there is none. */
void bell_ring(bell *);

/* The bare futex. Only the kernel reads `word`, so it may lie in a file that has shrunk. */
bool futex_sleep(void *word, uint32_t expected, int64_t ns); /* false if a signal arrived */
void futex_wake(void *word);

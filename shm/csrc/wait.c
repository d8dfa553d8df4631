#define _GNU_SOURCE
#include "wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Staying awake must outlast a wake-up, or two ranks take turns falling asleep; and it must
 * be a small share of a few milliseconds, or a waiting rank is not idle. The idle benchmark
 * in bench/ shows the second side. */
enum {
    SPINS = 128,
    LEAST_YIELDS = 48,
    LEAST_AWAKE_NS = 80000,
    YIELD_LIMIT_NS = 2000000, /* on a busy core each yield may give away a whole time slice */
    SECOND_NS = 1000000000,
};

int64_t clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

bool futex_sleep(void *word, uint32_t expected, int64_t ns)
{
    struct timespec limit = {ns / SECOND_NS, ns % SECOND_NS};
    return syscall(SYS_futex, word, FUTEX_WAIT, expected, &limit, NULL, 0) == 0 || errno != EINTR;
}

void futex_wake(void *word) { syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0); }

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

bool spin_until(condition ready, void *subject, const waiter *self)
{
    for (int spins = self->crowded ? 0 : SPINS; !ready(subject); relax())
        if (spins-- == 0)
            return false;
    return true;
}

static bool poll_until(condition ready, void *subject, waiter *self)
{
    if (spin_until(ready, subject, self))
        return true;
    self->unblock(self);
    int64_t start = clock_ns(), waited = 0;
    for (int yields = 0; waited < (yields < LEAST_YIELDS ? YIELD_LIMIT_NS : LEAST_AWAKE_NS);
         yields++) {
        sched_yield();
        if (ready(subject))
            return true;
        waited = clock_ns() - start;
    }
    return false;
}

static bool sleep_until(condition ready, void *subject, bell *bell, waiter *self)
{
    int64_t start = clock_ns(), next_check = start + FIRST_SLEEP_NS;
    for (;;) {
        /* [bell] Announce, then look. The ringer publishes, then looks for an announcement.
         * With a full fence on each side, at least one of the two sees the other. */
        uint32_t word = atomic_fetch_or(&bell->word, 1) | 1;
        atomic_thread_fence(memory_order_seq_cst);
        if (ready(subject))
            return true;

        int64_t left = next_check - clock_ns();
        bool check_now = left <= 0 || !futex_sleep(&bell->word, word, left);
        if (ready(subject))
            return true;
        if (check_now) {
            int64_t pause = self->check(self, clock_ns() - start);
            if (pause < 0)
                return false;
            next_check = clock_ns() + pause;
        }
    }
}

bool wait_until(condition ready, void *subject, bell *bell, waiter *self)
{
    return poll_until(ready, subject, self) || sleep_until(ready, subject, bell, self);
}

void bell_ring(bell *bell)
{
    atomic_thread_fence(memory_order_seq_cst); /* [bell] */
    uint32_t word = atomic_load_explicit(&bell->word, memory_order_relaxed);
    /* Adding one clears bit 0 and counts a wake-up, so a sleeper that has announced itself but
     * not yet reached the kernel finds the word changed. If the exchange fails, another rank
     * has just done the same. */
    if (word & 1 && atomic_compare_exchange_strong(&bell->word, &word, word + 1))
        futex_wake(&bell->word);
}

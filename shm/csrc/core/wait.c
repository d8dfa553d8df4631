#define _GNU_SOURCE
#include "core/wait.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* A waiter stays awake for longer than waking a peer takes, or two ranks would sleep in turns. It
 * sleeps well within a millisecond, to save CPU time; the idle benchmark in bench/ measures that.
 */
enum {
    SPINS = 128,
    LEAST_YIELDS = 48,
    LEAST_AWAKE_NS = 80000,
    YIELD_LIMIT_NS = 2000000, /* on a busy core each yield may give away a whole time slice */
};

bool backoff_spin(backoff *b)
{
    if (b->spins == SPINS)
        return false;
    b->spins++;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    return true;
}

bool backoff_may_yield(backoff *b)
{
    int64_t now = clock_ns();
    if (!b->yields)
        b->yielding_since = now;
    if (now - b->yielding_since >= (b->yields < LEAST_YIELDS ? YIELD_LIMIT_NS : LEAST_AWAKE_NS))
        return false;
    b->yields++;
    return true;
}

/* [doorbell] The sleeper announces and then looks. The ringer publishes and then looks for an
 * announcement. With a full fence on each side, at least one of the two sees the other. */
uint32_t doorbell_announce(doorbell *d)
{
    uint32_t word = atomic_fetch_or(d, 1) | 1;
    atomic_thread_fence(memory_order_seq_cst);
    return word;
}

bool doorbell_ring(doorbell *d)
{
    atomic_thread_fence(memory_order_seq_cst); /* [doorbell] */
    uint32_t word = atomic_load_explicit(d, memory_order_relaxed);
    /* Adding one clears bit 0 and counts a wake-up, so a sleeper that has announced itself but
     * not yet reached the kernel finds the word changed. If the exchange fails, another rank
     * has just done the same. */
    return word & 1 && atomic_compare_exchange_strong(d, &word, word + 1) && futex_wake(d, INT_MAX);
}

static struct timespec timespec_of(int64_t ns)
{
    return (struct timespec){ns / SECOND_NS, ns % SECOND_NS};
}

bool futex_sleep(futex f, int64_t ns)
{
    struct timespec limit = timespec_of(ns);
    return syscall(SYS_futex, f.word, FUTEX_WAIT, f.expected, &limit, NULL, 0) == 0 ||
           errno != EINTR;
}

/* futex_waitv came with Linux 5.16. It is declared here so that older headers will do. */
enum { WAITV_SYSCALL = 449, WAITV_32_BITS = 2 };
typedef struct {
    uint64_t expected, address;
    uint32_t flags, reserved;
} waitv_entry;

/* Without that call only the first word can wake a sleeper, so it looks at the others this often.
 */
enum { POLL_NS = 5 * MILLISECOND_NS };

bool futex_sleep_on_any(const futex *words, int count, int64_t ns)
{
    static atomic_bool unavailable;
    if (count == 1)
        return futex_sleep(words[0], ns);
    if (unavailable)
        return futex_sleep(words[0], ns < POLL_NS ? ns : POLL_NS);

    waitv_entry entries[count];
    for (int i = 0; i < count; i++)
        entries[i] = (waitv_entry){words[i].expected, (uintptr_t)words[i].word, WAITV_32_BITS, 0};
    struct timespec deadline = timespec_of(clock_ns() + ns);
    if (syscall(WAITV_SYSCALL, entries, count, 0, &deadline, CLOCK_MONOTONIC) >= 0)
        return true;
    if (errno != EINTR && errno != EAGAIN && errno != ETIMEDOUT)
        unavailable = true;
    return errno != EINTR;
}

bool futex_wake(void *word, int most)
{
    return syscall(SYS_futex, word, FUTEX_WAKE, most, NULL, NULL, 0) > 0;
}

#define _GNU_SOURCE
#include "core/liveness.h"

#include <linux/futex.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The kernel's `robust_list_head`. The list is circular, and ends at `first` itself. */
static struct {
    life_sign *first;
    long word_offset;
    void *being_added;
} signs;

static_assert(sizeof signs == sizeof(struct robust_list_head), "as the kernel reads it");
#define END ((life_sign *)&signs)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_t owner;
static uint32_t owner_id; /* 0 while there is no such thread */
static sem_t started, dismissed;

static void *own_signs(void *unused)
{
    pthread_setname_np(pthread_self(), "zmqdist-alive");
    syscall(SYS_set_robust_list, &signs, sizeof signs);
    owner_id = syscall(SYS_gettid);
    sem_post(&started);
    while (sem_wait(&dismissed) != 0)
        continue;
    return unused;
}

static void forget_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    owner_id = 0;
}

static void handle_forks(void) { pthread_atfork(NULL, NULL, forget_in_child); }

static void start_owner(void)
{
    signs.first = END;
    signs.word_offset = offsetof(life_sign, word);
    sem_init(&started, 0, 0);
    sem_init(&dismissed, 0, 0);

    sigset_t all, before; /* the new thread must not take the program's signals */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&owner, NULL, own_signs, NULL) == 0)
        while (sem_wait(&started) != 0)
            continue;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void liveness_register(life_sign *sign)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, handle_forks);
    pthread_mutex_lock(&lock);
    if (!owner_id)
        start_owner();
    if (owner_id) {
        sign->next = signs.first;
        atomic_store(&sign->word, owner_id | FUTEX_WAITERS);
        signs.first = sign;
    }
    pthread_mutex_unlock(&lock);
}

void liveness_unregister(life_sign *sign)
{
    pthread_mutex_lock(&lock);
    if (owner_id) {
        life_sign **link = &signs.first;
        while (*link != END && *link != sign)
            link = &(*link)->next;
        if (*link == sign)
            *link = sign->next;
        if (signs.first == END) {
            sem_post(&dismissed);
            pthread_join(owner, NULL);
            owner_id = 0;
        }
    }
    pthread_mutex_unlock(&lock);
}

bool liveness_is_death(uint32_t word) { return word & FUTEX_OWNER_DIED; }

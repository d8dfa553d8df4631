#define _GNU_SOURCE
#include "core/direct.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "kernels/copy.h"

static struct {
    char *_Atomic base; /* set last, since engines read it from any thread */
    size_t bytes;
    int fd;
    uint64_t inode;
} arena;

/* A forked child makes an arena of its own, and what it has inherited counts as ordinary memory. */
static void forget_arena(void) { arena.base = NULL; }

bool arena_adopt(char *base, size_t bytes, int fd)
{
    struct stat status;
    if (fstat(fd, &status) != 0 || (errno = pthread_atfork(NULL, NULL, forget_arena)))
        return false;
    arena.bytes = bytes;
    arena.fd = fd;
    arena.inode = status.st_ino;
    arena.base = base;
    return true;
}

bool arena_holds(const char *data, size_t bytes, uint64_t *offset)
{
    char *base = arena.base;
    *offset = (uintptr_t)data - (uintptr_t)base;
    return base && *offset < arena.bytes && bytes <= arena.bytes - *offset;
}

void direct_init(peer_memory *m, const control *c)
{
    memory_info *info = &c->statuses[c->rank].memory;
    info->pid = getpid();
    info->cookie = m->cookie = clock_ns() * MAX_RANKS + c->rank;
    info->cookie_address = (uintptr_t)&m->cookie;
}

void direct_destroy(peer_memory *m, const control *c)
{
    for (int rank = 0; rank < c->size; rank++) {
        if (m->arenas[rank])
            munmap(m->arenas[rank], c->statuses[rank].memory.arena_bytes);
        m->arenas[rank] = NULL;
    }
}

void direct_publish_arena(peer_memory *m, const control *c)
{
    memory_info *info = &c->statuses[c->rank].memory;
    if (m->has_published_arena)
        return;
    info->arena_fd = arena.fd;
    info->arena_inode = arena.inode;
    info->arena_bytes = arena.bytes;
    m->has_published_arena = true;
}

static bool is_arena(const struct stat *status, const memory_info *info)
{
    return S_ISREG(status->st_mode) && status->st_ino == info->arena_inode &&
           (uint64_t)status->st_size == info->arena_bytes;
}

char *direct_arena(peer_memory *m, const control *c, int rank)
{
    if (m->arenas[rank])
        return m->arenas[rank];
    const memory_info *info = &c->statuses[rank].memory;
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", info->pid, info->arena_fd);
    /* In another pid namespace the path leads elsewhere, so nothing else must be opened. */
    struct stat status;
    int fd =
        stat(path, &status) == 0 && is_arena(&status, info) ? open(path, O_RDWR | O_CLOEXEC) : -1;
    if (fd < 0)
        return NULL;
    char *memory = mmap(NULL, info->arena_bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, info->arena_bytes, MADV_DONTDUMP);
    madvise(memory, info->arena_bytes, MADV_DONTFORK);
    return m->arenas[rank] = memory;
}

static bool kernel_read(int pid, uint64_t address, void *to, size_t bytes)
{
    struct iovec local = {to, bytes}, remote = {(void *)(uintptr_t)address, bytes};
    return process_vm_readv(pid, &local, 1, &remote, 1, 0) == (ssize_t)bytes;
}

/* The kernel copies with `rep movsb`. If that would be slow, this reads to a place further along,
 * and moves the bytes back while they are in the cache. */
static bool read_at_any_offset(int pid, uint64_t address, char *to, size_t bytes)
{
    enum { SHIFT = 512 };
    if (bytes <= SHIFT || !is_rep_movsb_slow((uintptr_t)to, address))
        return kernel_read(pid, address, to, bytes);
    char tail[SHIFT];
    struct iovec local[] = {{to + SHIFT, bytes - SHIFT}, {tail, SHIFT}};
    struct iovec remote = {(void *)(uintptr_t)address, bytes};
    if (process_vm_readv(pid, local, 2, &remote, 1, 0) != (ssize_t)bytes)
        return false;
    memmove(to, to + SHIFT, bytes - SHIFT);
    memcpy(to + bytes - SHIFT, tail, SHIFT);
    return true;
}

static bool is_verified(peer_memory *m, const memory_info *info, int rank)
{
    uint64_t cookie;
    if (m->may_call_kernel && !set_has(&m->verified, rank) &&
        kernel_read(info->pid, info->cookie_address, &cookie, sizeof cookie) &&
        cookie == info->cookie)
        set_add(&m->verified, rank);
    return set_has(&m->verified, rank);
}

/* A seccomp filter may kill a process for the call, rather than refuse it. So under a filter a
 * child makes the call first. It shares this process's memory, so starting it costs little. */
static bool survives_kernel_read(void)
{
    if (prctl(PR_GET_SECCOMP) != SECCOMP_MODE_FILTER)
        return true;
    volatile bool survived = false;
    pid_t child = vfork();
    if (child == 0) {
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        kernel_read(getpid(), 0, NULL, 0);
        survived = true;
        _exit(0);
    }
    while (child > 0 && waitpid(child, NULL, 0) < 0 && errno == EINTR)
        continue;
    return survived;
}

bool direct_try_kernel(peer_memory *m, const control *c)
{
    int next = (c->rank + 1) % c->size;
    m->may_call_kernel = c->size > 1 && survives_kernel_read();
    return m->kernel_allows = is_verified(m, &c->statuses[next].memory, next);
}

bool direct_read(peer_memory *m, const control *c, int rank, payload_location location,
                 size_t offset, char *to, size_t bytes)
{
    const memory_info *info = &c->statuses[rank].memory;
    if (location.method == THROUGH_KERNEL)
        return is_verified(m, info, rank) &&
               read_at_any_offset(info->pid, location.address + offset, to, bytes);
    char *theirs = direct_arena(m, c, rank);
    if (theirs)
        copy(to, theirs + location.address + offset, bytes);
    return theirs;
}

/* [writing] A writer sets its flag and then reads `anyone_left`. A rank that leaves sets that and
 * then reads the flags. All four are sequentially consistent, so one of the two sees the other. */
bool direct_begin(const control *c)
{
    atomic_store(&c->statuses[c->rank].writing, 1);
    return !atomic_load(&c->group->anyone_left) || direct_end(c);
}

bool direct_end(const control *c)
{
    atomic_store(&c->statuses[c->rank].writing, 0);
    return !atomic_load(&c->group->anyone_left);
}

bool direct_await_writers(const control *c)
{
    int64_t deadline = clock_ns() + SECOND_NS;
    for (int rank = 0; rank < c->size; rank++) {
        while (atomic_load(&c->statuses[rank].writing) && !has_died(c, rank)) {
            if (clock_ns() >= deadline)
                return false;
            sched_yield();
        }
    }
    return true;
}

/* Reaching a peer's arrays where they are, without a copy through the group's segment.
 *
 * A process has at most one arena: a shared-memory file that holds the arrays from `dist.empty`. A
 * peer opens it through /proc and maps all of it. Any other memory can be read with
 * `process_vm_readv`, where the kernel allows that. Both may fail, and callers then stage instead.
 *
 * A rank whose call fails returns its arrays to the user, although a peer may be part way through
 * them. So a reader checks afterwards that the owner has not left. A writer announces itself and
 * then checks, and an owner that leaves waits for those that have announced themselves.
 */
#pragma once

#include "core/control.h"

/* Sets this process's arena. A forked child may set another. */
bool arena_adopt(char *base, size_t bytes, int fd);

/* Whether a range lies in the arena, and if so at which offset. */
bool arena_holds(const char *data, size_t bytes, uint64_t *offset);

/* One rank's access to its peers. All zeros, until `direct_init`. */
typedef struct {
    uint64_t cookie;
    bool has_published_arena;
    enum { ARENAS_UNTRIED, ARENAS_MAPPED, ARENAS_UNAVAILABLE } group_state; /* equal on all ranks */
    bool may_call_kernel; /* trying `process_vm_readv` does not kill this process */
    bool kernel_allows;   /* as far as this rank knows; if not, it offers no peer an address */
    rank_set verified;    /* the peers whose process id is known to mean the same here */
    char *arenas[MAX_RANKS];
} peer_memory;

void direct_init(peer_memory *, const control *);
void direct_destroy(peer_memory *, const control *);

/* Sets `kernel_allows` by reading from the next rank. Every rank must have called `direct_init`. */
bool direct_try_kernel(peer_memory *, const control *);

/* This rank does so before it tells a peer any offset in its arena. */
void direct_publish_arena(peer_memory *, const control *);

/* A peer's arena, which is mapped on first use. NULL if it cannot be. */
char *direct_arena(peer_memory *, const control *, int rank);

/* Copies from a place that a peer has named, `offset` bytes in. False if that is not possible. */
bool direct_read(peer_memory *, const control *, int rank, payload_location, size_t offset,
                 char *to, size_t bytes);

/* Access that may write lies between these two. Each returns false if a rank has left. */
bool direct_begin(const control *);
bool direct_end(const control *);

/* After `control_leave`: waits until no live peer is between those two, but for a second at most.
 * False if one still is, as when it has been stopped just there. */
bool direct_await_writers(const control *);

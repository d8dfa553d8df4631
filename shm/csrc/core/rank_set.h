/* Sets of ranks. An operation costs as much in a small group as it would on a single word. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_RANKS = 512, SET_WORDS = MAX_RANKS / 64 };

/* Private to one process. All zeros is the empty set. */
typedef struct {
    uint64_t occupied; /* bit i says that words[i] is not zero */
    uint64_t words[SET_WORDS];
} rank_set;

/* In shared memory. Each word is atomic, but the whole is not. */
typedef _Atomic uint64_t shared_set[SET_WORDS];

static inline unsigned word_of(unsigned rank) { return rank / 64; }
static inline uint64_t bit_of(unsigned rank) { return (uint64_t)1 << rank % 64; }

static inline bool set_is_empty(const rank_set *s) { return !s->occupied; }
static inline bool set_has(const rank_set *s, int rank)
{
    return s->words[word_of(rank)] & bit_of(rank);
}

static inline void set_add_word(rank_set *s, unsigned word, uint64_t bits)
{
    s->words[word] |= bits;
    s->occupied |= (uint64_t)(bits != 0) << word;
}

static inline void set_add(rank_set *s, int rank) { set_add_word(s, word_of(rank), bit_of(rank)); }

static inline void set_remove(rank_set *s, int rank)
{
    if (!(s->words[word_of(rank)] &= ~bit_of(rank)))
        s->occupied &= ~((uint64_t)1 << word_of(rank));
}

static inline void set_clear(rank_set *s)
{
    for (; s->occupied; s->occupied &= s->occupied - 1)
        s->words[__builtin_ctzll(s->occupied)] = 0;
}

/* The lowest member that is at least `from`, or -1. */
static inline int set_next(const rank_set *s, unsigned from)
{
    for (unsigned word = word_of(from); s->occupied >> word; from = 64 * ++word) {
        uint64_t bits = s->words[word] >> from % 64;
        if (bits)
            return from + __builtin_ctzll(bits);
    }
    return -1;
}

/* The set may change inside the loop. */
#define FOR_EACH_RANK(rank, set)                                                                   \
    for (int rank = set_next(set, 0); rank >= 0; rank = set_next(set, rank + 1))

static inline bool shared_set_has(const _Atomic uint64_t *s, int rank)
{
    return atomic_load(&s[word_of(rank)]) & bit_of(rank);
}

static inline void shared_set_add(_Atomic uint64_t *s, int rank)
{
    atomic_fetch_or(&s[word_of(rank)], bit_of(rank));
}

static inline void shared_set_remove(_Atomic uint64_t *s, int rank)
{
    atomic_fetch_and(&s[word_of(rank)], ~bit_of(rank));
}

/* Adds the members of a shared set of ranks below `size` to a private one. */
static inline void set_add_shared(rank_set *s, const _Atomic uint64_t *shared, int size)
{
    for (int word = 0; 64 * word < size; word++)
        set_add_word(s, word, atomic_load(&shared[word]));
}

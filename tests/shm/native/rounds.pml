/* The rounds of core/control.c, and how their waiters sleep. Data that is read too early or too
 * late fails an assertion. Rank 0's calls are asynchronous: after it has arrived, it may not look at
 * the round again until every other rank has finished it.
 *
 * Memory is sequentially consistent, except that a rank's arrival may linger in its store buffer
 * until its next fence. Defining a fault's name plants it; see test_model.py.
 */
#ifndef RANKS
#define RANKS 3
#endif
#ifndef ROUNDS
#define ROUNDS 3
#endif
#include "doorbell.pml"
#define WRAP 4 /* the round counter wraps here, and starts three below */

#if RANKS == 2
#define HEADER(rank, round) (((rank) + (round)) % 2)
#else
#define HEADER(rank, round) (2 * (rank) + (round) % 2)
#endif
#ifdef ONE_SLOT
#define SLOT(rank, round) (2 * (rank))
#else
#define SLOT(rank, round) HEADER(rank, round)
#endif
#ifdef READ_BACK
#define READS(rank) true
#else
#define READS(rank) ((rank) != me)
#endif

byte header[2 * RANKS], slot[2 * RANKS];
byte sleepers; /* a bit for each rank that sleeps until the round is complete */
byte done[RANKS];
bool buffered[RANKS]; /* its arrival is not yet visible */
byte round[RANKS] = WRAP - 3;

inline drain(rank) {
    if
    :: buffered[rank] -> header[HEADER(rank, round[rank])] = round[rank]; buffered[rank] = false
    :: else
    fi
}

inline fence() {
#ifdef NO_FENCE
    skip
#else
    d_step { drain(me) }
#endif
}

/* round_is_complete: one load a step, resuming where the last look stopped. */
inline look() {
    do
    :: d_step {
           next < RANKS && (next == me || header[HEADER(next, round[me])] == round[me]) -> next++
       }
    :: else -> break
    od;
    skip /* spin cannot jump from a loop straight into a d_step */
}

/* round_arrive: the last rank to arrive wakes the sleepers. */
inline arrive() {
    d_step { round[me] = (round[me] + 1) % WRAP; buffered[me] = true; next = 0 };
    fence();
    look();
    if
#ifndef NO_RING
    :: next == RANKS ->
        d_step { woken = sleepers; sleepers = 0 };
        do
        :: woken == 0 -> break
        :: else ->
            d_step { i = (woken & 1 -> 0 : (woken & 2 -> 1 : 2)); woken = woken & ~(1 << i) };
            ring(i);
            i = 0
        od
#endif
    :: else
    fi
}

inline wait_for_round() {
    do
    :: next == RANKS -> break
    :: else ->
#ifdef ANNOUNCE_LAST
        sleepers = sleepers | 1 << me;
        announce(me);
#else
        announce(me);
        sleepers = sleepers | 1 << me;
#endif
#ifndef NO_SECOND_LOOK
        look();
#endif
        if
        :: next < RANKS -> sleep(me); look()
        :: else -> announced[me] = false
        fi
    od;
    skip
}

active [RANKS] proctype rank() {
    byte me = _pid, next, woken, i;
    do
    :: done[me] == ROUNDS -> break
    :: else ->
        d_step { drain(me) }; /* stores keep their order */
        slot[SLOT(me, round[me] + 1)] = done[me] + 1;
        arrive();
        if
        :: me == 0 -> done[1] > done[0] && done[RANKS - 1] > done[0]
        :: true
        fi;
        wait_for_round();
        d_step {
            done[me]++;
            for (i : 0 .. RANKS - 1) { assert(!READS(i) || slot[SLOT(i, round[me])] == done[me]) };
            i = 0
        }
    od
}

/* A store buffer also drains by itself, at any time. */
active [RANKS] proctype processor() {
end:
    do
    :: d_step { buffered[_pid - RANKS] -> drain(_pid - RANKS) }
    od
}

/* A rank's threads share its doorbell, and another may announce itself at any time. */
active proctype background_thread() {
    doorbell[1] = true
}

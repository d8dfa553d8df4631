/* The round and sleep protocol of round.c and wait.c, with no timeout to hide a lost wake-up:
 * one shows as an invalid end state. Data that is read too early or too late fails an assertion.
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
byte bell;
bool asleep[RANKS];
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

/* all_have_arrived: one load a step, resuming where the last look stopped. */
inline look() {
    do
    :: d_step {
           next < RANKS && (next == me || header[HEADER(next, round[me])] == round[me]) -> next++
       }
    :: else -> break
    od
}

inline ring() {
    fence();
    word = bell;
    if
    :: atomic {
           word & 1 && bell == word ->
#ifdef NO_COUNT
           bell = word - 1
#else
           bell = word + 1
#endif
       };
       d_step { for (i : 0 .. RANKS - 1) { asleep[i] = false }; i = 0 }
    :: else
    fi;
    word = 0
}

active [RANKS] proctype rank() {
    byte me = _pid, done, next, word, i;
    do
    :: done == ROUNDS -> break
    :: else ->
        d_step { drain(me) }; /* stores keep their order */
        slot[SLOT(me, round[me] + 1)] = done + 1;
        d_step { round[me] = (round[me] + 1) % WRAP; buffered[me] = true; next = 0 };

        look();
        do
        :: next == RANKS -> break
        :: else ->
            d_step { bell = bell | 1; word = bell };
            fence();
#ifndef NO_SECOND_LOOK
            look();
#endif
            if
            :: next < RANKS ->
                d_step { asleep[me] = (bell == word); word = 0 }; /* the futex compares */
                !asleep[me];
                look()
            :: else
            fi
        od;
#ifdef NO_RING
        skip;
#else
        ring();
#endif
        d_step {
            done++;
            for (i : 0 .. RANKS - 1) { assert(!READS(i) || slot[SLOT(i, round[me])] == done) };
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

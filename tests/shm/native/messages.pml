/* engine/sends.c and engine/receives.c, in a cycle of ranks that each send to the next before they
 * receive from the one before. A message is too long for its ring, and too long to be taken in
 * unasked unless the rank has seen the whole cycle blocked. Defining a fault's name plants it.
 */
#ifndef RANKS
#define RANKS 3
#endif
#include "doorbell.pml"

#define LENGTH 2 /* of a message; a ring holds one unit */
#define NEXT ((me + 1) % RANKS)
#define PREVIOUS ((me + RANKS - 1) % RANKS)

bool occupied[RANKS]; /* the ring into each rank */
bool blocked[RANKS];  /* `blocked_on` */

/* One pass. A message that has been opened is read to its end. */
inline progress() {
    moved = false;
    if
    :: sent < LENGTH && !occupied[NEXT] ->
        d_step { occupied[NEXT] = true; sent++; moved = true };
        ring(NEXT);
        if
        :: sent == LENGTH -> blocked[me] = false; deadlocked = false
        :: else
        fi
    :: else
    fi;
    if
    :: (sent == LENGTH || deadlocked || read > 0) && occupied[me] ->
        d_step { occupied[me] = false; read++; moved = true };
#ifndef NO_RING_ON_READ
        ring(PREVIOUS)
#endif
    :: else
    fi
}

/* sends_stall: publishes, and then follows the other ranks' entries one load at a time. */
inline stall() {
#ifndef LOOK_BEFORE_PUBLISHING
    blocked[me] = true;
#endif
    i = NEXT;
    do
    :: i != me && blocked[i] -> i = (i + 1) % RANKS
    :: else -> break
    od;
#ifndef NO_INTAKE
    deadlocked = (i == me);
#endif
    blocked[me] = true;
    i = 0
}

active [RANKS] proctype rank() {
    byte me = _pid, sent, read, i;
    bool moved, deadlocked;
    do
    :: sent == LENGTH && read == LENGTH -> break
    :: else ->
        progress();
        if
        :: !moved ->
            announce(me);
            if
            :: sent < LENGTH -> stall()
            :: else
            fi;
            progress();
            if
            :: !moved -> sleep(me)
            :: else -> announced[me] = false
            fi
        :: else
        fi
    od
}

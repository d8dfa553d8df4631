/* The doorbells of core/wait.c, one for each rank. Their user declares `me`.
 * There is no timeout to hide a lost wake-up, so one shows as an invalid end state.
 *
 * A doorbell's count of wake-ups is only ever compared with an earlier reading of it. So the model
 * keeps whether each reading still holds instead of the count, which would multiply the states.
 */
bool doorbell[RANKS];      /* bit 0 */
bool announced[RANKS]; /* the count is still the one that its rank saw when it announced itself */
byte ringers[RANKS];   /* a bit for each rank that is about to ring, and saw the present count */
bool asleep[RANKS];

inline announce(rank) {
    d_step { doorbell[rank] = true; announced[rank] = true }
}

inline sleep(rank) {
    d_step { asleep[rank] = doorbell[rank] && announced[rank]; announced[rank] = false };
    !asleep[rank]
}

inline ring(rank) {
    d_step { ringers[rank] = ringers[rank] | doorbell[rank] << me }; /* the load */
    if
    :: d_step {
           ringers[rank] & 1 << me && doorbell[rank] -> /* the exchange */
           doorbell[rank] = false;
#ifdef NO_COUNT
           ringers[rank] = ringers[rank] & ~(1 << me)
#else
           ringers[rank] = 0;
           announced[rank] = false
#endif
       };
       asleep[rank] = false
    :: else -> ringers[rank] = ringers[rank] & ~(1 << me)
    fi
}

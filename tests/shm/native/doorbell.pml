/* The doorbells of core/wait.c, one for each rank. Their user declares `word` and `announced`.
 * There is no timeout to hide a lost wake-up, so one shows as an invalid end state.
 */
byte bell[RANKS];
bool asleep[RANKS];

inline announce(rank) {
    d_step { bell[rank] = bell[rank] | 1; announced = bell[rank] }
}

inline sleep(rank) {
    d_step { asleep[rank] = (bell[rank] == announced); announced = 0 }; /* the futex compares */
    !asleep[rank]
}

inline ring(rank) {
    word = bell[rank];
    if
    :: atomic {
           word & 1 && bell[rank] == word ->
#ifdef NO_COUNT
           bell[rank] = word - 1;
#else
           bell[rank] = word + 1;
#endif
           word = 0
       };
       asleep[rank] = false
    :: else -> word = 0
    fi
}

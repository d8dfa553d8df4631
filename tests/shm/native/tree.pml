/* Arrival through the tree of core/control.c: three ranks, two children for each node.
 * Every rank must read the sum of this round's headers from the root, in every round.
 */
#define ROUNDS 3
byte header[6];   /* two for each rank */
byte arrivals[3]; /* the root, and then the leaves */
byte sum[3];
byte published;

active [3] proctype rank()
{
    byte round, leaf = 1 + _pid / 2;
    bool last;
    for (round : 1 .. ROUNDS) {
        header[2 * _pid + round % 2] = round;
        d_step { arrivals[leaf]++; last = arrivals[leaf] == 3 - leaf };
        if
        :: last ->
            arrivals[leaf] = 0;
            sum[leaf] = (leaf == 1 -> header[round % 2] + header[2 + round % 2] : header[4 + round % 2]);
            d_step { arrivals[0]++; last = arrivals[0] == 2 };
            if
            :: last ->
#ifdef RESET_LATE
                sum[0] = sum[1] + sum[2];
                published = round;
                arrivals[0] = 0
#else
                arrivals[0] = 0;
                sum[0] = sum[1] + sum[2];
                published = round
#endif
            :: else
            fi
        :: else
        fi;
        published == round;
        assert(sum[0] == 3 * round)
    }
}

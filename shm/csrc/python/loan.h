/* One end of a segment that a process lends to another, again and again; see shm/pool.py.
 *
 * The segment's first word says whose it is. Setting it to LENT hands the borrower the right to
 * use the rest, and setting it to FREE hands that right back. [loan]
 *
 * A borrower's arrays must behave as ordinary memory does when it forks. So just before a fork,
 * each segment that has arrays in it is retired, and its mapping is replaced by a copy-on-write
 * one. Nobody writes to the segment after that, so parent and child each have their own copy.
 */
#pragma once

#include "python/python.h"

enum { FREE, LENT, RETIRED };

extern PyTypeObject loan_segment_type;

/* Runs a plan straight on the ranks' arrays, which are reached as core/direct.h describes.
 *
 * In the first round each rank offers the places of its arrays, in its mailbox. If all do, each
 * then moves its share of the bytes, and a closing round says that nobody touches the arrays any
 * more. Any plan can run on arrays in arenas. Other arrays can only be read, through the kernel; if
 * that fails, the closing round says so, and the call is staged after all.
 */
#pragma once

#include "engine/plan.h"

/* Fills the mailbox for the next round, and returns OFFERS_ARENA or OFFERS_ADDRESS. Returns 0, with
 * nothing done, if the pieces are better staged. */
uint32_t offer_arrays(const plan *, control *, peer_memory *, const tuning *);

/* Maps every peer's arena. */
bool map_arenas(const control *, peer_memory *);

/* Moves the next part of this rank's share, and arrives at the closing round after the last. */
void step_on_arrays(plan *, control *, peer_memory *);

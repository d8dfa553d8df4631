/* Runs a plan straight on the ranks' arrays, when all of them lie in arenas; see core/direct.h.
 *
 * In the first round each rank offers the places of its arrays, in its mailbox. If all do, each
 * then moves its share of the bytes, and a closing round says that nobody touches the arrays any
 * more.
 */
#pragma once

#include "engine/plan.h"

/* Fills the mailbox for the next round. False, with nothing done, unless every piece is in the
 * arena and the largest has `least_bytes`. */
bool offer_arrays(const plan *, control *, peer_memory *, size_t least_bytes);

/* Maps every peer's arena. */
bool map_arenas(const control *, peer_memory *);

/* Moves the next part of this rank's share, and arrives at the closing round after the last. */
void step_on_arrays(plan *, control *, peer_memory *);

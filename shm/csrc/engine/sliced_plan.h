/* A large reduction: each rank reduces one slice of every chunk, and the others copy the result.
 *
 * Share i of a slot holds the writer's part of slice i. Its own share would be idle, so that
 * carries its result for an earlier chunk, and a chunk costs one round rather than two.
 *
 * On several NUMA nodes, each node divides a chunk among its own ranks. The ranks of the first node
 * pass partial results to those of the second, and so on, so the order of the sum is the same as
 * on one node. Each result then goes back to one rank of each other node, which passes it on there.
 */
#pragma once

#include "engine/plan.h"

/* Chooses the size of a share, and stages the first chunk. */
void open_slices(plan *, control *);

/* Returns true, without arriving at another round, once the call has finished. */
bool step_in_slices(plan *, control *);

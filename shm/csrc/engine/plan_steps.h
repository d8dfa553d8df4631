/* Runs a plan, one round at a time. Its pieces are staged, unless direct_plan.h can do without. */
#pragma once

#include "engine/plan.h"

typedef enum {
    PLAN_CONTINUES,
    PLAN_FINISHED,
    PLAN_IS_DELEGATED,
    PLAN_MISMATCHED,  /* all ranks learn this in the same round, before any output is written */
    PLAN_IS_DOUBTFUL, /* the same, if any of them has WRITES_SHARED */
    PLAN_OUT_OF_MEMORY,
} plan_status;

/* Does the work up to the next round's arrival at most. The current round must be complete. */
plan_status plan_step(plan *, control *, peer_memory *, const tuning *);

/* Lets a DOUBTFUL plan start again, and go on this time. */
void plan_approve(plan *);

/* How a finished plan's pieces travelled. */
transport plan_transport(const plan *);

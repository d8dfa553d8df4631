/* From the arguments of a collective to its plan. */
#pragma once

#include "arrays.h"

typedef struct {
    plan plan;
    int rank, size;
    const long *names; /* what callers call each rank */
    int op;            /* -1 unless reducing */
    dtype_code dtype;
    PyArrayObject *sample; /* any of the arrays, since all have one dtype */
    /* Keeps the arrays alive even if another thread empties the list that they came in. */
    PyObject *held[3 * MAX_RANKS];
    int held_count;
} call;

/* A planner returns false, with no exception set, if the arguments are not plain arrays that fit
 * together. Saying what is wrong with them, or converting them, is left to Python. */
typedef struct {
    const char *name;
    int number, arguments;
    bool (*planner)(call *, PyObject *const *arguments);
} collective;

#define COLLECTIVES(X)                                                                             \
    X(barrier, 0)                                                                                  \
    X(broadcast, 2) X(all_reduce, 2) X(reduce, 3) X(all_gather, 2) X(all_gather_single, 2)         \
        X(gather, 3) X(scatter, 3) X(reduce_scatter, 3) X(reduce_scatter_single, 3)                \
            X(all_to_all, 2) X(all_to_all_single, 2)

#define DECLARE(name, arguments) extern const collective name##_collective;
COLLECTIVES(DECLARE)
#undef DECLARE

/* False with an exception set if memory ran out. `call_release` must follow in any case. */
bool call_plan(call *, const collective *, PyObject *const *arguments, const board *,
               const long *names);
void call_release(call *);

/* Element-wise reductions. Sources are combined in order, so every rank gets the same bits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "kernels/half.h"

typedef enum { SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, PREMUL_SUM, OPS } reduce_op;

typedef enum {
    OPAQUE, /* can be moved but not reduced */
    BOOL,
    INT8,
    INT16,
    INT32,
    INT64,
    UINT8,
    UINT16,
    UINT32,
    UINT64,
    FLOAT16,
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    FLOAT_LONG,
    COMPLEX64,
    COMPLEX128,
    COMPLEX_LONG,
    DATETIME, /* these two count units that the dtype names, and the least value is "not a time" */
    TIMEDELTA,
    ELEMENTS
} element;

/* `out` may be `a` or `b`, but must not overlap them in any other way. */
typedef void (*combine_loop)(void *out, const void *a, const void *b, size_t bytes);
typedef void (*divide_loop)(void *values, int divisor, size_t bytes);

typedef struct {
    element element;
    bool is_sum;
    combine_loop combine;
    divide_loop divide; /* AVG only */
    half_loops half;    /* half precision only, which is combined as float32 */
} reducer;

/* False if the operation has no meaning for the element. */
bool reducer_find(reducer *, element, reduce_op);

/* `out` may be one of the sources. */
void reduce(const reducer *, char *out, const char *const *sources, int count, size_t bytes);

/* Some consecutive sources of a reduction. Parts that follow each other give the whole's bits. */
typedef struct {
    const char *so_far; /* the partial result of the earlier parts, or NULL */
    const char *const *sources;
    int count; /* two or more */
    int total; /* in the last part, the sources of all the parts; otherwise 0 */
} reduction_part;

/* Unless the part is the last, `out` gets a partial result. */
void reduce_part(const reducer *, char *out, const reduction_part *, size_t bytes);

static inline size_t partial_bytes(const reducer *r, size_t bytes)
{
    return r->half.widen ? 2 * bytes : bytes;
}

/* For PREMUL_SUM, whose reducer only adds. */
void scale(element, char *values, size_t bytes, double factor);

/* Element-wise reductions. Sources are combined in order, so every rank gets the same bits. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef enum { SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, OPS } reduce_op;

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
    ELEMENTS
} element;

/* `out` may be `a` or `b`, but must not overlap them in any other way. */
typedef void (*combine_loop)(void *out, const void *a, const void *b, size_t bytes);
typedef void (*divide_loop)(void *values, int divisor, size_t bytes);
typedef void (*convert_loop)(void *out, const void *in, size_t count);

typedef struct {
    combine_loop combine;
    divide_loop divide;         /* AVG only */
    convert_loop widen, narrow; /* half precision only, which is combined as float32 */
} reducer;

/* False if the operation has no meaning for the element. */
bool reducer_find(reducer *, element, reduce_op);

/* `out` may be one of the sources. */
void reduce(const reducer *, char *out, const char *const *sources, int count, size_t bytes);

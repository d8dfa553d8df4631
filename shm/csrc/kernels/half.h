/* float16 and bfloat16 to and from float32, rounding to nearest even. */
#pragma once

#include <stddef.h>

typedef void (*convert_loop)(void *out, const void *in, size_t count);
typedef struct {
    convert_loop widen, narrow;
    /* Adds in registers, for as many whole vectors as there are. Returns their bytes. May be NULL.
     */
    size_t (*sum)(char *out, const char *const *sources, int count, size_t bytes);
} half_loops;

half_loops float16_loops(void);
half_loops bfloat16_loops(void);

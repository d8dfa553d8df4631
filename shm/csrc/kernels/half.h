/* float16 and bfloat16 to and from float32, rounding to nearest even. */
#pragma once

#include "kernels/reduce.h"

/* Fills in `widen` and `narrow`. */
void half_find(reducer *, element);

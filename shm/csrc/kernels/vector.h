/* Which vector instructions the copy and reduce loops use. Chosen at run time. */
#pragma once

#include <stdbool.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,f16c")))
#endif

extern bool use_avx2;

/* Takes the best level that this processor has, or the portable loops. */
void vector_choose(bool portable);

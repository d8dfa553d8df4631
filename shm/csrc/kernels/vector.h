/* Which vector instructions the copy and reduce loops use. Chosen at run time. */
#pragma once

#include <stdbool.h>

#if defined(__x86_64__)
#include <immintrin.h>
#define HAVE_AVX2 1
#define AVX2 __attribute__((target("avx2,f16c")))
#define VECTOR_LEVEL "avx2"
#elif defined(__aarch64__)
#include <arm_neon.h>
#define HAVE_NEON 1
#define VECTOR_LEVEL "neon"
#else
#define VECTOR_LEVEL "portable"
#endif

extern bool use_vectors;

/* Takes the best level that this processor has, or the portable loops. */
void vector_choose(bool portable);

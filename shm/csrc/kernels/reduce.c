#include "kernels/reduce.h"

#include <string.h>

#include "core/tuning.h"
#include "kernels/half.h"
#include "core/layout.h"
#include "kernels/vector.h"

typedef struct {
    combine_loop combine[OPS];
    divide_loop divide;
} loops;

typedef struct {
    float re, im;
} complex_f32;
typedef struct {
    double re, im;
} complex_f64;
typedef struct {
    long double re, im;
} complex_long;

/* No step of a loop reads what an earlier step wrote, even when `out` is an input. */
#if defined(__clang__)
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#pragma clang diagnostic ignored "-Wpass-failed" /* long double has no vector form */
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define TARGET
#define NAMED(name) name##_portable
#include "kernels/reduce_loops.h"

#if HAVE_AVX2
#define TARGET AVX2
#define NAMED(name) name##_avx2
#include "kernels/reduce_loops.h"
#endif

bool reducer_find(reducer *r, element kind, reduce_op op)
{
    const loops *row = &table_portable[kind];
#if HAVE_AVX2
    if (use_avx2)
        row = &table_avx2[kind];
#endif
    *r = (reducer){row->combine[op], op == AVG ? row->divide : NULL, NULL, NULL};
    if (kind == FLOAT16 || kind == BFLOAT16)
        half_find(r, kind);
    return r->combine != NULL;
}

/* Partial results stay in a block that fits the first-level cache, so each source is read once
 * and `out` is written once, after the source that it may alias has been read. */

static void reduce_block(const reducer *r, char *out, const char *const *sources, int count,
                         size_t offset, size_t bytes)
{
    alignas(64) char partial[REDUCE_BLOCK];
    const char *so_far = sources[0] + offset;
    for (int i = 1; i < count - 1; i++) {
        r->combine(partial, so_far, sources[i] + offset, bytes);
        so_far = partial;
    }
    r->combine(out + offset, so_far, sources[count - 1] + offset, bytes);
    if (r->divide)
        r->divide(out + offset, count, bytes);
}

static void reduce_half_block(const reducer *r, char *out, const char *const *sources, int count,
                              size_t offset, size_t bytes)
{
    alignas(64) float partial[REDUCE_BLOCK / 2], next[REDUCE_BLOCK / 2];
    size_t elements = bytes / 2, wide_bytes = elements * sizeof(float);
    r->widen(partial, sources[0] + offset, elements);
    for (int i = 1; i < count; i++) {
        r->widen(next, sources[i] + offset, elements);
        r->combine(partial, partial, next, wide_bytes);
    }
    if (r->divide)
        r->divide(partial, count, wide_bytes);
    r->narrow(out + offset, partial, elements);
}

void reduce(const reducer *r, char *out, const char *const *sources, int count, size_t bytes)
{
    if (count == 1) {
        memmove(out, sources[0], bytes);
        return;
    }
    for (size_t offset = 0; offset < bytes; offset += REDUCE_BLOCK) {
        size_t block = smaller(REDUCE_BLOCK, bytes - offset);
        (r->widen ? reduce_half_block : reduce_block)(r, out, sources, count, offset, block);
    }
}

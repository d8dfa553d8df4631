#include "kernels/reduce.h"

#include <stdalign.h>
#include <stdint.h>
#include <string.h>

#include "base/sizes.h"
#include "base/tuning.h"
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
    if (use_vectors)
        row = &table_avx2[kind];
#endif
    bool can_scale = kind >= FLOAT16 && kind <= COMPLEX128 && kind != FLOAT_LONG;
    if (op == PREMUL_SUM && can_scale)
        op = SUM;
    *r = (reducer){kind, op == SUM, row->combine[op], op == AVG ? row->divide : NULL, {0}};
    if (kind == FLOAT16 || kind == BFLOAT16)
        r->half = kind == FLOAT16 ? float16_loops() : bfloat16_loops();
    return r->combine != NULL;
}

/* Partial results stay in a block that fits the first-level cache, so each source is read once
 * and `out` is written once, after the source that it may alias has been read. */

static void reduce_block(const reducer *r, char *out, const reduction_part *p, size_t offset,
                         size_t bytes)
{
    alignas(64) char partial[REDUCE_BLOCK];
    const char *so_far = (p->so_far ? p->so_far : p->sources[0]) + offset;
    for (int i = !p->so_far; i < p->count - 1; i++) {
        r->combine(partial, so_far, p->sources[i] + offset, bytes);
        so_far = partial;
    }
    r->combine(out + offset, so_far, p->sources[p->count - 1] + offset, bytes);
    if (r->divide && p->total)
        r->divide(out + offset, p->total, bytes);
}

static void reduce_half_block(const reducer *r, char *out, const reduction_part *p, size_t offset,
                              size_t bytes)
{
    alignas(64) float partial[REDUCE_BLOCK / 2], next[REDUCE_BLOCK / 2];
    size_t elements = bytes / 2, wide_bytes = elements * sizeof(float);
    if (p->so_far)
        memcpy(partial, p->so_far + 2 * offset, wide_bytes);
    else
        r->half.widen(partial, p->sources[0] + offset, elements);
    for (int i = !p->so_far; i < p->count; i++) {
        r->half.widen(next, p->sources[i] + offset, elements);
        r->combine(partial, partial, next, wide_bytes);
    }
    if (r->divide && p->total)
        r->divide(partial, p->total, wide_bytes);
    if (p->total)
        r->half.narrow(out + offset, partial, elements);
    else
        memcpy(out + 2 * offset, partial, wide_bytes);
}

void reduce_part(const reducer *r, char *out, const reduction_part *p, size_t bytes)
{
    bool is_whole_sum = r->is_sum && r->half.sum && p->total == p->count;
    size_t offset = is_whole_sum ? r->half.sum(out, p->sources, p->count, bytes) : 0;
    for (; offset < bytes; offset += REDUCE_BLOCK) {
        size_t block = smaller(REDUCE_BLOCK, bytes - offset);
        (r->half.widen ? reduce_half_block : reduce_block)(r, out, p, offset, block);
    }
}

void reduce(const reducer *r, char *out, const char *const *sources, int count, size_t bytes)
{
    if (count == 1)
        memmove(out, sources[0], bytes);
    else
        reduce_part(r, out, &(reduction_part){NULL, sources, count, count}, bytes);
}

void scale(element kind, char *values, size_t bytes, double factor)
{
    if (kind == FLOAT64 || kind == COMPLEX128) {
        for (size_t i = 0; i < bytes / sizeof(double); i++)
            ((double *)values)[i] *= factor;
    } else if (kind == FLOAT32 || kind == COMPLEX64) {
        for (size_t i = 0; i < bytes / sizeof(float); i++)
            ((float *)values)[i] *= (float)factor;
    } else {
        half_loops half = kind == FLOAT16 ? float16_loops() : bfloat16_loops();
        for (size_t offset = 0; offset < bytes; offset += REDUCE_BLOCK) {
            float wide[REDUCE_BLOCK / 2];
            size_t elements = smaller(REDUCE_BLOCK, bytes - offset) / 2;
            half.widen(wide, values + offset, elements);
            scale(FLOAT32, (char *)wide, elements * sizeof(float), factor);
            half.narrow(values + offset, wide, elements);
        }
    }
}

/* Every reduce loop, on small whole numbers whose results every element holds exactly. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/reduce.h"
#include "kernels/vector.h"

enum { SOURCES = 4, COUNT = 4099 }; /* more than a block, and not a whole number of vectors */

static const size_t widths[ELEMENTS] = {
    [BOOL] = 1,
    [INT8] = 1,
    [INT16] = 2,
    [INT32] = 4,
    [INT64] = 8,
    [UINT8] = 1,
    [UINT16] = 2,
    [UINT32] = 4,
    [UINT64] = 8,
    [FLOAT16] = 2,
    [BFLOAT16] = 2,
    [FLOAT32] = 4,
    [FLOAT64] = 8,
    [FLOAT_LONG] = sizeof(long double),
    [COMPLEX64] = 8,
    [COMPLEX128] = 16,
    [COMPLEX_LONG] = 2 * sizeof(long double),
    [DATETIME] = 8,
    [TIMEDELTA] = 8,
};

/* For zero, or a number that needs no rounding. The memory is zeroed, and little-endian. */
static void store(element kind, void *to, double number)
{
    float single = number;
    uint32_t bits;
    memcpy(&bits, &single, 4);
    if (kind == BOOL)
        *(bool *)to = number;
    else if (kind <= UINT64 || kind >= DATETIME)
        memcpy(to, &(int64_t){number}, widths[kind]);
    else if (kind == FLOAT16)
        *(uint16_t *)to =
            number ? (bits >> 16 & 0x8000) | (((bits >> 13) - (112 << 10)) & 0x7fff) : bits >> 16;
    else if (kind == BFLOAT16)
        *(uint16_t *)to = bits >> 16;
    else if (kind == FLOAT32 || kind == COMPLEX64)
        *(float *)to = single;
    else if (kind == FLOAT64 || kind == COMPLEX128)
        *(double *)to = number;
    else
        *(long double *)to = number;
}

static bool equal(element kind, const void *a, const void *b)
{
    if (kind == FLOAT_LONG || kind == COMPLEX_LONG) /* the padding may differ */
        return *(const long double *)a == *(const long double *)b;
    bool is_complex = kind == COMPLEX64 || kind == COMPLEX128;
    return !memcmp(a, b, is_complex ? widths[kind] / 2 : widths[kind]); /* the real part */
}

static int operand(element kind, int source, size_t i)
{
    int number = (i >> 2 * source) % 4;
    bool is_signed = kind < UINT8 || kind > UINT64;
    return kind == BOOL ? number % 2 : number == 0 && is_signed ? -2 : number;
}

static double expected(element kind, reduce_op op, size_t i)
{
    int a = operand(kind, 0, i);
    for (int source = 1; source < SOURCES; source++) {
        int b = operand(kind, source, i);
        a = (int[OPS]){a + b, a + b, a * b, a < b ? a : b, a > b ? a : b,
                       a & b, a | b, a ^ b, a + b}[op];
    }
    return op == AVG ? a / (double)SOURCES : a;
}

static void check(element kind, reduce_op op, const reducer *r)
{
    size_t width = widths[kind];
    char *sources[SOURCES], *wanted = calloc(1, width);
    for (int source = 0; source < SOURCES; source++) {
        sources[source] = calloc(COUNT, width);
        for (size_t i = 0; i < COUNT; i++)
            store(kind, sources[source] + i * width, operand(kind, source, i));
    }
    char *out = sources[op % SOURCES];
    reduce(r, out, (const char *const *)sources, SOURCES, COUNT * width);
    for (size_t i = 0; i < COUNT; i++) {
        store(kind, wanted, expected(kind, op, i));
        if (!equal(kind, out + i * width, wanted)) {
            fprintf(stderr, "element %d, op %d: wrong at index %zu\n", kind, op, i);
            exit(1);
        }
    }
    for (int source = 0; source < SOURCES; source++)
        free(sources[source]);
    free(wanted);
}

void check_reductions(void)
{
    reducer r;
    for (element kind = BOOL; kind < ELEMENTS; kind++)
        for (reduce_op op = SUM; op < OPS; op++)
            if (reducer_find(&r, kind, op))
                check(kind, op, &r);
}

/* Every float16, beside others near and far: the vector loops must round as the portable ones. */
void check_float16_rounding(void)
{
    enum { ALL = 1 << 16, INFINITE = 0x7c00, MAGNITUDE = 0x7fff };
    static uint16_t a[ALL], b[ALL], results[2][ALL];
    for (int step = 1; step < ALL; step = 7 * step + 2) {
        for (unsigned i = 0; i < ALL; i++)
            a[i] = i, b[i] = i * step + 1;
        for (reduce_op op = SUM; op <= PRODUCT; op++) {
            for (int portable = 0; portable < 2; portable++) {
                reducer r;
                vector_choose(portable);
                reducer_find(&r, FLOAT16, op);
                const char *sources[] = {(char *)a, (char *)b};
                reduce(&r, (char *)results[portable], sources, 2, sizeof a);
            }
            for (int i = 0; i < ALL; i++) {
                uint16_t x = results[0][i], y = results[1][i];
                if (x != y && ((x & MAGNITUDE) <= INFINITE || (y & MAGNITUDE) <= INFINITE)) {
                    fprintf(stderr, "op %d of %#x and %#x: %#x, not %#x\n", op, a[i], b[i], x, y);
                    exit(1);
                }
            }
        }
    }
}

/* The loops of reduce.c, as plain C for the compiler to vectorise.
 * Included once for each vector level, with TARGET and NAMED(name) defined. */

#define COMBINE(name, type, expression)                                                            \
    TARGET static void NAMED(name)(void *out, const void *left, const void *right, size_t bytes)   \
    {                                                                                              \
        INDEPENDENT for (size_t i = 0; i < bytes / sizeof(type); i++) {                            \
            type a = ((const type *)left)[i], b = ((const type *)right)[i];                        \
            ((type *)out)[i] = (expression);                                                       \
        }                                                                                          \
    }

/* Sums and products wrap, as in numpy; unsigned arithmetic gives that for either sign. */
#define INTEGER_LOOPS(bits)                                                                        \
    COMBINE(sum_i##bits, uint##bits##_t, a + b)                                                    \
    COMBINE(product_i##bits, uint##bits##_t, 1u * a * b)                                           \
    COMBINE(min_i##bits, int##bits##_t, a < b ? a : b)                                             \
    COMBINE(max_i##bits, int##bits##_t, a > b ? a : b)                                             \
    COMBINE(min_u##bits, uint##bits##_t, a < b ? a : b)                                            \
    COMBINE(max_u##bits, uint##bits##_t, a > b ? a : b)

/* A NaN wins MIN and MAX, as in numpy. */
#define FLOAT_LOOPS(name, type)                                                                    \
    COMBINE(sum_##name, type, a + b)                                                               \
    COMBINE(product_##name, type, a * b)                                                           \
    COMBINE(min_##name, type, (a < b) | (a != a) ? a : b)                                          \
    COMBINE(max_##name, type, (a > b) | (a != a) ? a : b)                                          \
    COMBINE(product_complex_##name, complex_##name,                                                \
            ((complex_##name){a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}))              \
    TARGET static void NAMED(divide_##name)(void *values, int divisor, size_t bytes)               \
    {                                                                                              \
        for (size_t i = 0; i < bytes / sizeof(type); i++)                                          \
            ((type *)values)[i] /= (type)divisor;                                                  \
    }

COMBINE(and_bits, uint8_t, a & b)
COMBINE(or_bits, uint8_t, a | b)
COMBINE(xor_bits, uint8_t, a ^ b)
COMBINE(and_bool, uint8_t, (a != 0) & (b != 0))
COMBINE(or_bool, uint8_t, (a != 0) | (b != 0))
COMBINE(xor_bool, uint8_t, (a != 0) ^ (b != 0))
INTEGER_LOOPS(8)
INTEGER_LOOPS(16)
INTEGER_LOOPS(32)
INTEGER_LOOPS(64)
FLOAT_LOOPS(f32, float)
FLOAT_LOOPS(f64, double)
FLOAT_LOOPS(long, long double)

/* "Not a time" wins, as in numpy. In MIN it does so by being the least value. */
#define UNLESS_NAT(expression) ((a == INT64_MIN) | (b == INT64_MIN) ? INT64_MIN : (expression))
COMBINE(max_time, int64_t, UNLESS_NAT(a > b ? a : b))
COMBINE(sum_time, int64_t, UNLESS_NAT((int64_t)((uint64_t)a + b)))

#define INTEGER_ROW(sign, bits)                                                                    \
    {{[SUM] = NAMED(sum_i##bits), [PRODUCT] = NAMED(product_i##bits),                              \
      [MIN] = NAMED(min_##sign##bits), [MAX] = NAMED(max_##sign##bits),                            \
      [BAND] = NAMED(and_bits), [BOR] = NAMED(or_bits), [BXOR] = NAMED(xor_bits)}, NULL}

#define FLOAT_ROW(name)                                                                            \
    {{[SUM] = NAMED(sum_##name), [AVG] = NAMED(sum_##name), [PRODUCT] = NAMED(product_##name),     \
      [MIN] = NAMED(min_##name), [MAX] = NAMED(max_##name)}, NAMED(divide_##name)}

#define COMPLEX_ROW(name)                                                                          \
    {{[SUM] = NAMED(sum_##name), [AVG] = NAMED(sum_##name),                                        \
      [PRODUCT] = NAMED(product_complex_##name)}, NAMED(divide_##name)}

static const loops NAMED(table)[ELEMENTS] = {
    [BOOL] = {{[SUM] = NAMED(or_bool), [MAX] = NAMED(or_bool), [BOR] = NAMED(or_bool),
               [PRODUCT] = NAMED(and_bool), [MIN] = NAMED(and_bool), [BAND] = NAMED(and_bool),
               [BXOR] = NAMED(xor_bool)}, NULL},
    [INT8] = INTEGER_ROW(i, 8),
    [INT16] = INTEGER_ROW(i, 16),
    [INT32] = INTEGER_ROW(i, 32),
    [INT64] = INTEGER_ROW(i, 64),
    [UINT8] = INTEGER_ROW(u, 8),
    [UINT16] = INTEGER_ROW(u, 16),
    [UINT32] = INTEGER_ROW(u, 32),
    [UINT64] = INTEGER_ROW(u, 64),
    [FLOAT16] = FLOAT_ROW(f32),
    [BFLOAT16] = FLOAT_ROW(f32),
    [FLOAT32] = FLOAT_ROW(f32),
    [FLOAT64] = FLOAT_ROW(f64),
    [FLOAT_LONG] = FLOAT_ROW(long),
    [COMPLEX64] = COMPLEX_ROW(f32),
    [COMPLEX128] = COMPLEX_ROW(f64),
    [COMPLEX_LONG] = COMPLEX_ROW(long),
    [DATETIME] = {{[MIN] = NAMED(min_i64), [MAX] = NAMED(max_time)}, NULL},
    [TIMEDELTA] = {{[SUM] = NAMED(sum_time), [MIN] = NAMED(min_i64), [MAX] = NAMED(max_time)}, NULL},
};

#undef TARGET
#undef NAMED

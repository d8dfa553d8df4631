#include "kernels/half.h"

#include <stdint.h>

#include "kernels/vector.h"

typedef union {
    float value;
    uint32_t bits;
} single;

static inline float from_bfloat16(uint16_t half)
{
    return (single){.bits = (uint32_t)half << 16}.value;
}

static inline uint16_t to_bfloat16(float value)
{
    uint32_t bits = (single){value}.bits;
    uint32_t rounded = bits + 0x7fff + (bits >> 16 & 1);
    return (value != value ? bits | 0x400000 : rounded) >> 16; /* rounding must not undo a NaN */
}

static inline float from_float16(uint16_t half)
{
    uint32_t magnitude = half & 0x7fff;
    single out;
    if (magnitude >= 0x7c00) /* infinity or NaN */
        out.bits = magnitude << 13 | 0x7f800000;
    else if (magnitude >= 0x400) /* normal: move the exponent's bias from 15 to 127 */
        out.bits = (magnitude << 13) + (112u << 23);
    else
        out.value = magnitude * 0x1p-24f;
    out.bits |= (uint32_t)(half & 0x8000) << 16;
    return out.value;
}

static inline uint16_t to_float16(float value)
{
    single in = {value};
    uint16_t sign = in.bits >> 16 & 0x8000;
    in.bits &= 0x7fffffff;
    if (value != value)
        return sign | 0x7e00;
    if (in.value >= 0x1p16f)
        return sign | 0x7c00;
    if (in.value < 0x1p-14f) /* subnormal: the last bit of 0.5f weighs 2^-24, so adding rounds */
        return sign | ((single){in.value + 0.5f}.bits & 0x7ff);
    return sign | (in.bits - (112u << 23) + 0xfff + (in.bits >> 13 & 1)) >> 13;
}

#define CONVERT(target, name, out_type, in_type, convert)                                          \
    target static void name(void *out, const void *in, size_t count)                               \
    {                                                                                              \
        for (size_t i = 0; i < count; i++)                                                         \
            ((out_type *)out)[i] = convert(((const in_type *)in)[i]);                              \
    }

CONVERT(, widen_float16, float, uint16_t, from_float16)
CONVERT(, narrow_float16, uint16_t, float, to_float16)
CONVERT(, widen_bfloat16, float, uint16_t, from_bfloat16)
CONVERT(, narrow_bfloat16, uint16_t, float, to_bfloat16)

#if HAVE_AVX2
CONVERT(AVX2, widen_bfloat16_avx2, float, uint16_t, from_bfloat16)
CONVERT(AVX2, narrow_bfloat16_avx2, uint16_t, float, to_bfloat16)

AVX2 static void widen_float16_avx2(void *out, const void *in, size_t count)
{
    size_t whole = count / 8;
    for (size_t i = 0; i < whole; i++)
        ((__m256_u *)out)[i] = _mm256_cvtph_ps(((const __m128i_u *)in)[i]);
    widen_float16((float *)out + 8 * whole, (const uint16_t *)in + 8 * whole, count % 8);
}

AVX2 static void narrow_float16_avx2(void *out, const void *in, size_t count)
{
    size_t whole = count / 8;
    for (size_t i = 0; i < whole; i++)
        ((__m128i_u *)out)[i] =
            _mm256_cvtps_ph(((const __m256_u *)in)[i], _MM_FROUND_TO_NEAREST_INT);
    narrow_float16((uint16_t *)out + 8 * whole, (const float *)in + 8 * whole, count % 8);
}
#endif

void half_find(reducer *r, element kind)
{
    r->widen = kind == FLOAT16 ? widen_float16 : widen_bfloat16;
    r->narrow = kind == FLOAT16 ? narrow_float16 : narrow_bfloat16;
#if HAVE_AVX2
    if (use_avx2) {
        r->widen = kind == FLOAT16 ? widen_float16_avx2 : widen_bfloat16_avx2;
        r->narrow = kind == FLOAT16 ? narrow_float16_avx2 : narrow_bfloat16_avx2;
    }
#endif
}

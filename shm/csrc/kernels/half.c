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

AVX2 static size_t sum_float16_avx2(char *out, const char *const *sources, int count, size_t bytes)
{
    size_t at = 0;
    for (; at + sizeof(__m128i) <= bytes; at += sizeof(__m128i)) {
        __m256 sum = _mm256_cvtph_ps(*(const __m128i_u *)(sources[0] + at));
        for (int i = 1; i < count; i++)
            sum += _mm256_cvtph_ps(*(const __m128i_u *)(sources[i] + at));
        *(__m128i_u *)(out + at) = _mm256_cvtps_ph(sum, _MM_FROUND_TO_NEAREST_INT);
    }
    return at;
}

typedef uint32_t words __attribute__((vector_size(32), aligned(1), may_alias));

/* A sum that is a NaN is a quiet one with nothing in its lower half, so rounding leaves it one. */
AVX2 static words rounded_to_upper_half(__m256 sum)
{
    return (words)sum + 0x7fff + ((words)sum >> 16 & 1);
}

/* Each 32 bits hold two values. The odd one is a float32 once it is masked, and the even one once
 * it is shifted, so nothing needs to be shuffled. */
AVX2 static size_t sum_bfloat16_avx2(char *out, const char *const *sources, int count, size_t bytes)
{
    size_t at = 0;
    for (; at + sizeof(words) <= bytes; at += sizeof(words)) {
        words both = *(const words *)(sources[0] + at);
        __m256 even = (__m256)(both << 16), odd = (__m256)(both & 0xffff0000);
        for (int i = 1; i < count; i++) {
            both = *(const words *)(sources[i] + at);
            even += (__m256)(both << 16);
            odd += (__m256)(both & 0xffff0000);
        }
        *(words *)(out + at) =
            rounded_to_upper_half(even) >> 16 | (rounded_to_upper_half(odd) & 0xffff0000);
    }
    return at;
}
#endif

#if HAVE_NEON
static void widen_float16_neon(void *out, const void *in, size_t count)
{
    size_t whole = count - count % 4;
    for (size_t i = 0; i < whole; i += 4)
        vst1q_f32((float *)out + i,
                  vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)in + i))));
    widen_float16((float *)out + whole, (const uint16_t *)in + whole, count % 4);
}

static void narrow_float16_neon(void *out, const void *in, size_t count)
{
    size_t whole = count - count % 4;
    for (size_t i = 0; i < whole; i += 4)
        vst1_u16((uint16_t *)out + i,
                 vreinterpret_u16_f16(vcvt_f16_f32(vld1q_f32((const float *)in + i))));
    narrow_float16((uint16_t *)out + whole, (const float *)in + whole, count % 4);
}
#endif

half_loops float16_loops(void)
{
#if HAVE_AVX2
    if (use_vectors)
        return (half_loops){widen_float16_avx2, narrow_float16_avx2, sum_float16_avx2};
#elif HAVE_NEON
    if (use_vectors)
        return (half_loops){widen_float16_neon, narrow_float16_neon, NULL};
#endif
    return (half_loops){widen_float16, narrow_float16, NULL};
}

half_loops bfloat16_loops(void)
{
#if HAVE_AVX2
    if (use_vectors)
        return (half_loops){widen_bfloat16_avx2, narrow_bfloat16_avx2, sum_bfloat16_avx2};
#endif
    return (half_loops){widen_bfloat16, narrow_bfloat16, NULL};
}

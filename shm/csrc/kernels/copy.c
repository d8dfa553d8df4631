#include "kernels/copy.h"

#include <string.h>

#include "base/tuning.h"
#include "kernels/vector.h"

#if HAVE_AVX2
/* glibc's memcpy turns to `rep movsb` at a few KiB, which is several times slower on some
 * processors when source and target are aligned differently, as arrays and slots are. */
enum { STRIDE = 128 };

#define DEFINE_COPY(name, store)                                                                   \
    AVX2 static void name(char *to, const char *from, size_t bytes)                                \
    {                                                                                              \
        size_t done = -(uintptr_t)to % 64;                                                         \
        memcpy(to, from, done);                                                                    \
        for (; done + STRIDE <= bytes; done += STRIDE) {                                           \
            const __m256i_u *source = (const __m256i_u *)(from + done);                            \
            __m256i *target = (__m256i *)(to + done);                                              \
            __m256i a = source[0], b = source[1], c = source[2], d = source[3];                    \
            store(target, a), store(target + 1, b), store(target + 2, c), store(target + 3, d);    \
        }                                                                                          \
        memcpy(to + done, from + done, bytes - done);                                              \
    }

DEFINE_COPY(copy_avx2, _mm256_store_si256)
DEFINE_COPY(stream_avx2, _mm256_stream_si256)
#endif

void copy(char *to, const char *from, size_t bytes)
{
#if HAVE_AVX2
    if (bytes >= COPY_LOOP_FROM && use_vectors) {
        copy_avx2(to, from, bytes);
        return;
    }
#endif
    if (bytes)
        memcpy(to, from, bytes);
}

void copy_streaming(char *to, const char *from, size_t bytes)
{
#if HAVE_AVX2
    if (bytes >= COPY_LOOP_FROM && use_vectors) {
        stream_avx2(to, from, bytes);
        _mm_sfence(); /* streaming stores are not ordered by a later release */
        return;
    }
#endif
    copy(to, from, bytes);
}

bool is_rep_movsb_slow(uintptr_t to, uintptr_t from)
{
#if HAVE_AVX2
    size_t distance = (to - from) % 4096;
    return distance && distance < 32 && __builtin_cpu_is("amd");
#else
    (void)to, (void)from;
    return false;
#endif
}

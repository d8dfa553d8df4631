#include "kernels/vector.h"

bool use_avx2;

void vector_choose(bool portable)
{
#if HAVE_AVX2
    /* Every processor with AVX2 also has F16C. */
    use_avx2 = !portable && __builtin_cpu_supports("avx2");
#else
    (void)portable;
#endif
}

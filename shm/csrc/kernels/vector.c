#include "kernels/vector.h"

bool use_vectors;

void vector_choose(bool portable)
{
#if HAVE_AVX2
    /* Every processor with AVX2 also has F16C. */
    use_vectors = !portable && __builtin_cpu_supports("avx2");
#elif HAVE_NEON
    use_vectors = !portable;
#else
    (void)portable;
#endif
}

#pragma once

#include <stdint.h>
#include <time.h>

enum { MILLISECOND_NS = 1000000, SECOND_NS = 1000000000 };

static inline int64_t clock_ns(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * SECOND_NS + now.tv_nsec;
}

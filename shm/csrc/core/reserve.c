#define _GNU_SOURCE
#include "core/reserve.h"

#include <errno.h>
#include <fcntl.h>

#include "core/layout.h"

/* On kernels from before 2024 any signal interrupts the call and undoes all of it. So each
 * interruption halves the step, until one fits between two ticks of a profiler's timer. */
int reserve_range(int fd, size_t offset, size_t bytes)
{
    for (size_t done = 0, step = bytes; done < bytes;) {
        size_t part = smaller(step, bytes - done);
        int error = posix_fallocate(fd, offset + done, part);
        if (error == EINTR)
            step = round_up(part / 2 + 1, PAGE);
        else if (error)
            return error;
        else
            done += part;
    }
    return 0;
}

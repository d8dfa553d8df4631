/* Backs a range of a file with memory, so that touching it cannot raise SIGBUS. */
#pragma once

#include <stddef.h>

/* Returns 0, or the number of the error. Signals do not interrupt it. */
int reserve_range(int fd, size_t offset, size_t bytes);

/* Copies into memory that another core is about to read.
 *
 * Cores that share a cache pass data fastest through it. Between cores that do not, as on two
 * chiplets or sockets, every line written must first be fetched back from the reader, and going
 * through main memory is faster. Where a rank runs can change at any time, so the writer keeps
 * timing both ways.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    bool streaming;
    unsigned copies;
    float ns_per_byte[2]; /* through the cache, and past it */
} copy_timings;

/* One for each writer. A zeroed one is ready for use. */
typedef struct {
    copy_timings usual, one_way;
} handover;

void hand_over(handover *, char *to, const char *from, size_t bytes);

/* For a step of a one-way transfer that is too long for the cache. The writer then reads from main
 * memory and is the slower side, so it takes the way that is faster for itself. */
void hand_over_one_way(handover *, char *to, const char *from, size_t bytes);

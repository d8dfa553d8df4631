/* Contiguous copies of arrays that the engine cannot use where they are: strided, misaligned or
 * byte-swapped ones, and inputs that the call would overwrite before it has sent them.
 *
 * A copy is filled only when its request starts, so that it holds the results of earlier requests.
 */
#pragma once

#include "core/layout.h"

typedef enum { READ = 1, WRITE = 2, READ_WRITE = READ | WRITE } access_mode;

/* A range of bytes within one item. */
typedef struct {
    int64_t offset, bytes;
} field;

/* Where an array's items lie. */
typedef struct {
    char *data;
    int ndim;
    const int64_t *shape, *strides;
    size_t stride_unit; /* strides count this many bytes */
    size_t item_bytes;
    size_t swap_bytes;   /* if not 0, the copy has every so many bytes in reverse order */
    const field *fields; /* if there are any, the rest of each item is not the array's to write */
    size_t field_count;
} array_layout;

typedef struct staging staging;

/* Adds a copy to the chain, and returns its memory; NULL if there is none to be had. */
char *staging_add(staging **chain, const array_layout *, access_mode);

void staging_pack(staging *chain);   /* fills the copies of inputs */
void staging_unpack(staging *chain); /* writes the copies of outputs back */
void staging_free(staging **chain);

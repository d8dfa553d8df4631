/* numpy arrays as pieces, and the hashes by which ranks compare their calls. */
#pragma once

#include "python.h"

#include "plan.h"

typedef enum { READ, WRITE } access_mode;

/* A bijection in each argument, so calls that differ in one value never collide. */
static inline uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return (hash ^ hash >> 32) + 1;
}

uint64_t hash_text(const char *text);

/* The object as an array if its memory can be used as it is, or NULL. Sets no exception. */
PyArrayObject *plain_array(PyObject *, access_mode);

piece piece_of(PyArrayObject *);

typedef struct {
    element element;
    uint64_t hash;
} dtype_code;

/* False if the dtype cannot be described. Sets no exception. */
bool dtype_code_of(PyArrayObject *, dtype_code *);

uint64_t shape_hash(PyArrayObject *);

/* The shape of one of `parts` equal runs of rows. Ignores what cannot change the meaning of the
 * bytes: axes of length one, and the shape of an empty array. */
uint64_t piece_hash(PyArrayObject *, int parts);

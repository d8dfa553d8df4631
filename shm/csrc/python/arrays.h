/* Where an array's items lie and what they are, and the hashes by which ranks compare that. */
#pragma once

#include "python/python.h"

#include "engine/staging.h"
#include "kernels/reduce.h"

/* Output number `hash + 1` of SplitMix64 (Steele, Lea and Flood, 2014), seeded with `value`. Every
 * bit of either argument reaches every bit of the result, and their order matters. It is a
 * bijection in each, so calls that differ in one value never collide. */
static inline uint64_t mix(uint64_t hash, uint64_t value)
{
    uint64_t z = value + (hash + 1) * 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
}

/* Valid while the object that it describes is unchanged. */
typedef struct {
    array_layout layout;
    bool contiguous; /* C-contiguous and aligned */
    element element;
    uint64_t dtype;       /* equal for arrays whose bytes mean the same; see dtypes.py */
    PyObject *dtype_info; /* holds `layout.fields`, if there are any; the caller releases it */
} array_view;

/* False if the object is not exactly an ndarray, or cannot be accessed in that mode. An exception
 * is set only if describing its dtype failed. */
bool view_ndarray(PyObject *, access_mode, array_view *);

/* As after `expand` or `unfold`. Also true for some rare layouts that interleave their axes. */
bool may_repeat_items(const array_layout *);

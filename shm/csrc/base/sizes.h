/* Arithmetic on sizes in bytes. */
#pragma once

#include <stddef.h>

static inline size_t round_up(size_t bytes, size_t unit)
{
    return (bytes + unit - 1) / unit * unit;
}
static inline size_t round_down(size_t bytes, size_t unit) { return bytes / unit * unit; }
static inline size_t smaller(size_t a, size_t b) { return a < b ? a : b; }
static inline size_t larger(size_t a, size_t b) { return a > b ? a : b; }

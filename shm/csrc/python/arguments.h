/* Takes the arguments of one call into its request.
 *
 * The usual forms are read here. Any other goes to the engine's `checks`, in Python, which convert
 * it or raise. So every function that returns false or a negative number has set an exception.
 */
#pragma once

#include "python/objects.h"

typedef struct {
    Request *request;
    bool reducing; /* so byte-swapped arrays must be put in the machine's order */
    /* The call's first array, whose dtype all must have. */
    PyObject *sample;
    element element;
    uint64_t dtype;
    size_t item_bytes;
    bool writes_shared; /* an output lies in memory that other processes may write to */
} call;

/* One array, as contiguous bytes: its own if possible, and otherwise a staged copy's. */
typedef struct {
    piece piece;
    size_t items;
    int64_t rows;   /* the length of the first axis, or -1 if there is none */
    uint64_t shape; /* a hash of the shape, */
    uint64_t row;   /* and one of a row's, without axes of length one */
    bool staged;
} array;

/* A parameter's name, and the index in it or -1. */
typedef struct {
    const char *name;
    int index;
} label;

bool take_array(call *, PyObject *, label, access_mode, array *);

/* The hash of so many rows. It ignores what cannot change the meaning of the bytes: axes of length
 * one, and the shape of an empty array. */
uint64_t rows_hash(const array *, int64_t rows);

/* Takes one array for each rank, and leaves a tuple of them in `*kept`. */
bool take_list(call *, PyObject *, const char *name, access_mode, PyObject **kept, array *);

/* Copies the pieces that are not empty, in the order of their addresses. Returns how many. */
int sort_pieces(piece *sorted, const piece *, int count);

/* The group rank that a pair of arguments such as `src` and `group_src` names. */
int take_rank(Engine *, const char *name, PyObject *global_rank, PyObject *group_rank);

/* Calls a check with the operation's name, and with the arguments of a format in parentheses. */
PyObject *ask(const call *, PyObject *check, const char *format, ...);
#define ASK(c, check, ...) ask(c, (c)->request->engine->checks.check, __VA_ARGS__)

/* The same for a check that must raise. */
#define REFUSE(...) (succeeded(ASK(__VA_ARGS__)), false)

#include "engine/staging.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    int64_t length, stride;
} axis;

struct staging {
    staging *next;
    access_mode mode;
    char *array, *copy;
    size_t bytes, item_bytes, swap_bytes, field_count;
    field *fields;
    int ndim;
    axis axes[]; /* the fields follow these, and then the copy */
};

char *staging_add(staging **chain, const array_layout *array, access_mode mode)
{
    size_t bytes = array->item_bytes;
    for (int i = 0; i < array->ndim; i++)
        if (__builtin_mul_overflow(bytes, array->shape[i], &bytes) || bytes > PTRDIFF_MAX)
            return NULL;
    size_t fields_offset = sizeof(staging) + (array->ndim + 1) * sizeof(axis);
    size_t copy_offset = round_up(fields_offset + array->field_count * sizeof(field), GRAIN);
    staging *s = malloc(copy_offset + bytes);
    if (!s)
        return NULL;
    *s = (staging){
        .next = *chain,
        .mode = mode,
        .array = array->data,
        .copy = (char *)s + copy_offset,
        .bytes = bytes,
        .item_bytes = array->item_bytes,
        .swap_bytes = array->swap_bytes,
        .field_count = array->field_count,
        .fields = (field *)((char *)s + fields_offset),
    };
    for (size_t i = 0; i < array->field_count; i++)
        s->fields[i] = array->fields[i];
    for (int i = 0; i < array->ndim; i++)
        if (array->shape[i] != 1)
            s->axes[s->ndim++] = (axis){array->shape[i], array->strides[i] * array->stride_unit};
    if (!s->ndim)
        s->axes[s->ndim++] = (axis){1, array->item_bytes};
    *chain = s;
    return s->copy;
}

static inline void copy_each(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                             int64_t count, size_t bytes)
{
    for (int64_t i = 0; i < count; i++)
        memcpy(to + i * to_stride, from + i * from_stride, bytes);
}

/* The usual sizes are spelled out so that the compiler turns each `memcpy` into one move. */
static void copy_items(char *to, int64_t to_stride, const char *from, int64_t from_stride,
                       int64_t count, size_t bytes)
{
    if (to_stride == (int64_t)bytes && from_stride == (int64_t)bytes)
        memcpy(to, from, count * bytes);
    else if (bytes == 8)
        copy_each(to, to_stride, from, from_stride, count, 8);
    else if (bytes == 4)
        copy_each(to, to_stride, from, from_stride, count, 4);
    else if (bytes == 2)
        copy_each(to, to_stride, from, from_stride, count, 2);
    else
        copy_each(to, to_stride, from, from_stride, count, bytes);
}

typedef void (*row_mover)(const staging *, char *row, axis, char *copy);

static void pack_row(const staging *s, char *row, axis a, char *copy)
{
    copy_items(copy, s->item_bytes, row, a.stride, a.length, s->item_bytes);
}

static void unpack_row(const staging *s, char *row, axis a, char *copy)
{
    if (!s->field_count)
        copy_items(row, a.stride, copy, s->item_bytes, a.length, s->item_bytes);
    for (const field *f = s->fields; f < s->fields + s->field_count; f++)
        copy_items(row + f->offset, a.stride, copy + f->offset, s->item_bytes, a.length, f->bytes);
}

/* Visits the rows in C order, and returns the position in the copy after the last. */
static char *move_rows(const staging *s, row_mover move, int depth, char *array, char *copy)
{
    axis a = s->axes[depth];
    if (depth == s->ndim - 1) {
        move(s, array, a, copy);
        return copy + a.length * s->item_bytes;
    }
    for (int64_t i = 0; i < a.length; i++)
        copy = move_rows(s, move, depth + 1, array + i * a.stride, copy);
    return copy;
}

static void swap_byte_order(const staging *s)
{
    for (size_t start = 0; s->swap_bytes && start < s->bytes; start += s->swap_bytes) {
        for (char *low = s->copy + start, *high = low + s->swap_bytes - 1; low < high;) {
            char byte = *low;
            *low++ = *high;
            *high-- = byte;
        }
    }
}

/* The oldest comes first, since a later one may be a copy of it. */
void staging_pack(staging *s)
{
    if (!s)
        return;
    staging_pack(s->next);
    if (s->mode & READ && s->bytes) {
        move_rows(s, pack_row, 0, s->array, s->copy);
        swap_byte_order(s);
    }
}

void staging_unpack(staging *chain)
{
    for (staging *s = chain; s; s = s->next) {
        if (s->mode & WRITE && s->bytes) {
            swap_byte_order(s);
            move_rows(s, unpack_row, 0, s->array, s->copy);
        }
    }
}

void staging_free(staging **chain)
{
    while (*chain) {
        staging *s = *chain;
        *chain = s->next;
        free(s);
    }
}

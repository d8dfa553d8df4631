/* The part of DLPack's binary interface, version 1, that finding a tensor's memory needs. */
#pragma once

#include <stdint.h>

enum { DLPACK_MAJOR_VERSION = 1, DLPACK_CPU = 1 };
enum { DLPACK_INT, DLPACK_UINT, DLPACK_FLOAT, DLPACK_BFLOAT = 4, DLPACK_COMPLEX, DLPACK_BOOL };

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    int64_t *shape, *strides; /* strides count items */
    uint64_t byte_offset;
} dlpack_tensor;

/* What the capsule `__dlpack_c_exchange_api__` points to. */
typedef struct {
    uint32_t major_version, minor_version;
    void *older_version;
    void *unused_functions[3];
    /* Fills in a description that lasts until the tensor changes. Returns 0, or sets an error. */
    int (*describe)(void *object, dlpack_tensor *);
} dlpack_exchange;

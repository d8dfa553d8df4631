/* Copies between arrays and shared memory. The two ranges never overlap. */
#pragma once

#include <stddef.h>

void copy(char *to, const char *from, size_t bytes);

/* Writes past the cache, which saves reading `to` first. For outputs too large to stay cached. */
void copy_streaming(char *to, const char *from, size_t bytes);

/* Copies between arrays and shared memory. The two ranges never overlap. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

void copy(char *to, const char *from, size_t bytes);

/* Writes past the cache, which saves reading `to` first. For outputs too large to stay cached. */
void copy_streaming(char *to, const char *from, size_t bytes);

/* On AMD's processors that instruction is 2 to 12 times slower if the target's offset in its page
 * is just above the source's, as in two arrays that `malloc` has made one after the other. */
bool is_rep_movsb_slow(uintptr_t to, uintptr_t from);

/* Has the kernel tell other processes when this one dies.
 *
 * When a thread ends, the kernel marks each robust futex that the thread owns, and wakes one
 * sleeper on it. That happens before the process's memory is torn down, so it comes much sooner
 * than a pidfd or a closed socket would. The owner here is a thread that does nothing else, because
 * any other thread might end while the process lives. It runs while a sign is registered.
 */
#pragma once

#include "core/layout.h"

/* If the thread cannot start, the sign stays zero and never reports a death. */
void liveness_register(life_sign *);

/* Must come before the sign is unmapped. Ignores a sign that this process has not registered. */
void liveness_unregister(life_sign *);

bool liveness_is_death(uint32_t word);

/* Waits inside the engine, and lets go of the GIL before anything slow. */
#pragma once

#include "python/steps.h"

typedef struct {
    waiter base;
    PyThreadState *released;
} python_waiter;

python_waiter waiter_for(const Engine *, Request *awaited);
void take_gil(python_waiter *);

/* A call that may touch the engine's memory lies between these. The first may raise. */
bool enter(Engine *);
void leave(Engine *);

/* The second goes on with a wait that the engine has interrupted. Both return as `await_request`.
 */
int wait_with(Engine *, python_waiter *);
int resume_wait(Engine *, python_waiter *, wait_result);

/* Raises, since the request cannot run inside the collective that this thread is in. */
bool refuse_nested(Request *);

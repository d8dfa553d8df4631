/* What the engine leaves to Python: a request's steps, its callbacks, and cleaning up after it.
 *
 * The steps of a blocking request run on its caller's thread. Those of an asynchronous one, and all
 * callbacks, run on the background thread, so that an interrupted `wait` cannot cut one short.
 */
#pragma once

#include "python/objects.h"

static inline unsigned long this_thread(void) { return (unsigned long)pthread_self(); }

/* These move a request to one of its engine's two lists. */
void push_frame(Request *);
void move_to_pending(Request *);
Request *innermost_frame(Engine *, bool collectives_only);

/* Each of the rest returns false if Python raised. */
bool pin_tensors(Request *, PyObject *argument);

/* Releases what only a pending request needs. */
bool settle(Request *);
bool settle_finished(Engine *);

/* A step that returns an exception fails only its request, as it does on every rank. One that
 * raises has stopped half way, so the request is cancelled. */
bool take_step(Request *);

/* Takes one background request's step, or runs its callbacks. */
bool do_reported_work(Engine *, const waiter *);

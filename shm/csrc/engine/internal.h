/* What the engine's files share. Apart from `lock`, all of it needs the lock to be held. */
#pragma once

#include "engine/state.h"

/* A thread that holds the lock for long looks at `contenders`, and makes way. */
static inline void lock(engine *e)
{
    if (pthread_mutex_trylock(&e->mutex) == 0)
        return;
    e->contenders++;
    pthread_mutex_lock(&e->mutex);
    e->contenders--;
}

static inline void unlock(engine *e) { pthread_mutex_unlock(&e->mutex); }

static inline void unblock_for(waiter *w, size_t bytes)
{
    if (bytes >= SLOW_BYTES)
        w->unblock(w);
}

/* This process's other threads sleep on the same doorbell that the peers ring. */
static inline void wake_sleepers(engine *e)
{
    if (e->sleepers)
        doorbell_ring(doorbell_of(&e->control, e->control.rank));
}

/* Wakes the background thread if it sleeps for longer than the pending requests can wait. */
static inline void wake_idle_thread(engine *e)
{
    if ((e->thread_idle && e->background) || (e->thread_slowed && e->urgent))
        doorbell_ring(&e->thread_doorbell);
}

/* ---- engine.c ---- */

void start(engine *, request *, request *holder, waiter *);
void finish(engine *, request *, request_outcome);
void suspend(engine *, request *);
void end(engine *);

/* ---- collectives.c ---- */

/* Returns whether anything moved. */
bool collectives_advance(engine *, waiter *);
void collectives_count(engine *, request *);

/* ---- messages.c, sends.c and receives.c ---- */

void messages_start(engine *, request *, waiter *);
bool messages_advance(engine *, waiter *);
/* For an engine that has ended: aborts the receive unless that needs no waiting. */
void messages_receive_now(engine *, request *, waiter *);
void messages_cancel(engine *, request *);
void messages_abort(engine *);
void messages_drop_sends(engine *, int to);
void sends_stall(engine *);
void receives_inject(engine *, int source, const message_header *, const char *payload,
                     bool ahead_of_others);
void receives_fill(engine *, request *receive, const char *payload);

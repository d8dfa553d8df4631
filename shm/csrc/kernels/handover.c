#include "kernels/handover.h"

#include "base/clock.h"
#include "base/tuning.h"
#include "kernels/copy.h"

enum {
    TRIAL_EVERY = 128, /* copies; a trial of the slower way costs up to three */
    FIRST_TRIAL = 8,
};

/* Streaming also slows the reader, which the writer's clock does not see. */
static const float STREAMING_HANDICAP = 1.75f;
/* One interrupted copy must not look like a change of cores. */
static const float MOST_GROWTH = 1.25f;

static void copy_timed(copy_timings *h, float handicap, char *to, const char *from, size_t bytes)
{
    if (bytes < COPY_TIMED_FROM) {
        copy(to, from, bytes);
        return;
    }
    bool trial = ++h->copies % TRIAL_EVERY == FIRST_TRIAL, streaming = h->streaming != trial;
    int64_t start = clock_ns();
    (streaming ? copy_streaming : copy)(to, from, bytes);
    float cost = (float)(clock_ns() - start) / bytes, *known = &h->ns_per_byte[streaming];

    *known = trial || !*known || cost < *known * MOST_GROWTH ? cost : *known * MOST_GROWTH;
    h->streaming = h->ns_per_byte[1] && h->ns_per_byte[0] > h->ns_per_byte[1] * handicap;
}

void hand_over(handover *h, char *to, const char *from, size_t bytes)
{
    copy_timed(&h->usual, STREAMING_HANDICAP, to, from, bytes);
}

void hand_over_one_way(handover *h, char *to, const char *from, size_t bytes)
{
    copy_timed(&h->one_way, 1, to, from, bytes);
}

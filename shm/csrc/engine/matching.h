/* Pairs messages with receives by source and tag, at a cost that does not grow with their number.
 *
 * A hash table has two queues for each source and tag: the receives that wait for a message, and
 * the unexpected messages that wait for a receive. ANY_SOURCE and ANY_TAG are keys of their own
 * there, so an unexpected message is in up to four queues, and an arriving one has as many to
 * choose its receive from.
 */
#pragma once

#include "engine/request.h"

/* The ways to ask for a message. Bit 0 stands for any source, and bit 1 for any tag. */
enum { PATTERNS = 4 };

/* A message that was read before a receive for it had been posted. */
typedef struct {
    list by_pattern[PATTERNS], in_order;
    int source;
    message_header header;
    char *data; /* NULL for a SOCKET payload */
} unexpected;

/* With room for its payload; NULL if memory ran out. Freeing NULL does nothing. */
unexpected *new_unexpected(int source, const message_header *);
void free_unexpected(unexpected *);

typedef struct match_entry match_entry;

typedef struct {
    match_entry **table;
    size_t capacity, entries;
    uint64_t posts;
    list unexpected; /* all of them, oldest first */
    list probes;     /* the posted ones, which are few, and are not in the table */

    /* How many receives are posted for each source, and for any; and the sources that have some.
     * These decide which rings are read, so ranks too high to have a ring are left out. */
    size_t posted[MAX_RANKS], posted_for_any, posted_for_any_tag;
    rank_set wanted;
    size_t held_bytes[MAX_RANKS]; /* the memory that each source's unexpected messages take */
} matcher;

/* The matcher must be zero. */
void matcher_init(matcher *);

/* Frees the table and the unexpected messages. No receive may be posted. */
void matcher_clear(matcher *);

/* These two return false if memory ran out. */
bool matcher_post(matcher *, request *receive);
bool matcher_store(matcher *, unexpected *, bool ahead_of_others);

void matcher_unpost(matcher *, request *receive);

/* Each removes the earliest match and returns it, or NULL. */
request *matcher_take_receive(matcher *, int source, int64_t tag);
unexpected *matcher_take_message(matcher *, int source_or_any, int64_t tag_or_any);
request *matcher_take_probe(matcher *, int source, int64_t tag);

/* As `matcher_take_message`, but the message stays. */
unexpected *matcher_find_message(const matcher *, int source_or_any, int64_t tag_or_any);

/* Removes every posted receive, and appends it to the list. */
void matcher_unpost_all(matcher *, list *receives);

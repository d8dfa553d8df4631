#include "engine/matching.h"

#include <stdlib.h>

enum { LEAST_CAPACITY = 16, BOOKKEEPING_BYTES = 512 };

/* An entry stays when its queues empty, since the same source and tag usually come again. */
struct match_entry {
    match_entry *next;
    int source;
    int64_t tag;
    list receives, messages;
};

void matcher_init(matcher *m)
{
    list_init(&m->unexpected);
    list_init(&m->probes);
}

static int source_for(int pattern, int source) { return pattern & 1 ? ANY_SOURCE : source; }
static int64_t tag_for(int pattern, int64_t tag) { return pattern & 2 ? ANY_TAG : tag; }
static int patterns_for(int64_t tag) { return tag < 0 ? PATTERNS / 2 : PATTERNS; }

static match_entry **chain_for(const matcher *m, int source, int64_t tag)
{
    uint64_t hash = ((uint64_t)tag * (MAX_RANKS + 1) + source) * 0x9e3779b97f4a7c15;
    return &m->table[hash >> (64 - __builtin_ctzll(m->capacity))];
}

static match_entry *find(const matcher *m, int source, int64_t tag)
{
    match_entry *entry = m->capacity ? *chain_for(m, source, tag) : NULL;
    while (entry && (entry->source != source || entry->tag != tag))
        entry = entry->next;
    return entry;
}

static void insert(matcher *m, match_entry *entry)
{
    match_entry **chain = chain_for(m, entry->source, entry->tag);
    entry->next = *chain;
    *chain = entry;
}

/* Frees the entries whose queues are empty, and returns the others as one chain. */
static match_entry *sweep(matcher *m)
{
    match_entry *in_use = NULL;
    for (size_t i = 0; i < m->capacity; i++) {
        for (match_entry *entry; (entry = m->table[i]);) {
            m->table[i] = entry->next;
            if (list_is_empty(&entry->receives) && list_is_empty(&entry->messages)) {
                free(entry);
                m->entries--;
            } else {
                entry->next = in_use;
                in_use = entry;
            }
        }
    }
    return in_use;
}

/* Leaves the table at most half full, so that the cost is spread over as many new entries. */
static void rebuild(matcher *m)
{
    match_entry *in_use = sweep(m);
    size_t capacity = LEAST_CAPACITY;
    while (capacity < 2 * m->entries)
        capacity *= 2;
    match_entry **table = calloc(capacity, sizeof *table);
    if (table) {
        free(m->table);
        m->table = table;
        m->capacity = capacity;
    }
    for (match_entry *entry; (entry = in_use);) {
        in_use = entry->next;
        insert(m, entry);
    }
}

/* May free the entries whose queues are empty. */
static match_entry *find_or_add(matcher *m, int source, int64_t tag)
{
    match_entry *entry = find(m, source, tag);
    if (entry)
        return entry;
    if (m->entries >= m->capacity)
        rebuild(m);
    if (!m->capacity || !(entry = malloc(sizeof *entry)))
        return NULL;
    *entry = (match_entry){.source = source, .tag = tag};
    list_init(&entry->receives);
    list_init(&entry->messages);
    insert(m, entry);
    m->entries++;
    return entry;
}

/* ---- Receives ---- */

bool matcher_post(matcher *m, request *r)
{
    int source = r->message.peer;
    if (r->message.is_probe) {
        list_append(&m->probes, &r->queue);
    } else {
        match_entry *entry = find_or_add(m, source, r->message.header.tag);
        if (!entry)
            return false;
        list_append(&entry->receives, &r->queue);
    }
    r->message.order = m->posts++;
    m->posted_for_any_tag += r->message.header.tag == ANY_TAG;
    if (source == ANY_SOURCE)
        m->posted_for_any++;
    else if (source < MAX_RANKS && m->posted[source]++ == 0)
        set_add(&m->wanted, source);
    return true;
}

void matcher_unpost(matcher *m, request *r)
{
    int source = r->message.peer;
    list_remove(&r->queue);
    m->posted_for_any_tag -= r->message.header.tag == ANY_TAG;
    if (source == ANY_SOURCE)
        m->posted_for_any--;
    else if (source < MAX_RANKS && --m->posted[source] == 0)
        set_remove(&m->wanted, source);
}

static request *first_receive(const matcher *m, int source, int64_t tag)
{
    match_entry *entry = find(m, source, tag);
    return entry ? FIRST(&entry->receives, request, queue) : NULL;
}

request *matcher_take_receive(matcher *m, int source, int64_t tag)
{
    request *r = first_receive(m, source, tag);
    int patterns = m->posted_for_any_tag ? patterns_for(tag) : m->posted_for_any ? 2 : 1;
    for (int i = 1; i < patterns; i++) {
        request *other = first_receive(m, source_for(i, source), tag_for(i, tag));
        if (other && (!r || other->message.order < r->message.order))
            r = other;
    }
    if (r)
        matcher_unpost(m, r);
    return r;
}

request *matcher_take_probe(matcher *m, int source, int64_t tag)
{
    for (list *node = m->probes.next; node != &m->probes; node = node->next) {
        request *r = CONTAINER(node, request, queue);
        for (int i = 0; i < patterns_for(tag); i++) {
            if (r->message.peer == source_for(i, source) &&
                r->message.header.tag == tag_for(i, tag)) {
                matcher_unpost(m, r);
                return r;
            }
        }
    }
    return NULL;
}

void matcher_unpost_all(matcher *m, list *receives)
{
    for (request *r; (r = FIRST(&m->probes, request, queue));) {
        matcher_unpost(m, r);
        list_append(receives, &r->queue);
    }
    for (size_t i = 0; i < m->capacity; i++) {
        for (match_entry *entry = m->table[i]; entry; entry = entry->next) {
            for (request *r; (r = FIRST(&entry->receives, request, queue));) {
                matcher_unpost(m, r);
                list_append(receives, &r->queue);
            }
        }
    }
}

/* ---- Unexpected messages ---- */

void free_unexpected(unexpected *u)
{
    if (u)
        free(u->data);
    free(u);
}

unexpected *new_unexpected(int source, const message_header *header)
{
    unexpected *u = malloc(sizeof *u);
    if (!u)
        return NULL;
    *u = (unexpected){.source = source, .header = *header};
    for (int i = 0; i < PATTERNS; i++)
        list_init(&u->by_pattern[i]);
    if (header->lane == SOCKET || (u->data = malloc(header->bytes + 1)))
        return u;
    free(u);
    return NULL;
}

static void leave_queues(unexpected *u)
{
    for (int i = 0; i < PATTERNS; i++)
        list_remove(&u->by_pattern[i]);
}

bool matcher_store(matcher *m, unexpected *u, bool ahead_of_others)
{
    void (*add)(list *, list *) = ahead_of_others ? list_prepend : list_append;
    for (int i = 0; i < patterns_for(u->header.tag); i++) {
        match_entry *entry = find_or_add(m, source_for(i, u->source), tag_for(i, u->header.tag));
        if (!entry) {
            leave_queues(u);
            return false;
        }
        add(&entry->messages, &u->by_pattern[i]);
    }
    add(&m->unexpected, &u->in_order);
    if (u->source < MAX_RANKS)
        m->held_bytes[u->source] += u->header.bytes + BOOKKEEPING_BYTES;
    return true;
}

static void unstore(matcher *m, unexpected *u)
{
    leave_queues(u);
    list_remove(&u->in_order);
    if (u->source < MAX_RANKS)
        m->held_bytes[u->source] -= u->header.bytes + BOOKKEEPING_BYTES;
}

unexpected *matcher_find_message(const matcher *m, int source, int64_t tag)
{
    match_entry *entry = list_is_empty(&m->unexpected) ? NULL : find(m, source, tag);
    if (!entry || list_is_empty(&entry->messages))
        return NULL;
    int pattern = (source == ANY_SOURCE) | (tag == ANY_TAG) << 1;
    return CONTAINER(entry->messages.next - pattern, unexpected, by_pattern);
}

unexpected *matcher_take_message(matcher *m, int source, int64_t tag)
{
    unexpected *u = matcher_find_message(m, source, tag);
    if (u)
        unstore(m, u);
    return u;
}

void matcher_clear(matcher *m)
{
    for (unexpected *u; (u = FIRST(&m->unexpected, unexpected, in_order));) {
        unstore(m, u);
        free_unexpected(u);
    }
    sweep(m);
    free(m->table);
    m->table = NULL;
    m->capacity = 0;
}

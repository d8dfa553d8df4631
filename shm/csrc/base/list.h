/* A circular doubly linked list whose nodes lie inside the structures that it holds. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A list's head, or a node. A node that is in no list points to itself, like an empty head. */
typedef struct list {
    struct list *next, *previous;
} list;

#define CONTAINER(node, type, field) ((type *)((char *)(node) - offsetof(type, field)))
#define FIRST(head, type, field) (list_is_empty(head) ? NULL : CONTAINER((head)->next, type, field))

static inline void list_init(list *head) { head->next = head->previous = head; }
static inline bool list_is_empty(const list *head) { return head->next == head; }

static inline void list_insert_before(list *position, list *node)
{
    *node = (list){position, position->previous};
    node->previous->next = position->previous = node;
}

static inline void list_append(list *head, list *node) { list_insert_before(head, node); }
static inline void list_prepend(list *head, list *node) { list_insert_before(head->next, node); }

/* Does nothing to a node that is in no list. */
static inline void list_remove(list *node)
{
    node->previous->next = node->next;
    node->next->previous = node->previous;
    list_init(node);
}

/* A circular, doubly linked list whose entries are embedded in their items. */
#ifndef DN_LINK_LIST_H
#define DN_LINK_LIST_H

#include <stdbool.h>

#include "base/memory.h"

typedef struct dn_list {
    struct dn_list *next;
    struct dn_list *previous;
} dn_list;

/* Visits each entry. The body may remove the current one, and no other. */
#define DN_EACH(entry, list)                                                                       \
    for (dn_list * (entry) = (list)->next, *entry##_after = (entry)->next; (entry) != (list);      \
         (entry) = entry##_after, entry##_after = (entry)->next)

static inline void dn_list_init(dn_list *list) {
    list->next = list->previous = list;
}

static inline bool dn_list_is_empty(const dn_list *list) {
    return list->next == list;
}

static inline void dn_list_append(dn_list *list, dn_list *entry) {
    *entry = (dn_list){.next = list, .previous = list->previous};
    list->previous->next = entry;
    list->previous = entry;
}

/* Harmless on an entry that was initialised or removed before. */
static inline void dn_list_remove(dn_list *entry) {
    entry->previous->next = entry->next;
    entry->next->previous = entry->previous;
    dn_list_init(entry);
}

#endif /* DN_LINK_LIST_H */

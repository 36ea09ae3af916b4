/* A hash map from 64-bit keys to pointers, which must not be NULL. Starts zeroed. */
#ifndef DN_BASE_MAP_H
#define DN_BASE_MAP_H

#include <stddef.h>
#include <stdint.h>

typedef struct dn_map {
    struct dn_map_entry *entries;
    size_t capacity;
    size_t count;
} dn_map;

/* Frees the table, not the values. */
void dn_map_free(dn_map *map);
void *dn_map_get(const dn_map *map, uint64_t key);
void dn_map_put(dn_map *map, uint64_t key, void *value);
/* Returns the value that was there, or NULL. */
void *dn_map_remove(dn_map *map, uint64_t key);
/* Iterates from a cursor of 0 until it returns NULL. The map must not change meanwhile. */
void *dn_map_next(const dn_map *map, size_t *cursor);

#endif /* DN_BASE_MAP_H */

#include "base/map.h"

#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"

struct dn_map_entry {
    uint64_t key;
    void *value;
};

void dn_map_free(dn_map *map) {
    free(map->entries);
    *map = (dn_map){0};
}

/* Where the key is, or the gap where it would go. */
static size_t find(const dn_map *map, uint64_t key) {
    size_t mask = map->capacity - 1;
    size_t at = dn_mix(key) & mask;
    while (map->entries[at].value && map->entries[at].key != key)
        at = (at + 1) & mask;
    return at;
}

static void grow(dn_map *map) {
    dn_map old = *map;
    map->capacity = DN_MAX(old.capacity * 2, 16);
    map->entries = dn_alloc(map->capacity, sizeof *map->entries);
    for (size_t i = 0; i < old.capacity; i++)
        if (old.entries[i].value)
            map->entries[find(map, old.entries[i].key)] = old.entries[i];
    free(old.entries);
}

void *dn_map_get(const dn_map *map, uint64_t key) {
    return map->count ? map->entries[find(map, key)].value : NULL;
}

void dn_map_put(dn_map *map, uint64_t key, void *value) {
    DN_ASSERT(value);
    if (map->count * 2 >= map->capacity)
        grow(map);
    struct dn_map_entry *entry = &map->entries[find(map, key)];
    map->count += !entry->value;
    *entry = (struct dn_map_entry){key, value};
}

void *dn_map_remove(dn_map *map, uint64_t key) {
    if (!map->count)
        return NULL;
    size_t mask = map->capacity - 1;
    size_t gap = find(map, key);
    void *value = map->entries[gap].value;
    if (!value)
        return NULL;
    /* Pull back the entries that probed past the gap, so that no tombstone is needed. */
    for (size_t at = (gap + 1) & mask; map->entries[at].value; at = (at + 1) & mask) {
        size_t home = dn_mix(map->entries[at].key) & mask;
        if (((at - home) & mask) >= ((at - gap) & mask)) {
            map->entries[gap] = map->entries[at];
            gap = at;
        }
    }
    map->entries[gap].value = NULL;
    map->count--;
    return value;
}

void *dn_map_next(const dn_map *map, size_t *cursor) {
    while (*cursor < map->capacity) {
        void *value = map->entries[(*cursor)++].value;
        if (value)
            return value;
    }
    return NULL;
}

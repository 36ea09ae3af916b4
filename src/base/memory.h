/* Allocation of bookkeeping, which aborts when memory is out.
 *
 * Memory whose size a user or peer chooses comes from malloc, and its failure is DANAUS_ENOMEM. */
#ifndef DN_BASE_MEMORY_H
#define DN_BASE_MEMORY_H

#include <stddef.h>
#include <stdlib.h>

#define DN_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define DN_MIN(a, b) ((a) < (b) ? (a) : (b))
#define DN_MAX(a, b) ((a) > (b) ? (a) : (b))
#define DN_CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

/* Zeroed. Release all of these with free. */
void *dn_alloc(size_t count, size_t size) __attribute__((returns_nonnull));
char *dn_strdup(const char *text) __attribute__((returns_nonnull));
char *dn_format(const char *format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

/* Returns `items` with room for at least `needed` of them, growing by doubling. */
void *dn_grow(void *items, size_t *capacity, size_t needed, size_t item_size)
    __attribute__((returns_nonnull));

#endif /* DN_BASE_MEMORY_H */

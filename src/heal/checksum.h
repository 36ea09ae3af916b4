/* A checksum that runs near the speed of memory. It finds accidents, not forgeries. */
#ifndef DN_HEAL_CHECKSUM_H
#define DN_HEAL_CHECKSUM_H

#include <stddef.h>
#include <stdint.h>

/* To cover several runs of bytes, give each the result of the one before as its `seed`. */
uint64_t dn_checksum(uint64_t seed, const void *data, size_t size);

#endif /* DN_HEAL_CHECKSUM_H */

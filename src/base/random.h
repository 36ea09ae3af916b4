/* Random numbers: seeded ones that replay, and the kernel's for identifiers. */
#ifndef DN_BASE_RANDOM_H
#define DN_BASE_RANDOM_H

#include <stdint.h>
#include <sys/random.h>

#include "base/error.h"

/* SplitMix64's finaliser. */
static inline uint64_t dn_mix(uint64_t x) {
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

static inline uint64_t dn_random_next(uint64_t *state) {
    *state += UINT64_C(0x9e3779b97f4a7c15);
    return dn_mix(*state);
}

static inline uint64_t dn_random_below(uint64_t *state, uint64_t bound) {
    DN_ASSERT(bound > 0);
    return dn_random_next(state) % bound;
}

/* Never zero, and different in each child of a fork. */
static inline uint64_t dn_random_id(void) {
    uint64_t id = 0;
    while (getrandom(&id, sizeof id, 0) != sizeof id || !id)
        continue;
    return id;
}

#endif /* DN_BASE_RANDOM_H */

#include "heal/checksum.h"

#include <string.h>

#include "base/random.h"

/* Enough independent chains to keep the multiplier busy. */
enum { LANES = 8, BLOCK = LANES * sizeof(uint64_t) };

/* One-to-one in the lane and in the word, so a single difference can never cancel. The shift
 * spreads the top bit, which a product alone would leave for the next word to undo. */
static inline void absorb(uint64_t lanes[LANES], const unsigned char *block) {
    for (size_t i = 0; i < LANES; i++) {
        uint64_t word;
        memcpy(&word, block + i * sizeof word, sizeof word);
        word ^= lanes[i];
        word = (word ^ (word >> 29)) * UINT64_C(0x9e3779b97f4a7c15);
        lanes[i] = word << 31 | word >> 33;
    }
}

uint64_t dn_checksum(uint64_t seed, const void *data, size_t size) {
    uint64_t lanes[LANES] = {1, 2, 3, 4, 5, 6, 7, 8};
    const unsigned char *next = data;
    size_t left = size;
    for (; left >= BLOCK; left -= BLOCK, next += BLOCK)
        absorb(lanes, next);
    if (left) {
        unsigned char padded[BLOCK] = {0};
        memcpy(padded, next, left);
        absorb(lanes, padded);
    }
    uint64_t sum = dn_mix(seed) + size;
    for (size_t i = 0; i < LANES; i++)
        sum = dn_mix(sum ^ lanes[i]);
    return sum;
}

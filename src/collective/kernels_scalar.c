/* Vectors of one lane: for any processor, and for the tails that wider kernels leave. */
#include "collective/kernels.h"

#define NAME "scalar"
#define KERNELS dn_scalar_kernels
#define TARGET
enum { LANES = 1, UNROLL = 1 };

typedef float floats __attribute__((vector_size(4)));
typedef int32_t words __attribute__((vector_size(4)));

enum {
    HALF_SIGN = 0x8000,
    HALF_INFINITY = 0x7c00,
    HALF_NAN = 0x7e00,
    HALF_SMALLEST_NORMAL = 0x0400,
    EXTRA_FRACTION_BITS = 13,
    EXTRA_BIAS = (127 - 15) << 23,
};

static inline floats load_halves(const uint16_t *from) {
    int32_t size = *from & ~HALF_SIGN;
    floats value;
    if (size < HALF_SMALLEST_NORMAL)
        value = (floats){(float)size * 0x1p-24F};
    else
        value = (floats)(words){(size << EXTRA_FRACTION_BITS) +
                                (size >= HALF_INFINITY ? 2 : 1) * EXTRA_BIAS};
    return *from & HALF_SIGN ? -value : value;
}

static inline int32_t round_to_half(floats size) {
    int32_t raw = ((words)size)[0];
    if (size[0] < 0x1p-14F) /* Floats near one half are as far apart as subnormal halves. */
        return ((words)(size + 0.5F) - (words)(floats){0.5F})[0];
    if (size[0] < 65520.0F)
        return (raw - EXTRA_BIAS + 0xfff + ((raw >> EXTRA_FRACTION_BITS) & 1)) >>
               EXTRA_FRACTION_BITS;
    return size[0] >= 65520.0F ? HALF_INFINITY : HALF_NAN;
}

static inline void store_halves(uint16_t *to, floats values) {
    words raw = (words)values;
    *to = (uint16_t)(round_to_half((floats)(raw & INT32_MAX)) | (raw[0] < 0 ? HALF_SIGN : 0));
}

static inline words load_shorts(const int16_t *from) {
    return (words){*from};
}

static inline void store_shorts(int16_t *to, words values) {
    *to = (int16_t)values[0];
}

static inline words load_codes(const int8_t *from) {
    return (words){(int32_t)*from};
}

static inline void store_codes(int8_t *to, words values) {
    *to = (int8_t)values[0];
}

static inline words larger(words a, words b) {
    return a[0] > b[0] ? a : b;
}

#include "collective/kernels_body.h"

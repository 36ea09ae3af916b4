/* The kernels, written once so that every instruction set does the same arithmetic.
 *
 * The including file defines NAME, KERNELS, TARGET, LANES and UNROLL; the vector types `floats`
 * and `words` (int32_t); and these primitives:
 *
 *   load_halves, store_halves   fp16, rounding to nearest even
 *   load_shorts, store_shorts   16-bit integers, sign-extended
 *   load_codes, store_codes     8-bit integers, sign-extended
 *   larger                      the maximum of words */
#include <float.h>
#include <math.h>
#include <string.h>

#include "collective/kernels.h"

#define INLINE TARGET static inline __attribute__((always_inline))

/* Gives `function` a constant dtype, so that each type gets a loop of its own. */
#define SPECIALIZED(function, dtype, ...)                                                          \
    ((dtype) == DN_FLOAT32    ? function(DN_FLOAT32, __VA_ARGS__)                                  \
     : (dtype) == DN_BFLOAT16 ? function(DN_BFLOAT16, __VA_ARGS__)                                 \
                              : function(DN_FLOAT16, __VA_ARGS__))

typedef uint32_t bits __attribute__((vector_size(sizeof(floats))));

enum { STRIDE = LANES * UNROLL, INFINITE_BITS = 0x7f800000, BFLOAT16_NAN = 0x7fc0 };

/* Magnitudes order as their bits do, with NaNs above infinity. */
INLINE words magnitude(floats values) {
    return (words)values & INT32_MAX;
}

INLINE int32_t largest_lane(words values) {
    int32_t largest = values[0];
    for (int lane = 1; lane < LANES; lane++)
        largest = values[lane] > largest ? values[lane] : largest;
    return largest;
}

/* Whether the largest of the magnitudes is still finite once rounded to `dtype`. */
INLINE bool fits(dn_dtype dtype, words magnitudes) {
    int32_t limit = dtype == DN_FLOAT32    ? INFINITE_BITS
                    : dtype == DN_BFLOAT16 ? 0x7f7f8000
                                           : 0x477ff000;
    return largest_lane(magnitudes) < limit;
}

INLINE floats load(dn_dtype dtype, const void *array, size_t at) {
    if (dtype == DN_FLOAT16)
        return load_halves((const uint16_t *)array + at);
    if (dtype == DN_BFLOAT16)
        return (floats)((bits)load_shorts((const int16_t *)array + at) << 16);
    floats values;
    memcpy(&values, (const float *)array + at, sizeof values);
    return values;
}

INLINE words round_to_bfloat16(floats values) {
    bits raw = (bits)values;
    words rounded = (words)(raw + 0x7fff + ((raw >> 16) & 1)) >> 16;
    words is_nan = magnitude(values) > INFINITE_BITS;
    return (rounded & ~is_nan) | (is_nan & BFLOAT16_NAN);
}

INLINE void store(dn_dtype dtype, void *array, size_t at, floats values) {
    if (dtype == DN_FLOAT16)
        store_halves((uint16_t *)array + at, values);
    else if (dtype == DN_BFLOAT16)
        store_shorts((int16_t *)array + at, round_to_bfloat16(values));
    else
        memcpy((float *)array + at, &values, sizeof values);
}

INLINE bool sum_as(dn_dtype dtype, dn_terms terms, void *to, size_t start, size_t stop) {
    float divisor = (float)terms.divisor;
    words peak = {0};
    for (size_t at = start; at < stop; at += STRIDE) {
        floats sums[UNROLL];
        for (size_t i = 0; i < UNROLL; i++)
            sums[i] = load(dtype, terms.arrays[0], at + i * LANES) * (float)terms.scales[0];
        for (size_t term = 1; term < terms.count; term++) {
            float scale = (float)terms.scales[term];
            for (size_t i = 0; i < UNROLL; i++)
                sums[i] += load(dtype, terms.arrays[term], at + i * LANES) * scale;
        }
        if (divisor != 1)
            for (size_t i = 0; i < UNROLL; i++)
                sums[i] /= divisor;
        for (size_t i = 0; i < UNROLL; i++) {
            peak = larger(peak, magnitude(sums[i]));
            store(dtype, to, at + i * LANES, sums[i]);
        }
    }
    return fits(dtype, peak);
}

INLINE void widen_as(dn_dtype dtype, const void *from, float *to, size_t start, size_t stop) {
    for (size_t at = start; at < stop; at += LANES)
        store(DN_FLOAT32, to, at, load(dtype, from, at));
}

INLINE bool narrow_as(dn_dtype dtype, const float *from, void *to, size_t start, size_t stop) {
    words peak = {0};
    for (size_t at = start; at < stop; at += LANES) {
        floats values = load(DN_FLOAT32, from, at);
        peak = larger(peak, magnitude(values));
        store(dtype, to, at, values);
    }
    return fits(dtype, peak);
}

TARGET static bool sum(dn_dtype dtype, const dn_terms *terms, void *to, size_t start, size_t stop) {
    return SPECIALIZED(sum_as, dtype, *terms, to, start, stop);
}

TARGET static void widen(dn_dtype dtype, const void *from, float *to, size_t start, size_t stop) {
    SPECIALIZED(widen_as, dtype, from, to, start, stop);
}

TARGET static bool narrow(dn_dtype dtype, const float *from, void *to, size_t start, size_t stop) {
    return SPECIALIZED(narrow_as, dtype, from, to, start, stop);
}

TARGET static bool quantize(float *values, dn_block *block) {
    words peaks = {0};
    for (size_t at = 0; at < DN_BLOCK_LENGTH; at += LANES)
        peaks = larger(peaks, magnitude(load(DN_FLOAT32, values, at)));
    int32_t peak_bits = largest_lane(peaks);
    float peak;
    memcpy(&peak, &peak_bits, sizeof peak);
    float scale = peak / INT8_MAX;
    /* A subnormal scale is too coarse to keep the codes in range. */
    if (!isnormal(scale)) {
        *block = (dn_block){.scale = isfinite(scale) ? 0 : NAN};
        return isfinite(scale);
    }

    /* Floats of this size have no fraction, so adding it rounds to nearest even. */
    const float rounder = 0x1.8p23F;
    float inverse = 1 / scale;
    block->scale = scale;
    for (size_t at = 0; at < DN_BLOCK_LENGTH; at += LANES) {
        floats exact = load(DN_FLOAT32, values, at);
        floats codes = (exact * inverse + rounder) - rounder;
        store_codes(block->codes + at, __builtin_convertvector(codes, words));
        store(DN_FLOAT32, values, at, exact - codes * scale);
    }
    return true;
}

TARGET static void accumulate(const dn_block *block, float factor, float *values) {
    float scale = block->scale * factor;
    for (size_t at = 0; at < DN_BLOCK_LENGTH; at += LANES) {
        floats codes = __builtin_convertvector(load_codes(block->codes + at), floats);
        store(DN_FLOAT32, values, at, load(DN_FLOAT32, values, at) + codes * scale);
    }
}

const dn_kernels KERNELS = {NAME, STRIDE, sum, widen, narrow, quantize, accumulate};

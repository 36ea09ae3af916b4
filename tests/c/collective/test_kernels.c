/* Every set of kernels that this processor can run, against plain arithmetic. It uses no test
 * library, so that `make test-neon` can cross-compile it. */
#include <float.h>
#include <math.h>
#include <stdio.h>

#include "base/memory.h"
#include "base/random.h"
#include "collective/kernels.h"

enum { LENGTH = DN_BLOCK_LENGTH, MAX_TERMS = 5, SIGN = 0x8000 };

typedef union array {
    float singles[LENGTH];
    uint16_t halves[LENGTH];
} array;

static int fraction_bits(dn_dtype dtype) {
    return dtype == DN_FLOAT16 ? 10 : 7;
}

static uint16_t infinity_of(dn_dtype dtype) {
    return (uint16_t)(INT16_MAX >> fraction_bits(dtype) << fraction_bits(dtype));
}

/* By the definition of the format, but that infinity counts as the next power of two. */
static double size_of(dn_dtype dtype, unsigned code) {
    int bits = fraction_bits(dtype), bias = infinity_of(dtype) >> (bits + 1);
    int exponent = (int)(code >> bits), fraction = (int)(code & ((1U << bits) - 1));
    return ldexp(exponent ? fraction + (1 << bits) : fraction, DN_MAX(exponent, 1) - bias - bits);
}

static float value_of(dn_dtype dtype, const array *values, size_t at) {
    if (dtype == DN_FLOAT32)
        return values->singles[at];
    unsigned code = values->halves[at] & INT16_MAX;
    float size = code < infinity_of(dtype)    ? (float)size_of(dtype, code)
                 : code == infinity_of(dtype) ? INFINITY
                                              : NAN;
    return values->halves[at] & SIGN ? -size : size;
}

static bool same(float a, float b) {
    return isnan(a) ? isnan(b) : a == b && !signbit(a) == !signbit(b);
}

static bool widens_every_value(const dn_kernels *kernels, dn_dtype dtype) {
    for (size_t base = 0; base <= UINT16_MAX; base += LENGTH) {
        array codes, wide, back;
        bool finite = true;
        for (size_t i = 0; i < LENGTH; i++)
            codes.halves[i] = (uint16_t)(base + i);
        kernels->widen(dtype, &codes, wide.singles, 0, LENGTH);
        bool said_finite = kernels->narrow(dtype, wide.singles, &back, 0, LENGTH);
        for (size_t i = 0; i < LENGTH; i++) {
            float expected = value_of(dtype, &codes, i);
            finite &= isfinite(expected) != 0;
            if (!same(wide.singles[i], expected) || !same(value_of(dtype, &back, i), expected))
                return false;
        }
        if (said_finite != finite)
            return false;
    }
    return true;
}

/* Tries the point between each two neighbours, and the floats on either side of it. */
static bool rounds_to_nearest_even(const dn_kernels *kernels, dn_dtype dtype) {
    array wide = {0}, codes;
    for (unsigned code = 0; code < infinity_of(dtype); code++) {
        float middle = (float)((size_of(dtype, code) + size_of(dtype, code + 1)) / 2);
        const float tried[] = {nextafterf(middle, 0), -middle, nextafterf(middle, INFINITY)};
        const unsigned expected[] = {code, SIGN | (code + code % 2), code + 1};
        size_t lane = code % kernels->stride;
        for (size_t i = 0; i < DN_COUNT(tried); i++) {
            wide.singles[lane] = tried[i];
            bool finite = kernels->narrow(dtype, wide.singles, &codes, 0, kernels->stride);
            if (codes.halves[lane] != expected[i] ||
                finite != ((expected[i] & INT16_MAX) < infinity_of(dtype)))
                return false;
        }
    }
    return true;
}

static float random_float(uint64_t *seed, int exponent) {
    return ldexpf((float)(int32_t)dn_random_next(seed), exponent - 31);
}

/* Narrowing has been checked by now, so it can do the rounding here. */
static bool sums_in_order(const dn_kernels *kernels, dn_dtype dtype, uint64_t seed) {
    array inputs[MAX_TERMS], exact, expected;
    const void *arrays[MAX_TERMS];
    double scales[MAX_TERMS];
    dn_terms terms = {arrays, scales, 1 + seed % MAX_TERMS, seed % 2 ? 1 : 3};
    int exponent = (int)dn_random_below(&seed, 290) - 160;
    if (dtype == DN_FLOAT16)
        exponent /= 7;
    for (size_t term = 0; term < terms.count; term++) {
        array drawn;
        for (size_t i = 0; i < LENGTH; i++)
            drawn.singles[i] = random_float(&seed, exponent);
        kernels->narrow(dtype, drawn.singles, &inputs[term], 0, LENGTH);
        arrays[term] = &inputs[term];
        scales[term] = random_float(&seed, 3);
        for (size_t i = 0; i < LENGTH; i++) {
            float scaled = value_of(dtype, &inputs[term], i) * (float)scales[term];
            exact.singles[i] = term ? exact.singles[i] + scaled : scaled;
        }
    }
    for (size_t i = 0; i < LENGTH; i++)
        exact.singles[i] /= (float)terms.divisor;
    bool finite = kernels->narrow(dtype, exact.singles, &expected, 0, LENGTH);
    if (kernels->sum(dtype, &terms, &inputs[0], 0, LENGTH) != finite)
        return false;
    for (size_t i = 0; i < LENGTH; i++)
        if (!same(value_of(dtype, &inputs[0], i), value_of(dtype, &expected, i)))
            return false;
    return true;
}

static bool quantizes(const dn_kernels *kernels, uint64_t seed, int exponent) {
    float values[LENGTH], lost[LENGTH], decoded[LENGTH] = {0}, peak = 0;
    for (size_t i = 0; i < LENGTH; i++) {
        values[i] = lost[i] = random_float(&seed, exponent);
        peak = fmaxf(peak, fabsf(values[i]));
    }
    dn_block block;
    float scale = peak / INT8_MAX < FLT_MIN ? 0 : peak / INT8_MAX;
    if (!kernels->quantize(lost, &block) || block.scale != scale)
        return false;
    kernels->accumulate(&block, 1, decoded);
    for (size_t i = 0; i < LENGTH; i++) {
        float code = scale > 0 ? rintf(values[i] * (1 / scale)) : 0;
        if ((float)block.codes[i] != code || decoded[i] != code * scale ||
            lost[i] != values[i] - decoded[i])
            return false;
    }
    values[dn_random_below(&seed, LENGTH)] = exponent % 2 ? NAN : -INFINITY;
    return !kernels->quantize(values, &block) && isnan(block.scale);
}

static const char *find_fault(const dn_kernels *kernels) {
    for (dn_dtype dtype = DN_BFLOAT16; dtype <= DN_FLOAT16; dtype++) {
        if (!widens_every_value(kernels, dtype))
            return "a 16-bit value is widened wrongly";
        if (!rounds_to_nearest_even(kernels, dtype))
            return "a value is rounded wrongly";
    }
    for (dn_dtype dtype = DN_FLOAT32; dtype <= DN_FLOAT16; dtype++)
        for (uint64_t seed = 0; seed < 600; seed++)
            if (!sums_in_order(kernels, dtype, seed))
                return "a sum has the wrong bits";
    for (int exponent = -160; exponent < FLT_MAX_EXP; exponent++)
        if (!quantizes(kernels, (uint64_t)exponent, exponent))
            return "a block is quantized wrongly";
    return NULL;
}

int main(void) {
    int failures = 0;
    for (size_t i = 0; dn_usable_kernels(i); i++) {
        const char *fault = find_fault(dn_usable_kernels(i));
        printf("%s: %s\n", dn_usable_kernels(i)->name, fault ? fault : "ok");
        failures += fault != NULL;
    }
    return failures;
}

/* Sums of the types with vector kernels go to those. All else is done a batch at a time, in
 * doubles or in 64-bit integers. */
#include "collective/element.h"

#include <math.h>
#include <string.h>

#include "base/memory.h"
#include "collective/kernels.h"

enum { BATCH = 256 };

static const struct {
    const char *name;
    size_t size;
} dtypes[DN_DTYPES] = {
    [DN_FLOAT32] = {"float32", 4}, [DN_BFLOAT16] = {"bfloat16", 2}, [DN_FLOAT16] = {"float16", 2},
    [DN_FLOAT64] = {"float64", 8}, [DN_INT8] = {"int8", 1},         [DN_UINT8] = {"uint8", 1},
    [DN_INT16] = {"int16", 2},     [DN_INT32] = {"int32", 4},       [DN_INT64] = {"int64", 8},
    [DN_BOOL] = {"bool", 1},
};

size_t dn_dtype_size(dn_dtype dtype) {
    return dtypes[dtype].size;
}

const char *dn_dtype_name(dn_dtype dtype) {
    return dtypes[dtype].name;
}

const char *dn_reduction_name(dn_reduction reduction) {
    static const char *const names[DN_REDUCTIONS] = {"sum", "avg",  "product", "min",
                                                     "max", "band", "bor",     "bxor"};
    return names[reduction];
}

#define EACH(statement)                                                                            \
    for (size_t i = 0; i < length; i++)                                                            \
    statement

static const void *element_at(dn_dtype dtype, const void *array, size_t at) {
    return (const uint8_t *)array + at * dn_dtype_size(dtype);
}

static void load_reals(dn_dtype dtype, const void *from, double *to, size_t length) {
    if (dtype == DN_FLOAT64) {
        memcpy(to, from, length * sizeof *to);
        return;
    }
    float singles[BATCH];
    dn_widen(dtype, from, singles, length);
    EACH(to[i] = singles[i]);
}

static void store_reals(dn_dtype dtype, const double *from, void *to, size_t length) {
    if (dtype == DN_FLOAT64) {
        memcpy(to, from, length * sizeof *from);
        return;
    }
    float singles[BATCH] = {0};
    EACH(singles[i] = (float)from[i]);
    dn_narrow(dtype, singles, to, length);
}

static void reduce_reals(dn_dtype dtype, dn_reduction reduction, const dn_terms *terms, size_t at,
                         void *to, size_t length) {
    double result[BATCH], next[BATCH];
    load_reals(dtype, element_at(dtype, terms->arrays[0], at), result, length);
    if (dn_reduction_adds(reduction))
        EACH(result[i] *= terms->scales[0]);
    for (size_t term = 1; term < terms->count; term++) {
        load_reals(dtype, element_at(dtype, terms->arrays[term], at), next, length);
        if (reduction == DN_PRODUCT)
            EACH(result[i] *= next[i]);
        else if (reduction == DN_MINIMUM)
            EACH(result[i] = next[i] < result[i] || isnan(next[i]) ? next[i] : result[i]);
        else if (reduction == DN_MAXIMUM)
            EACH(result[i] = next[i] > result[i] || isnan(next[i]) ? next[i] : result[i]);
        else
            EACH(result[i] += next[i] * terms->scales[term]);
    }
    if (dn_reduction_adds(reduction))
        EACH(result[i] /= terms->divisor);
    store_reals(dtype, result, to, length);
}

static void load_integers(dn_dtype dtype, const void *from, int64_t *to, size_t length) {
    if (dtype == DN_INT8)
        EACH(to[i] = (int64_t)((const int8_t *)from)[i]);
    else if (dtype == DN_INT16)
        EACH(to[i] = ((const int16_t *)from)[i]);
    else if (dtype == DN_INT32)
        EACH(to[i] = ((const int32_t *)from)[i]);
    else if (dtype == DN_INT64)
        memcpy(to, from, length * sizeof *to);
    else
        EACH(to[i] = ((const uint8_t *)from)[i]);
}

static void store_integers(dn_dtype dtype, const int64_t *from, void *to, size_t length) {
    if (dtype == DN_BOOL)
        EACH(((uint8_t *)to)[i] = from[i] != 0);
    else if (dtype == DN_INT16)
        EACH(((int16_t *)to)[i] = (int16_t)from[i]);
    else if (dtype == DN_INT32)
        EACH(((int32_t *)to)[i] = (int32_t)from[i]);
    else if (dtype == DN_INT64)
        memcpy(to, from, length * sizeof *from);
    else
        EACH(((uint8_t *)to)[i] = (uint8_t)from[i]);
}

/* Sums and products wrap around. */
static void reduce_integers(dn_dtype dtype, dn_reduction reduction, const dn_terms *terms,
                            size_t at, void *to, size_t length) {
    int64_t result[BATCH], next[BATCH];
    load_integers(dtype, element_at(dtype, terms->arrays[0], at), result, length);
    for (size_t term = 1; term < terms->count; term++) {
        load_integers(dtype, element_at(dtype, terms->arrays[term], at), next, length);
        if (reduction == DN_PRODUCT)
            EACH(result[i] = (int64_t)((uint64_t)result[i] * (uint64_t)next[i]));
        else if (reduction == DN_MINIMUM)
            EACH(result[i] = DN_MIN(result[i], next[i]));
        else if (reduction == DN_MAXIMUM)
            EACH(result[i] = DN_MAX(result[i], next[i]));
        else if (reduction == DN_BIT_AND)
            EACH(result[i] &= next[i]);
        else if (reduction == DN_BIT_OR)
            EACH(result[i] |= next[i]);
        else if (reduction == DN_BIT_XOR)
            EACH(result[i] ^= next[i]);
        else
            EACH(result[i] = (int64_t)((uint64_t)result[i] + (uint64_t)next[i]));
    }
    store_integers(dtype, result, to, length);
}

bool dn_reduce(dn_dtype dtype, dn_reduction reduction, const dn_terms *terms, void *output,
               size_t length) {
    if (!length)
        return true;
    if (!terms->count) {
        memset(output, 0, length * dn_dtype_size(dtype));
        return true;
    }
    if (dn_dtype_has_kernels(dtype) && dn_reduction_adds(reduction))
        return dn_sum(dtype, terms, output, length);
    for (size_t at = 0; at < length; at += BATCH) {
        void *to = (uint8_t *)output + at * dn_dtype_size(dtype);
        (dn_dtype_is_float(dtype) ? reduce_reals : reduce_integers)(dtype, reduction, terms, at, to,
                                                                    DN_MIN(BATCH, length - at));
    }
    return !dn_reduction_adds(reduction) || dn_is_finite(dtype, output, length);
}

bool dn_is_finite(dn_dtype dtype, const void *array, size_t length) {
    if (!dn_dtype_is_float(dtype))
        return true;
    for (size_t at = 0; at < length; at += BATCH) {
        double values[BATCH];
        size_t count = DN_MIN(BATCH, length - at);
        load_reals(dtype, element_at(dtype, array, at), values, count);
        for (size_t i = 0; i < count; i++)
            if (!isfinite(values[i]))
                return false;
    }
    return true;
}

/* Element types, and reducing arrays of them. */
#ifndef DN_COLLECTIVE_ELEMENT_H
#define DN_COLLECTIVE_ELEMENT_H

#include <stdbool.h>
#include <stddef.h>

/* Those with vector kernels come first. */
typedef enum dn_dtype {
    DN_FLOAT32,
    DN_BFLOAT16,
    DN_FLOAT16,
    DN_FLOAT64,
    DN_INT8,
    DN_UINT8,
    DN_INT16,
    DN_INT32,
    DN_INT64,
    DN_BOOL,
    DN_DTYPES,
} dn_dtype;

typedef enum dn_reduction {
    DN_SUM,
    DN_AVERAGE,
    DN_PRODUCT,
    DN_MINIMUM,
    DN_MAXIMUM,
    DN_BIT_AND,
    DN_BIT_OR,
    DN_BIT_XOR,
    DN_REDUCTIONS,
} dn_reduction;

/* Arrays of one length, in the order in which they are combined. */
typedef struct dn_terms {
    const void *const *arrays;
    const double *scales;
    size_t count;
    double divisor;
} dn_terms;

size_t dn_dtype_size(dn_dtype dtype);
const char *dn_dtype_name(dn_dtype dtype);
const char *dn_reduction_name(dn_reduction reduction);

static inline bool dn_dtype_is_float(dn_dtype dtype) {
    return dtype <= DN_FLOAT64;
}

static inline bool dn_dtype_has_kernels(dn_dtype dtype) {
    return dtype <= DN_FLOAT16;
}

static inline bool dn_reduction_adds(dn_reduction reduction) {
    return reduction == DN_SUM || reduction == DN_AVERAGE;
}

/* Combines the terms into `output`, which may be one of them; no terms give zeros. Scales and the
 * divisor apply to floating-point sums, which 16-bit types make in fp32 and round once. Returns
 * false if such a sum is not finite. */
bool dn_reduce(dn_dtype dtype, dn_reduction reduction, const dn_terms *terms, void *output,
               size_t length);

bool dn_is_finite(dn_dtype dtype, const void *array, size_t length);

#endif /* DN_COLLECTIVE_ELEMENT_H */

/* Vector kernels. Every set gives the same bits, but for the payloads of NaNs. */
#ifndef DN_COLLECTIVE_KERNELS_H
#define DN_COLLECTIVE_KERNELS_H

#include <stdint.h>

#include "collective/element.h"

enum { DN_BLOCK_LENGTH = 256 };

/* Each value is `scale * code`. A block that held anything not finite has a NaN for its scale. */
typedef struct dn_block {
    float scale;
    int8_t codes[DN_BLOCK_LENGTH];
} dn_block;

/* The first three take the elements from `start` to `stop`, a multiple of `stride` of them.
 * Those that return something say whether all that they wrote is finite. */
typedef struct dn_kernels {
    const char *name;
    size_t stride;
    bool (*sum)(dn_dtype dtype, const dn_terms *terms, void *to, size_t start, size_t stop);
    void (*widen)(dn_dtype dtype, const void *from, float *to, size_t start, size_t stop);
    bool (*narrow)(dn_dtype dtype, const float *from, void *to, size_t start, size_t stop);
    /* Replaces a block's worth of `values` by what rounding them loses. */
    bool (*quantize)(float *values, dn_block *block);
    /* Adds `factor` times the block to `values`. */
    void (*accumulate)(const dn_block *block, float factor, float *values);
} dn_kernels;

extern const dn_kernels dn_scalar_kernels;
#if defined(__x86_64__)
extern const dn_kernels dn_avx2_kernels;
extern const dn_kernels dn_avx512_kernels;
#elif defined(__aarch64__)
extern const dn_kernels dn_neon_kernels;
#endif

/* The sets that this processor can run, fastest first; NULL past the last. */
const dn_kernels *dn_usable_kernels(size_t index);

/* The fastest kernels, for any length. */
bool dn_sum(dn_dtype dtype, const dn_terms *terms, void *to, size_t length);
void dn_widen(dn_dtype dtype, const void *from, float *to, size_t length);
bool dn_narrow(dn_dtype dtype, const float *from, void *to, size_t length);

#endif /* DN_COLLECTIVE_KERNELS_H */

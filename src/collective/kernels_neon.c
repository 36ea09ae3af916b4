#include "collective/kernels.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#include <string.h>

#define NAME "neon"
#define KERNELS dn_neon_kernels
#define TARGET
enum { LANES = 4, UNROLL = 4 };

typedef float32x4_t floats;
typedef int32x4_t words;

static inline floats load_halves(const uint16_t *from) {
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

static inline void store_halves(uint16_t *to, floats values) {
    vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values)));
}

static inline words load_shorts(const int16_t *from) {
    return vmovl_s16(vld1_s16(from));
}

static inline void store_shorts(int16_t *to, words values) {
    vst1_s16(to, vmovn_s32(values));
}

static inline words load_codes(const int8_t *from) {
    int8x8_t codes = vdup_n_s8(0);
    memcpy(&codes, from, LANES);
    return vmovl_s16(vget_low_s16(vmovl_s8(codes)));
}

static inline void store_codes(int8_t *to, words values) {
    int16x4_t shorts = vmovn_s32(values);
    int8x8_t codes = vmovn_s16(vcombine_s16(shorts, shorts));
    memcpy(to, &codes, LANES);
}

static inline words larger(words a, words b) {
    return vmaxq_s32(a, b);
}

#include "collective/kernels_body.h"
#endif

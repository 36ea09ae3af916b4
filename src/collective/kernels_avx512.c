#include "collective/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define NAME "avx512"
#define KERNELS dn_avx512_kernels
#define TARGET __attribute__((target("avx512f")))
enum { LANES = 16, UNROLL = 4 };

typedef float floats __attribute__((vector_size(64)));
typedef int32_t words __attribute__((vector_size(64)));

TARGET static inline floats load_halves(const void *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(from));
}

TARGET static inline void store_halves(void *to, floats values) {
    _mm256_storeu_si256(to, _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
}

TARGET static inline words load_shorts(const void *from) {
    return (words)_mm512_cvtepi16_epi32(_mm256_loadu_si256(from));
}

TARGET static inline void store_shorts(void *to, words values) {
    _mm256_storeu_si256(to, _mm512_cvtepi32_epi16((__m512i)values));
}

TARGET static inline words load_codes(const void *from) {
    return (words)_mm512_cvtepi8_epi32(_mm_loadu_si128(from));
}

TARGET static inline void store_codes(void *to, words values) {
    _mm_storeu_si128(to, _mm512_cvtepi32_epi8((__m512i)values));
}

TARGET static inline words larger(words a, words b) {
    return (words)_mm512_max_epi32((__m512i)a, (__m512i)b);
}

#include "collective/kernels_body.h"
#endif

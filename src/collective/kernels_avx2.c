#include "collective/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define NAME "avx2"
#define KERNELS dn_avx2_kernels
#define TARGET __attribute__((target("avx2,f16c")))
enum { LANES = 8, UNROLL = 4 };

typedef float floats __attribute__((vector_size(32)));
typedef int32_t words __attribute__((vector_size(32)));

TARGET static inline __m128i to_shorts(words values) {
    return _mm_packs_epi32(_mm256_castsi256_si128((__m256i)values),
                           _mm256_extracti128_si256((__m256i)values, 1));
}

TARGET static inline floats load_halves(const void *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128(from));
}

TARGET static inline void store_halves(void *to, floats values) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

TARGET static inline words load_shorts(const void *from) {
    return (words)_mm256_cvtepi16_epi32(_mm_loadu_si128(from));
}

TARGET static inline void store_shorts(void *to, words values) {
    _mm_storeu_si128(to, to_shorts(values));
}

TARGET static inline words load_codes(const void *from) {
    return (words)_mm256_cvtepi8_epi32(_mm_loadu_si64(from));
}

TARGET static inline void store_codes(void *to, words values) {
    __m128i shorts = to_shorts(values);
    _mm_storeu_si64(to, _mm_packs_epi16(shorts, shorts));
}

TARGET static inline words larger(words a, words b) {
    return (words)_mm256_max_epi32((__m256i)a, (__m256i)b);
}

#include "collective/kernels_body.h"
#endif

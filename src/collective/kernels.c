#include "collective/kernels.h"

#include <pthread.h>

#include "base/memory.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

static const dn_kernels *usable[3];

static void probe(void) {
    size_t count = 0;
#if defined(__x86_64__)
    unsigned eax, ebx, ecx, edx;
    bool converts_halves = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
    if (__builtin_cpu_supports("avx512f"))
        usable[count++] = &dn_avx512_kernels;
    if (__builtin_cpu_supports("avx2") && converts_halves)
        usable[count++] = &dn_avx2_kernels;
#elif defined(__aarch64__)
    usable[count++] = &dn_neon_kernels;
#endif
    usable[count] = &dn_scalar_kernels;
}

const dn_kernels *dn_usable_kernels(size_t index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, probe);
    return index < DN_COUNT(usable) ? usable[index] : NULL;
}

static size_t whole_strides(const dn_kernels *kernels, size_t length) {
    return length & ~(kernels->stride - 1);
}

bool dn_sum(dn_dtype dtype, const dn_terms *terms, void *to, size_t length) {
    const dn_kernels *fastest = dn_usable_kernels(0);
    size_t tail = whole_strides(fastest, length);
    bool finite = fastest->sum(dtype, terms, to, 0, tail);
    return dn_scalar_kernels.sum(dtype, terms, to, tail, length) && finite;
}

void dn_widen(dn_dtype dtype, const void *from, float *to, size_t length) {
    const dn_kernels *fastest = dn_usable_kernels(0);
    size_t tail = whole_strides(fastest, length);
    fastest->widen(dtype, from, to, 0, tail);
    dn_scalar_kernels.widen(dtype, from, to, tail, length);
}

bool dn_narrow(dn_dtype dtype, const float *from, void *to, size_t length) {
    const dn_kernels *fastest = dn_usable_kernels(0);
    size_t tail = whole_strides(fastest, length);
    bool finite = fastest->narrow(dtype, from, to, 0, tail);
    return dn_scalar_kernels.narrow(dtype, from, to, tail, length) && finite;
}

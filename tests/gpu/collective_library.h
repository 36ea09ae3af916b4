/* NCCL's real header, or RCCL's. */
#ifndef TESTS_GPU_COLLECTIVE_LIBRARY_H
#define TESTS_GPU_COLLECTIVE_LIBRARY_H

#ifdef __HIP_PLATFORM_AMD__
#include <rccl/rccl.h>
typedef hipStream_t library_stream;
#else
#include <nccl.h>
typedef cudaStream_t library_stream;
#endif

#endif /* TESTS_GPU_COLLECTIVE_LIBRARY_H */

/* One vendor's real header, and its types under common names. */
#ifndef TESTS_GPU_VENDOR_H
#define TESTS_GPU_VENDOR_H

#ifdef __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#define PICK(cuda, hip) hip
#else
#include <cuda.h>
#define PICK(cuda, hip) cuda
#endif

typedef PICK(CUresult, hipError_t) their_result;
typedef PICK(CUdevice, hipDevice_t) their_device;
typedef PICK(CUdeviceptr, hipDeviceptr_t) their_address;
typedef PICK(CUstream, hipStream_t) their_stream;
typedef PICK(CUevent, hipEvent_t) their_event;
typedef PICK(CUuuid, hipUUID) their_uuid;
typedef PICK(CUipcMemHandle, hipIpcMemHandle_t) their_ipc_handle;
typedef PICK(CUpointer_attribute, hipPointer_attribute) their_pointer_attribute;
typedef PICK(CUmemGenericAllocationHandle, hipMemGenericAllocationHandle_t) their_allocation;
typedef PICK(CUmemAllocationProp, hipMemAllocationProp) their_properties;
typedef PICK(CUmemAccessDesc, hipMemAccessDesc) their_access;
typedef PICK(CUmemAllocationHandleType, hipMemAllocationHandleType) their_handle_type;
typedef PICK(CUmemAllocationGranularity_flags, hipMemAllocationGranularity_flags) their_granularity;

#endif /* TESTS_GPU_VENDOR_H */

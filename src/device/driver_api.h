/* What Danaus declares of the CUDA driver, HIP and HSA, so that building needs no toolkit.
 *
 * The two vendors' calls mostly differ in name alone, so one list has both. Each call, constant and
 * layout here is checked against their headers by tests/gpu/headers/driver.c. */
#ifndef DN_DEVICE_DRIVER_API_H
#define DN_DEVICE_DRIVER_API_H

#include "device/device.h"

typedef int dn_api_result;
typedef int dn_api_device;
typedef int dn_api_attribute;
typedef int dn_api_pointer_attribute;
typedef int dn_api_handle_type;
typedef int dn_api_granularity;
typedef int dn_api_range_type;
typedef int dn_api_copy_kind;
typedef int dn_api_hsa_result;
typedef int dn_api_hsa_attribute;
/* An integer to CUDA and a pointer to HIP, which every 64-bit ABI passes alike. */
typedef void *dn_api_address;
typedef uint64_t dn_api_allocation;
typedef struct dn_api_context_tag *dn_api_context;
typedef dn_device_stream *dn_api_stream;
typedef dn_device_event *dn_api_event;

typedef struct dn_api_uuid {
    char bytes[16];
} dn_api_uuid;

typedef struct dn_api_ipc_handle {
    char reserved[64];
} dn_api_ipc_handle;

typedef struct dn_api_location {
    int type;
    int id;
} dn_api_location;

typedef struct dn_api_properties {
    int type;
    int handle_types;
    dn_api_location location;
    void *win32;
    unsigned char compression;
    unsigned char rdma_capable;
    unsigned short usage;
    unsigned char reserved[4];
} dn_api_properties;

typedef struct dn_api_access {
    dn_api_location location;
    int flags;
} dn_api_access;

/* clang-format off */

/* Our name, the value, CUDA's name, HIP's name. */
#define DN_DRIVER_CONSTANTS(X) \
    X(DN_API_NO_MEMORY, 2, CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory) \
    X(DN_API_NO_DEVICE, 100, CUDA_ERROR_NO_DEVICE, hipErrorNoDevice) \
    X(DN_API_NOT_READY, 600, CUDA_ERROR_NOT_READY, hipErrorNotReady) \
    X(DN_API_NOT_SUPPORTED, 801, CUDA_ERROR_NOT_SUPPORTED, hipErrorNotSupported) \
    X(DN_API_MEMORY_TYPE, 2, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE) \
    X(DN_API_ORDINAL, 9, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL) \
    X(DN_API_PORTABLE, 1, CU_MEMHOSTALLOC_PORTABLE, hipHostMallocPortable) \
    X(DN_API_NON_BLOCKING, 1, CU_STREAM_NON_BLOCKING, hipStreamNonBlocking) \
    X(DN_API_NO_TIMING, 2, CU_EVENT_DISABLE_TIMING, hipEventDisableTiming) \
    X(DN_API_PINNED, 1, CU_MEM_ALLOCATION_TYPE_PINNED, hipMemAllocationTypePinned) \
    X(DN_API_ON_DEVICE, 1, CU_MEM_LOCATION_TYPE_DEVICE, hipMemLocationTypeDevice) \
    X(DN_API_DESCRIPTOR, 1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, hipMemHandleTypePosixFileDescriptor) \
    X(DN_API_READ_WRITE, 3, CU_MEM_ACCESS_FLAGS_PROT_READWRITE, hipMemAccessFlagsProtReadWrite) \
    X(DN_API_MINIMUM, 0, CU_MEM_ALLOC_GRANULARITY_MINIMUM, hipMemAllocationGranularityMinimum)

/* Our name, the value, the vendor's name. */
#define DN_CUDA_CONSTANTS(X) \
    X(DN_CUDA_LAZY_PEERS, 1, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) \
    X(DN_CUDA_HOST, 1, CU_MEMORYTYPE_HOST) \
    X(DN_CUDA_DEVICE, 2, CU_MEMORYTYPE_DEVICE) \
    X(DN_CUDA_HAS_RDMA, 110, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED) \
    X(DN_CUDA_HAS_DMABUF, 124, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) \
    X(DN_CUDA_DMABUF, 1, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
#define DN_HIP_CONSTANTS(X) \
    X(DN_HIP_ANY_DIRECTION, 4, hipMemcpyDefault)
#define DN_HIP_5_CONSTANTS(X) \
    X(DN_HIP_5_LAZY_PEERS, 0, hipIpcMemLazyEnablePeerAccess) \
    X(DN_HIP_5_HOST, 0, hipMemoryTypeHost) \
    X(DN_HIP_5_DEVICE, 1, hipMemoryTypeDevice)
#define DN_HIP_6_CONSTANTS(X) \
    X(DN_HIP_6_LAZY_PEERS, 1, hipIpcMemLazyEnablePeerAccess) \
    X(DN_HIP_6_HOST, 1, hipMemoryTypeHost) \
    X(DN_HIP_6_DEVICE, 2, hipMemoryTypeDevice)
#define DN_HSA_CONSTANTS(X) \
    X(DN_HSA_MAJOR, 0, HSA_SYSTEM_INFO_VERSION_MAJOR)

/* Whether it must be there, our name, CUDA's symbol, HIP's symbol, the parameters. */
#define DN_DRIVER_CALLS(X) \
    X(DN_REQUIRED, init, cuInit, hipInit, (unsigned)) \
    X(DN_REQUIRED, version, cuDriverGetVersion, hipRuntimeGetVersion, (int *)) \
    X(DN_REQUIRED, explain, cuGetErrorString, hipDrvGetErrorString, (dn_api_result, const char **)) \
    X(DN_REQUIRED, count, cuDeviceGetCount, hipGetDeviceCount, (int *)) \
    X(DN_REQUIRED, device, cuDeviceGet, hipDeviceGet, (dn_api_device *, int)) \
    X(DN_REQUIRED, name, cuDeviceGetName, hipDeviceGetName, (char *, int, dn_api_device)) \
    X(DN_REQUIRED, pci, cuDeviceGetPCIBusId, hipDeviceGetPCIBusId, (char *, int, dn_api_device)) \
    X(DN_REQUIRED, uuid, cuDeviceGetUuid_v2, hipDeviceGetUuid, (dn_api_uuid *, dn_api_device)) \
    X(DN_REQUIRED, memory, cuDeviceTotalMem_v2, hipDeviceTotalMem, (size_t *, dn_api_device)) \
    X(DN_REQUIRED, inspect, cuPointerGetAttribute, hipPointerGetAttribute, (void *, dn_api_pointer_attribute, dn_api_address)) \
    X(DN_REQUIRED, range, cuMemGetAddressRange_v2, hipMemGetAddressRange, (dn_api_address *, size_t *, dn_api_address)) \
    X(DN_REQUIRED, allocate, cuMemAlloc_v2, hipMalloc, (dn_api_address *, size_t)) \
    X(DN_REQUIRED, free, cuMemFree_v2, hipFree, (dn_api_address)) \
    X(DN_REQUIRED, allocate_pinned, cuMemHostAlloc, hipHostMalloc, (void **, size_t, unsigned)) \
    X(DN_REQUIRED, free_pinned, cuMemFreeHost, hipHostFree, (void *)) \
    X(DN_REQUIRED, fill, cuMemsetD8Async, hipMemsetD8Async, (dn_api_address, unsigned char, size_t, dn_api_stream)) \
    X(DN_REQUIRED, stream_create, cuStreamCreate, hipStreamCreateWithFlags, (dn_api_stream *, unsigned)) \
    X(DN_REQUIRED, stream_destroy, cuStreamDestroy_v2, hipStreamDestroy, (dn_api_stream)) \
    X(DN_REQUIRED, stream_synchronize, cuStreamSynchronize, hipStreamSynchronize, (dn_api_stream)) \
    X(DN_REQUIRED, stream_wait, cuStreamWaitEvent, hipStreamWaitEvent, (dn_api_stream, dn_api_event, unsigned)) \
    X(DN_REQUIRED, event_create, cuEventCreate, hipEventCreateWithFlags, (dn_api_event *, unsigned)) \
    X(DN_REQUIRED, event_destroy, cuEventDestroy_v2, hipEventDestroy, (dn_api_event)) \
    X(DN_REQUIRED, event_record, cuEventRecord, hipEventRecord, (dn_api_event, dn_api_stream)) \
    X(DN_REQUIRED, event_query, cuEventQuery, hipEventQuery, (dn_api_event)) \
    X(DN_REQUIRED, event_synchronize, cuEventSynchronize, hipEventSynchronize, (dn_api_event)) \
    X(DN_REQUIRED, ipc_export, cuIpcGetMemHandle, hipIpcGetMemHandle, (dn_api_ipc_handle *, dn_api_address)) \
    X(DN_REQUIRED, ipc_open, cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle, (dn_api_address *, dn_api_ipc_handle, unsigned)) \
    X(DN_REQUIRED, ipc_close, cuIpcCloseMemHandle, hipIpcCloseMemHandle, (dn_api_address)) \
    X(DN_REQUIRED, granularity, cuMemGetAllocationGranularity, hipMemGetAllocationGranularity, (size_t *, const dn_api_properties *, dn_api_granularity)) \
    X(DN_REQUIRED, create, cuMemCreate, hipMemCreate, (dn_api_allocation *, size_t, const dn_api_properties *, unsigned long long)) \
    X(DN_REQUIRED, release, cuMemRelease, hipMemRelease, (dn_api_allocation)) \
    X(DN_REQUIRED, reserve, cuMemAddressReserve, hipMemAddressReserve, (dn_api_address *, size_t, size_t, dn_api_address, unsigned long long)) \
    X(DN_REQUIRED, unreserve, cuMemAddressFree, hipMemAddressFree, (dn_api_address, size_t)) \
    X(DN_REQUIRED, map, cuMemMap, hipMemMap, (dn_api_address, size_t, size_t, dn_api_allocation, unsigned long long)) \
    X(DN_REQUIRED, unmap, cuMemUnmap, hipMemUnmap, (dn_api_address, size_t)) \
    X(DN_REQUIRED, permit, cuMemSetAccess, hipMemSetAccess, (dn_api_address, size_t, const dn_api_access *, size_t)) \
    X(DN_REQUIRED, export_handle, cuMemExportToShareableHandle, hipMemExportToShareableHandle, (void *, dn_api_allocation, dn_api_handle_type, unsigned long long)) \
    X(DN_REQUIRED, import_handle, cuMemImportFromShareableHandle, hipMemImportFromShareableHandle, (dn_api_allocation *, void *, dn_api_handle_type))

/* The same, for what only one vendor has. */
#define DN_CUDA_CALLS(X) \
    X(DN_REQUIRED, attribute, cuDeviceGetAttribute, (int *, dn_api_attribute, dn_api_device)) \
    X(DN_REQUIRED, retain, cuDevicePrimaryCtxRetain, (dn_api_context *, dn_api_device)) \
    X(DN_REQUIRED, get_context, cuCtxGetCurrent, (dn_api_context *)) \
    X(DN_REQUIRED, set_context, cuCtxSetCurrent, (dn_api_context)) \
    X(DN_REQUIRED, copy, cuMemcpyAsync, (dn_api_address, dn_api_address, size_t, dn_api_stream)) \
    X(DN_OPTIONAL, export_range, cuMemGetHandleForAddressRange, (void *, dn_api_address, size_t, dn_api_range_type, unsigned long long))
#define DN_HIP_CALLS(X) \
    X(DN_REQUIRED, get_device, hipGetDevice, (int *)) \
    X(DN_REQUIRED, set_device, hipSetDevice, (int)) \
    X(DN_REQUIRED, take_error, hipGetLastError, (void)) \
    X(DN_REQUIRED, copy, hipMemcpyAsync, (void *, const void *, size_t, dn_api_copy_kind, dn_api_stream))
#define DN_HSA_CALLS(X) \
    X(DN_REQUIRED, inform, hsa_system_get_info, (dn_api_hsa_attribute, void *)) \
    X(DN_OPTIONAL, export_dmabuf, hsa_amd_portable_export_dmabuf, (const void *, size_t, int *, uint64_t *))

/* NOLINTBEGIN(bugprone-macro-parentheses): these declare names and lists of parameters. */
#define DN_API_CONSTANT(name, value, ...) name = (value),
#define DN_API_SHARED_FIELD(need, name, cuda, hip, parameters) dn_api_result (*name) parameters;
#define DN_API_FIELD(need, name, symbol, parameters) dn_api_result (*name) parameters;
/* NOLINTEND(bugprone-macro-parentheses) */

enum {
    DN_DRIVER_CONSTANTS(DN_API_CONSTANT)
    DN_CUDA_CONSTANTS(DN_API_CONSTANT)
    DN_HIP_CONSTANTS(DN_API_CONSTANT)
    DN_HIP_5_CONSTANTS(DN_API_CONSTANT)
    DN_HIP_6_CONSTANTS(DN_API_CONSTANT)
    DN_HSA_CONSTANTS(DN_API_CONSTANT)
};

typedef struct dn_driver_api { DN_DRIVER_CALLS(DN_API_SHARED_FIELD) } dn_driver_api;
typedef struct dn_cuda_api { DN_CUDA_CALLS(DN_API_FIELD) } dn_cuda_api;
typedef struct dn_hip_api { DN_HIP_CALLS(DN_API_FIELD) } dn_hip_api;
typedef struct dn_hsa_api { DN_HSA_CALLS(DN_API_FIELD) } dn_hsa_api;

/* clang-format on */

#endif /* DN_DEVICE_DRIVER_API_H */

/* device/driver_api.h against one version of one vendor's header.
 *
 * Each of our types is first shown to be passed and laid out as the vendor's is. Then it is made a
 * name for the vendor's, and every prototype must be the very same. */
#include "../vendor.h"
#include "check.h"
#include "device/driver_api.h"

#define SHARED_CONSTANT(name, value, cuda, hip) SAME_VALUE(name, PICK(cuda, hip))
#define OWN_CONSTANT(name, value, theirs) SAME_VALUE(name, theirs)
#define SHARED_CALL(need, name, cuda, hip, parameters)                                             \
    SAME_PROTOTYPE(PICK(cuda, hip), their_result, parameters)
#define OWN_CALL(need, name, symbol, parameters) SAME_PROTOTYPE(symbol, their_result, parameters)

SAME_VALUE(0, PICK(CUDA_SUCCESS, hipSuccess))
DN_DRIVER_CONSTANTS(SHARED_CONSTANT)

SAME_WORD(dn_api_result, their_result)
SAME_WORD(dn_api_device, their_device)
SAME_WORD(dn_api_address, their_address)
SAME_WORD(dn_api_stream, their_stream)
SAME_WORD(dn_api_event, their_event)
SAME_WORD(dn_api_pointer_attribute, their_pointer_attribute)
SAME_WORD(dn_api_allocation, their_allocation)
SAME_WORD(dn_api_handle_type, their_handle_type)
SAME_WORD(dn_api_granularity, their_granularity)
SAME_WORD(unsigned, PICK(CUmemorytype, hipMemoryType))

SAME_SIZE(dn_api_uuid, their_uuid)
SAME_FIELD(dn_api_uuid, bytes, their_uuid, bytes)
SAME_SIZE(dn_api_ipc_handle, their_ipc_handle)
SAME_FIELD(dn_api_ipc_handle, reserved, their_ipc_handle, reserved)

SAME_SIZE(dn_api_properties, their_properties)
SAME_FIELD(dn_api_properties, type, their_properties, type)
SAME_FIELD(dn_api_properties, handle_types, their_properties,
           PICK(requestedHandleTypes, requestedHandleType))
SAME_FIELD(dn_api_properties, location.type, their_properties, location.type)
SAME_FIELD(dn_api_properties, location.id, their_properties, location.id)
SAME_FIELD(dn_api_properties, win32, their_properties, win32HandleMetaData)
SAME_FIELD(dn_api_properties, compression, their_properties, allocFlags.compressionType)
SAME_FIELD(dn_api_properties, rdma_capable, their_properties, allocFlags.gpuDirectRDMACapable)
SAME_FIELD(dn_api_properties, usage, their_properties, allocFlags.usage)

SAME_SIZE(dn_api_access, their_access)
SAME_FIELD(dn_api_access, location, their_access, location)
SAME_FIELD(dn_api_access, flags, their_access, flags)

#define dn_api_result their_result
#define dn_api_device their_device
#define dn_api_address their_address
#define dn_api_stream their_stream
#define dn_api_event their_event
#define dn_api_pointer_attribute their_pointer_attribute
#define dn_api_allocation their_allocation
#define dn_api_handle_type their_handle_type
#define dn_api_granularity their_granularity
#define dn_api_uuid their_uuid
#define dn_api_ipc_handle their_ipc_handle
#define dn_api_properties their_properties
#define dn_api_access their_access
DN_DRIVER_CALLS(SHARED_CALL)

#ifndef __HIP_PLATFORM_AMD__

/* The header turns an old symbol's name into the new one's, which dlsym would not. */
#define TEXT(name) #name
#define EXPANDED(name) TEXT(name)
#define SHARED_SYMBOL(need, name, cuda, hip, parameters)                                           \
    static_assert(sizeof #cuda == sizeof EXPANDED(cuda), #cuda " is an old symbol");
#define OWN_SYMBOL(need, name, symbol, parameters)                                                 \
    static_assert(sizeof #symbol == sizeof EXPANDED(symbol), #symbol " is an old symbol");
DN_DRIVER_CALLS(SHARED_SYMBOL)
DN_CUDA_CALLS(OWN_SYMBOL)

DN_CUDA_CONSTANTS(OWN_CONSTANT)
SAME_WORD(dn_api_attribute, CUdevice_attribute)
SAME_WORD(dn_api_context, CUcontext)
SAME_WORD(dn_api_range_type, CUmemRangeHandleType)
#define dn_api_attribute CUdevice_attribute
#define dn_api_context CUcontext
#define dn_api_range_type CUmemRangeHandleType
DN_CUDA_CALLS(OWN_CALL)

#else

DN_HIP_CONSTANTS(OWN_CONSTANT)
SAME_WORD(dn_api_copy_kind, hipMemcpyKind)
#define dn_api_copy_kind hipMemcpyKind
DN_HIP_CALLS(OWN_CALL)
SAME_VALUE(HIP_VERSION / 100000, HIP_VERSION_MAJOR * 100 + HIP_VERSION_MINOR)

static_assert(HIP_VERSION_MAJOR >= LEAST_MAJOR, "the header is older than its folder says");

#if HIP_VERSION_MAJOR < 6
DN_HIP_5_CONSTANTS(OWN_CONSTANT)
#else
DN_HIP_6_CONSTANTS(OWN_CONSTANT)
#endif

#include <hsa/hsa_ext_amd.h>

#define RUNTIME_CALL(need, name, symbol, parameters)                                               \
    SAME_PROTOTYPE(symbol, hsa_status_t, parameters)
SAME_VALUE(0, HSA_STATUS_SUCCESS)
DN_HSA_CONSTANTS(OWN_CONSTANT)
SAME_WORD(dn_api_hsa_result, hsa_status_t)
SAME_WORD(dn_api_hsa_attribute, hsa_system_info_t)
#define dn_api_hsa_attribute hsa_system_info_t
DN_HSA_CALLS(RUNTIME_CALL)

#endif

/* A stand-in for the CUDA driver or for HIP, whichever header it is compiled against. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "../vendor.h"
#include "machine.h"

#define OK PICK(CUDA_SUCCESS, hipSuccess)
#define INVALID PICK(CUDA_ERROR_INVALID_VALUE, hipErrorInvalidValue)
#define NO_MEMORY PICK(CUDA_ERROR_OUT_OF_MEMORY, hipErrorOutOfMemory)
#define NO_DEVICE PICK(CUDA_ERROR_NO_DEVICE, hipErrorNoDevice)
#define NOT_READY PICK(CUDA_ERROR_NOT_READY, hipErrorNotReady)
#define NOT_STARTED PICK(CUDA_ERROR_NOT_INITIALIZED, hipErrorNotInitialized)
#define NO_CONTEXT PICK(CUDA_ERROR_INVALID_CONTEXT, hipErrorInvalidContext)
#define DESCRIPTOR                                                                                 \
    PICK(CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, hipMemHandleTypePosixFileDescriptor)

#define REQUIRE(condition, error)                                                                  \
    if (!(condition))                                                                              \
    return fail(error)
#define NEEDS_DRIVER() REQUIRE(is_started(), NOT_STARTED)
#define NEEDS_DEVICE()                                                                             \
    NEEDS_DRIVER();                                                                                \
    REQUIRE(machine_current() >= 0, NO_CONTEXT)

/* HIP keeps it until it is taken. */
static _Thread_local their_result pending;

static their_result fail(their_result error) {
    return pending = error;
}

static void *pointer(their_address address) {
    return (void *)address;
}

#ifdef __HIP_PLATFORM_AMD__

static void start(void) {
    const char *inner = getenv("HIP_VISIBLE_DEVICES");
    if (!inner || !*inner)
        inner = getenv("CUDA_VISIBLE_DEVICES");
    machine_start(getenv("ROCR_VISIBLE_DEVICES"), inner && *inner ? inner : NULL);
}

/* Any call starts HIP, and a thread begins on the first device. */
static bool is_started(void) {
    start();
    if (machine_current() < 0 && machine_count())
        machine_select(0);
    return machine_is_running();
}

#else

static void start(void) {
    machine_start(NULL, getenv("CUDA_VISIBLE_DEVICES"));
}

static bool is_started(void) {
    return machine_is_running() && machine_count();
}

#endif

their_result PICK(cuInit, hipInit)(unsigned flags) {
    start();
    REQUIRE(!flags, INVALID);
    REQUIRE(machine_is_running(), NOT_STARTED);
    while (getenv("STANDIN_HANGS"))
        pause();
    return machine_count() ? OK : fail(NO_DEVICE);
}

their_result PICK(cuDriverGetVersion, hipRuntimeGetVersion)(int *version) {
    *version = PICK(CUDA_VERSION, HIP_VERSION);
    return OK;
}

their_result PICK(cuGetErrorString, hipDrvGetErrorString)(their_result error, const char **text) {
    *text = error == NO_MEMORY ? "out of memory" : "refused by the stand-in";
    return OK;
}

their_result PICK(cuDeviceGetCount, hipGetDeviceCount)(int *count) {
    NEEDS_DRIVER();
    return (*count = machine_count()) ? OK : fail(NO_DEVICE);
}

their_result PICK(cuDeviceGet, hipDeviceGet)(their_device *device, int ordinal) {
    NEEDS_DRIVER();
    REQUIRE(ordinal >= 0 && ordinal < machine_count(), INVALID);
    *device = ordinal;
    return OK;
}

their_result PICK(cuDeviceGetName, hipDeviceGetName)(char *name, int size, their_device device) {
    snprintf(name, (size_t)size, "Stand-in %d", machine_physical(device));
    return OK;
}

their_result PICK(cuDeviceGetPCIBusId, hipDeviceGetPCIBusId)(char *id, int size, int device) {
    snprintf(id, (size_t)size, "0000:%dB:00.0", machine_physical(device));
    return OK;
}

their_result PICK(cuDeviceGetUuid_v2, hipDeviceGetUuid)(their_uuid *uuid, their_device device) {
    memset(uuid->bytes, 'a' + machine_physical(device), sizeof uuid->bytes);
    return OK;
}

their_result PICK(cuDeviceTotalMem_v2, hipDeviceTotalMem)(size_t *bytes, their_device device) {
    REQUIRE(device < machine_count(), INVALID);
    *bytes = MACHINE_MEMORY;
    return OK;
}

their_result PICK(cuPointerGetAttribute, hipPointerGetAttribute)(void *value,
                                                                 their_pointer_attribute attribute,
                                                                 their_address address) {
    NEEDS_DRIVER();
    const block *memory = block_at(pointer(address));
    REQUIRE(memory, INVALID);
    if (attribute ==
        PICK(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL))
        *(int *)value = memory->device;
    else if (attribute != PICK(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_MEMORY_TYPE))
        return fail(INVALID);
    else if (memory->kind == BLOCK_PINNED)
        *(unsigned *)value = PICK(CU_MEMORYTYPE_HOST, hipMemoryTypeHost);
    else
        *(unsigned *)value = PICK(CU_MEMORYTYPE_DEVICE, hipMemoryTypeDevice);
    return OK;
}

their_result PICK(cuMemGetAddressRange_v2, hipMemGetAddressRange)(their_address *base, size_t *size,
                                                                  their_address address) {
    NEEDS_DEVICE();
    const block *memory = block_at(pointer(address));
    REQUIRE(memory, INVALID);
    *base = (their_address)memory->address;
    *size = memory->size;
    return OK;
}

static their_result allocate(void *address, block_kind kind, size_t size, int fd) {
    NEEDS_DEVICE();
    const block *memory = block_new(kind, size, fd);
    REQUIRE(memory, NO_MEMORY);
    memcpy(address, (const void *)&memory->address, sizeof memory->address);
    return OK;
}

static their_result release(void *address, block_kind kind) {
    NEEDS_DEVICE();
    block *memory = block_at(address);
    REQUIRE(memory && memory->address == address && memory->kind == kind, INVALID);
    block_free(memory);
    return OK;
}

their_result PICK(cuMemAlloc_v2, hipMalloc)(their_address *address, size_t size) {
    return allocate((void *)address, BLOCK_DEVICE, size, -1);
}

their_result PICK(cuMemFree_v2, hipFree)(their_address address) {
    return release(pointer(address), BLOCK_DEVICE);
}

their_result PICK(cuMemHostAlloc, hipHostMalloc)(void **address, size_t size, unsigned flags) {
    REQUIRE(flags == PICK(CU_MEMHOSTALLOC_PORTABLE, hipHostMallocPortable), INVALID);
    return allocate((void *)address, BLOCK_PINNED, size, -1);
}

their_result PICK(cuMemFreeHost, hipHostFree)(void *address) {
    return release(address, BLOCK_PINNED);
}

typedef struct transfer {
    void *to;
    const void *from; /* or NULL, to fill */
    unsigned char value;
    size_t size;
} transfer;

static void run_transfer(void *context) {
    transfer *job = context;
    void *to = machine_reach(job->to, job->size);
    if (job->from)
        memmove(to, machine_reach(job->from, job->size), job->size);
    else
        memset(to, job->value, job->size);
    free(job);
}

static their_result queue_transfer(transfer job, their_stream handle) {
    NEEDS_DEVICE();
    REQUIRE(stream_of(handle), INVALID);
    stream_run(stream_of(handle), run_transfer, memcpy(malloc(sizeof job), &job, sizeof job));
    return OK;
}

their_result PICK(cuMemsetD8Async, hipMemsetD8Async)(their_address to, unsigned char value,
                                                     size_t size, their_stream handle) {
    return queue_transfer((transfer){pointer(to), NULL, value, size}, handle);
}

their_result PICK(cuStreamCreate, hipStreamCreateWithFlags)(their_stream *handle, unsigned flags) {
    NEEDS_DEVICE();
    REQUIRE(flags == PICK(CU_STREAM_NON_BLOCKING, hipStreamNonBlocking), INVALID);
    *handle = (their_stream)stream_new();
    return OK;
}

static their_result on_stream(their_stream handle, void (*act)(stream *queue)) {
    NEEDS_DEVICE();
    REQUIRE(stream_of(handle), INVALID);
    act(stream_of(handle));
    return OK;
}

their_result PICK(cuStreamDestroy_v2, hipStreamDestroy)(their_stream handle) {
    return on_stream(handle, stream_free);
}

their_result PICK(cuStreamSynchronize, hipStreamSynchronize)(their_stream handle) {
    return on_stream(handle, stream_finish);
}

their_result PICK(cuStreamWaitEvent, hipStreamWaitEvent)(their_stream handle, their_event mark,
                                                         unsigned flags) {
    NEEDS_DEVICE();
    REQUIRE(stream_of(handle) && !flags, INVALID);
    stream_follow(stream_of(handle), (event *)mark);
    return OK;
}

their_result PICK(cuEventCreate, hipEventCreateWithFlags)(their_event *mark, unsigned flags) {
    NEEDS_DEVICE();
    REQUIRE(flags == PICK(CU_EVENT_DISABLE_TIMING, hipEventDisableTiming), INVALID);
    *mark = (their_event)event_new();
    return OK;
}

their_result PICK(cuEventDestroy_v2, hipEventDestroy)(their_event mark) {
    event_free((event *)mark);
    return OK;
}

their_result PICK(cuEventRecord, hipEventRecord)(their_event mark, their_stream handle) {
    NEEDS_DEVICE();
    REQUIRE(stream_of(handle), INVALID);
    event_record((event *)mark, stream_of(handle));
    return OK;
}

their_result PICK(cuEventQuery, hipEventQuery)(their_event mark) {
    return event_is_reached((event *)mark) ? OK : fail(NOT_READY);
}

their_result PICK(cuEventSynchronize, hipEventSynchronize)(their_event mark) {
    event_await((event *)mark);
    return OK;
}

their_result PICK(cuIpcGetMemHandle, hipIpcGetMemHandle)(their_ipc_handle *handle,
                                                         their_address address) {
    NEEDS_DEVICE();
    const block *memory = block_at(pointer(address));
    REQUIRE(memory && memory->kind == BLOCK_DEVICE && memory->address == pointer(address), INVALID);
    snprintf(handle->reserved, sizeof handle->reserved, "/proc/%d/fd/%d", getpid(), memory->fd);
    return OK;
}

their_result PICK(cuIpcOpenMemHandle_v2, hipIpcOpenMemHandle)(their_address *address,
                                                              their_ipc_handle handle,
                                                              unsigned flags) {
    REQUIRE(flags == PICK(CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess),
            INVALID);
    REQUIRE(strtol(handle.reserved + strlen("/proc/"), NULL, 10) != getpid(), NO_CONTEXT);
    int fd = open(handle.reserved, O_RDWR | O_CLOEXEC);
    REQUIRE(fd >= 0, INVALID);
    return allocate((void *)address, BLOCK_DEVICE, (size_t)lseek(fd, 0, SEEK_END), fd);
}

their_result PICK(cuIpcCloseMemHandle, hipIpcCloseMemHandle)(their_address address) {
    return release(pointer(address), BLOCK_DEVICE);
}

static bool are_valid(const their_properties *properties) {
    return properties->type == PICK(CU_MEM_ALLOCATION_TYPE_PINNED, hipMemAllocationTypePinned) &&
           properties->PICK(requestedHandleTypes, requestedHandleType) == DESCRIPTOR &&
           properties->location.id == machine_current();
}

their_result PICK(cuMemGetAllocationGranularity,
                  hipMemGetAllocationGranularity)(size_t *granularity,
                                                  const their_properties *properties,
                                                  their_granularity option) {
    REQUIRE(are_valid(properties) && !option, INVALID);
    *granularity = MACHINE_GRANULARITY;
    return OK;
}

/* A handle of physical memory is a descriptor. */
static their_result hand_out(their_allocation *handle, int fd) {
    REQUIRE(fd >= 0, INVALID);
    standin_objects++;
    *handle = (their_allocation)(intptr_t)fd;
    return OK;
}

static int duplicate(their_allocation handle) {
    return fcntl((int)(intptr_t)handle, F_DUPFD_CLOEXEC, 0);
}

their_result PICK(cuMemCreate, hipMemCreate)(their_allocation *handle, size_t size,
                                             const their_properties *properties,
                                             unsigned long long flags) {
    REQUIRE(are_valid(properties) && size % MACHINE_GRANULARITY == 0 && !flags, INVALID);
    REQUIRE(size <= MACHINE_MEMORY, NO_MEMORY);
    return hand_out(handle, block_file(size));
}

their_result PICK(cuMemRelease, hipMemRelease)(their_allocation handle) {
    REQUIRE(!close((int)(intptr_t)handle), INVALID);
    standin_objects--;
    return OK;
}

their_result PICK(cuMemAddressReserve, hipMemAddressReserve)(their_address *address, size_t size,
                                                             size_t alignment, their_address wanted,
                                                             unsigned long long flags) {
    REQUIRE((size | alignment) % MACHINE_GRANULARITY == 0 && !wanted && !flags, INVALID);
    return allocate((void *)address, BLOCK_VIRTUAL, size, -1);
}

static block *range_at(their_address address, size_t size, bool mapped) {
    block *memory = block_at(pointer(address));
    return memory && memory->size == size && !memory->backing == !mapped ? memory : NULL;
}

their_result PICK(cuMemAddressFree, hipMemAddressFree)(their_address address, size_t size) {
    REQUIRE(range_at(address, size, false), INVALID);
    return release(pointer(address), BLOCK_VIRTUAL);
}

their_result PICK(cuMemMap, hipMemMap)(their_address address, size_t size, size_t offset,
                                       their_allocation handle, unsigned long long flags) {
    REQUIRE(range_at(address, size, false) && !offset && !flags, INVALID);
    REQUIRE((size_t)lseek((int)(intptr_t)handle, 0, SEEK_END) == size, INVALID);
    block_map(range_at(address, size, false), duplicate(handle));
    return OK;
}

their_result PICK(cuMemUnmap, hipMemUnmap)(their_address address, size_t size) {
    REQUIRE(range_at(address, size, true), INVALID);
    block_unmap(range_at(address, size, true));
    return OK;
}

their_result PICK(cuMemSetAccess, hipMemSetAccess)(their_address address, size_t size,
                                                   const their_access *access, size_t count) {
    REQUIRE(range_at(address, size, true) && count == 1, INVALID);
    range_at(address, size, true)->accessible =
        access->location.id == machine_current() &&
        access->flags == PICK(CU_MEM_ACCESS_FLAGS_PROT_READWRITE, hipMemAccessFlagsProtReadWrite);
    return OK;
}

their_result PICK(cuMemExportToShareableHandle,
                  hipMemExportToShareableHandle)(void *fd, their_allocation handle,
                                                 their_handle_type type, unsigned long long flags) {
    REQUIRE(type == DESCRIPTOR && !flags, INVALID);
    *(int *)fd = duplicate(handle);
    return OK;
}

their_result PICK(cuMemImportFromShareableHandle,
                  hipMemImportFromShareableHandle)(their_allocation *handle, void *shared,
                                                   their_handle_type type) {
    REQUIRE(type == DESCRIPTOR, INVALID);
    intptr_t fd = PICK(false, HIP_VERSION < 70100000) ? *(int *)shared : (intptr_t)shared;
    return hand_out(handle, duplicate((their_allocation)fd));
}

#ifdef __HIP_PLATFORM_AMD__

hipError_t hipGetDevice(int *device) {
    NEEDS_DEVICE();
    *device = machine_current();
    return OK;
}

hipError_t hipSetDevice(int device) {
    NEEDS_DRIVER();
    REQUIRE(device >= 0 && device < machine_count(), hipErrorInvalidDevice);
    machine_select(device);
    return OK;
}

hipError_t hipGetLastError(void) {
    hipError_t taken = pending;
    pending = OK;
    return taken;
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t size, hipMemcpyKind kind,
                          hipStream_t handle) {
    REQUIRE(kind == hipMemcpyDefault, INVALID);
    return queue_transfer((transfer){to, from, 0, size}, handle);
}

#else

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    REQUIRE(device < machine_count(), INVALID);
    *value = attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED && !getenv("STANDIN_NO_DMABUF");
    return OK;
}

/* A context is its device's number, from one. */
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    NEEDS_DRIVER();
    *context = (CUcontext)((intptr_t)device + 1);
    return OK;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return cuDevicePrimaryCtxRetain(context, machine_current());
}

CUresult cuCtxSetCurrent(CUcontext context) {
    NEEDS_DRIVER();
    machine_select((int)(intptr_t)context - 1);
    return OK;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
    return queue_transfer((transfer){pointer(to), pointer(from), 0, size}, handle);
}

CUresult cuMemGetHandleForAddressRange(void *fd, CUdeviceptr address, size_t size,
                                       CUmemRangeHandleType type, unsigned long long flags) {
    NEEDS_DEVICE();
    const block *memory = block_at(pointer(address));
    REQUIRE(memory && (address | size) % (size_t)getpagesize() == 0, INVALID);
    size_t offset = address - (CUdeviceptr)memory->address;
    REQUIRE(offset + size <= memory->size && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags,
            INVALID);
    *(int *)fd = machine_dmabuf(memory, offset);
    return OK;
}

#endif

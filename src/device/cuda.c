/* Where the CUDA driver differs. Danaus works in each device's primary context, as torch does. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "device/driver.h"

#define SHARED(need, name, cuda, hip, parameters) {#cuda, offsetof(dn_driver_api, name), need},
#define OWN(need, name, symbol, parameters) {#symbol, offsetof(dn_cuda_api, name), need},

static const dn_symbol shared_symbols[] = {DN_DRIVER_CALLS(SHARED)};
static const dn_symbol own_symbols[] = {DN_CUDA_CALLS(OWN)};

static dn_cuda_api cuda;
static _Atomic(dn_api_context) contexts[DN_MAX_DEVICES];

static bool is_started(void *library) {
    dn_api_result (*count_devices)(int *) = dlsym(library, "cuDeviceGetCount");
    int count;
    return count_devices && !count_devices(&count);
}

static danaus_status load(void *library) {
    if (dn_library_bind(library, shared_symbols, DN_COUNT(shared_symbols), &dn_driver.api) ||
        dn_library_bind(library, own_symbols, DN_COUNT(own_symbols), &cuda))
        return DANAUS_ENOTFOUND;
    int version = 0;
    danaus_status status = dn_driver_check(dn_driver.api.version(&version), "tell its version");
    dn_driver.version = version / 1000 * 100 + version % 1000 / 10;
    dn_driver.host_type = DN_CUDA_HOST;
    dn_driver.device_type = DN_CUDA_DEVICE;
    dn_driver.lazy_peers = DN_CUDA_LAZY_PEERS;
    return status;
}

static dn_api_result enter(int device, dn_current *previous) {
    dn_api_context context = atomic_load(&contexts[device]);
    /* Threads that race here get the same context, which is never released. */
    dn_api_result result = context ? 0 : cuda.retain(&context, dn_driver.devices[device]);
    if (result)
        return result;
    atomic_store(&contexts[device], context);
    result = cuda.get_context(&previous->context);
    return result || previous->context == context ? result : cuda.set_context(context);
}

static void leave(int device, dn_current previous) {
    if (previous.context != atomic_load(&contexts[device]))
        cuda.set_context(previous.context);
}

static void forget_error(void) {
    /* The driver keeps none; only the runtime above it does. */
}

static dn_api_result copy(void *to, const void *from, size_t size, dn_api_stream stream) {
    return cuda.copy(to, (void *)from, size, stream);
}

static bool has(int device, dn_api_attribute attribute) {
    int value = 0;
    return !cuda.attribute(&value, attribute, dn_driver.devices[device]) && value;
}

static bool virtual_is_rdma_capable(int device) {
    return has(device, DN_CUDA_HAS_RDMA);
}

static dn_api_result import_descriptor(dn_api_allocation *allocation, int fd) {
    return dn_driver.api.import_handle(allocation, (void *)(intptr_t)fd, DN_API_DESCRIPTOR);
}

/* It takes whole pages. The allocation's range is no guide: of virtual memory that was mapped in
 * pieces, the driver describes only one. */
static danaus_status export_dmabuf(int device, const void *data, size_t size, int *fd,
                                   uint64_t *offset) {
    if (!cuda.export_range || !has(device, DN_CUDA_HAS_DMABUF))
        return dn_fail(DANAUS_ENOTFOUND,
                       "GPU %d has no dmabuf, which takes NVIDIA's open kernel modules", device);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    *offset = (uintptr_t)data % page;
    size_t pages = (*offset + size + page - 1) / page;
    return dn_driver_check(
        cuda.export_range(fd, (char *)data - *offset, pages * page, DN_CUDA_DMABUF, 0),
        "export a dmabuf");
}

const dn_vendor dn_cuda = {
    .platform = "cuda",
    .driver = {"libcuda", {"libcuda.so.1"}, NULL, NULL},
    .collectives = {"libnccl", {"libnccl.so.2"}, "NCCL_HOME", NULL},
    .collectives_name = "nccl",
    .oldest_version = 1200,
    .is_started = is_started,
    .load = load,
    .enter = enter,
    .leave = leave,
    .forget_error = forget_error,
    .copy = copy,
    .virtual_is_rdma_capable = virtual_is_rdma_capable,
    .import_descriptor = import_descriptor,
    .export_dmabuf = export_dmabuf,
};

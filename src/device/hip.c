/* Where HIP differs, and the HSA runtime beneath it. */
#include "base/error.h"
#include "base/memory.h"
#include "device/driver.h"

#define SHARED(need, name, cuda, hip, parameters) {#hip, offsetof(dn_driver_api, name), need},
#define OWN(need, name, symbol, parameters) {#symbol, offsetof(dn_hip_api, name), need},
#define HSA(need, name, symbol, parameters) {#symbol, offsetof(dn_hsa_api, name), need},

static const dn_symbol shared_symbols[] = {DN_DRIVER_CALLS(SHARED)};
static const dn_symbol own_symbols[] = {DN_HIP_CALLS(OWN)};
static const dn_symbol hsa_symbols[] = {DN_HSA_CALLS(HSA)};

static dn_hip_api hip;
static dn_hsa_api hsa;

/* HIP has brought its own copy, and a second one would know none of its memory. */
static bool bind_hsa(dn_hsa_api *api) {
    void *library = dn_library_mapped(&(dn_library_name){.stem = "libhsa-runtime64"});
    return library && !dn_library_bind(library, hsa_symbols, DN_COUNT(hsa_symbols), api);
}

/* Any call of HIP's would start it. HSA's calls fail until then. */
static bool is_started(void *library) {
    (void)library;
    dn_hsa_api api;
    uint16_t major;
    return bind_hsa(&api) && !api.inform(DN_HSA_MAJOR, &major);
}

static danaus_status load(void *library) {
    if (dn_library_bind(library, shared_symbols, DN_COUNT(shared_symbols), &dn_driver.api) ||
        dn_library_bind(library, own_symbols, DN_COUNT(own_symbols), &hip))
        return DANAUS_ENOTFOUND;
    int version = 0;
    danaus_status status = dn_driver_check(dn_driver.api.version(&version), "tell its version");
    dn_driver.version = version / 100000;
    dn_driver.host_type = dn_driver.version < 600 ? DN_HIP_5_HOST : DN_HIP_6_HOST;
    dn_driver.device_type = dn_driver.version < 600 ? DN_HIP_5_DEVICE : DN_HIP_6_DEVICE;
    dn_driver.lazy_peers = dn_driver.version < 600 ? DN_HIP_5_LAZY_PEERS : DN_HIP_6_LAZY_PEERS;
    bind_hsa(&hsa);
    return status;
}

static dn_api_result enter(int device, dn_current *previous) {
    dn_api_result result = hip.get_device(&previous->device);
    return result || previous->device == device ? result : hip.set_device(device);
}

static void leave(int device, dn_current previous) {
    if (previous.device != device)
        hip.set_device(previous.device);
}

static void forget_error(void) {
    hip.take_error();
}

static dn_api_result copy(void *to, const void *from, size_t size, dn_api_stream stream) {
    return hip.copy(to, from, size, DN_HIP_ANY_DIRECTION, stream);
}

static bool virtual_is_rdma_capable(int device) {
    (void)device;
    return false;
}

/* Before 7.1 it takes the descriptor's address, and since then its value, as CUDA does. */
static dn_api_result import_descriptor(dn_api_allocation *allocation, int fd) {
    void *handle = dn_driver.version < 701 ? (void *)&fd : (void *)(intptr_t)fd;
    return dn_driver.api.import_handle(allocation, handle, DN_API_DESCRIPTOR);
}

/* HIP's own call exports the whole block of a pooled tensor, and does not say where in it that is.
 */
static danaus_status export_dmabuf(int device, const void *data, size_t size, int *fd,
                                   uint64_t *offset) {
    if (!hsa.export_dmabuf)
        return dn_fail(DANAUS_ENOTFOUND, "this HSA runtime cannot export a dmabuf");
    dn_api_hsa_result result = hsa.export_dmabuf(data, size, fd, offset);
    if (result)
        return dn_fail(DANAUS_ESYSTEM, "GPU %d cannot export a dmabuf: HSA's error %#x", device,
                       (unsigned)result);
    return DANAUS_OK;
}

const dn_vendor dn_hip = {
    .platform = "rocm",
    .driver = {"libamdhip64",
               {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"},
               "ROCM_PATH",
               "/opt/rocm"},
    .collectives = {"librccl", {"librccl.so.1"}, "ROCM_PATH", "/opt/rocm"},
    .collectives_name = "rccl",
    .oldest_version = 507,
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

/* Virtual memory: one physical allocation, mapped whole into a range of its own. */
#include "base/error.h"
#include "device/driver.h"

static const dn_driver_api *const api = &dn_driver.api;

static dn_api_properties properties_of(int device) {
    return (dn_api_properties){
        .type = DN_API_PINNED,
        .handle_types = DN_API_DESCRIPTOR,
        .location = {DN_API_ON_DEVICE, device},
        .rdma_capable = dn_driver.vendor->virtual_is_rdma_capable(device),
    };
}

static dn_api_result map(int device, size_t granularity, dn_device_virtual *memory) {
    dn_api_result result = api->reserve(&memory->data, memory->size, granularity, NULL, 0);
    if (result)
        return result;
    result = api->map(memory->data, memory->size, 0, memory->handle, 0);
    if (!result) {
        dn_api_access access = {{DN_API_ON_DEVICE, device}, DN_API_READ_WRITE};
        if ((result = api->permit(memory->data, memory->size, &access, 1)))
            api->unmap(memory->data, memory->size);
    }
    if (result)
        api->unreserve(memory->data, memory->size);
    return result;
}

/* Makes new memory unless there is a descriptor. */
static dn_api_result obtain(int device, const int *fd, size_t size, dn_device_virtual *memory) {
    dn_api_properties properties = properties_of(device);
    size_t granularity;
    dn_api_result result = api->granularity(&granularity, &properties, DN_API_MINIMUM);
    if (result)
        return result;
    memory->size = (size + granularity - 1) / granularity * granularity;
    result = fd ? dn_driver.vendor->import_descriptor(&memory->handle, *fd)
                : api->create(&memory->handle, memory->size, &properties, 0);
    if (!result && (result = map(device, granularity, memory)))
        api->release(memory->handle);
    return result;
}

static danaus_status open_memory(int device, const int *fd, size_t size,
                                 dn_device_virtual *memory) {
    *memory = (dn_device_virtual){0};
    if (!size || size > SIZE_MAX / 2)
        return dn_fail(DANAUS_EINVAL, "virtual memory cannot have %zu bytes", size);
    dn_current previous;
    danaus_status status = dn_driver_enter(device, &previous);
    if (!status)
        status = dn_driver_leave(device, previous, obtain(device, fd, size, memory),
                                 fd ? "import virtual memory" : "make virtual memory");
    if (status)
        *memory = (dn_device_virtual){0};
    return status;
}

danaus_status dn_virtual_create(int device, size_t size, dn_device_virtual *memory) {
    return open_memory(device, NULL, size, memory);
}

danaus_status dn_virtual_import(int device, int fd, size_t size, dn_device_virtual *memory) {
    return open_memory(device, &fd, size, memory);
}

danaus_status dn_virtual_export(int device, const dn_device_virtual *memory, int *fd) {
    dn_current previous;
    danaus_status status = dn_driver_enter(device, &previous);
    if (status)
        return status;
    dn_api_result result = api->export_handle(fd, memory->handle, DN_API_DESCRIPTOR, 0);
    return dn_driver_leave(device, previous, result, "export virtual memory");
}

void dn_virtual_free(int device, dn_device_virtual *memory) {
    dn_current previous;
    if (!memory->data || dn_driver_enter(device, &previous))
        return;
    dn_api_result unmapped = api->unmap(memory->data, memory->size);
    dn_api_result released = api->release(memory->handle);
    /* ROCm keeps the memory until its range is freed. */
    dn_api_result freed = api->unreserve(memory->data, memory->size);
    dn_api_result result = unmapped ? unmapped : released;
    dn_driver_leave(device, previous, result ? result : freed, "free virtual memory");
    *memory = (dn_device_virtual){0};
}

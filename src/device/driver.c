/* The table of device calls, written once over either vendor's driver. */
#include "device/driver.h"

#include <ctype.h>
#include <string.h>

#include "base/error.h"

struct dn_driver dn_driver;

static const dn_driver_api *const api = &dn_driver.api;

/* The status of `call`, made with `device` current. */
#define ON_DEVICE(device, call, what)                                                              \
    __extension__({                                                                                \
        dn_current previous_;                                                                      \
        danaus_status entered_ = dn_driver_enter(device, &previous_);                              \
        entered_ ? entered_ : dn_driver_leave(device, previous_, call, what);                      \
    })

danaus_status dn_driver_check(dn_api_result result, const char *what) {
    if (!result)
        return DANAUS_OK;
    const char *text = NULL;
    if (api->explain(result, &text) || !text)
        text = "no explanation";
    dn_driver.vendor->forget_error();
    danaus_status status = result == DN_API_NO_MEMORY       ? DANAUS_ENOMEM
                           : result == DN_API_NOT_SUPPORTED ? DANAUS_ENOTFOUND
                                                            : DANAUS_ESYSTEM;
    return dn_fail(status, "the GPU's driver cannot %s: %s (error %d)", what, text, result);
}

static danaus_status check_device(int device) {
    if (device < 0 || device >= dn_driver.count)
        return dn_fail(DANAUS_EINVAL, "there is no GPU %d among %d", device, dn_driver.count);
    return DANAUS_OK;
}

danaus_status dn_driver_enter(int device, dn_current *previous) {
    if (check_device(device))
        return DANAUS_EINVAL;
    return dn_driver_check(dn_driver.vendor->enter(device, previous), "select the device");
}

danaus_status dn_driver_leave(int device, dn_current previous, dn_api_result result,
                              const char *what) {
    danaus_status status = dn_driver_check(result, what);
    dn_driver.vendor->leave(device, previous);
    return status;
}

static danaus_status describe(int device, dn_device_info *info) {
    if (check_device(device))
        return DANAUS_EINVAL;
    *info = (dn_device_info){0};
    dn_api_device handle = dn_driver.devices[device];
    dn_api_uuid uuid = {0};
    dn_api_result result = api->name(info->name, sizeof info->name - 1, handle);
    result = result ? result : api->pci(info->pci, sizeof info->pci - 1, handle);
    result = result ? result : api->uuid(&uuid, handle);
    result = result ? result : api->memory(&info->memory, handle);
    memcpy(info->uuid, uuid.bytes, sizeof info->uuid);
    for (char *letter = info->pci; *letter; letter++)
        *letter = (char)tolower(*letter);
    return dn_driver_check(result, "describe the device");
}

static void locate(const void *address, dn_device_pointer *pointer) {
    *pointer = (dn_device_pointer){.device = DN_HOST_MEMORY};
    void *asked = (void *)address;
    unsigned type;
    int device;
    if (!address || api->inspect(&type, DN_API_MEMORY_TYPE, asked)) {
        dn_driver.vendor->forget_error();
    } else if (type != dn_driver.device_type) {
        pointer->pinned = type == dn_driver.host_type;
    } else if (!dn_driver_check(api->inspect(&device, DN_API_ORDINAL, asked), "find a pointer")) {
        pointer->device = device;
        /* HIP knows no range of virtual memory, which then stays empty. */
        ON_DEVICE(device, api->range(&pointer->base, &pointer->size, asked), "find an allocation");
    }
}

static danaus_status bind_thread(int device) {
    dn_current previous;
    return dn_driver_enter(device, &previous);
}

static danaus_status check_size(size_t size) {
    return size ? DANAUS_OK : dn_fail(DANAUS_EINVAL, "an allocation cannot be empty");
}

static danaus_status allocate(int device, size_t size, void **data) {
    if (check_size(size))
        return DANAUS_EINVAL;
    return ON_DEVICE(device, api->allocate(data, size), "allocate memory");
}

static void free_memory(int device, void *data) {
    if (data)
        ON_DEVICE(device, api->free(data), "free memory");
}

static danaus_status allocate_pinned(int device, size_t size, void **data) {
    if (check_size(size))
        return DANAUS_EINVAL;
    return ON_DEVICE(device, api->allocate_pinned(data, size, DN_API_PORTABLE), "pin memory");
}

static void free_pinned(int device, void *data) {
    if (data)
        ON_DEVICE(device, api->free_pinned(data), "free pinned memory");
}

static danaus_status stream_create(int device, dn_device_stream **stream) {
    return ON_DEVICE(device, api->stream_create(stream, DN_API_NON_BLOCKING), "make a stream");
}

static void stream_destroy(int device, dn_device_stream *stream) {
    if (stream)
        ON_DEVICE(device, api->stream_destroy(stream), "destroy a stream");
}

static danaus_status stream_synchronize(int device, dn_device_stream *stream) {
    return ON_DEVICE(device, api->stream_synchronize(stream), "finish a stream's work");
}

static danaus_status stream_wait(int device, dn_device_stream *stream, dn_device_event *event) {
    return ON_DEVICE(device, api->stream_wait(stream, event, 0), "order two streams");
}

static danaus_status event_create(int device, dn_device_event **event) {
    return ON_DEVICE(device, api->event_create(event, DN_API_NO_TIMING), "make an event");
}

static void event_destroy(int device, dn_device_event *event) {
    if (event)
        ON_DEVICE(device, api->event_destroy(event), "destroy an event");
}

static danaus_status event_record(int device, dn_device_event *event, dn_device_stream *stream) {
    return ON_DEVICE(device, api->event_record(event, stream), "record an event");
}

static dn_api_result query(dn_device_event *event, bool *reached) {
    dn_api_result result = api->event_query(event);
    *reached = !result;
    if (result != DN_API_NOT_READY)
        return result;
    dn_driver.vendor->forget_error();
    return 0;
}

static danaus_status event_query(int device, dn_device_event *event, bool *reached) {
    return ON_DEVICE(device, query(event, reached), "finish a stream's work");
}

static danaus_status event_synchronize(int device, dn_device_event *event) {
    return ON_DEVICE(device, api->event_synchronize(event), "finish a stream's work");
}

static danaus_status copy(int device, void *to, const void *from, size_t size,
                          dn_device_stream *stream) {
    return ON_DEVICE(device, size ? dn_driver.vendor->copy(to, from, size, stream) : 0, "copy");
}

static danaus_status zero(int device, void *data, size_t size, dn_device_stream *stream) {
    return ON_DEVICE(device, size ? api->fill(data, 0, size, stream) : 0, "fill memory");
}

static danaus_status share(int device, const void *data, dn_device_share *shared) {
    dn_device_pointer pointer;
    locate(data, &pointer);
    if (pointer.device != device || !pointer.base)
        return dn_fail(DANAUS_EINVAL, "%p is not in an allocation of GPU %d", data, device);
    dn_api_ipc_handle handle = {0};
    danaus_status status =
        ON_DEVICE(device, api->ipc_export(&handle, pointer.base), "share an allocation");
    memcpy(shared->handle, &handle, sizeof shared->handle);
    shared->offset = (uint64_t)((const char *)data - (const char *)pointer.base);
    return status;
}

static danaus_status share_open(int device, const dn_device_share *shared, void **data) {
    dn_api_ipc_handle handle;
    memcpy(&handle, shared->handle, sizeof handle);
    void *base = NULL;
    danaus_status status = ON_DEVICE(device, api->ipc_open(&base, handle, dn_driver.lazy_peers),
                                     "open another process's allocation");
    if (!status)
        *data = (char *)base + shared->offset;
    return status;
}

static void share_close(int device, const dn_device_share *shared, void *data) {
    ON_DEVICE(device, api->ipc_close((char *)data - shared->offset), "close a shared allocation");
}

static danaus_status export_dmabuf(int device, const void *data, size_t size, int *fd,
                                   uint64_t *offset) {
    dn_current previous;
    danaus_status status = dn_driver_enter(device, &previous);
    if (status)
        return status;
    status = dn_driver.vendor->export_dmabuf(device, data, size, fd, offset);
    dn_driver.vendor->leave(device, previous);
    return status;
}

const dn_device_ops dn_driver_ops = {
    .describe = describe,
    .locate = locate,
    .bind = bind_thread,
    .allocate = allocate,
    .free = free_memory,
    .allocate_pinned = allocate_pinned,
    .free_pinned = free_pinned,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_synchronize = stream_synchronize,
    .stream_wait = stream_wait,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_query = event_query,
    .event_synchronize = event_synchronize,
    .copy = copy,
    .zero = zero,
    .virtual_create = dn_virtual_create,
    .virtual_export = dn_virtual_export,
    .virtual_import = dn_virtual_import,
    .virtual_free = dn_virtual_free,
    .share = share,
    .share_open = share_open,
    .share_close = share_close,
    .export_dmabuf = export_dmabuf,
};

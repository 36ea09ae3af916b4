/* Blocking copies between any two kinds of memory. */
#include <string.h>

#include "base/memory.h"
#include "device/ferry.h"

typedef struct transfer {
    dn_ferry *ferry;
    uint8_t *to;
    const uint8_t *from;
    size_t size;
} transfer;

static size_t chunks_of(const transfer *copy) {
    return (copy->size + DN_FERRY_SLOT_SIZE - 1) / DN_FERRY_SLOT_SIZE;
}

static size_t start_of(size_t chunk) {
    return chunk * DN_FERRY_SLOT_SIZE;
}

static size_t size_of(const transfer *copy, size_t chunk) {
    return DN_MIN(copy->size - start_of(chunk), (size_t)DN_FERRY_SLOT_SIZE);
}

static danaus_status upload(const transfer *copy) {
    const dn_ferry *ferry = copy->ferry;
    danaus_status status = DANAUS_OK;
    for (size_t chunk = 0; !status && chunk < chunks_of(copy); chunk++) {
        if ((status = dn_ferry_await(ferry, &ferry->up, chunk)))
            break;
        uint8_t *slot = dn_ferry_slot(ferry, chunk);
        size_t size = size_of(copy, chunk);
        memcpy(slot, copy->from + start_of(chunk), size);
        status = dn_ferry_copy(ferry, &ferry->up, copy->to + start_of(chunk), slot, size);
        status = status ? status : dn_ferry_mark(ferry, &ferry->up, chunk);
    }
    return status;
}

static danaus_status request(const transfer *copy, size_t chunk) {
    const dn_ferry *ferry = copy->ferry;
    if (chunk == chunks_of(copy))
        return DANAUS_OK;
    danaus_status status = dn_ferry_copy(ferry, &ferry->down, dn_ferry_slot(ferry, chunk),
                                         copy->from + start_of(chunk), size_of(copy, chunk));
    return status ? status : dn_ferry_mark(ferry, &ferry->down, chunk);
}

static danaus_status download(const transfer *copy) {
    const dn_ferry *ferry = copy->ferry;
    danaus_status status = request(copy, 0);
    for (size_t chunk = 0; !status && chunk < chunks_of(copy); chunk++) {
        status = request(copy, chunk + 1);
        status = status ? status : dn_ferry_await(ferry, &ferry->down, chunk);
        if (!status)
            memcpy(copy->to + start_of(chunk), dn_ferry_slot(ferry, chunk), size_of(copy, chunk));
    }
    return status;
}

static bool is_pageable(const dn_device_pointer *pointer) {
    return pointer->device == DN_HOST_MEMORY && !pointer->pinned;
}

danaus_status dn_device_copy(void *to, const void *from, size_t size) {
    if (!size)
        return DANAUS_OK;
    const dn_device_ops *ops = dn_device_in_use();
    dn_device_pointer target = {.device = DN_HOST_MEMORY}, source = target;
    if (ops) {
        ops->locate(to, &target);
        ops->locate(from, &source);
    }
    int device = source.device != DN_HOST_MEMORY ? source.device : target.device;
    if (device == DN_HOST_MEMORY) {
        memmove(to, from, size);
        return DANAUS_OK;
    }
    transfer copy = {NULL, to, from, size};
    danaus_status status = dn_ferry_borrow(ops, device, &copy.ferry);
    if (status)
        return status;
    if (is_pageable(&source))
        status = upload(&copy);
    else if (is_pageable(&target))
        status = download(&copy);
    else
        status = dn_ferry_copy(copy.ferry, &copy.ferry->down, to, from, size);
    return dn_ferry_return(copy.ferry, status);
}

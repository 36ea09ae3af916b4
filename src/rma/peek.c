#include "rma/peek.h"

#include <sys/uio.h>

#include "base/error.h"
#include "base/memory.h"

danaus_status dn_place_of(const void *data, dn_place *place) {
    int device = dn_device_of(data);
    *place = (dn_place){.address = (uintptr_t)data, .on_device = device != DN_HOST_MEMORY};
    bool refused = place->on_device && dn_device_in_use()->share(device, data, &place->share);
    return refused ? DANAUS_ENOTFOUND : DANAUS_OK;
}

danaus_status dn_peek_open(dn_peek *peek, pid_t pid, const dn_place *place,
                           const void *destination) {
    *peek = (dn_peek){.pid = pid, .place = *place};
    if (!place->on_device)
        return DANAUS_OK;
    /* Mapping it anywhere else would take a context, and its memory, on some GPU. */
    if ((peek->device = dn_device_of(destination)) == DN_HOST_MEMORY)
        return dn_fail(DANAUS_ENOTFOUND, "only one end of the transfer is on a GPU");
    void *mapped;
    if (dn_device_in_use()->share_open(peek->device, &place->share, &mapped))
        return DANAUS_ENOTFOUND;
    peek->mapped = mapped;
    return DANAUS_OK;
}

static danaus_status read_host(const dn_peek *peek, size_t offset, char *into, size_t size) {
    for (size_t done = 0; done < size;) {
        struct iovec ours = {into + done, size - done};
        struct iovec theirs = {(void *)(uintptr_t)(peek->place.address + offset + done),
                               size - done};
        ssize_t count = process_vm_readv(peek->pid, &ours, 1, &theirs, 1, 0);
        if (count <= 0) {
            dn_set_system_error("cannot read the memory of process %d", peek->pid);
            return DANAUS_ENOTFOUND;
        }
        done += (size_t)count;
    }
    return DANAUS_OK;
}

danaus_status dn_peek_read(const dn_peek *peek, size_t offset, void *into, size_t size) {
    if (peek->mapped)
        return dn_device_copy(into, (char *)peek->mapped + offset, size);
    if (dn_device_of(into) == DN_HOST_MEMORY)
        return read_host(peek, offset, into, size);
    void *staging = dn_alloc(1, size);
    danaus_status status = read_host(peek, offset, staging, size);
    if (!status)
        status = dn_device_copy(into, staging, size);
    free(staging);
    return status;
}

void dn_peek_close(dn_peek *peek) {
    if (peek->mapped)
        dn_device_in_use()->share_close(peek->device, &peek->place.share, peek->mapped);
    peek->mapped = NULL;
}

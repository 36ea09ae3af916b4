#include "rma/tap.h"

#include <sys/uio.h>

#include "base/error.h"
#include "base/memory.h"

danaus_status dn_place_of(const void *data, dn_place *place) {
    int device = dn_device_of(data);
    *place = (dn_place){.address = (uintptr_t)data, .on_device = device != DN_HOST_MEMORY};
    bool refused = place->on_device && dn_device_in_use()->share(device, data, &place->share);
    return refused ? DANAUS_ENOTFOUND : DANAUS_OK;
}

danaus_status dn_tap_open(dn_tap *tap, pid_t pid, const dn_place *place, const void *destination) {
    *tap = (dn_tap){.pid = pid, .place = *place};
    if (!place->on_device)
        return DANAUS_OK;
    /* Mapping it anywhere else would take a context, and its memory, on some GPU. */
    if ((tap->device = dn_device_of(destination)) == DN_HOST_MEMORY)
        return dn_fail(DANAUS_ENOTFOUND, "only one end of the transfer is on a GPU");
    void *mapped;
    if (dn_device_in_use()->share_open(tap->device, &place->share, &mapped))
        return DANAUS_ENOTFOUND;
    tap->mapped = mapped;
    return DANAUS_OK;
}

static danaus_status read_host(const dn_tap *tap, size_t offset, char *into, size_t size) {
    for (size_t done = 0; done < size;) {
        struct iovec ours = {into + done, size - done};
        struct iovec theirs = {(void *)(uintptr_t)(tap->place.address + offset + done),
                               size - done};
        ssize_t count = process_vm_readv(tap->pid, &ours, 1, &theirs, 1, 0);
        if (count <= 0) {
            dn_set_system_error("cannot read the memory of process %d", tap->pid);
            return DANAUS_ENOTFOUND;
        }
        done += (size_t)count;
    }
    return DANAUS_OK;
}

danaus_status dn_tap_read(const dn_tap *tap, size_t offset, void *into, size_t size) {
    if (tap->mapped)
        return dn_device_copy(into, (char *)tap->mapped + offset, size);
    if (dn_device_of(into) == DN_HOST_MEMORY)
        return read_host(tap, offset, into, size);
    void *staging = dn_alloc(1, size);
    danaus_status status = read_host(tap, offset, staging, size);
    if (!status)
        status = dn_device_copy(into, staging, size);
    free(staging);
    return status;
}

void dn_tap_close(dn_tap *tap) {
    if (tap->mapped)
        dn_device_in_use()->share_close(tap->device, &tap->place.share, tap->mapped);
    tap->mapped = NULL;
}

#include <errno.h>
#include <unistd.h>

#include "base/error.h"
#include "base/random.h"
#include "device/device.h"
#include "rma/fabric.h"

/* A NIC reuses keys, and an allocator addresses. Under a random address of its own, a registration
 * is never hit by a peer that holds the key of an old one. The low bits stay, for huge pages. */
static uint64_t random_address(const void *data) {
    const uint64_t low = (UINT64_C(1) << 30) - 1, room = UINT64_C(1) << 62;
    return (dn_random_id() % room & ~low) | ((uintptr_t)data & low);
}

static struct dn_ibv_mr *register_dmabuf(const dn_nic *nic, int device, void *data, size_t size,
                                         uint64_t address, unsigned access) {
    int fd;
    uint64_t offset;
    if (!nic->verbs->ibv_reg_dmabuf_mr ||
        dn_device_in_use()->export_dmabuf(device, data, size, &fd, &offset))
        return NULL;
    struct dn_ibv_mr *mr =
        nic->verbs->ibv_reg_dmabuf_mr(nic->pd, offset, size, address, fd, (int)access);
    close(fd);
    return mr;
}

danaus_status dn_register(dn_registration *registration, const dn_nic *nic, void *data, size_t size,
                          unsigned access) {
    int device = dn_device_of(data);
    uint64_t address = random_address(data);
    struct dn_ibv_mr *mr = NULL;
    if (device != DN_HOST_MEMORY)
        mr = register_dmabuf(nic, device, data, size, address, access);
    /* With a peer-memory module in the kernel, this takes GPU memory too. */
    if (!mr)
        mr = nic->verbs->ibv_reg_mr_iova2(nic->pd, data, size, address, access);
    *registration = (dn_registration){nic, mr, address};
    if (mr)
        return DANAUS_OK;
    if (device != DN_HOST_MEMORY)
        return dn_fail_errno("%s takes GPU memory neither as a dmabuf nor as peer memory",
                             nic->name);
    return dn_fail_errno("%s cannot register %zu bytes%s", nic->name, size,
                         errno == ENOMEM || errno == EPERM ? " (see `ulimit -l`)" : "");
}

void dn_deregister(dn_registration *registration) {
    if (registration->mr)
        registration->nic->verbs->ibv_dereg_mr(registration->mr);
    registration->mr = NULL;
}

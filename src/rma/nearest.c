#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "device/device.h"
#include "rma/fabric.h"

/* The deeper the folder that two devices share, the fewer bridges lie between them. */
static unsigned shared_depth(const char *a, const char *b) {
    unsigned depth = 0;
    for (; *a && *a == *b; a++, b++)
        depth += *a == '/';
    return depth;
}

static uint64_t merit(const dn_nic *nic, const char *place, int numa_node) {
    if (nic->flaw)
        return 0;
    unsigned nearness = place ? (nic->place ? shared_depth(place, nic->place) : 0)
                              : numa_node >= 0 && nic->numa_node == numa_node;
    return (uint64_t)nic->gigabits << 32 | (nearness + 1);
}

const dn_nic *dn_fabric_choose(const dn_fabric *fabric, const char *place, int numa_node,
                               uint64_t turn) {
    const dn_nic *equals[DN_MAX_NICS];
    size_t count = 0;
    uint64_t best = 1;
    for (size_t i = 0; i < fabric->count; i++) {
        uint64_t its = merit(&fabric->nics[i], place, numa_node);
        if (its > best) {
            best = its;
            count = 0;
        }
        if (its == best)
            equals[count++] = &fabric->nics[i];
    }
    return count ? equals[turn % count] : NULL;
}

static char *place_of(int device) {
    dn_device_info info;
    if (dn_device_in_use()->describe(device, &info))
        return NULL;
    char *link = dn_format("/sys/bus/pci/devices/%s", info.pci);
    char *place = realpath(link, NULL);
    free(link);
    return place;
}

static int node_of(const void *data) {
    int node;
    return syscall(SYS_get_mempolicy, &node, NULL, 0, data, MPOL_F_NODE | MPOL_F_ADDR) ? -1 : node;
}

danaus_status dn_fabric_nearest(const dn_fabric *fabric, const void *data, const dn_nic **nic) {
    if (fabric->flaw)
        return dn_fail(DANAUS_ENOTFOUND, "%s", fabric->flaw);
    int device = dn_device_of(data);
    bool choice = fabric->count > 1;
    char *place = choice && device != DN_HOST_MEMORY ? place_of(device) : NULL;
    int node = choice && device == DN_HOST_MEMORY ? node_of(data) : -1;
    /* A host's processes spread over ports that are as good. */
    *nic = dn_fabric_choose(fabric, place, node, (uint64_t)getpid());
    free(place);
    return DANAUS_OK;
}

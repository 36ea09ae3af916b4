/* This host's RDMA ports, through libibverbs, which is loaded on first use.
 *
 * A port counts only once a read through it has worked. A fabric does not change after it is
 * opened, so any thread may use it. */
#ifndef DN_RMA_FABRIC_H
#define DN_RMA_FABRIC_H

#include <stdbool.h>

#include "danaus/base.h"
#include "rma/ibverbs.h"

enum { DN_MAX_NICS = 64 };

/* What a peer needs to reach registered memory. */
typedef struct dn_remote_key {
    uint64_t address;
    uint64_t key;
} dn_remote_key;

typedef struct dn_registration {
    const struct dn_nic *nic;
    struct dn_ibv_mr *mr; /* NULL if there is none */
    uint64_t address;     /* of its first byte, in work requests */
} dn_registration;

typedef struct dn_nic {
    const dn_ibverbs *verbs;
    char name[72]; /* device:port */
    char *flaw;    /* why it cannot be used, or NULL */
    bool ethernet;
    unsigned gigabits;
    int numa_node; /* or -1 */
    char *place;   /* its folder in the tree of PCI devices, or NULL */

    struct dn_ibv_context *context;
    struct dn_ibv_pd *pd;
    uint8_t port, gid_index, mtu, reads_at_once;
    uint16_t lid;
    uint8_t gid[16];
    /* Peers read it to see whether the fabric carries anything. */
    uint64_t *beacon;
    dn_registration beacon_registration;
} dn_nic;

typedef struct dn_fabric {
    dn_ibverbs verbs;
    char *flaw; /* why no port can be used, or NULL */
    size_t count;
    dn_nic nics[DN_MAX_NICS];
} dn_fabric;

/* Finds and tries the ports. What goes wrong is in the flaws. */
dn_fabric *dn_fabric_open(void);
void dn_fabric_free(dn_fabric *fabric);
/* The process's own, opened by the first call. */
const dn_fabric *dn_fabric_get(void);
/* Says on stderr why TCP is used, if this host has RDMA ports: each of a few reasons, once. */
void dn_fabric_explain_fallback(const char *reason);

/* Of the fastest ports that work, the nearest to `data`, which may be on a GPU. DANAUS_ENOTFOUND,
 * with the flaw, if none works. */
danaus_status dn_fabric_nearest(const dn_fabric *fabric, const void *data, const dn_nic **nic);
/* The same for memory on the PCI device at `place`, or if that is NULL, on `numa_node`. `turn`
 * picks among equals. */
const dn_nic *dn_fabric_choose(const dn_fabric *fabric, const char *place, int numa_node,
                               uint64_t turn);

/* Pins host or GPU memory. `access` is of DN_IBV_ACCESS bits. */
danaus_status dn_register(dn_registration *registration, const dn_nic *nic, void *data, size_t size,
                          unsigned access);
/* The NIC touches the memory no more once this returns. Harmless on a zeroed registration. */
void dn_deregister(dn_registration *registration);

static inline dn_remote_key dn_remote_key_of(const dn_registration *registration) {
    return (dn_remote_key){registration->address, registration->mr->rkey};
}

#endif /* DN_RMA_FABRIC_H */

/* Reading the memory of another process on this host, with one copy.
 *
 * Nothing here writes to another process: a write is a read by the owner of the target (Q3). */
#ifndef DN_RMA_PEEK_H
#define DN_RMA_PEEK_H

#include <sys/types.h>

#include "device/device.h"

/* Where bytes are in their process. Plain bytes. */
typedef struct dn_place {
    uint64_t address;
    uint64_t on_device;
    dn_device_share share;
} dn_place;

typedef struct dn_peek {
    pid_t pid;
    dn_place place;
    int device;
    void *mapped; /* of device memory */
} dn_peek;

/* These fail with DANAUS_ENOTFOUND where the kernel or the driver does not allow it. */
danaus_status dn_place_of(const void *data, dn_place *place);
/* `destination` only picks the device that maps device memory. Close it even if this fails. */
danaus_status dn_peek_open(dn_peek *peek, pid_t pid, const dn_place *place,
                           const void *destination);
danaus_status dn_peek_read(const dn_peek *peek, size_t offset, void *into, size_t size);
void dn_peek_close(dn_peek *peek);

#endif /* DN_RMA_PEEK_H */

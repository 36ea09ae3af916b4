#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/error.h"
#include "rma/rma.h"

danaus_status dn_rma_region_create(dn_rma_region *region, size_t size) {
    region->fd = memfd_create("danaus-region", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (region->fd < 0)
        return dn_fail_errno("cannot make shared memory");
    if (ftruncate(region->fd, (off_t)size) < 0) {
        danaus_status status = dn_fail_errno("cannot make %zu bytes of shared memory", size);
        dn_rma_region_free(*region);
        return status;
    }
    return DANAUS_OK;
}

/* Unlike a mapping, pwrite takes no page faults, zeroes no pages, and fails without a SIGBUS. */
danaus_status dn_rma_region_write(dn_rma_region region, size_t offset, const void *data,
                                  size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t written = TEMP_FAILURE_RETRY(
            pwrite(region.fd, (const char *)data + done, size - done, (off_t)(offset + done)));
        if (written < 0) {
            dn_set_system_error("cannot fill shared memory");
            return DANAUS_ENOMEM;
        }
        done += (size_t)written;
    }
    return DANAUS_OK;
}

void dn_rma_region_free(dn_rma_region region) {
    close(region.fd);
}

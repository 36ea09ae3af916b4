/* A stand-in for the HSA runtime, which HIP brings with it. */
#include <hsa/hsa_ext_amd.h>
#include <stdlib.h>

#include "machine.h"

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value) {
    if (!machine_is_running())
        return HSA_STATUS_ERROR_NOT_INITIALIZED;
    if (attribute != HSA_SYSTEM_INFO_VERSION_MAJOR)
        return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    *(uint16_t *)value = 1;
    return HSA_STATUS_SUCCESS;
}

/* It exports the whole block. */
hsa_status_t hsa_amd_portable_export_dmabuf(const void *address, size_t size, int *fd,
                                            uint64_t *offset) {
    const block *memory = block_at(address);
    if (!memory || getenv("STANDIN_NO_DMABUF"))
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    *offset = (uint64_t)((const char *)address - memory->address);
    if (*offset + size > memory->size)
        return HSA_STATUS_ERROR_INVALID_ALLOCATION;
    *fd = machine_dmabuf(memory, 0);
    return HSA_STATUS_SUCCESS;
}

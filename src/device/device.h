/* GPUs, through one table that is filled at run time from whichever driver is there.
 *
 * Nothing above this folder names a vendor. Every call is safe from any thread, and leaves that
 * thread's current device as it was. A driver is never unloaded, and is of no use in the child of
 * a fork. */
#ifndef DN_DEVICE_DEVICE_H
#define DN_DEVICE_DEVICE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "danaus/base.h"

enum { DN_MAX_DEVICES = 64, DN_HOST_MEMORY = -1 };

/* The driver's own handles, so torch's streams fit. NULL is the device's default stream. */
typedef struct dn_device_stream dn_device_stream;
typedef struct dn_device_event dn_device_event;

typedef struct dn_device_info {
    char name[256];
    char pci[32]; /* as sysfs writes it: 0000:3b:00.0 */
    uint8_t uuid[16];
    size_t memory;
} dn_device_info;

typedef struct dn_device_pointer {
    int device;  /* or DN_HOST_MEMORY */
    bool pinned; /* whether it is host memory that the driver knows */
    /* The device's allocation that holds it, which under a pooling allocator holds other tensors
     * too. Zero if the driver does not say. */
    void *base;
    size_t size;
} dn_device_pointer;

/* What another process on this host needs to map an allocation. Plain bytes. */
typedef struct dn_device_share {
    uint8_t handle[64];
    uint64_t offset; /* of the shared pointer in its allocation */
} dn_device_share;

/* Address space with physical memory mapped in, which a descriptor can share. */
typedef struct dn_device_virtual {
    void *data;
    size_t size; /* rounded up to the device's granularity */
    uint64_t handle;
} dn_device_virtual;

/* A call that the driver refuses is DANAUS_ESYSTEM or DANAUS_ENOMEM, with the driver's words. One
 * that this driver lacks is DANAUS_ENOTFOUND. Calls that release something cannot fail. */
typedef struct dn_device_ops {
    const char *platform; /* as GPU_PLATFORM names it */
    const char *library;  /* the path of the copy in use */
    int version;          /* 100 * major + minor */
    int count;            /* of visible devices, at least one */

    danaus_status (*describe)(int device, dn_device_info *info);
    /* Any address will do: what the driver does not know is host memory, as is pinned memory. */
    void (*locate)(const void *address, dn_device_pointer *pointer);
    /* Makes `device` current on this thread for good. For our own threads. */
    danaus_status (*bind)(int device);

    danaus_status (*allocate)(int device, size_t size, void **data);
    void (*free)(int device, void *data);
    /* Host memory that any device can copy to and from by itself. */
    danaus_status (*allocate_pinned)(int device, size_t size, void **data);
    void (*free_pinned)(int device, void *data);

    /* It does not synchronise with the default stream. */
    danaus_status (*stream_create)(int device, dn_device_stream **stream);
    void (*stream_destroy)(int device, dn_device_stream *stream);
    danaus_status (*stream_synchronize)(int device, dn_device_stream *stream);
    /* What is queued from now on waits for the event's latest record. The host does not. */
    danaus_status (*stream_wait)(int device, dn_device_stream *stream, dn_device_event *event);

    danaus_status (*event_create)(int device, dn_device_event **event);
    void (*event_destroy)(int device, dn_device_event *event);
    danaus_status (*event_record)(int device, dn_device_event *event, dn_device_stream *stream);
    danaus_status (*event_query)(int device, dn_device_event *event, bool *reached);
    danaus_status (*event_synchronize)(int device, dn_device_event *event);

    /* Queue a copy in any direction, and a fill with zeros. */
    danaus_status (*copy)(int device, void *to, const void *from, size_t size,
                          dn_device_stream *stream);
    danaus_status (*zero)(int device, void *data, size_t size, dn_device_stream *stream);

    danaus_status (*virtual_create)(int device, size_t size, dn_device_virtual *memory);
    /* The caller closes the descriptor, and may do so once it has been imported. */
    danaus_status (*virtual_export)(int device, const dn_device_virtual *memory, int *fd);
    danaus_status (*virtual_import)(int device, int fd, size_t size, dn_device_virtual *memory);
    void (*virtual_free)(int device, dn_device_virtual *memory);

    /* For memory from `allocate` or from torch's default allocator. It gives access to the whole
     * allocation, and cannot be opened by the process that shared it. */
    danaus_status (*share)(int device, const void *data, dn_device_share *share);
    danaus_status (*share_open)(int device, const dn_device_share *share, void **data);
    void (*share_close)(int device, const dn_device_share *share, void *data);

    /* A dmabuf in which `data` is at `offset`, as ibv_reg_dmabuf_mr takes them with `data` for its
     * iova. It may hold more than was asked for. The caller closes the descriptor. */
    danaus_status (*export_dmabuf)(int device, const void *data, size_t size, int *fd,
                                   uint64_t *offset);
} dn_device_ops;

/* Loads and starts the driver, once, preferring a copy that the process has mapped.
 * DANAUS_ENOTFOUND, with the reason, if there is no driver or no device, or GPU_PLATFORM is cpu. */
danaus_status dn_device_open(const dn_device_ops **ops);

/* The same table, if this process is using a GPU already; else NULL, and then all of its memory is
 * host memory. Loads nothing. */
const dn_device_ops *dn_device_in_use(void);

/* The device that holds `address`, or DN_HOST_MEMORY. Loads nothing. */
int dn_device_of(const void *address);

/* Copies between any two kinds of memory, and returns when it is done. Pageable host memory goes
 * through pooled pinned buffers, so that the device's copies overlap the processor's. It waits for
 * no stream: work that writes `from` or uses `to` must have finished. */
danaus_status dn_device_copy(void *to, const void *from, size_t size);

#endif /* DN_DEVICE_DEVICE_H */

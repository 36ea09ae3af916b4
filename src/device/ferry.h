/* A ferry: pinned buffers and the streams that carry them to and from one device.
 *
 * Pinning is slow, and freeing pinned memory waits for the whole device, so ferries are pooled for
 * the life of the process: one for each transfer that has run at the same time. */
#ifndef DN_DEVICE_FERRY_H
#define DN_DEVICE_FERRY_H

#include "device/device.h"

/* While the device fills or empties one slot, the processor works on the other. */
enum { DN_FERRY_SLOTS = 2, DN_FERRY_SLOT_SIZE = 8 << 20 };

/* One direction: its stream, and for each slot the end of its latest copy. */
typedef struct dn_ferry_way {
    dn_device_stream *stream;
    dn_device_event *done[DN_FERRY_SLOTS];
} dn_ferry_way;

typedef struct dn_ferry {
    const dn_device_ops *ops;
    int device;
    uint8_t *pinned;
    dn_ferry_way down; /* to the host */
    dn_ferry_way up;
    struct dn_ferry *next;
} dn_ferry;

danaus_status dn_ferry_borrow(const dn_device_ops *ops, int device, dn_ferry **ferry);
/* Waits for its copies. Gives `status`, or if that is DANAUS_OK, how they went. */
danaus_status dn_ferry_return(dn_ferry *ferry, danaus_status status);

/* Chunks take the slots in turn. */
static inline uint8_t *dn_ferry_slot(const dn_ferry *ferry, size_t chunk) {
    return ferry->pinned + chunk % DN_FERRY_SLOTS * DN_FERRY_SLOT_SIZE;
}

static inline danaus_status dn_ferry_copy(const dn_ferry *ferry, const dn_ferry_way *way, void *to,
                                          const void *from, size_t size) {
    return ferry->ops->copy(ferry->device, to, from, size, way->stream);
}

/* Notes that all of a chunk's copies in that direction are queued. */
static inline danaus_status dn_ferry_mark(const dn_ferry *ferry, const dn_ferry_way *way,
                                          size_t chunk) {
    return ferry->ops->event_record(ferry->device, way->done[chunk % DN_FERRY_SLOTS], way->stream);
}

/* Waits for the latest marked copies of a chunk's slot. */
static inline danaus_status dn_ferry_await(const dn_ferry *ferry, const dn_ferry_way *way,
                                           size_t chunk) {
    return ferry->ops->event_synchronize(ferry->device, way->done[chunk % DN_FERRY_SLOTS]);
}

#endif /* DN_DEVICE_FERRY_H */

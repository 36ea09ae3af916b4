/* A communicator of the vendor's collective library, NCCL or RCCL.
 *
 * Nothing here waits for a peer: a call starts something, and `dn_communicator_poll` says when it
 * is over. One thread at a time uses a communicator, and must have bound its device. After any
 * failure it can only be discarded. */
#ifndef DN_DEVICE_COMMUNICATOR_H
#define DN_DEVICE_COMMUNICATOR_H

#include "device/device.h"

typedef struct dn_collective_library {
    const char *name;
    const char *path;
    int version; /* 10000 * major + 100 * minor + patch */
    bool shrinks;
} dn_collective_library;

/* Loads the library of a platform, once, preferring a copy that the process has mapped. It needs no
 * device. DANAUS_ENOTFOUND, with the reason, if there is none that can be aborted. */
danaus_status dn_collective_library_open(const char *platform,
                                         const dn_collective_library **library);

typedef struct dn_communicator dn_communicator;

/* One member makes it, and gives it to all. */
typedef struct dn_invitation {
    uint8_t bytes[128];
} dn_invitation;

typedef enum dn_library_verb {
    DN_LIBRARY_ALLREDUCE,
    DN_LIBRARY_REDUCE,
    DN_LIBRARY_REDUCE_SCATTER,
    DN_LIBRARY_ALLGATHER,
    DN_LIBRARY_BROADCAST,
    DN_LIBRARY_SEND,
    DN_LIBRARY_RECEIVE,
} dn_library_verb;

typedef enum dn_library_type {
    DN_LIBRARY_NO_TYPE,
    DN_LIBRARY_BYTE,
    DN_LIBRARY_INT8,
    DN_LIBRARY_INT32,
    DN_LIBRARY_INT64,
    DN_LIBRARY_FLOAT16,
    DN_LIBRARY_BFLOAT16,
    DN_LIBRARY_FLOAT32,
    DN_LIBRARY_FLOAT64,
} dn_library_type;

typedef enum dn_library_reduction {
    DN_LIBRARY_NO_REDUCTION,
    DN_LIBRARY_SUM,
    DN_LIBRARY_AVERAGE,
    DN_LIBRARY_PRODUCT,
    DN_LIBRARY_MINIMUM,
    DN_LIBRARY_MAXIMUM,
    DN_LIBRARY_SCALED_SUM, /* of bfloat16, float32 or float64, each member's by its own factor */
} dn_library_reduction;

typedef struct dn_library_call {
    dn_library_verb verb;
    const void *from;
    void *to;
    size_t count; /* of elements; of one member's share where there is one for each */
    size_t peer;
} dn_library_call;

/* Calls that run as one. */
typedef struct dn_library_batch {
    const dn_library_call *calls;
    size_t count;
    dn_library_type type;
    dn_library_reduction reduction;
    double factor;
} dn_library_batch;

/* These need the library to be open. */
danaus_status dn_communicator_invite(dn_invitation *invitation);
/* Gives a communicator even if it fails. */
danaus_status dn_communicator_join(const dn_device_ops *ops, int device,
                                   const dn_invitation *invitation, size_t rank, size_t size,
                                   dn_communicator **communicator);
/* Goes on with the ranks in the set `kept`, of `size` before, who all make this call. */
danaus_status dn_communicator_shrink(dn_communicator *communicator, uint64_t kept, size_t size);
danaus_status dn_communicator_start(dn_communicator *communicator, const dn_library_batch *batch);
danaus_status dn_communicator_poll(dn_communicator *communicator, bool *over);

/* Where the calls run, behind whatever else is queued there. */
dn_device_stream *dn_communicator_stream(const dn_communicator *communicator);

/* Aborts and frees it on a thread of its own; with `wait`, returns once its kernels have ended.
 *
 * An abort may hang, often on another communicator's kernels. So after half of DANAUS_ABORT_TIMEOUT
 * all polls in the process fail, and after the whole of it the process ends. Harmless on NULL. */
void dn_communicator_discard(dn_communicator *communicator, bool wait);

#endif /* DN_DEVICE_COMMUNICATOR_H */

/* What one member asks of a collective, and what came of it. */
#ifndef DN_COLLECTIVE_OPERATION_H
#define DN_COLLECTIVE_OPERATION_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "collective/element.h"
#include "collective/tree.h"
#include "danaus/base.h"

/* A set of members is the bits of one word. */
enum { DN_MAX_MEMBERS = 64 };
/* The most partial sums that one member can give. */
enum { DN_MAX_PARTS = 64 };

typedef enum dn_collective {
    DN_BARRIER,
    DN_ALLREDUCE,           /* one input or none, one output */
    DN_ALLREDUCE_TREE,      /* an input for each of `subtrees`, one output */
    DN_ALLREDUCE_QUANTIZED, /* one input or none, one output */
    DN_REDUCE_SCATTER,      /* an input for each member, one output */
    DN_ALLGATHER,           /* one input, an output for each member */
    DN_ALLTOALL,            /* an input and an output for each member */
    DN_BROADCAST,           /* one output, which `peer` sends */
    DN_SEND,                /* one input, for `peer` */
    DN_RECEIVE,             /* one output, from `peer` */
    DN_COLLECTIVES,
} dn_collective;

typedef struct dn_span {
    void *data;
    size_t size;
} dn_span;

/* But for the status and message, it is the same on all members that succeed. */
typedef struct dn_outcome {
    danaus_status status;
    char message[256];
    double weight;         /* the sum of the members' weights */
    uint64_t contributors; /* the members that gave an input */
    bool finite;           /* whether all of a floating-point sum is finite */
    uint64_t nonfinite;    /* the members whose input is not (Q6) */
    /* It stayed on the GPUs, and so nothing was checked for being finite. If that was asked for
     * and could not be, `message` says why. */
    bool direct;
} dn_outcome;

/* Inputs are only read. An output may be the very same memory as the input that it stands for,
 * and holds nothing of use after a failure. */
typedef struct dn_operation {
    dn_collective kind;
    const dn_span *inputs;
    size_t input_count;
    const dn_span *outputs;
    size_t output_count;
    uint64_t timeout_ns; /* from when it starts to run */

    /* DN_SUM is the sum of scale * input; DN_AVERAGE divides that by the sum of the weights. */
    dn_dtype dtype;
    dn_reduction reduction;
    double scale;
    double weight;

    uint32_t leaves;
    const dn_subtree *subtrees;

    /* Error feedback: `residual` is added to the input, and what rounding then loses goes to
     * `next_residual`. Either may be NULL. */
    const float *residual;
    float *next_residual;

    size_t peer;
    uint64_t tag;

    /* If set, all arrays are on `device`, on every member, and may be used once this is reached.
     * With `direct` on all members, the vendor's library carries them if it can. */
    struct dn_device_event *ready;
    int device;
    bool direct;

    /* If set, dn_group_run calls it now and then while it waits; true aborts the epoch. */
    bool (*interrupted)(void *context);
    void *context;

    dn_outcome outcome;

    /* The group's own. */
    struct dn_operation *next;
    uint64_t deadline_ns;
    size_t moved;
    _Atomic uint32_t state;
} dn_operation;

/* DANAUS_EINVAL unless the operation makes sense in a group of that many members. */
danaus_status dn_operation_check(const dn_operation *operation, size_t members, size_t rank);

/* Makes the operation pending, with a blank outcome. */
void dn_operation_reset(dn_operation *operation);
/* DANAUS_OK once the operation is done; else DANAUS_ETIMEDOUT or DANAUS_EINTR, with no message. */
danaus_status dn_operation_wait(dn_operation *operation, uint64_t deadline_ns);
bool dn_operation_is_done(const dn_operation *operation);
/* Records `status`, with danaus_last_error if it is a failure, and hands the operation back. */
void dn_operation_finish(dn_operation *operation, danaus_status status);

const char *dn_collective_name(dn_collective kind);
bool dn_collective_reduces(dn_collective kind);

static inline bool dn_operation_is_message(const dn_operation *operation) {
    return operation->kind == DN_SEND || operation->kind == DN_RECEIVE;
}

static inline uint64_t dn_member_bit(size_t member) {
    return UINT64_C(1) << member;
}

#endif /* DN_COLLECTIVE_OPERATION_H */

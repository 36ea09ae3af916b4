/* What Danaus declares of NCCL, which RCCL follows. tests/gpu/headers/collectives.c checks each
 * call, constant and layout here against both vendors' headers. */
#ifndef DN_DEVICE_NCCL_API_H
#define DN_DEVICE_NCCL_API_H

#include "device/device.h"

typedef int dn_nccl_result;
typedef int dn_nccl_type;
typedef int dn_nccl_op;
typedef int dn_nccl_residence;
typedef struct dn_nccl_comm_tag *dn_nccl_comm;
typedef dn_device_stream *dn_nccl_stream;

typedef struct dn_nccl_id {
    char internal[128];
} dn_nccl_id;

/* The fields of version 2.18, and the one that took its padding. Libraries copy `size` bytes of it
 * over their defaults. */
typedef struct dn_nccl_config {
    size_t size;
    unsigned magic;
    unsigned version;
    int blocking;
    int cluster_size;
    int min_blocks;
    int max_blocks;
    const char *network;
    int split_share;
    int traffic_class;
} dn_nccl_config;

#define DN_NCCL_MAGIC 0xcafebeefU

/* clang-format off */

#define DN_NCCL_CONSTANTS(X) \
    X(DN_NCCL_CONFIG_VERSION, 21800, NCCL_VERSION(2, 18, 0)) \
    X(DN_NCCL_UNSET, INT32_MIN, NCCL_CONFIG_UNDEF_INT) \
    X(DN_NCCL_IN_PROGRESS, 7, ncclInProgress) \
    X(DN_NCCL_SHRINK_ABORT, 1, NCCL_SHRINK_ABORT) \
    X(DN_NCCL_ON_HOST, 1, ncclScalarHostImmediate) \
    X(DN_NCCL_SUM, 0, ncclSum) \
    X(DN_NCCL_PRODUCT, 1, ncclProd) \
    X(DN_NCCL_MAXIMUM, 2, ncclMax) \
    X(DN_NCCL_MINIMUM, 3, ncclMin) \
    X(DN_NCCL_AVERAGE, 4, ncclAvg) \
    X(DN_NCCL_INT8, 0, ncclInt8) \
    X(DN_NCCL_UINT8, 1, ncclUint8) \
    X(DN_NCCL_INT32, 2, ncclInt32) \
    X(DN_NCCL_INT64, 4, ncclInt64) \
    X(DN_NCCL_FLOAT16, 6, ncclFloat16) \
    X(DN_NCCL_FLOAT32, 7, ncclFloat32) \
    X(DN_NCCL_FLOAT64, 8, ncclFloat64) \
    X(DN_NCCL_BFLOAT16, 9, ncclBfloat16)

/* Whether it must be there, our name, the symbol, the result, the parameters. */
#define DN_NCCL_CALLS(X) \
    X(DN_REQUIRED, version, ncclGetVersion, dn_nccl_result, (int *)) \
    X(DN_REQUIRED, explain, ncclGetErrorString, const char *, (dn_nccl_result)) \
    X(DN_REQUIRED, last_error, ncclGetLastError, const char *, (dn_nccl_comm)) \
    X(DN_REQUIRED, unique_id, ncclGetUniqueId, dn_nccl_result, (dn_nccl_id *)) \
    X(DN_REQUIRED, init, ncclCommInitRankConfig, dn_nccl_result, (dn_nccl_comm *, int, dn_nccl_id, int, dn_nccl_config *)) \
    X(DN_OPTIONAL, shrink, ncclCommShrink, dn_nccl_result, (dn_nccl_comm, int *, int, dn_nccl_comm *, dn_nccl_config *, int)) \
    X(DN_REQUIRED, state, ncclCommGetAsyncError, dn_nccl_result, (dn_nccl_comm, dn_nccl_result *)) \
    X(DN_REQUIRED, abort, ncclCommAbort, dn_nccl_result, (dn_nccl_comm)) \
    X(DN_REQUIRED, group_start, ncclGroupStart, dn_nccl_result, (void)) \
    X(DN_REQUIRED, group_end, ncclGroupEnd, dn_nccl_result, (void)) \
    X(DN_REQUIRED, scaled_sum, ncclRedOpCreatePreMulSum, dn_nccl_result, (dn_nccl_op *, void *, dn_nccl_type, dn_nccl_residence, dn_nccl_comm)) \
    X(DN_REQUIRED, destroy_op, ncclRedOpDestroy, dn_nccl_result, (dn_nccl_op, dn_nccl_comm)) \
    X(DN_REQUIRED, allreduce, ncclAllReduce, dn_nccl_result, (const void *, void *, size_t, dn_nccl_type, dn_nccl_op, dn_nccl_comm, dn_nccl_stream)) \
    X(DN_REQUIRED, reduce, ncclReduce, dn_nccl_result, (const void *, void *, size_t, dn_nccl_type, dn_nccl_op, int, dn_nccl_comm, dn_nccl_stream)) \
    X(DN_REQUIRED, reduce_scatter, ncclReduceScatter, dn_nccl_result, (const void *, void *, size_t, dn_nccl_type, dn_nccl_op, dn_nccl_comm, dn_nccl_stream)) \
    X(DN_REQUIRED, allgather, ncclAllGather, dn_nccl_result, (const void *, void *, size_t, dn_nccl_type, dn_nccl_comm, dn_nccl_stream)) \
    X(DN_REQUIRED, broadcast, ncclBroadcast, dn_nccl_result, (const void *, void *, size_t, dn_nccl_type, int, dn_nccl_comm, dn_nccl_stream)) \
    X(DN_REQUIRED, send, ncclSend, dn_nccl_result, (const void *, size_t, dn_nccl_type, int, dn_nccl_comm, dn_nccl_stream)) \
    X(DN_REQUIRED, receive, ncclRecv, dn_nccl_result, (void *, size_t, dn_nccl_type, int, dn_nccl_comm, dn_nccl_stream))

/* NOLINTBEGIN(bugprone-macro-parentheses): these declare names and lists of parameters. */
#define DN_NCCL_CONSTANT(name, value, theirs) name = (value),
#define DN_NCCL_FIELD(need, name, symbol, result, parameters) result (*name) parameters;
/* NOLINTEND(bugprone-macro-parentheses) */

enum { DN_NCCL_CONSTANTS(DN_NCCL_CONSTANT) };

typedef struct dn_nccl_api { DN_NCCL_CALLS(DN_NCCL_FIELD) } dn_nccl_api;

/* clang-format on */

#endif /* DN_DEVICE_NCCL_API_H */

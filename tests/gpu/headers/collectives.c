/* device/nccl_api.h against NCCL's header or RCCL's, in the manner of driver.c. */
#include "../collective_library.h"
#include "check.h"
#include "device/nccl_api.h"

#define CONSTANT(name, value, theirs) SAME_VALUE(name, theirs)
#define CALL(need, name, symbol, result, parameters) SAME_PROTOTYPE(symbol, result, parameters)

SAME_VALUE(0, ncclSuccess)
DN_NCCL_CONSTANTS(CONSTANT)

SAME_WORD(dn_nccl_result, ncclResult_t)
SAME_WORD(dn_nccl_type, ncclDataType_t)
SAME_WORD(dn_nccl_op, ncclRedOp_t)
SAME_WORD(dn_nccl_residence, ncclScalarResidence_t)
SAME_WORD(dn_nccl_comm, ncclComm_t)
SAME_WORD(dn_nccl_stream, library_stream)
SAME_SIZE(dn_nccl_id, ncclUniqueId)

static_assert(sizeof(dn_nccl_config) <= sizeof(ncclConfig_t), "ours is the start of theirs");
SAME_FIELD(dn_nccl_config, size, ncclConfig_t, size)
SAME_FIELD(dn_nccl_config, magic, ncclConfig_t, magic)
SAME_FIELD(dn_nccl_config, version, ncclConfig_t, version)
SAME_FIELD(dn_nccl_config, blocking, ncclConfig_t, blocking)
SAME_FIELD(dn_nccl_config, cluster_size, ncclConfig_t, cgaClusterSize)
SAME_FIELD(dn_nccl_config, min_blocks, ncclConfig_t, minCTAs)
SAME_FIELD(dn_nccl_config, max_blocks, ncclConfig_t, maxCTAs)
SAME_FIELD(dn_nccl_config, network, ncclConfig_t, netName)
SAME_FIELD(dn_nccl_config, split_share, ncclConfig_t, splitShare)
SAME_FIELD(dn_nccl_config, traffic_class, ncclConfig_t, trafficClass)
#ifdef NCCL_API_MAGIC
SAME_VALUE(DN_NCCL_MAGIC, NCCL_API_MAGIC)
#endif

#define dn_nccl_result ncclResult_t
#define dn_nccl_type ncclDataType_t
#define dn_nccl_op ncclRedOp_t
#define dn_nccl_residence ncclScalarResidence_t
#define dn_nccl_comm ncclComm_t
#define dn_nccl_stream library_stream
#define dn_nccl_id ncclUniqueId
#define dn_nccl_config ncclConfig_t
DN_NCCL_CALLS(CALL)

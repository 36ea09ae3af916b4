/* A stand-in for NCCL or RCCL, in their non-blocking mode. Ranks meet in a file in STANDIN_FOLDER.
 *
 * As in the real ones, a call reaches its stream only some time after it returns, and a kernel
 * whose peer is gone waits until its communicator is aborted. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "../collective_library.h"
#include "machine.h"

enum { RANKS = MACHINE_MOST_GPUS, PIPE_SIZE = 1 << 20, MOST_CALLS = 2 * RANKS, NAP_US = 200 };
enum { OWN_OP = ncclNumOps + 1 };

/* What tests read, and what they set. */
atomic_int standin_inits, standin_shrinks, standin_kernels, standin_kernels_started;
atomic_int standin_failing_inits, standin_kernels_stall, standin_kernels_fail;
atomic_int standin_abort_hangs, standin_abort_awaits_all_kernels;

typedef struct pipe_end {
    atomic_size_t held;
    char data[PIPE_SIZE];
} pipe_end;

typedef struct world {
    atomic_int gpus[RANKS]; /* each rank's, from one */
    pipe_end pipes[RANKS][RANKS];
} world;

typedef struct flow {
    char *data;
    size_t size;
    size_t moved;
    int peer;
    bool sends;
} flow;

/* Rank `i` gives `from + i * stride` to each of `targets`, and gets a share from each of `sources`,
 * which it reduces or lays end to end. */
typedef struct call {
    const char *from;
    char *to;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    bool reduces;
    bool scatters;
    unsigned targets;
    unsigned sources;
} call;

typedef struct kernel {
    ncclComm_t comm;
    stream *queue;
    call calls[MOST_CALLS];
    int count;
    double factor;
} kernel;

struct ncclComm {
    char name[sizeof(ncclUniqueId)];
    world *shared;
    int rank, size, device;
    bool connected, has_own_op;
    double factor;
    _Atomic ncclResult_t error;
    atomic_bool aborted;
    atomic_int kernels;
    /* What the library's own thread would be doing, which here takes a few polls. */
    int polls_left;
    kernel *launch;
    ncclComm_t child, *child_handle;
};

static _Thread_local kernel *group;

ncclResult_t ncclGetVersion(int *version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char *ncclGetErrorString(ncclResult_t result) {
    return result == ncclInvalidUsage ? "invalid usage" : "unhandled system error";
}

const char *ncclGetLastError(ncclComm_t comm) {
    return comm ? "" : "as the stand-in was told";
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    unsigned long long name;
    if (getrandom(&name, sizeof name, 0) < 0)
        return ncclSystemError;
    snprintf(id->internal, sizeof id->internal, "%llx", name);
    return ncclSuccess;
}

static bool is_valid(const ncclConfig_t *given) {
    ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER, config = defaults;
    memcpy(&config, given, given->size < sizeof config ? given->size : sizeof config);
    return config.magic == defaults.magic && !config.blocking && !config.netName &&
           config.cgaClusterSize == defaults.cgaClusterSize && config.minCTAs == defaults.minCTAs &&
           config.maxCTAs == defaults.maxCTAs && config.splitShare == defaults.splitShare &&
           config.trafficClass == defaults.trafficClass;
}

static ncclComm_t enter(const char *name, int rank, int size) {
    ncclComm_t comm = calloc(1, sizeof *comm);
    *comm = (struct ncclComm){.rank = rank, .size = size, .device = machine_current()};
    snprintf(comm->name, sizeof comm->name, "%s", name);
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("STANDIN_FOLDER"), name);
    int fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (fd < 0 || ftruncate(fd, sizeof(world)) < 0)
        abort();
    comm->shared = mmap(NULL, sizeof(world), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (standin_failing_inits) {
        standin_failing_inits--;
        comm->error = ncclSystemError;
    } else {
        comm->shared->gpus[rank] = machine_physical(comm->device) + 1;
    }
    standin_objects++;
    return comm;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    if (!is_valid(config) || machine_current() < 0 || size > RANKS)
        return ncclInvalidArgument;
    standin_inits++;
    *comm = enter(id.internal, rank, size);
    return ncclInProgress;
}

static bool is_idle(ncclComm_t comm) {
    return comm->connected && !comm->polls_left && !comm->error &&
           comm->device == machine_current();
}

#ifndef WITHOUT_SHRINK
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int count, ncclComm_t *child,
                            ncclConfig_t *config, int flags) {
    if (!is_idle(comm) || !is_valid(config) || count < 1 || flags != NCCL_SHRINK_ABORT)
        return ncclInvalidUsage;
    int rank = comm->rank;
    unsigned gone = 0;
    for (int i = 0; i < count; i++) {
        rank -= excluded[i] < comm->rank;
        gone |= 1U << excluded[i];
    }
    char name[sizeof comm->name];
    snprintf(name, sizeof name, "%.100s-%x", comm->name, gone);
    standin_shrinks++;
    comm->child = enter(name, rank, comm->size - count);
    comm->child_handle = child;
    comm->polls_left = 2;
    *child = NULL;
    return ncclInProgress;
}
#endif

static size_t size_of(ncclDataType_t type) {
    static const size_t sizes[] = {[ncclInt8] = 1,     [ncclUint8] = 1,   [ncclInt32] = 4,
                                   [ncclInt64] = 8,    [ncclFloat16] = 2, [ncclFloat32] = 4,
                                   [ncclBfloat16] = 2, [ncclFloat64] = 8};
    return sizes[type];
}

/* Tests keep to values that these hold exactly. */
#define EACH_TYPE(X)                                                                               \
    X(ncclInt8, int8_t)                                                                            \
    X(ncclUint8, uint8_t)                                                                          \
    X(ncclInt32, int32_t)                                                                          \
    X(ncclInt64, int64_t) X(ncclFloat16, _Float16) X(ncclFloat32, float) X(ncclFloat64, double)

typedef union brain_float {
    float whole;
    uint16_t halves[2];
} brain_float;

static double load(ncclDataType_t type, const void *array, size_t i) {
#define LOAD(name, element)                                                                        \
    if (type == (name))                                                                            \
        return (double)((const element *)array)[i];
    EACH_TYPE(LOAD)
    return (brain_float){.halves = {0, ((const uint16_t *)array)[i]}}.whole;
}

static void store(ncclDataType_t type, void *array, size_t i, double value) {
#define STORE(name, element)                                                                       \
    if (type == (name))                                                                            \
        ((element *)array)[i] = (element)value;
    EACH_TYPE(STORE)
    if (type == ncclBfloat16)
        ((uint16_t *)array)[i] = (brain_float){(float)value}.halves[1];
}

static double combine(ncclRedOp_t op, double a, double b) {
    if (op == ncclMin || op == ncclMax)
        return (a < b) == (op == ncclMin) ? a : b;
    return op == ncclProd ? a * b : a + b;
}

static void deliver(const call *made, const flow *shares, int count) {
    if (!count)
        return;
    char *to = machine_reach(made->to, shares->size * (made->reduces ? 1 : (size_t)count));
    for (int share = 0; !made->reduces && share < count; share++)
        memcpy(to + (size_t)share * shares->size, shares[share].data, shares->size);
    for (size_t i = 0; made->reduces && i < made->count; i++) {
        double value = load(made->type, shares->data, i);
        for (int share = 1; share < count; share++)
            value = combine(made->op, value, load(made->type, shares[share].data, i));
        store(made->type, to, i, made->op == ncclAvg ? value / count : value);
    }
}

static int add_flows(const kernel *job, const call *made, flow *flows, bool sends) {
    size_t size = made->count * size_of(made->type);
    int count = 0;
    for (int peer = 0; peer < job->comm->size; peer++) {
        if (!((sends ? made->targets : made->sources) >> peer & 1))
            continue;
        char *data = calloc(1, size);
        flows[count++] = (flow){data, size, 0, peer, sends};
        if (sends)
            memcpy(data, machine_reach(made->from + made->scatters * (size_t)peer * size, size),
                   size);
        for (size_t i = 0; sends && (int)made->op == OWN_OP && i < made->count; i++)
            store(made->type, data, i, load(made->type, data, i) * job->factor);
    }
    return count;
}

/* False while something is left. Each pipe carries its flows in order. */
static bool move(ncclComm_t comm, flow *flows, int count) {
    unsigned waiting[2] = {0};
    for (flow *next = flows; next < flows + count; next++) {
        pipe_end *end = next->sends ? &comm->shared->pipes[comm->rank][next->peer]
                                    : &comm->shared->pipes[next->peer][comm->rank];
        size_t left = next->size - next->moved, size = left < PIPE_SIZE ? left : PIPE_SIZE;
        if (size && !(waiting[next->sends] >> next->peer & 1) && !end->held == next->sends) {
            char *own = next->data + next->moved;
            memcpy(next->sends ? end->data : own, next->sends ? own : end->data, size);
            end->held = next->sends ? size : 0;
            next->moved += size;
        }
        waiting[next->sends] |= (unsigned)(next->moved < next->size) << next->peer;
    }
    return !(waiting[0] | waiting[1]);
}

static void run_kernel(void *context) {
    kernel *job = context;
    ncclComm_t comm = job->comm;
    flow flows[MOST_CALLS * 2 * RANKS];
    int count = 0, first_share[MOST_CALLS], shares[MOST_CALLS];
    standin_kernels_started++;
    for (int i = 0; i < job->count; i++) {
        first_share[i] = count += add_flows(job, &job->calls[i], flows + count, true);
        count += shares[i] = add_flows(job, &job->calls[i], flows + count, false);
    }
    if (standin_kernels_fail)
        comm->error = ncclRemoteError;
    while (!comm->aborted && !comm->error && (standin_kernels_stall || !move(comm, flows, count)))
        usleep(NAP_US);
    /* An aborted kernel writes rubbish. */
    for (int i = 0; i < job->count; i++)
        deliver(&job->calls[i], flows + first_share[i], shares[i]);
    for (int i = 0; i < count; i++)
        free(flows[i].data);
    free(job);
    standin_kernels--;
    comm->kernels--;
}

static ncclResult_t connection_state(ncclComm_t comm) {
    for (int rank = 0; rank < comm->size; rank++) {
        if (!comm->shared->gpus[rank])
            return ncclInProgress;
        for (int other = 0; other < rank; other++)
            if (comm->shared->gpus[other] == comm->shared->gpus[rank])
                return ncclInvalidUsage;
    }
    comm->connected = true;
    return ncclSuccess;
}

static void finish_in_background(ncclComm_t comm) {
    if (comm->child)
        *comm->child_handle = comm->child;
    if (comm->launch) {
        standin_kernels++;
        comm->kernels++;
        stream_run(comm->launch->queue, run_kernel, comm->launch);
    }
    comm->child = NULL;
    comm->launch = NULL;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    if (comm->polls_left) {
        if (!--comm->polls_left)
            finish_in_background(comm);
    }
    *state = comm->error ? comm->error : comm->polls_left ? ncclInProgress : connection_state(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    comm->aborted = true;
    finish_in_background(comm);
    while (comm->kernels || standin_abort_hangs ||
           (standin_abort_awaits_all_kernels && standin_kernels))
        usleep(NAP_US);
    munmap(comm->shared, sizeof(world));
    free(comm);
    standin_objects--;
    return ncclSuccess;
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    if (!is_idle(comm) || comm->has_own_op || residence != ncclScalarHostImmediate)
        return ncclInvalidUsage;
    comm->has_own_op = true;
    comm->factor = load(type, scalar, 0);
    /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): as the real library does. */
    *op = (ncclRedOp_t)OWN_OP;
    return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    if (!is_idle(comm) || (int)op != OWN_OP)
        return ncclInvalidUsage;
    comm->has_own_op = false;
    return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) {
    if (group)
        return ncclInvalidUsage;
    group = calloc(1, sizeof *group);
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    kernel *job = group;
    group = NULL;
    if (!job->count) {
        free(job);
        return ncclSuccess;
    }
    job->comm->launch = job;
    job->comm->polls_left = 3;
    return ncclInProgress;
}

static ncclResult_t add(ncclComm_t comm, library_stream handle, call made) {
    if (!group || !is_idle(comm) || !stream_of(handle) || group->count == MOST_CALLS)
        return ncclInvalidUsage;
    group->comm = comm;
    group->queue = stream_of(handle);
    group->factor = comm->factor;
    group->calls[group->count++] = made;
    return ncclSuccess;
}

#define ALL (~0U)

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, library_stream handle) {
    return add(comm, handle, (call){from, to, count, type, op, true, false, ALL, ALL});
}

ncclResult_t ncclReduce(const void *from, void *to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, library_stream handle) {
    unsigned sources = root == comm->rank ? ALL : 0;
    return add(comm, handle, (call){from, to, count, type, op, true, false, 1U << root, sources});
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, library_stream handle) {
    return add(comm, handle, (call){from, to, count, type, op, true, true, ALL, ALL});
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, library_stream handle) {
    return add(comm, handle, (call){from, to, count, type, .targets = ALL, .sources = ALL});
}

ncclResult_t ncclBroadcast(const void *from, void *to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, library_stream handle) {
    unsigned targets = root == comm->rank ? ALL : 0;
    return add(comm, handle,
               (call){from, to, count, type, .targets = targets, .sources = 1U << root});
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, library_stream handle) {
    return add(comm, handle, (call){from, NULL, count, type, .targets = 1U << peer});
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      library_stream handle) {
    return add(comm, handle, (call){NULL, to, count, type, .sources = 1U << peer});
}

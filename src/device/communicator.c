#include "device/communicator.h"

#include <assert.h>
#include <pthread.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "device/deadline.h"
#include "device/driver.h"
#include "device/nccl_api.h"

static_assert(sizeof(dn_invitation) == sizeof(dn_nccl_id), "an invitation is a unique id");

#define SYMBOL(need, name, symbol, result, parameters) {#symbol, offsetof(dn_nccl_api, name), need},

static const dn_symbol symbols[] = {DN_NCCL_CALLS(SYMBOL)};

/* Aborts of a non-blocking communicator may crash or hang before this. */
enum { OLDEST_VERSION = 22500, MOST_RANKS = 64 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static dn_nccl_api nccl;
static dn_collective_library loaded;

typedef enum phase { IDLE, JOINING, SHRINKING, LAUNCHING, RUNNING } phase;

struct dn_communicator {
    const dn_device_ops *ops;
    int device;
    dn_device_stream *stream;
    dn_device_event *ended;
    phase phase;
    dn_nccl_comm comm;
    /* The library's own thread reads and writes these until the phase ends. */
    dn_nccl_comm child;
    dn_nccl_config config;
    int excluded[MOST_RANKS];
    bool has_own_op;
    dn_nccl_op op;
};

static danaus_status load(const dn_vendor *vendor) {
    void *library;
    if (dn_library_load(&vendor->collectives, &library) ||
        dn_library_bind(library, symbols, DN_COUNT(symbols), &nccl))
        return DANAUS_ENOTFOUND;
    const char *path = dn_library_path(library);
    int version = 0;
    if (nccl.version(&version) || version < OLDEST_VERSION)
        return dn_fail(DANAUS_ENOTFOUND, "%s is of version %d.%d, and Danaus needs 2.%d", path,
                       version / 10000, version / 100 % 100, OLDEST_VERSION / 100 % 100);
    loaded = (dn_collective_library){vendor->collectives_name, path, version, nccl.shrink != NULL};
    return DANAUS_OK;
}

danaus_status dn_collective_library_open(const char *platform,
                                         const dn_collective_library **library) {
    const dn_vendor *vendor = strcmp(platform, dn_hip.platform) ? &dn_cuda : &dn_hip;
    if (strcmp(platform, vendor->platform) != 0)
        return dn_fail(DANAUS_EINVAL, "there is no platform \"%.100s\"", platform);
    const char *blocking = getenv("NCCL_COMM_BLOCKING");
    if (blocking && strtol(blocking, NULL, 0) == 1)
        return dn_fail(DANAUS_ENOTFOUND, "with NCCL_COMM_BLOCKING=1, a call cannot be aborted");
    pthread_mutex_lock(&lock);
    danaus_status status = loaded.name ? DANAUS_OK : load(vendor);
    if (!status && loaded.name != vendor->collectives_name)
        status = dn_fail(DANAUS_EINVAL, "this process has %s open", loaded.name);
    pthread_mutex_unlock(&lock);
    *library = status ? NULL : &loaded;
    return status;
}

static bool is_failure(dn_nccl_result result) {
    return result && result != DN_NCCL_IN_PROGRESS;
}

static danaus_status check(dn_nccl_result result, const char *what) {
    if (!is_failure(result))
        return DANAUS_OK;
    const char *detail = nccl.last_error(NULL);
    return dn_fail(DANAUS_ESYSTEM, "%s cannot %s: %s%s%s", loaded.name, what, nccl.explain(result),
                   detail && *detail ? ": " : "", detail ? detail : "");
}

danaus_status dn_communicator_invite(dn_invitation *invitation) {
    dn_nccl_id id = {0};
    danaus_status status = check(nccl.unique_id(&id), "start");
    memcpy(invitation, &id, sizeof id);
    return status;
}

static dn_nccl_config *configure(dn_communicator *self) {
    self->config = (dn_nccl_config){
        .size = sizeof self->config,
        .magic = DN_NCCL_MAGIC,
        .version = DN_NCCL_CONFIG_VERSION,
        .blocking = 0,
        .cluster_size = DN_NCCL_UNSET,
        .min_blocks = DN_NCCL_UNSET,
        .max_blocks = DN_NCCL_UNSET,
        .split_share = DN_NCCL_UNSET,
        .traffic_class = DN_NCCL_UNSET,
    };
    return &self->config;
}

danaus_status dn_communicator_join(const dn_device_ops *ops, int device,
                                   const dn_invitation *invitation, size_t rank, size_t size,
                                   dn_communicator **communicator) {
    dn_communicator *self = *communicator = dn_alloc(1, sizeof *self);
    *self = (dn_communicator){.ops = ops, .device = device, .phase = JOINING};
    danaus_status status = ops->stream_create(device, &self->stream);
    if (status || (status = ops->event_create(device, &self->ended)))
        return status;
    dn_nccl_id id;
    memcpy(&id, invitation, sizeof id);
    return check(nccl.init(&self->comm, (int)size, id, (int)rank, configure(self)), "connect");
}

danaus_status dn_communicator_shrink(dn_communicator *self, uint64_t kept, size_t size) {
    DN_ASSERT(self->phase == IDLE && nccl.shrink && size <= MOST_RANKS);
    int count = 0;
    for (size_t rank = 0; rank < size; rank++)
        if (!(kept >> rank & 1))
            self->excluded[count++] = (int)rank;
    self->phase = SHRINKING;
    /* In this mode the child shares nothing with its parent, whose other ranks may be dead. */
    return check(nccl.shrink(self->comm, self->excluded, count, &self->child, configure(self),
                             DN_NCCL_SHRINK_ABORT),
                 "shrink");
}

static dn_nccl_type type_of(dn_library_type type) {
    static const dn_nccl_type types[] = {
        [DN_LIBRARY_BYTE] = DN_NCCL_UINT8,      [DN_LIBRARY_INT8] = DN_NCCL_INT8,
        [DN_LIBRARY_INT32] = DN_NCCL_INT32,     [DN_LIBRARY_INT64] = DN_NCCL_INT64,
        [DN_LIBRARY_FLOAT16] = DN_NCCL_FLOAT16, [DN_LIBRARY_BFLOAT16] = DN_NCCL_BFLOAT16,
        [DN_LIBRARY_FLOAT32] = DN_NCCL_FLOAT32, [DN_LIBRARY_FLOAT64] = DN_NCCL_FLOAT64,
    };
    return types[type];
}

static dn_nccl_result choose_op(dn_communicator *self, const dn_library_batch *batch) {
    static const dn_nccl_op ops[] = {
        [DN_LIBRARY_SUM] = DN_NCCL_SUM,         [DN_LIBRARY_AVERAGE] = DN_NCCL_AVERAGE,
        [DN_LIBRARY_PRODUCT] = DN_NCCL_PRODUCT, [DN_LIBRARY_MINIMUM] = DN_NCCL_MINIMUM,
        [DN_LIBRARY_MAXIMUM] = DN_NCCL_MAXIMUM,
    };
    if (batch->reduction != DN_LIBRARY_SCALED_SUM) {
        self->op = ops[batch->reduction];
        return 0;
    }
    union {
        double wide;
        float single;
        uint32_t bits;
        uint16_t half;
    } factor = {batch->factor};
    if (batch->type != DN_LIBRARY_FLOAT64)
        factor.single = (float)batch->factor;
    if (batch->type == DN_LIBRARY_BFLOAT16)
        factor.half = (uint16_t)(factor.bits >> 16);
    dn_nccl_result result =
        nccl.scaled_sum(&self->op, &factor, type_of(batch->type), DN_NCCL_ON_HOST, self->comm);
    self->has_own_op = !result;
    return result;
}

static dn_nccl_result queue(const dn_communicator *self, const dn_library_call *call,
                            dn_nccl_type type) {
    const void *from = call->from;
    void *to = call->to;
    size_t count = call->count;
    int peer = (int)call->peer;
    switch (call->verb) {
    case DN_LIBRARY_ALLREDUCE:
        return nccl.allreduce(from, to, count, type, self->op, self->comm, self->stream);
    case DN_LIBRARY_REDUCE:
        return nccl.reduce(from, to, count, type, self->op, peer, self->comm, self->stream);
    case DN_LIBRARY_REDUCE_SCATTER:
        return nccl.reduce_scatter(from, to, count, type, self->op, self->comm, self->stream);
    case DN_LIBRARY_ALLGATHER:
        return nccl.allgather(from, to, count, type, self->comm, self->stream);
    case DN_LIBRARY_BROADCAST:
        return nccl.broadcast(from, to, count, type, peer, self->comm, self->stream);
    case DN_LIBRARY_SEND:
        return nccl.send(from, count, type, peer, self->comm, self->stream);
    default:
        return nccl.receive(to, count, type, peer, self->comm, self->stream);
    }
}

danaus_status dn_communicator_start(dn_communicator *self, const dn_library_batch *batch) {
    DN_ASSERT(self->phase == IDLE);
    self->phase = LAUNCHING;
    dn_nccl_result result = choose_op(self, batch);
    if (result || (result = nccl.group_start()))
        return check(result, "start a collective");
    for (size_t i = 0; !is_failure(result) && i < batch->count; i++)
        if (batch->calls[i].count)
            result = queue(self, &batch->calls[i], type_of(batch->type));
    /* Even after a failure, since the thread's group would otherwise stay open. */
    dn_nccl_result ended = nccl.group_end();
    return check(is_failure(result) ? result : ended, "start a collective");
}

static void abort_comm(dn_nccl_comm *comm) {
    if (*comm)
        nccl.abort(*comm);
    *comm = NULL;
}

static void abort_parent(void *context) {
    dn_communicator *self = context;
    self->ops->bind(self->device);
    abort_comm(&self->comm);
}

/* The library has finished its part on the host. */
static danaus_status advance(dn_communicator *self) {
    if (self->phase == LAUNCHING) {
        if (self->has_own_op)
            nccl.destroy_op(self->op, self->comm);
        self->has_own_op = false;
        self->phase = RUNNING;
        /* No sooner, since only now are the kernels on the stream. */
        return self->ops->event_record(self->device, self->ended, self->stream);
    }
    if (self->phase == JOINING) {
        self->phase = IDLE;
    } else if (self->phase == SHRINKING && __atomic_load_n(&self->child, __ATOMIC_ACQUIRE)) {
        dn_nccl_result state;
        dn_nccl_result asked = nccl.state(self->child, &state);
        if (asked || state)
            return check(asked ? asked : state, "shrink");
        dn_clean_up_by_deadline("aborting a communicator", abort_parent, self, true);
        self->comm = self->child;
        self->child = NULL;
        self->phase = IDLE;
    }
    return DANAUS_OK;
}

danaus_status dn_communicator_poll(dn_communicator *self, bool *over) {
    *over = false;
    if (dn_clean_up_is_stuck())
        return dn_fail(DANAUS_EABORTED, "another communicator's abort may be waiting for this one");
    bool ended = false;
    danaus_status status = DANAUS_OK;
    if (self->phase == RUNNING &&
        (status = self->ops->event_query(self->device, self->ended, &ended)))
        return status;
    /* After the event, since kernels also end when they fail. */
    dn_nccl_result state;
    dn_nccl_result asked = nccl.state(self->comm, &state);
    if (asked || state)
        return check(asked ? asked : state, self->phase < LAUNCHING ? "connect" : "go on");
    if (ended)
        self->phase = IDLE;
    status = advance(self);
    *over = self->phase == IDLE;
    return status;
}

dn_device_stream *dn_communicator_stream(const dn_communicator *self) {
    return self->stream;
}

static void destroy(void *context) {
    dn_communicator *self = context;
    abort_parent(self);
    abort_comm(&self->child);
    if (self->stream)
        self->ops->stream_synchronize(self->device, self->stream);
    self->ops->event_destroy(self->device, self->ended);
    self->ops->stream_destroy(self->device, self->stream);
    free(self);
}

void dn_communicator_discard(dn_communicator *self, bool wait) {
    if (self)
        dn_clean_up_by_deadline("aborting a communicator", destroy, self, wait);
}

/* One lock guards the fabric. A request is carried out while it is posted. */
#include "stand_in.h"

#include <errno.h>
#include <infiniband/verbs.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <unistd.h>

#undef ibv_query_port

#define REQUIRE(rule) ((rule) ? (void)0 : misused(#rule))

enum { MOST = 1024, DEEPEST = 64, GIDS = 4, ROUTABLE_GID = 3, READS_AT_ONCE = 16 };

typedef struct device {
    struct ibv_device base;
    const stand_in_device *traits;
    uint8_t number;
} device;

typedef struct context {
    struct ibv_context base;
    device device;
} context;

typedef struct region {
    struct ibv_mr base;
    uint64_t iova;
    unsigned access;
    void *mapping;
    size_t mapping_size;
} region;

typedef struct completions {
    struct ibv_cq base;
    struct ibv_wc entries[DEEPEST];
    size_t added, taken;
    unsigned unacknowledged;
    bool armed;
} completions;

typedef struct pair {
    struct ibv_qp base;
    struct ibv_qp_cap cap;
    struct ibv_qp_attr route; /* as it became ready to receive */
    uint32_t sequence;
    unsigned access;
    struct ibv_sge receives[DEEPEST];
    size_t posted, filled;
} pair;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const stand_in_device *installed;
static size_t installed_count;
static stand_in_faults faults;
static stand_in_counts counts;
/* Numbers and keys are indices, and the lowest is reused at once, which is the hardest case. */
static void *pairs[MOST], *regions[MOST];

static void misused(const char *rule) {
    (void)fprintf(stderr, "libibverbs is misused: %s does not hold\n", rule);
    abort();
}

static void *make(size_t size) {
    void *object = calloc(1, size);
    REQUIRE(object);
    pthread_mutex_lock(&lock);
    counts.objects++;
    pthread_mutex_unlock(&lock);
    return object;
}

static int unmake(void *object) {
    pthread_mutex_lock(&lock);
    counts.objects--;
    pthread_mutex_unlock(&lock);
    free(object);
    return 0;
}

static void enter(void **table, void *object, uint32_t *number) {
    pthread_mutex_lock(&lock);
    for (*number = 1; table[*number]; ++*number)
        REQUIRE(*number + 1 < MOST);
    table[*number] = object;
    pthread_mutex_unlock(&lock);
}

static void strike(void **table, uint32_t number) {
    pthread_mutex_lock(&lock);
    table[number] = NULL;
    pthread_mutex_unlock(&lock);
}

void stand_in_install(const stand_in_device *devices, size_t count) {
    installed = devices;
    installed_count = count;
}

void stand_in_break(stand_in_faults wanted) {
    pthread_mutex_lock(&lock);
    faults = wanted;
    pthread_mutex_unlock(&lock);
}

stand_in_counts stand_in_count(void) {
    pthread_mutex_lock(&lock);
    stand_in_counts now = counts;
    pthread_mutex_unlock(&lock);
    return now;
}

static const device *device_of(const struct ibv_context *opened) {
    return &((const context *)opened)->device;
}

static union ibv_gid gid_of(const device *nic, uint32_t index) {
    union ibv_gid local = {{0xfe, 0x80, [15] = nic->number}};
    union ibv_gid mapped = {{[10] = 0xff, 0xff, 10, [15] = nic->number}};
    return index < GIDS / 2 ? local : mapped;
}

static void complete(pair *at, struct ibv_wc entry) {
    completions *queue = (completions *)at->base.send_cq;
    REQUIRE(queue->added - queue->taken < (size_t)queue->base.cqe);
    queue->entries[queue->added++ % DEEPEST] = entry;
    if (queue->armed)
        eventfd_write(queue->base.channel->fd, 1);
    queue->armed = false;
    if (entry.status)
        at->base.state = IBV_QPS_ERR;
}

static char *reach(const pair *by, uint32_t key, uint64_t address, size_t size, unsigned access) {
    const region *found = key < MOST ? regions[key] : NULL;
    if (!found || found->base.pd != by->base.pd || (found->access & access) != access ||
        address < found->iova || address - found->iova + size > found->base.length)
        return NULL;
    return (char *)found->base.addr + (address - found->iova);
}

static bool leads_to(const pair *from, const pair *to) {
    const device *nic = device_of(to->base.context);
    const struct ibv_ah_attr *route = &from->route.ah_attr;
    union ibv_gid gid = gid_of(nic, ROUTABLE_GID);
    bool addressed = nic->traits->infiniband
                         ? route->dlid == nic->number
                         : route->is_global && !memcmp(&route->grh.dgid, &gid, sizeof gid);
    return addressed && from->route.dest_qp_num == to->base.qp_num;
}

static enum ibv_wc_status deliver(pair *to, const char *data, uint32_t size) {
    REQUIRE(to->filled < to->posted);
    struct ibv_sge room = to->receives[to->filled++ % DEEPEST];
    REQUIRE(size <= room.length);
    if (size) {
        char *into = reach(to, room.lkey, room.addr, size, IBV_ACCESS_LOCAL_WRITE);
        REQUIRE(into);
        memcpy(into, data, size);
    }
    complete(to, (struct ibv_wc){.opcode = IBV_WC_RECV, .byte_len = size});
    return IBV_WC_SUCCESS;
}

static enum ibv_wc_status carry_out(pair *from, const struct ibv_send_wr *request) {
    if (from->base.state == IBV_QPS_ERR)
        return IBV_WC_WR_FLUSH_ERR;
    if (faults.doomed) {
        faults.doomed--;
        return IBV_WC_GENERAL_ERR;
    }
    pair *to = pairs[from->route.dest_qp_num];
    if (!to || to->base.state != IBV_QPS_RTS || !leads_to(from, to) || !leads_to(to, from) ||
        from->sequence != to->route.rq_psn)
        return IBV_WC_RETRY_EXC_ERR;
    bool reading = request->opcode == IBV_WR_RDMA_READ;
    struct ibv_sge span = request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    char *ours =
        reach(from, span.lkey, span.addr, span.length, reading ? IBV_ACCESS_LOCAL_WRITE : 0);
    REQUIRE(ours || !request->num_sge);
    counts.bytes += span.length;
    if (request->opcode == IBV_WR_SEND)
        return deliver(to, ours, span.length);
    REQUIRE(ours && (reading || request->opcode == IBV_WR_RDMA_WRITE));
    unsigned access = reading ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE;
    char *theirs =
        reach(to, request->wr.rdma.rkey, request->wr.rdma.remote_addr, span.length, access);
    if (!theirs || !(to->access & access))
        return IBV_WC_REM_ACCESS_ERR;
    memcpy(reading ? ours : theirs, reading ? theirs : ours, span.length);
    return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *request, struct ibv_send_wr **refused) {
    (void)refused;
    pthread_mutex_lock(&lock);
    REQUIRE(qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR);
    REQUIRE(!request->next && request->num_sge <= 1 && request->send_flags == IBV_SEND_SIGNALED);
    if (!faults.mute && !device_of(qp->context)->traits->mute)
        complete((pair *)qp, (struct ibv_wc){.status = carry_out((pair *)qp, request)});
    pthread_mutex_unlock(&lock);
    return 0;
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *request, struct ibv_recv_wr **refused) {
    (void)refused;
    pair *at = (pair *)qp;
    pthread_mutex_lock(&lock);
    REQUIRE(qp->state != IBV_QPS_RESET && at->posted - at->filled < at->cap.max_recv_wr);
    at->receives[at->posted++ % DEEPEST] =
        request->num_sge ? *request->sg_list : (struct ibv_sge){0};
    pthread_mutex_unlock(&lock);
    return 0;
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *entries) {
    completions *queue = (completions *)cq;
    int count = 0;
    pthread_mutex_lock(&lock);
    while (count < room && queue->taken < queue->added)
        entries[count++] = queue->entries[queue->taken++ % DEEPEST];
    pthread_mutex_unlock(&lock);
    return count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only) {
    pthread_mutex_lock(&lock);
    ((completions *)cq)->armed = !solicited_only;
    pthread_mutex_unlock(&lock);
    return 0;
}

struct ibv_device **ibv_get_device_list(int *count) {
    struct ibv_device **list = make((installed_count + 1) * sizeof(struct ibv_device *));
    for (size_t i = 0; i < installed_count; i++) {
        device *nic = make(sizeof *nic);
        *nic = (device){.traits = &installed[i], .number = (uint8_t)(i + 1)};
        snprintf(nic->base.name, sizeof nic->base.name, "%s", installed[i].name);
        snprintf(nic->base.ibdev_path, sizeof nic->base.ibdev_path, "%s",
                 installed[i].folder ? installed[i].folder : "/nonexistent");
        list[i] = &nic->base;
    }
    *count = (int)installed_count;
    return list;
}

void ibv_free_device_list(struct ibv_device **list) {
    for (size_t i = 0; list[i]; i++)
        unmake(list[i]);
    unmake((void *)list);
}

struct ibv_context *ibv_open_device(struct ibv_device *nic) {
    context *opened = make(sizeof *opened);
    opened->device = *(device *)nic;
    opened->base.ops = (struct ibv_context_ops){.poll_cq = poll_cq,
                                                .req_notify_cq = req_notify_cq,
                                                .post_send = post_send,
                                                .post_recv = post_recv};
    return &opened->base;
}

int ibv_close_device(struct ibv_context *opened) {
    return unmake(opened);
}

int ibv_query_device(struct ibv_context *opened, struct ibv_device_attr *limits) {
    (void)opened;
    *limits = (struct ibv_device_attr){
        .max_qp_rd_atom = READS_AT_ONCE, .max_qp_init_rd_atom = 128, .phys_port_cnt = 1};
    return 0;
}

int ibv_query_port(struct ibv_context *opened, uint8_t port, struct _compat_ibv_port_attr *answer) {
    const device *nic = device_of(opened);
    bool infiniband = nic->traits->infiniband;
    enum { FOUR_LANES = 2, TEN_GIGABITS = 4, FIFTY_GIGABITS = 64 };
    REQUIRE(port == 1);
    *(struct ibv_port_attr *)answer = (struct ibv_port_attr){
        .state = nic->traits->down ? IBV_PORT_DOWN : IBV_PORT_ACTIVE,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .gid_tbl_len = 2 * GIDS,
        .lid = infiniband ? nic->number : 0,
        .active_width = FOUR_LANES,
        .active_speed = nic->traits->slow ? TEN_GIGABITS : FIFTY_GIGABITS,
        .link_layer = infiniband ? IBV_LINK_LAYER_INFINIBAND : IBV_LINK_LAYER_ETHERNET};
    return 0;
}

/* The table of a ConnectX: versions 1 and 2 of the link-local address, then of the IPv4 one. */
int _ibv_query_gid_ex(struct ibv_context *opened, uint32_t port, uint32_t index,
                      struct ibv_gid_entry *entry, uint32_t flags, size_t size) {
    const device *nic = device_of(opened);
    REQUIRE(port == 1 && !flags && size == sizeof *entry);
    if (index >= (nic->traits->infiniband ? 1 : GIDS))
        return ENODATA;
    uint32_t type = index % 2 ? IBV_GID_TYPE_ROCE_V2 : IBV_GID_TYPE_ROCE_V1;
    *entry = (struct ibv_gid_entry){.gid = gid_of(nic, index),
                                    .gid_type = nic->traits->infiniband ? IBV_GID_TYPE_IB : type};
    return 0;
}

int ibv_fork_init(void) {
    return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void) {
    return IBV_FORK_UNNEEDED;
}

struct ibv_pd *ibv_alloc_pd(struct ibv_context *opened) {
    struct ibv_pd *domain = make(sizeof *domain);
    domain->context = opened;
    return domain;
}

int ibv_dealloc_pd(struct ibv_pd *domain) {
    return unmake(domain);
}

static stand_in_faults present_faults(void) {
    pthread_mutex_lock(&lock);
    stand_in_faults now = faults;
    pthread_mutex_unlock(&lock);
    return now;
}

static struct ibv_mr *add_region(region wanted) {
    size_t page = (size_t)getpagesize();
    REQUIRE(wanted.iova % page == (uintptr_t)wanted.base.addr % page);
    REQUIRE(!(wanted.access & IBV_ACCESS_REMOTE_WRITE) || wanted.access & IBV_ACCESS_LOCAL_WRITE);
    region *added = make(sizeof *added);
    *added = wanted;
    enter(regions, added, &added->base.lkey);
    added->base.rkey = added->base.lkey;
    return &added->base;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *domain, void *data, size_t size, uint64_t iova,
                                unsigned access) {
    stand_in_faults now = present_faults();
    bool too_large = now.lockable_bytes && size > now.lockable_bytes;
    if (too_large || (now.pin && !(data = now.pin(data, size)))) {
        errno = too_large ? ENOMEM : EFAULT;
        return NULL;
    }
    return add_region((region){
        .base = {.pd = domain, .addr = data, .length = size}, .iova = iova, .access = access});
}

struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *domain, uint64_t offset, size_t size, uint64_t iova,
                                 int fd, int access) {
    if (present_faults().no_dmabuf) {
        errno = EOPNOTSUPP;
        return NULL;
    }
    /* The dmabuf of a stand-in for a GPU starts at its descriptor's position. */
    offset += (uint64_t)lseek(fd, 0, SEEK_CUR);
    char *mapping = mmap(NULL, offset + size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    REQUIRE(mapping != MAP_FAILED);
    return add_region((region){.base = {.pd = domain, .addr = mapping + offset, .length = size},
                               .iova = iova,
                               .access = (unsigned)access,
                               .mapping = mapping,
                               .mapping_size = offset + size});
}

int ibv_dereg_mr(struct ibv_mr *mr) {
    const region *old = (region *)mr;
    strike(regions, mr->lkey);
    if (old->mapping)
        munmap(old->mapping, old->mapping_size);
    return unmake(mr);
}

/* A channel has one queue here, which its context field points to. */
struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *opened) {
    (void)opened;
    struct ibv_comp_channel *channel = make(sizeof *channel);
    channel->fd = eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE);
    return channel;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel) {
    REQUIRE(!channel->refcnt);
    close(channel->fd);
    return unmake(channel);
}

struct ibv_cq *ibv_create_cq(struct ibv_context *opened, int depth, void *user,
                             struct ibv_comp_channel *channel, int vector) {
    REQUIRE(depth <= DEEPEST && !vector && !channel->refcnt++);
    completions *queue = make(sizeof *queue);
    queue->base =
        (struct ibv_cq){.context = opened, .channel = channel, .cq_context = user, .cqe = depth};
    channel->context = (struct ibv_context *)queue;
    return &queue->base;
}

int ibv_destroy_cq(struct ibv_cq *cq) {
    REQUIRE(!((completions *)cq)->unacknowledged);
    cq->channel->refcnt--;
    return unmake(cq);
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user) {
    if (eventfd_read(channel->fd, &(eventfd_t){0}))
        return -1;
    *cq = (struct ibv_cq *)channel->context;
    *user = (*cq)->cq_context;
    ((completions *)*cq)->unacknowledged++;
    return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned count) {
    ((completions *)cq)->unacknowledged -= count;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *wanted) {
    REQUIRE(wanted->qp_type == IBV_QPT_RC && wanted->send_cq == wanted->recv_cq);
    REQUIRE(wanted->cap.max_recv_wr <= DEEPEST);
    pair *made = make(sizeof *made);
    made->base = (struct ibv_qp){.context = domain->context,
                                 .pd = domain,
                                 .send_cq = wanted->send_cq,
                                 .qp_type = wanted->qp_type};
    made->cap = wanted->cap;
    enter(pairs, made, &made->base.qp_num);
    return &made->base;
}

/* The masks are those that ibv_modify_qp(3) requires of a reliable connection. */
int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *wanted, int mask) {
    static const int masks[] = {
        [IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        [IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
        [IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT |
                        IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT};
    pair *at = (pair *)qp;
    pthread_mutex_lock(&lock);
    REQUIRE(wanted->qp_state == qp->state + 1 && wanted->qp_state <= IBV_QPS_RTS);
    REQUIRE(mask == (masks[wanted->qp_state] | IBV_QP_STATE));
    REQUIRE(wanted->max_dest_rd_atomic <= READS_AT_ONCE && wanted->dest_qp_num < MOST);
    qp->state = wanted->qp_state;
    if (qp->state == IBV_QPS_INIT)
        at->access = wanted->qp_access_flags;
    else if (qp->state == IBV_QPS_RTR)
        at->route = *wanted;
    else
        at->sequence = wanted->sq_psn;
    pthread_mutex_unlock(&lock);
    return 0;
}

int ibv_destroy_qp(struct ibv_qp *qp) {
    strike(pairs, qp->qp_num);
    return unmake(qp);
}

const char *ibv_wc_status_str(enum ibv_wc_status status) {
    return status == IBV_WC_GENERAL_ERR ? "general error" : "remote error";
}

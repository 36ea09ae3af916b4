#include "rma/queue.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"

enum {
    MESSAGE_BYTES = 1 << 20,
    MESSAGES_AT_ONCE = 8,
    /* About a second for each try, which rides out congestion. A death shows on the socket. */
    ACK_TIMEOUT = 18,
    RETRIES = 7,
    RECEIVER_PAUSE = 12,
    HOP_LIMIT = 255,
    SEQUENCE_MASK = 0xffffff,
    /* A probe's patience is counted in naps, so that a pause of this process uses up only one. */
    PROBE_NAPS = 100,
};

#define SPIN_NS (20 * DN_MICROSECOND)

struct dn_queue {
    const dn_nic *nic;
    struct dn_ibv_comp_channel *channel;
    struct dn_ibv_cq *cq;
    struct dn_ibv_qp *qp;
    dn_card card, peer;
    int naps;
    uint64_t *landing;
    dn_registration landing_registration;
};

static danaus_status modify(dn_queue *queue, struct dn_ibv_qp_attr attributes, int mask,
                            const char *what) {
    errno = queue->nic->verbs->ibv_modify_qp(queue->qp, &attributes, mask | DN_IBV_QP_STATE);
    return errno ? dn_fail_errno("%s cannot %s", queue->nic->name, what) : DANAUS_OK;
}

static danaus_status create(dn_queue *queue) {
    const dn_nic *nic = queue->nic;
    const dn_ibverbs *verbs = nic->verbs;
    if (!(queue->channel = verbs->ibv_create_comp_channel(nic->context)) ||
        fcntl(queue->channel->fd, F_SETFL, O_NONBLOCK) < 0 ||
        !(queue->cq =
              verbs->ibv_create_cq(nic->context, 2 * DN_QUEUE_DEPTH, NULL, queue->channel, 0)))
        return dn_fail_errno("%s cannot make a completion queue", nic->name);
    struct dn_ibv_qp_init_attr wanted = {.send_cq = queue->cq,
                                         .recv_cq = queue->cq,
                                         .cap = {DN_QUEUE_DEPTH, DN_QUEUE_DEPTH, 1, 1, 0},
                                         .qp_type = DN_IBV_QPT_RC};
    if (!(queue->qp = verbs->ibv_create_qp(nic->pd, &wanted)))
        return dn_fail_errno("%s cannot make a reliable connection", nic->name);
    struct dn_ibv_qp_attr initial = {
        .qp_state = DN_IBV_QPS_INIT,
        .port_num = nic->port,
        .qp_access_flags = DN_IBV_ACCESS_REMOTE_READ | DN_IBV_ACCESS_REMOTE_WRITE,
    };
    return modify(queue, initial, DN_IBV_QP_PKEY_INDEX | DN_IBV_QP_PORT | DN_IBV_QP_ACCESS_FLAGS,
                  "set a connection up");
}

danaus_status dn_queue_open(dn_queue **opened, const dn_nic *nic) {
    dn_queue *queue = dn_alloc(1, sizeof *queue);
    queue->nic = nic;
    danaus_status status = create(queue);
    if (status) {
        dn_queue_free(queue);
        return status;
    }
    dn_remote_key beacon = dn_remote_key_of(&nic->beacon_registration);
    queue->card = (dn_card){.beacon_address = beacon.address,
                            .beacon_value = *nic->beacon,
                            .beacon_key = (uint32_t)beacon.key,
                            .number = queue->qp->qp_num,
                            .sequence = dn_random_id() & SEQUENCE_MASK,
                            .lid = nic->lid,
                            .mtu = nic->mtu,
                            .reads_at_once = nic->reads_at_once};
    memcpy(queue->card.gid, nic->gid, sizeof nic->gid);
    *opened = queue;
    return DANAUS_OK;
}

void dn_queue_free(dn_queue *queue) {
    if (!queue)
        return;
    const dn_ibverbs *verbs = queue->nic->verbs;
    if (queue->qp)
        verbs->ibv_destroy_qp(queue->qp);
    if (queue->cq)
        verbs->ibv_destroy_cq(queue->cq);
    if (queue->channel)
        verbs->ibv_destroy_comp_channel(queue->channel);
    dn_deregister(&queue->landing_registration);
    free(queue->landing);
    free(queue);
}

const dn_card *dn_queue_card(const dn_queue *queue) {
    return &queue->card;
}

int dn_queue_fd(const dn_queue *queue) {
    return queue->channel->fd;
}

static struct dn_ibv_ah_attr route_to(const dn_nic *nic, const dn_card *peer) {
    struct dn_ibv_ah_attr route = {.dlid = peer->lid, .port_num = nic->port};
    /* A LID is enough within one InfiniBand subnet, whose prefix is the first half of a GID. */
    if (nic->ethernet || memcmp(nic->gid, peer->gid, sizeof nic->gid / 2) != 0) {
        route.is_global = 1;
        route.grh.sgid_index = nic->gid_index;
        route.grh.hop_limit = HOP_LIMIT;
        memcpy(route.grh.dgid, peer->gid, sizeof peer->gid);
    }
    return route;
}

danaus_status dn_queue_connect(dn_queue *queue, const dn_card *peer) {
    const dn_nic *nic = queue->nic;
    queue->peer = *peer;
    uint8_t reads = DN_MIN(nic->reads_at_once, peer->reads_at_once);
    struct dn_ibv_qp_attr receiving = {.qp_state = DN_IBV_QPS_RTR,
                                       .path_mtu = DN_MIN(nic->mtu, peer->mtu),
                                       .dest_qp_num = peer->number,
                                       .rq_psn = peer->sequence,
                                       .max_dest_rd_atomic = reads,
                                       .min_rnr_timer = RECEIVER_PAUSE,
                                       .ah_attr = route_to(nic, peer)};
    struct dn_ibv_qp_attr sending = {.qp_state = DN_IBV_QPS_RTS,
                                     .sq_psn = queue->card.sequence,
                                     .timeout = ACK_TIMEOUT,
                                     .retry_cnt = RETRIES,
                                     .rnr_retry = RETRIES,
                                     .max_rd_atomic = reads};
    danaus_status status =
        modify(queue, receiving,
               DN_IBV_QP_AV | DN_IBV_QP_PATH_MTU | DN_IBV_QP_DEST_QPN | DN_IBV_QP_RQ_PSN |
                   DN_IBV_QP_MAX_DEST_RD_ATOMIC | DN_IBV_QP_MIN_RNR_TIMER,
               "find a route to the peer's port");
    return status ? status
                  : modify(queue, sending,
                           DN_IBV_QP_SQ_PSN | DN_IBV_QP_TIMEOUT | DN_IBV_QP_RETRY_CNT |
                               DN_IBV_QP_RNR_RETRY | DN_IBV_QP_MAX_QP_RD_ATOMIC,
                           "start a connection");
}

static struct dn_ibv_sge span_of(const dn_registration *local, size_t offset, size_t size) {
    return (struct dn_ibv_sge){local->address + offset, (uint32_t)size, local->mr->lkey};
}

static danaus_status post(dn_queue *queue, struct dn_ibv_send_wr request, struct dn_ibv_sge span) {
    struct dn_ibv_send_wr *refused;
    request.sg_list = &span;
    /* Some NICs take a span of no bytes for one of two gigabytes. */
    request.num_sge = span.length > 0;
    request.send_flags = DN_IBV_SEND_SIGNALED;
    errno = queue->nic->context->post_send(queue->qp, &request, &refused);
    return errno ? dn_fail_errno("%s refuses a request", queue->nic->name) : DANAUS_OK;
}

danaus_status dn_queue_send(dn_queue *queue, const dn_registration *local, size_t offset,
                            size_t size) {
    struct dn_ibv_send_wr request = {.opcode = DN_IBV_WR_SEND};
    return post(queue, request, span_of(local, offset, size));
}

danaus_status dn_queue_receive(dn_queue *queue, const dn_registration *local, size_t offset,
                               size_t size) {
    struct dn_ibv_sge span = span_of(local, offset, size);
    struct dn_ibv_recv_wr request = {.sg_list = &span, .num_sge = size > 0}, *refused;
    errno = queue->nic->context->post_recv(queue->qp, &request, &refused);
    return errno ? dn_fail_errno("%s refuses a buffer", queue->nic->name) : DANAUS_OK;
}

danaus_status dn_queue_poll(dn_queue *queue, struct dn_ibv_wc *completion, bool *found) {
    const dn_nic *nic = queue->nic;
    int count = nic->context->poll_cq(queue->cq, 1, completion);
    *found = count > 0;
    if (count < 0)
        return dn_fail(DANAUS_EPEER, "%s has lost its completions", nic->name);
    if (count && completion->status != DN_IBV_WC_SUCCESS)
        return dn_fail(DANAUS_EPEER, "a transfer on %s failed: %s", nic->name,
                       nic->verbs->ibv_wc_status_str(completion->status));
    return DANAUS_OK;
}

danaus_status dn_queue_arm(dn_queue *queue) {
    const dn_nic *nic = queue->nic;
    struct dn_ibv_cq *cq;
    void *context;
    while (nic->verbs->ibv_get_cq_event(queue->channel, &cq, &context) == 0)
        nic->verbs->ibv_ack_cq_events(cq, 1);
    errno = nic->context->req_notify_cq(queue->cq, 0);
    return errno ? dn_fail_errno("%s cannot signal completions", nic->name) : DANAUS_OK;
}

static danaus_status await_completion(dn_queue *queue, dn_limits limits, int peer) {
    uint64_t spin_until_ns = dn_deadline_ns(SPIN_NS);
    for (bool armed = false;;) {
        struct dn_ibv_wc completion;
        bool found;
        danaus_status status = dn_queue_poll(queue, &completion, &found);
        if (status || found)
            return status;
        if (dn_now_ns() < spin_until_ns)
            continue;
        status =
            armed ? dn_limits_wait(limits, dn_queue_fd(queue), POLLIN, peer) : dn_queue_arm(queue);
        if (status)
            return status;
        armed = !armed;
    }
}

static danaus_status post_transfer(dn_queue *queue, bool writing, const dn_registration *local,
                                   dn_remote_key remote, size_t offset, size_t size) {
    struct dn_ibv_send_wr request = {.opcode = writing ? DN_IBV_WR_RDMA_WRITE : DN_IBV_WR_RDMA_READ,
                                     .remote_addr = remote.address + offset,
                                     .rkey = (uint32_t)remote.key};
    return post(queue, request, span_of(local, offset, size));
}

danaus_status dn_queue_transfer(dn_queue *queue, dn_transfer *transfer, dn_limits limits,
                                int peer) {
    danaus_status status = DANAUS_OK;
    for (size_t left;
         !status && ((left = transfer->size - transfer->posted) || transfer->pending);) {
        if (left && transfer->pending < MESSAGES_AT_ONCE) {
            size_t part = DN_MIN(left, (size_t)MESSAGE_BYTES);
            status = post_transfer(queue, transfer->writing, transfer->local, transfer->remote,
                                   transfer->posted, part);
            transfer->posted += part;
            transfer->pending++;
        } else if (!(status = await_completion(queue, limits, peer))) {
            transfer->pending--;
            /* On a fast fabric no wait may come to sleep. */
            status = left ? dn_limits_check(limits, peer) : DANAUS_OK;
        }
    }
    return status;
}

danaus_status dn_queue_start_probe(dn_queue *queue) {
    DN_ASSERT(!queue->landing);
    size_t page = (size_t)getpagesize(), size = sizeof *queue->landing;
    if (!(queue->landing = aligned_alloc(page, page)))
        return dn_fail(DANAUS_ENOMEM, "no memory for a page");
    *queue->landing = 0;
    dn_registration *landing = &queue->landing_registration;
    dn_remote_key beacon = {queue->peer.beacon_address, queue->peer.beacon_key};
    danaus_status status =
        dn_register(landing, queue->nic, queue->landing, size, DN_IBV_ACCESS_LOCAL_WRITE);
    return status ? status : post_transfer(queue, false, landing, beacon, 0, size);
}

danaus_status dn_queue_check_probe(dn_queue *queue, bool napped, bool *done) {
    struct dn_ibv_wc completion;
    danaus_status status = dn_queue_arm(queue);
    if (status || (status = dn_queue_poll(queue, &completion, done)))
        return status;
    if (*done && *queue->landing != queue->peer.beacon_value)
        return dn_fail(DANAUS_EPROTOCOL, "a trial read on %s gave wrong bytes", queue->nic->name);
    if (!*done && (queue->naps += napped) >= PROBE_NAPS)
        return dn_fail(DANAUS_ETIMEDOUT, "a trial read on %s never completed", queue->nic->name);
    return DANAUS_OK;
}

danaus_status dn_queue_probe(dn_queue *queue, dn_limits limits, int peer) {
    limits.stall_ns = DN_PROBE_NAP_NS;
    danaus_status status = dn_queue_start_probe(queue);
    for (bool napped = false, done = false; !status;) {
        if ((status = dn_queue_check_probe(queue, napped, &done)) || done)
            break;
        status = dn_limits_wait(limits, dn_queue_fd(queue), POLLIN, peer);
        if ((napped = status == DANAUS_ETIMEDOUT))
            status = dn_limits_check(limits, peer);
    }
    return status;
}

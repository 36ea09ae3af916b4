/* The other nodes: the links to them, and how much of our mail waits at each of their ports. */
#include "actor/gateway.h"
#include "base/clock.h"
#include "link/body.h"
#include "link/site.h"

static dn_peer *create(danaus_node *node, uint64_t id) {
    dn_peer *peer = dn_alloc(1, sizeof *peer);
    peer->node = id;
    dn_list_init(&peer->links);
    dn_map_put(&node->peers, id, peer);
    return peer;
}

/* We send on the first link for ever, which keeps our messages in order (M1). */
static void attach(dn_peer *peer, dn_link *link) {
    link->user = peer;
    dn_list_append(&peer->links, &link->entry);
    if (!peer->link && !peer->lost)
        peer->link = link;
}

static void lose(danaus_node *node, dn_peer *peer) {
    peer->link = NULL;
    peer->far = false;
    peer->lost = true;
    dn_queue_push(&node->put_off,
                  dn_message_of_frame(peer->node, &(dn_frame){.type = DN_FRAME_LINK_LOST}));
}

static void on_accepted(void *context, dn_link *link) {
    danaus_node *node = context;
    dn_peer *peer = dn_map_get(&node->peers, link->peer);
    if (!peer) {
        peer = create(node, link->peer);
        peer->lost = dn_supervision_fate(&node->supervisor, (danaus_address){link->peer, 0});
    }
    attach(peer, link);
}

static bool on_arrived(void *context, dn_link *link, const dn_arrival *arrival) {
    dn_peer *peer = link->user;
    dn_message *label = peer->label;
    if (label) {
        peer->label = NULL;
        dn_far_arrived(context, label, arrival);
        return true;
    }
    dn_message *message = dn_message_arrived(context, link->peer, arrival);
    if (message)
        dn_dispatch(context, message);
    return message != NULL;
}

static void on_lost(void *context, dn_link *link) {
    danaus_node *node = context;
    dn_peer *peer = link->user;
    dn_list_remove(&link->entry);
    if (!peer->via || peer->via == node->id || peer->lost) {
        lose(node, peer);
        return;
    }
    /* Its last packets may be with the gateway, which tells of its end after them. */
    peer->link = NULL;
    peer->far = true;
}

const dn_transport_events dn_peer_events = {on_accepted, on_arrived, on_lost};

static dn_peer *create_far(danaus_node *node, uint64_t id, uint64_t carrier) {
    dn_peer *peer = create(node, id);
    peer->far = true;
    peer->via = carrier;
    return peer;
}

static bool is_buried(danaus_node *node, uint64_t id) {
    return dn_supervision_fate(&node->supervisor, (danaus_address){id, 0}) != NULL;
}

danaus_status dn_peer_reach(danaus_node *node, uint64_t id, dn_peer **peer) {
    *peer = dn_map_get(&node->peers, id);
    if (*peer || is_buried(node, id))
        return DANAUS_OK;
    uint64_t carrier = id == node->id ? 0 : dn_far_carrier(node, id);
    dn_link *link = NULL;
    danaus_status status = id == node->id || carrier
                               ? DANAUS_OK
                               : node->transport->ops->connect(node->transport, id, &link);
    /* Only the gateway knows whether it has ended, or has yet to be claimed. */
    if (status == DANAUS_EPEER && dn_is_claimed(id) && node->gateway != node->id)
        carrier = node->gateway;
    if (status && status != DANAUS_EPEER && status != DANAUS_EAUTH)
        return status == DANAUS_EFULL ? DANAUS_ESYSTEM : status;
    *peer = carrier ? create_far(node, id, carrier) : create(node, id);
    if (link)
        attach(*peer, link);
    else if (status && !carrier)
        lose(node, *peer);
    return DANAUS_OK;
}

dn_link *dn_peer_link(danaus_node *node, uint64_t id) {
    dn_peer *peer = dn_map_get(&node->peers, id);
    if (!peer && is_buried(node, id))
        return NULL;
    peer = peer ? peer : create(node, id);
    /* A gateway may have taken one of its own procs for a far one, until it knew the alias. */
    peer->far = false;
    peer->via = 0;
    if (peer->link || peer->lost)
        return peer->link;
    dn_link *link;
    if (node->transport->ops->connect(node->transport, id, &link))
        lose(node, peer);
    else
        attach(peer, link);
    return peer->link;
}

bool dn_peer_heard(danaus_node *node, uint64_t id, uint64_t carrier) {
    dn_peer *peer = dn_map_get(&node->peers, id);
    if (id == node->id || (!peer && !dn_supervision_pardon(&node->supervisor, id)))
        return false;
    if (!peer)
        create_far(node, id, carrier);
    else if (!peer->via)
        peer->via = carrier;
    return true;
}

/* For the runtime's own frames, which are rarely large enough to mind the copy under the lock. */
static danaus_status post(danaus_node *node, uint64_t id, const dn_frame *frame,
                          const danaus_bytes *parts, size_t count) {
    dn_peer *peer;
    if (dn_peer_reach(node, id, &peer)) {
        lose(node, create(node, id));
        return DANAUS_OK;
    }
    if (!peer || !(peer->link || peer->far))
        return DANAUS_OK;
    dn_packet packet = {.head = frame,
                        .parts = parts,
                        .part_count = count,
                        .body_size = dn_body_size(parts, count),
                        .exclusive = true,
                        .urgent = true};
    danaus_status status = DANAUS_OK;
    if (packet.body_size > DN_MAX_INLINE_BODY) {
        dn_loop_alarm(&node->loop, dn_deadline_ns(DN_POOL_IDLE_NS));
        status = dn_bulk_acquire(&node->pool, packet.body_size, &packet.bulk);
        if (!status)
            status = dn_bulk_fill(packet.bulk, parts, count, packet.body_size);
    }
    if (!status && peer->far)
        dn_far_send(node, peer->via, &packet,
                    &(dn_stop){id, frame->credit, frame->rank, DN_STOP_URGENT}, 1);
    else if (!status)
        node->transport->ops->send(peer->link, &packet);
    if (packet.bulk)
        packet.bulk->holds--;
    return status;
}

void dn_peer_post(danaus_node *node, uint64_t id, const dn_frame *frame,
                  const danaus_cause *cause) {
    if (node->closed)
        return;
    if (id == node->id) {
        dn_queue_push(&node->loopback, cause ? dn_message_of_cause(id, frame, cause)
                                             : dn_message_of_frame(id, frame));
        return;
    }
    if (!cause) {
        post(node, id, frame, NULL, 0);
        return;
    }
    dn_frame marked = *frame;
    marked.cause_kind = cause->kind;
    danaus_bytes parts[2];
    dn_cause_parts(cause, parts);
    if (post(node, id, &marked, parts, 2)) {
        dn_cause_parts(&(danaus_cause){.text = "there was no memory for its account"}, parts);
        post(node, id, &marked, parts, 2);
    }
}

void dn_peer_post_bytes(danaus_node *node, uint64_t id, const dn_frame *frame, danaus_bytes part) {
    if (node->closed)
        return;
    dn_message *local = id == node->id ? dn_message_of_parts(id, frame, &part, 1) : NULL;
    if (local)
        dn_queue_push(&node->loopback, local);
    else if (post(node, id, frame, &part, 1))
        post(node, id, frame, &(danaus_bytes){0}, 1);
}

void dn_peer_reply(danaus_node *node, const dn_message *request, danaus_bytes reply) {
    danaus_address to = request->frame.reply_to;
    dn_frame frame = {.type = DN_FRAME_MAIL, .quiet = true, .port = to.port};
    dn_peer_post_bytes(node, to.node, &frame, reply);
}

static void free_flows(dn_peer *peer) {
    dn_flow *flow;
    for (size_t cursor = 0; (flow = dn_map_next(&peer->flows, &cursor));)
        free(flow);
    dn_map_free(&peer->flows);
    peer->last_flow = NULL;
}

static void disconnect(danaus_node *node, dn_peer *peer) {
    DN_EACH (entry, &peer->links) {
        dn_list_remove(entry);
        node->transport->ops->close_link(DN_CONTAINER(entry, dn_link, entry));
    }
    peer->link = NULL;
    peer->far = false;
    peer->lost = true;
    free_flows(peer);
    free(peer->label);
    peer->label = NULL;
    if (dn_is_gateway(peer->node) && !peer->via)
        dn_far_carrier_lost(node, peer->node);
    /* It may have died between writing a message and ringing for it. */
    dn_bell_cancel_countdowns(node->bell);
    dn_wake(node, UINT32_MAX);
    dn_loop_alarm(&node->loop, 0);
}

void dn_peer_link_lost(danaus_node *node, uint64_t id) {
    if (node->relay)
        dn_resident_gone(node->relay, id);
    dn_peer *peer = dn_map_get(&node->peers, id);
    if (!peer)
        return;
    const danaus_cause *cause = dn_supervision_fate(&node->supervisor, (danaus_address){id, 0});
    if (cause) {
        dn_peer_forget(node, id, cause);
        return;
    }
    disconnect(node, peer);
    dn_calls_cut_off(node, id, NULL);
    dn_supervision_link_lost(&node->supervisor, id, dn_now_ns());
}

void dn_peer_forget(danaus_node *node, uint64_t id, const danaus_cause *cause) {
    dn_peer *peer = dn_map_remove(&node->peers, id);
    if (!peer)
        return;
    disconnect(node, peer);
    if (node->relay)
        dn_resident_gone(node->relay, id);
    for (dn_message *bounce; (bounce = dn_queue_pop(&peer->held));) {
        dn_queue_push(&node->loopback, dn_message_of_cause(id, &bounce->frame, cause));
        dn_message_drop(bounce);
    }
    DN_EACH (entry, &node->ports) {
        danaus_port *port = DN_CONTAINER(entry, danaus_port, entry);
        dn_map_remove(&port->senders, id);
        port->last_sender = 0;
    }
    free(peer->account);
    free(peer);
}

void dn_peers_release(danaus_node *node, dn_view *view) {
    dn_peer *lender = dn_map_get(&node->peers, view->lender);
    uint64_t id = view->id;
    if (view->lender != node->id)
        node->transport->ops->release(node->transport, lender ? lender->link : NULL, view);
    else if (dn_view_close(&node->pool, view))
        dn_bulk_return(&node->pool, id);
    dn_loop_alarm(&node->loop, dn_deadline_ns(DN_POOL_IDLE_NS));
}

void dn_peers_free(danaus_node *node) {
    dn_peer *peer;
    for (size_t cursor = 0; (peer = dn_map_next(&node->peers, &cursor));) {
        free_flows(peer);
        dn_queue_drop(&peer->held);
        free(peer->account);
        free(peer->label);
        free(peer);
    }
    dn_map_free(&node->peers);
    DN_EACH (entry, &node->ports)
        dn_map_free(&DN_CONTAINER(entry, danaus_port, entry)->senders);
}

dn_flow *dn_flow_find(dn_peer *peer, uint64_t port) {
    if (!peer->last_flow || peer->last_flow->port != port)
        peer->last_flow = dn_map_get(&peer->flows, port);
    return peer->last_flow;
}

dn_flow *dn_flow_open(dn_peer *peer, uint64_t port) {
    dn_flow *flow = dn_alloc(1, sizeof *flow);
    flow->port = port;
    dn_map_put(&peer->flows, port, flow);
    return flow;
}

void dn_flow_credit(danaus_node *node, danaus_address to, uint64_t bytes) {
    dn_peer *peer = dn_map_get(&node->peers, to.node);
    dn_flow *flow = peer ? dn_flow_find(peer, to.port) : NULL;
    if (flow)
        flow->owed -= DN_MIN(bytes, flow->owed);
    dn_wake(node, dn_class_of(DN_CLASS_NODE));
}

void dn_flow_close(danaus_node *node, danaus_address to) {
    dn_peer *peer = dn_map_get(&node->peers, to.node);
    dn_flow *flow = peer ? dn_map_remove(&peer->flows, to.port) : NULL;
    if (!flow)
        return;
    free(flow);
    peer->last_flow = NULL;
    dn_wake(node, dn_class_of(DN_CLASS_NODE));
    /* Nobody there waits for what is still in the ring, and it must come back. */
    if (peer->far)
        dn_peer_post(node, to.node, &(dn_frame){.type = DN_FRAME_CREDIT}, NULL);
    else if (peer->link)
        node->transport->ops->hurry(peer->link);
}

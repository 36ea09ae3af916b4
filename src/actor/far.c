/* Peers that are reached through a gateway.
 *
 * A packet to or from the gateway follows a label that names its real ends, so its body is the same
 * as for a peer on this host, and one copy serves both. */
#include "actor/gateway.h"
#include "link/body.h"
#include "link/site.h"

/* So that a label always fits in the ring. */
enum { MAX_STOPS_A_LABEL = 8192 };

uint64_t dn_far_carrier(danaus_node *node, uint64_t id) {
    if (!node->gateway || id == node->gateway || !dn_site_of(id))
        return 0;
    if (node->gateway == node->id)
        return dn_gateway_hosts(node, id) ? 0 : node->id;
    return dn_site_of(id) == dn_site_of(node->id) ? 0 : node->gateway;
}

void dn_far_carrier_lost(danaus_node *node, uint64_t carrier) {
    dn_frame frame = {.type = DN_FRAME_FAR_END, .tag = DN_FAR_CARRIER, .port = carrier};
    danaus_cause cause = {DANAUS_CAUSE_DIED, "the gateway to its host has ended", {0}};
    dn_far_put_off(node, dn_message_of_cause(node->id, &frame, &cause));
}

void dn_far_send(danaus_node *node, uint64_t carrier, const dn_packet *packet, const dn_stop *stops,
                 size_t count) {
    if (carrier == node->id) {
        dn_gateway_send(node, packet, stops, count);
        return;
    }
    dn_link *link = dn_peer_link(node, carrier);
    if (!link) {
        dn_far_carrier_lost(node, carrier);
        return;
    }
    dn_packet relayed = *packet;
    relayed.key = 0;
    relayed.urgent = true;
    dn_frame label = {.type = DN_FRAME_RELAY, .tag = packet->key};
    for (size_t first = 0; first < count; first += MAX_STOPS_A_LABEL) {
        danaus_bytes part = {(void *)(stops + first),
                             DN_MIN(count - first, MAX_STOPS_A_LABEL) * sizeof *stops};
        node->transport->ops->send(link, &(dn_packet){.head = &label,
                                                      .parts = &part,
                                                      .part_count = 1,
                                                      .body_size = dn_body_size(&part, 1)});
        node->transport->ops->send(link, &relayed);
    }
}

void dn_far_watch(danaus_node *node, uint64_t carrier, uint64_t id) {
    dn_packet nothing = {.head = &(dn_frame){.type = DN_FRAME_CREDIT},
                         .body_size = dn_body_size(NULL, 0)};
    dn_far_send(node, carrier, &nothing, &(dn_stop){.node = id, .flags = DN_STOP_SILENT}, 1);
}

/* ---- Arrivals ---- */

dn_message *dn_far_read(danaus_node *node, uint64_t carrier, uint64_t sender,
                        const dn_arrival *arrival) {
    if (!arrival->body)
        dn_set_error("a gateway had no memory for the message");
    dn_message *message = dn_message_arrived(node, sender, arrival);
    /* What a gateway sends here from its own node needs no carrier. */
    if (message && sender != carrier)
        message->carrier = carrier;
    return message;
}

/* A malformed packet is its sender's fault, so the link to the gateway stays. */
void dn_far_arrived(danaus_node *node, dn_message *label, const dn_arrival *arrival) {
    if (label->frame.type == DN_FRAME_RELAY && node->gateway == node->id) {
        dn_gateway_relay(node, label, arrival);
    } else if (label->frame.type == DN_FRAME_RELAY) {
        if (arrival->view)
            dn_peers_release(node, arrival->view);
    } else {
        dn_arrival relayed = *arrival;
        relayed.body = label->frame.quiet ? NULL : arrival->body;
        dn_message *message =
            dn_far_read(node, label->public.from.node, label->frame.tag, &relayed);
        if (message)
            dn_dispatch(node, message);
    }
    dn_message_drop(label);
}

static void accept_now(danaus_node *node, dn_message *message) {
    uint64_t carrier = message->carrier;
    message->carrier = 0;
    if (!dn_is_for_gateways(&message->frame) &&
        dn_peer_heard(node, message->public.from.node, carrier))
        dn_dispatch(node, message);
    else
        dn_message_drop(message);
}

void dn_far_put_off(danaus_node *node, dn_message *message) {
    node->far_backlog++;
    dn_queue_push(&node->put_off, message);
}

/* A host that was lost may be back already, and what it says now must come after that loss. */
void dn_far_accept(danaus_node *node, dn_message *message) {
    if (node->far_backlog)
        dn_far_put_off(node, message);
    else
        accept_now(node, message);
}

/* ---- Ends ---- */

bool dn_far_hold_account(danaus_node *node, uint64_t id, const danaus_cause *account) {
    dn_peer *peer = dn_map_get(&node->peers, id);
    if (!peer && id != node->id && dn_far_carrier(node, id))
        (void)dn_peer_reach(node, id, &peer);
    if (!peer || !peer->via || peer->lost)
        return false;
    if (!peer->account)
        peer->account = dn_cause_copy(account);
    dn_far_watch(node, peer->via, id);
    return true;
}

static void release_account(danaus_node *node, uint64_t id) {
    dn_peer *peer = dn_map_get(&node->peers, id);
    danaus_cause *account = peer ? peer->account : NULL;
    if (!account)
        return;
    peer->account = NULL;
    dn_supervision_notice(&node->supervisor, node->id,
                          &(dn_notice){DN_NOTICE_ACCOUNT, id, *account}, dn_now_ns());
    free(account);
}

static void bury(danaus_node *node, uint64_t id, const danaus_cause *cause) {
    dn_supervisor *supervisor = &node->supervisor;
    dn_calls_cut_off(node, id, cause);
    release_account(node, id);
    /* A worker ends the procs of a client that it has lost. */
    if (dn_supervision_keeps(supervisor, id))
        dn_supervision_proc_ended(
            supervisor, id, &(danaus_cause){DANAUS_CAUSE_DIED, cause->text, {0}}, dn_now_ns());
    else
        dn_supervision_notice(supervisor, node->id, &(dn_notice){DN_NOTICE_ACCOUNT, id, *cause},
                              dn_now_ns());
}

static void end_many(danaus_node *node, const dn_message *news) {
    dn_buffer ended = {0};
    dn_peer *peer;
    for (size_t cursor = 0; (peer = dn_map_next(&node->peers, &cursor));) {
        uint64_t subject = news->frame.tag == DN_FAR_SITE ? dn_site_of(peer->node) : peer->via;
        if (!peer->via || subject != news->frame.port)
            continue;
        if (peer->link && !peer->far)
            peer->via = 0;
        else
            dn_put_u64(&ended, peer->node);
    }
    for (dn_reader ids = dn_reader_of(ended.data, ended.size); ids.left;)
        bury(node, dn_get_u64(&ids), &news->public.cause);
    dn_buffer_free(&ended);
}

static void end_one(danaus_node *node, const dn_message *news) {
    uint64_t id = news->frame.port;
    const dn_peer *peer = dn_map_get(&node->peers, id);
    if (news->frame.tag == DN_FAR_ACCOUNT && dn_supervision_keeps(&node->supervisor, id)) {
        dn_supervision_proc_ended(&node->supervisor, id, &news->public.cause, dn_now_ns());
    } else if (peer && peer->via) {
        release_account(node, id);
        dn_peer_link_lost(node, id);
    }
}

void dn_far_dispatch_put_off(danaus_node *node, dn_message *message) {
    node->far_backlog--;
    if (message->carrier) {
        accept_now(node, message);
        return;
    }
    if (message->frame.tag <= DN_FAR_ACCOUNT)
        end_one(node, message);
    else
        end_many(node, message);
    dn_message_drop(message);
}

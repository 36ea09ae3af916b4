/* Sending, calling and spawning: to every node of an envelope, or to none. */
#include <inttypes.h>
#include <string.h>

#include "actor/node.h"
#include "base/clock.h"
#include "link/body.h"

/* What a message costs its receiver beside its body, and how often to ask for credit. */
enum { MESSAGE_OVERHEAD = 256, BILLS_PER_MAILBOX = 8 };

typedef struct shipment {
    danaus_node *node;
    const danaus_envelope *envelope;
    dn_frame frame;
    dn_packet packet;
    uint64_t mailbox; /* the port that it waits at; 0 for a reply, which its call has room for */
    danaus_status status;
    size_t local_count;
    size_t remote_count;
    dn_queue local; /* copies for this node, when they are large enough to make ahead */
    uint64_t carrier;
    dn_buffer stops; /* the nodes that it is yet to be given to, at once */
} shipment;

static bool is_spawn(const shipment *self) {
    return self->frame.type == DN_FRAME_SPAWN;
}

/* Over when every mailbox has room, or a node cannot be reached. */
static bool survey(void *context) {
    shipment *self = context;
    danaus_node *node = self->node;
    self->local_count = self->remote_count = 0;
    if (node->closed)
        return false;
    for (size_t i = 0; i < self->envelope->count; i++) {
        dn_peer *peer;
        if ((self->status = dn_peer_reach(node, self->envelope->nodes[i], &peer)))
            return true;
        dn_flow *flow = peer && self->mailbox ? dn_flow_find(peer, self->mailbox) : NULL;
        if (flow && flow->owed >= node->mailbox_bytes)
            return false;
        self->local_count += self->envelope->nodes[i] == node->id;
        self->remote_count += peer && (peer->link || peer->far);
    }
    return true;
}

static danaus_status wait_for_room(shipment *self) {
    uint32_t classes = dn_class_of(DN_CLASS_NODE);
    danaus_status status =
        dn_wait(self->node, &(dn_waiter){survey, self, &classes, 0}, self->envelope->timeout_ns);
    if (status == DANAUS_ETIMEDOUT)
        return dn_fail(DANAUS_EFULL,
                       "a mailbox is full: %" PRIu64 " bytes from this process wait in it",
                       self->node->mailbox_bytes);
    return status ? status : self->status;
}

static danaus_status copy_locally(shipment *self) {
    const dn_packet *packet = &self->packet;
    while (self->local.count < self->local_count) {
        dn_message *copy =
            dn_message_of_parts(self->node->id, &self->frame, packet->parts, packet->part_count);
        if (!copy)
            return DANAUS_ENOMEM;
        dn_queue_push(&self->local, copy);
    }
    return DANAUS_OK;
}

/* Large copies are made without the lock. */
static danaus_status prepare(shipment *self) {
    danaus_node *node = self->node;
    dn_packet *packet = &self->packet;
    if (packet->body_size <= DN_MAX_INLINE_BODY)
        return copy_locally(self);
    danaus_status status = DANAUS_OK;
    if (self->remote_count) {
        dn_poll(node); /* for the segments that have been given back */
        status = dn_bulk_acquire(&node->pool, packet->body_size, &packet->bulk);
        if (status)
            return status;
        packet->exclusive = self->remote_count == 1;
        dn_loop_alarm(&node->loop, dn_deadline_ns(DN_POOL_IDLE_NS));
    }
    dn_unlock(node);
    if (packet->bulk)
        status = dn_bulk_fill(packet->bulk, packet->parts, packet->part_count, packet->body_size);
    if (!status)
        status = copy_locally(self);
    dn_lock(node);
    return !status && node->closed ? dn_fail_closed() : status;
}

/* A flow exists only while its port is thought to be alive, which saves the search. */
static const danaus_cause *fate_of(shipment *self, uint64_t id, dn_peer *peer) {
    if (peer && (is_spawn(self) || !self->mailbox || dn_flow_find(peer, self->mailbox)))
        return NULL;
    static const danaus_cause forgotten = {DANAUS_CAUSE_UNREACHABLE, "its node is gone", {0}};
    const danaus_cause *fate =
        dn_supervision_fate(&self->node->supervisor, (danaus_address){id, self->frame.port});
    return fate || peer ? fate : &forgotten;
}

static void bill(shipment *self, dn_peer *peer) {
    dn_flow *flow = dn_flow_find(peer, self->mailbox);
    /* The first message must be seen, so that a port that is not there says so. */
    self->packet.urgent = !flow || is_spawn(self);
    if (!flow)
        flow = dn_flow_open(peer, self->mailbox);
    flow->unbilled += self->packet.body_size + MESSAGE_OVERHEAD;
    bool due = flow->unbilled >= self->node->mailbox_bytes / BILLS_PER_MAILBOX;
    self->frame.credit = due ? flow->unbilled : 0;
    flow->owed += self->frame.credit;
    flow->unbilled -= self->frame.credit;
}

static void deliver_locally(shipment *self) {
    dn_message *copy = dn_queue_pop(&self->local);
    DN_ASSERT(copy);
    copy->frame = self->frame;
    copy->public.rank = self->frame.rank;
    copy->public.reply_to = self->frame.reply_to;
    dn_queue_push(&self->node->loopback, copy);
}

static void ship_far(shipment *self) {
    if (self->stops.size)
        dn_far_send(self->node, self->carrier, &self->packet, (const dn_stop *)self->stops.data,
                    self->stops.size / sizeof(dn_stop));
    dn_buffer_free(&self->stops);
}

static void add_stop(shipment *self, const dn_peer *peer) {
    if (peer->via != self->carrier)
        ship_far(self);
    self->carrier = peer->via;
    dn_stop stop = {peer->node, self->frame.credit, self->frame.rank,
                    self->packet.urgent ? DN_STOP_URGENT : 0};
    dn_put_bytes(&self->stops, &stop, sizeof stop);
}

static void ship_one(shipment *self, uint64_t id) {
    danaus_node *node = self->node;
    dn_peer *peer = dn_map_get(&node->peers, id);
    const danaus_cause *fate = fate_of(self, id, peer);
    if (fate || peer->lost) {
        dn_frame bounce = self->frame;
        bounce.type = DN_FRAME_BOUNCE;
        if (fate)
            dn_queue_push(&node->loopback, dn_message_of_cause(id, &bounce, fate));
        else if (!bounce.quiet && peer->held.count < DN_MAX_UNDELIVERED)
            dn_queue_push(&peer->held, dn_message_of_frame(id, &bounce));
        return;
    }
    if (self->mailbox)
        bill(self, peer);
    if (id == node->id)
        deliver_locally(self);
    else if (peer->far)
        add_stop(self, peer);
    else
        node->transport->ops->send(peer->link, &self->packet);
}

static bool fails_at_once(shipment *self, danaus_call *call) {
    for (uint32_t rank = 0; rank < self->envelope->count; rank++) {
        uint64_t id = self->envelope->nodes[rank];
        const danaus_cause *fate = fate_of(self, id, dn_map_get(&self->node->peers, id));
        if (fate) {
            dn_call_fail(call, rank, fate);
            return true;
        }
    }
    return false;
}

static danaus_status ship_all(shipment *self, danaus_call **call) {
    danaus_node *node = self->node;
    const danaus_envelope *envelope = self->envelope;
    if (is_spawn(self) && !dn_actor_may_own(&envelope->from->actor))
        return dn_fail(DANAUS_ECLOSED, "an actor that is stopping cannot spawn");
    if (call) {
        *call = dn_call_create(node, DN_CALL_REPLIES, envelope->nodes, envelope->count,
                               envelope->port, self->frame.from_port);
        self->frame.reply_to = dn_call_address(*call);
        if (!is_spawn(self) && fails_at_once(self, *call))
            return DANAUS_OK;
    }
    for (uint32_t i = 0; i < envelope->count; i++) {
        self->frame.rank = envelope->first_rank + i;
        if (is_spawn(self))
            dn_supervision_spawn(&node->supervisor, &envelope->from->actor,
                                 (danaus_address){envelope->nodes[i], envelope->port}, i);
        ship_one(self, envelope->nodes[i]);
    }
    ship_far(self);
    return DANAUS_OK;
}

static danaus_status check(const danaus_envelope *envelope, bool ranks_from_zero) {
    if (envelope->count > UINT32_MAX - envelope->first_rank)
        return dn_fail(DANAUS_EINVAL, "%zu ranks are too many", envelope->count);
    if (ranks_from_zero && envelope->first_rank)
        return dn_fail(DANAUS_EINVAL, "the first rank must be 0, not %u", envelope->first_rank);
    for (size_t i = 0; i < envelope->count; i++)
        if (!envelope->nodes[i] || !envelope->port)
            return dn_fail(DANAUS_EINVAL, "the address of rank %zu is nobody's", i);
    return DANAUS_OK;
}

static danaus_status ship(danaus_node *node, const danaus_envelope *envelope, dn_frame_type type,
                          danaus_call **call) {
    bool spawn = type == DN_FRAME_SPAWN;
    danaus_status status = check(envelope, call || spawn);
    if (status)
        return status;
    shipment self = {
        .node = node,
        .envelope = envelope,
        .frame = {.type = (uint8_t)type,
                  .quiet = envelope->quiet || !envelope->from || call || spawn,
                  .mesh_size = (uint16_t)DN_MIN(envelope->count, UINT16_MAX),
                  .port = envelope->port,
                  .tag = envelope->tag,
                  .from_port = envelope->from ? envelope->from->id : 0,
                  .reply_to = envelope->reply_to},
        .packet = {.head = &self.frame,
                   .parts = envelope->parts,
                   .part_count = envelope->part_count,
                   .body_size = dn_body_size(envelope->parts, envelope->part_count),
                   .key = spawn ? DANAUS_ROOT_PORT : envelope->port},
    };
    if (dn_is_call(envelope->port))
        self.frame.quiet = true;
    else
        self.mailbox = self.packet.key;
    dn_lock(node);
    if (self.packet.body_size > DN_MIN(node->message_bytes, SIZE_MAX / 4))
        status = dn_fail(DANAUS_ETOOBIG, "a message of %zu bytes is past the limit of %" PRIu64,
                         self.packet.body_size, node->message_bytes);
    if (!status)
        status = wait_for_room(&self);
    if (!status)
        status = prepare(&self);
    if (!status)
        status = ship_all(&self, call);
    if (self.packet.bulk)
        self.packet.bulk->holds--;
    dn_queue_drop(&self.local);
    dn_unlock(node);
    return status;
}

danaus_status danaus_send(danaus_node *node, const danaus_envelope *envelope) {
    return ship(node, envelope, DN_FRAME_MAIL, NULL);
}

danaus_status danaus_call_start(danaus_node *node, const danaus_envelope *envelope,
                                danaus_call **call) {
    return ship(node, envelope, DN_FRAME_MAIL, call);
}

danaus_status danaus_spawn(danaus_node *node, const danaus_envelope *envelope, const char *name,
                           danaus_call **call) {
    if (!envelope->from || !dn_is_actor(envelope->from->id))
        return dn_fail(DANAUS_EINVAL, "a spawn must come from an actor, which will own it");
    if (!(envelope->port & DN_PORT_ACTOR))
        return dn_fail(DANAUS_EINVAL, "a spawn's port must come from danaus_mesh_id");
    name = name ? name : "";
    danaus_envelope named = *envelope;
    danaus_bytes *parts = dn_alloc(++named.part_count, sizeof *parts);
    for (size_t i = 0; i < envelope->part_count; i++)
        parts[i] = envelope->parts[i];
    parts[envelope->part_count] = (danaus_bytes){(void *)name, strlen(name) + 1};
    named.parts = parts;
    danaus_status status = ship(node, &named, DN_FRAME_SPAWN, call);
    free(parts);
    return status;
}

/* The nodes of this host that send or receive through its gateway.
 *
 * A far node has no link whose closing would show a resident's end. So the gateway notes the hosts
 * with which each has to do, and tells them, after the resident's last packet. */
#include <inttypes.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "actor/gateway.h"
#include "link/body.h"
#include "link/site.h"

typedef struct resident {
    uint64_t id;
    dn_map hosts;     /* boxed ids of their gateways */
    bool accountable; /* the gateway made its listener, and will hear why it ended */
    bool leaving;     /* word of its end is about to be sent */
    bool gone;
    int listener; /* until it is claimed */
    uint64_t since_ns;
    dn_list unclaimed;
} resident;

static const danaus_cause no_account = {DANAUS_CAUSE_DIED, "its process has ended", {0}};

static const danaus_cause *account_of(const dn_gateway *gateway, uint64_t id) {
    const dn_fate *fate = dn_fates_find(&gateway->accounts, (danaus_address){id, 0});
    return fate ? fate->cause : NULL;
}

/* NULL once there is an account of its end. */
static resident *admit(dn_gateway *gateway, uint64_t id) {
    resident *self = dn_map_get(&gateway->residents, id);
    if (self || account_of(gateway, id))
        return self;
    self = dn_alloc(1, sizeof *self);
    *self = (resident){.id = id, .listener = -1, .since_ns = dn_now_ns()};
    dn_list_init(&self->unclaimed);
    dn_map_put(&gateway->residents, id, self);
    bool ours = gateway->board || dn_site_of(id) == gateway->node->id;
    self->accountable = ours && dn_is_claimed(id) && !dn_shm_listen(id, &self->listener);
    if (self->accountable) {
        dn_list_append(&gateway->unclaimed, &self->unclaimed);
        dn_loop_alarm(&gateway->node->loop, 0);
    }
    return self;
}

static void free_resident(resident *self) {
    if (self->listener >= 0) {
        shutdown(self->listener, SHUT_RDWR); /* the child of a fork may hold it too */
        close(self->listener);
    }
    uint64_t *host;
    for (size_t cursor = 0; (host = dn_map_next(&self->hosts, &cursor));)
        free(host);
    dn_map_free(&self->hosts);
    dn_list_remove(&self->unclaimed);
    free(self);
}

void dn_residents_free(dn_gateway *gateway) {
    resident *self;
    for (size_t cursor = 0; (self = dn_map_next(&gateway->residents, &cursor));)
        free_resident(self);
    dn_map_free(&gateway->residents);
    dn_fates_free(&gateway->accounts);
}

void dn_resident_expect(dn_gateway *gateway, uint64_t id) {
    admit(gateway, id);
}

danaus_status dn_resident_claim(dn_gateway *gateway, uint64_t id, int *listener) {
    bool is_new = !dn_map_get(&gateway->residents, id);
    resident *self = admit(gateway, id);
    if (!self)
        return dn_fail(DANAUS_EINVAL, "proc %016" PRIx64 " has ended: %s", id,
                       account_of(gateway, id)->text);
    if (self->listener < 0)
        return is_new && gateway->board
                   ? dn_fail(DANAUS_ESYSTEM, "%s", danaus_last_error())
                   : dn_fail(DANAUS_EINVAL, "proc %016" PRIx64 " is not here to be claimed", id);
    *listener = self->listener;
    self->listener = -1;
    dn_list_remove(&self->unclaimed);
    if (gateway->board)
        dn_directory_bind(gateway->board, dn_site_of(id), gateway->node->id);
    return DANAUS_OK;
}

/* ---- Ends ---- */

void dn_residents_tell(dn_gateway *gateway, dn_far_end kind, uint64_t subject,
                       const danaus_cause *cause) {
    danaus_node *node = gateway->node;
    dn_frame frame = {.type = DN_FRAME_FAR_END, .tag = kind, .port = subject};
    const resident *other;
    for (size_t cursor = 0; (other = dn_map_next(&gateway->residents, &cursor));) {
        const dn_peer *peer = dn_map_get(&node->peers, other->id);
        if (peer && peer->link && !peer->far && other->id != subject)
            dn_peer_post(node, other->id, &frame, cause);
    }
    dn_peer_post(node, node->id, &frame, cause);
}

/* With no `account`, only that it is gone. */
static void tell_host(dn_gateway *gateway, uint64_t host, uint64_t id,
                      const danaus_cause *account) {
    dn_far_end kind = account ? DN_FAR_ACCOUNT : DN_FAR_LINK;
    const danaus_cause *cause = account ? account : &no_account;
    if (host == gateway->node->id) {
        dn_residents_tell(gateway, kind, id, cause);
        return;
    }
    dn_leg leg = {dn_switchboard_session(gateway->board, host, false),
                  &(dn_stop){host, 0, 0, DN_STOP_URGENT}, 1};
    if (!leg.session)
        return;
    danaus_bytes parts[2];
    dn_cause_parts(cause, parts);
    if (dn_body_size(parts, 2) > DN_MAX_INLINE_BODY)
        dn_cause_parts(&(danaus_cause){.text = "its account was too long to pass on"}, parts);
    dn_frame frame = {.type = DN_FRAME_FAR_END, .cause_kind = cause->kind, .tag = kind, .port = id};
    dn_cargo_label label = {
        .sender = id, .role = DN_CARGO_FAREWELL, .size = dn_body_size(parts, 2)};
    memcpy(label.head, &frame, sizeof frame);
    dn_cargo *cargo = dn_cargo_create(&label);
    dn_body_write(cargo->body, parts, 2);
    dn_switchboard_send(gateway->board, cargo, &leg, 1);
    dn_cargo_drop(cargo);
}

static void tell_hosts(dn_gateway *gateway, const resident *self, const danaus_cause *account) {
    const uint64_t *host;
    for (size_t cursor = 0; (host = dn_map_next(&self->hosts, &cursor));)
        tell_host(gateway, *host, self->id, account);
}

static void see_off(dn_gateway *gateway, resident *self, const danaus_cause *account) {
    self->gone = true;
    tell_hosts(gateway, self, account);
    if (gateway->board)
        dn_directory_abandon(gateway->board, 0, self->id,
                             "the process that was to find its host has ended");
    if (account || !self->accountable)
        free_resident(dn_map_remove(&gateway->residents, self->id));
}

void dn_resident_gone(dn_gateway *gateway, uint64_t id) {
    resident *self = dn_map_get(&gateway->residents, id);
    if (self && !self->gone)
        see_off(gateway, self, NULL);
}

bool dn_resident_ended(dn_gateway *gateway, uint64_t id, const danaus_cause *cause) {
    resident *self = dn_map_get(&gateway->residents, id);
    if (!self || !self->accountable)
        return false;
    dn_fates_add(&gateway->accounts, (danaus_address){id, 0}, 0, cause);
    see_off(gateway, self, cause);
    return true;
}

void dn_residents_tick(dn_gateway *gateway, uint64_t now_ns) {
    danaus_node *node = gateway->node;
    static const danaus_cause unclaimed = {
        DANAUS_CAUSE_DIED, "its host was never asked to start it", {0}};
    DN_EACH (entry, &gateway->unclaimed) {
        const resident *self = DN_CONTAINER(entry, resident, unclaimed);
        uint64_t waited_ns = now_ns - DN_MIN(now_ns, self->since_ns);
        if (waited_ns < node->supervisor.delivery_timeout_ns) {
            dn_loop_alarm(&node->loop,
                          dn_deadline_ns(node->supervisor.delivery_timeout_ns - waited_ns));
            return;
        }
        dn_list_remove(entry);
        dn_queue_push(
            &node->put_off,
            dn_message_of_cause(self->id, &(dn_frame){.type = DN_FRAME_PROC_ENDED}, &unclaimed));
    }
}

/* ---- Traffic ---- */

/* Returns the link to it, or NULL if it has ended. */
static dn_link *introduce(dn_gateway *gateway, uint64_t id, uint64_t other) {
    resident *self = admit(gateway, id);
    if (!self || self->gone)
        tell_host(gateway, other, id, account_of(gateway, id));
    if (!self)
        return NULL;
    if (!dn_map_get(&self->hosts, other)) {
        uint64_t *boxed = dn_alloc(1, sizeof *boxed);
        *boxed = other;
        dn_map_put(&self->hosts, other, boxed);
    }
    if (self->gone || self->leaving)
        return NULL;
    dn_link *link = dn_peer_link(gateway->node, id);
    /* Its last packets may not have been read yet. */
    self->leaving = !link;
    if (!link)
        dn_queue_push(&gateway->node->put_off,
                      dn_message_of_frame(id, &(dn_frame){.type = DN_FRAME_LINK_LOST}));
    return link;
}

void dn_resident_introduce(dn_gateway *gateway, uint64_t id, uint64_t other) {
    if (id != gateway->node->id)
        introduce(gateway, id, other);
}

static bool is_readable(const dn_cargo *cargo) {
    return cargo->body && !cargo->label.unreadable;
}

static void keep(danaus_node *node, const dn_cargo *cargo, const dn_frame *frame) {
    dn_bulk *bulk = is_readable(cargo) ? cargo->bulk : NULL;
    dn_arrival arrival = {frame, is_readable(cargo) ? cargo->body : NULL, cargo->label.size, NULL};
    if (bulk)
        arrival.view = dn_view_open(&node->pool, node->id, bulk->id, !cargo->shared, bulk->fd,
                                    cargo->label.size);
    if (arrival.view)
        bulk->loans++;
    dn_message *message = dn_far_read(node, node->id, cargo->label.sender, &arrival);
    if (message)
        dn_queue_push(&node->loopback, message);
    /* Replies from this host may have come without ringing, to leave that to this one. */
    if ((cargo->label.key & DN_KEY_COUNTED) && dn_bell_count_down(node->bell, cargo->label.key) &&
        dn_bell_is_marked(node->bell))
        dn_loop_alarm(&node->loop, 0);
}

/* A segment of our own with the body in it, and one hold. NULL if there is no memory. */
static dn_bulk *bulk_of(danaus_node *node, const dn_cargo *cargo) {
    dn_bulk *bulk = cargo->bulk;
    if (bulk) {
        bulk->holds++;
        return bulk;
    }
    dn_loop_alarm(&node->loop, dn_deadline_ns(DN_POOL_IDLE_NS));
    if (dn_bulk_acquire(&node->pool, cargo->label.size, &bulk))
        return NULL;
    if (dn_bulk_touch(bulk, cargo->label.size)) {
        bulk->holds--;
        return NULL;
    }
    memcpy(bulk->memory.data, cargo->body, cargo->label.size);
    return bulk;
}

static void pass_on(danaus_node *node, dn_link *link, const dn_cargo *cargo, dn_packet *packet) {
    bool readable = is_readable(cargo);
    if (readable && cargo->label.size > DN_MAX_INLINE_BODY) {
        packet->bulk = bulk_of(node, cargo);
        packet->exclusive = !cargo->shared || packet->bulk != cargo->bulk;
        readable = packet->bulk;
    }
    packet->body = readable ? cargo->body : NULL;
    packet->body_size = readable ? cargo->label.size : dn_body_size(NULL, 0);
    dn_frame label = {.type = DN_FRAME_RELAYED, .quiet = !readable, .tag = cargo->label.sender};
    node->transport->ops->send(link,
                               &(dn_packet){.head = &label, .body_size = dn_body_size(NULL, 0)});
    node->transport->ops->send(link, packet);
    if (packet->bulk)
        packet->bulk->holds--;
}

void dn_resident_deliver(dn_gateway *gateway, dn_cargo *cargo, const dn_stop *stop, uint64_t from) {
    danaus_node *node = gateway->node;
    dn_link *link = stop->node == node->id ? NULL : introduce(gateway, stop->node, from);
    if (stop->flags & DN_STOP_SILENT)
        return;
    dn_frame frame;
    memcpy(&frame, cargo->label.head, sizeof frame);
    frame.rank = stop->rank;
    frame.credit = stop->credit;
    if (link)
        pass_on(node, link, cargo,
                &(dn_packet){.head = &frame,
                             .key = cargo->label.key,
                             .urgent = stop->flags & DN_STOP_URGENT});
    else if (stop->node == node->id)
        keep(node, cargo, &frame);
}

#include "actor/gateway.h"

#include <string.h>
#include <unistd.h>

#include "base/random.h"
#include "link/body.h"
#include "link/site.h"

/* Parcels whose gateway is not known yet. Their senders' credit bounds them (M3). */
typedef struct waiting_room {
    dn_shipment parcels;
} waiting_room;

/* A stop, and the gateway that has it. */
typedef struct routed {
    uint64_t gateway;
    size_t index;
} routed;

dn_gateway *dn_gateway_of(danaus_node *node) {
    if (!node->relay) {
        node->relay = dn_alloc(1, sizeof *node->relay);
        *node->relay = (dn_gateway){.node = node, .marker = -1};
        dn_list_init(&node->relay->unclaimed);
    }
    return node->relay;
}

/* No node has this id. */
static uint64_t marker_of(uint64_t site) {
    return site | DN_ID_CLAIMED;
}

/* Two gateways on one machine use TCP between them like any others, so that all ids take one way.
 * A program that uses one host has no other way than shared memory. */
static bool is_neighbour(uint64_t id) {
    return !dn_shm_exists(marker_of(dn_site_of(id))) && dn_shm_exists(id);
}

static dn_way find_way(dn_gateway *gateway, uint64_t id) {
    danaus_node *node = gateway->node;
    uint64_t site = dn_site_of(id);
    const dn_peer *peer = dn_map_get(&node->peers, id);
    dn_way here = {.gateway = node->id};
    if (!gateway->board || !site || site == node->id || (peer && peer->link) ||
        dn_map_get(&gateway->residents, id))
        return here;
    dn_way way = dn_directory_way(gateway->board, site);
    bool is_new = way.gateway == site && !dn_switchboard_session(gateway->board, site, false);
    return is_new && is_neighbour(id) ? here : way;
}

bool dn_gateway_hosts(danaus_node *node, uint64_t id) {
    if (!node->relay && !dn_is_claimed(id))
        return true;
    dn_gateway *gateway = dn_gateway_of(node);
    if (find_way(gateway, id).gateway != node->id)
        return false;
    if (dn_is_claimed(id))
        dn_resident_expect(gateway, id);
    return true;
}

static void tell_of_loss(dn_gateway *gateway, uint64_t site, dn_way way) {
    danaus_cause cause = {
        way.certain ? DANAUS_CAUSE_DIED : DANAUS_CAUSE_UNREACHABLE, way.failure, {0}};
    dn_residents_tell(gateway, DN_FAR_SITE, site, &cause);
}

static void put_aside(dn_gateway *gateway, dn_cargo *cargo, const dn_stop *stop) {
    waiting_room *room = dn_map_get(&gateway->waiting, dn_site_of(stop->node));
    if (!room) {
        room = dn_alloc(1, sizeof *room);
        dn_map_put(&gateway->waiting, dn_site_of(stop->node), room);
    }
    dn_parcel *parcel = dn_parcel_create(cargo, &(dn_waybill){.stop_count = 1}, stop);
    dn_shipment_add(&room->parcels, parcel);
    dn_parcel_drop(parcel);
}

/* By gateway, so that meshes on the same hosts share a tree and its connections. */
static int compare_routed(const void *left, const void *right) {
    const routed *a = left, *b = right;
    if (a->gateway != b->gateway)
        return a->gateway < b->gateway ? -1 : 1;
    return a->index < b->index ? -1 : 1;
}

static void send_far(dn_gateway *gateway, dn_cargo *cargo, const dn_stop *stops, routed *far,
                     size_t count) {
    qsort(far, count, sizeof *far, compare_routed);
    dn_stop *sorted = dn_alloc(count, sizeof *sorted);
    dn_leg *legs = dn_alloc(count, sizeof *legs);
    size_t leg_count = 0;
    for (size_t i = 0; i < count; i++) {
        sorted[i] = stops[far[i].index];
        if (!i || far[i].gateway != far[i - 1].gateway)
            legs[leg_count++] = (dn_leg){
                dn_switchboard_session(gateway->board, far[i].gateway, true), &sorted[i], 0};
        legs[leg_count - 1].stop_count++;
    }
    dn_switchboard_send(gateway->board, cargo, legs, leg_count);
    for (size_t i = 0; i < leg_count; i++)
        dn_resident_introduce(gateway, cargo->label.sender, legs[i].session->peer);
    free(legs);
    free(sorted);
}

static void route(dn_gateway *gateway, dn_cargo *cargo, const dn_stop *stops, size_t count) {
    uint64_t self = gateway->node->id;
    routed *far = dn_alloc(count, sizeof *far);
    size_t far_count = 0;
    dn_resident_introduce(gateway, cargo->label.sender, self);
    for (size_t i = 0; i < count; i++) {
        dn_way way = find_way(gateway, stops[i].node);
        if (way.failure)
            tell_of_loss(gateway, dn_site_of(stops[i].node), way);
        else if (!way.gateway)
            put_aside(gateway, cargo, &stops[i]);
        else if (way.gateway == self)
            dn_resident_deliver(gateway, cargo, &stops[i], self);
        else
            far[far_count++] = (routed){way.gateway, i};
    }
    if (far_count)
        send_far(gateway, cargo, stops, far, far_count);
    free(far);
}

/* ---- Packets from this host ---- */

static dn_cargo_label label_of(const void *head, uint64_t sender, uint64_t key, size_t size,
                               uint64_t first_receiver) {
    dn_cargo_label label = {.sender = sender, .key = key, .size = size};
    dn_frame frame;
    memcpy(&frame, head, sizeof frame);
    memcpy(label.head, head, sizeof label.head);
    if (frame.type != DN_FRAME_MAIL && frame.type != DN_FRAME_SPAWN)
        return label;
    if (dn_is_call(frame.port)) {
        label.role = DN_CARGO_REPLY;
        label.call = dn_mix(first_receiver) + frame.port;
    } else if (frame.reply_to.node == sender && dn_is_call(frame.reply_to.port)) {
        label.role = DN_CARGO_CALL;
        label.call = dn_mix(sender) + frame.reply_to.port;
    }
    return label;
}

void dn_gateway_send(danaus_node *node, const dn_packet *packet, const dn_stop *stops,
                     size_t count) {
    dn_cargo_label label =
        label_of(packet->head, node->id, packet->key, packet->body_size, stops[0].node);
    dn_cargo *cargo = dn_cargo_create(&label);
    if (packet->bulk && dn_pool_is_crowded(&node->pool))
        cargo->body = cargo->heap = malloc(label.size);
    if (!cargo->body) {
        DN_ASSERT(packet->bulk);
        cargo->bulk = packet->bulk;
        cargo->bulk->holds++;
        cargo->body = cargo->bulk->memory.data;
        cargo->shared = !packet->exclusive;
    } else {
        dn_body_write(cargo->body, packet->parts, packet->part_count);
    }
    route(dn_gateway_of(node), cargo, stops, count);
    dn_cargo_drop(cargo);
}

static void release_view(void *node, dn_view *view) {
    dn_peers_release(node, view);
}

void dn_gateway_relay(danaus_node *node, const dn_message *label, const dn_arrival *arrival) {
    const dn_stop *stops = label->parts[0].data;
    bool readable = arrival->body && (arrival->view || arrival->body_size <= DN_MAX_INLINE_BODY);
    dn_cargo_label about = label_of(arrival->head, label->public.from.node, label->frame.tag,
                                    readable ? arrival->body_size : 0, stops[0].node);
    about.unreadable = !readable;
    dn_cargo *cargo = dn_cargo_create(&about);
    cargo->view = arrival->view;
    cargo->release_view = release_view;
    cargo->context = node;
    if (readable && arrival->view)
        cargo->body = arrival->view->memory.data;
    else if (readable)
        memcpy(cargo->body, arrival->body, arrival->body_size);
    route(dn_gateway_of(node), cargo, stops, label->parts[0].size / sizeof *stops);
    dn_cargo_drop(cargo);
}

/* ---- The switchboard's events ---- */

static void hear_farewell(dn_gateway *gateway, const dn_cargo *cargo) {
    dn_arrival arrival = {cargo->label.head, cargo->body, cargo->label.size, NULL};
    dn_message *news = dn_message_arrived(gateway->node, cargo->label.sender, &arrival);
    if (news && news->frame.type == DN_FRAME_FAR_END && news->frame.tag <= DN_FAR_ACCOUNT)
        dn_residents_tell(gateway, (dn_far_end)news->frame.tag, cargo->label.sender,
                          &news->public.cause);
    free(news);
}

static void on_delivered(void *context, const dn_parcel *parcel) {
    dn_gateway *gateway = context;
    dn_cargo *cargo = parcel->cargo;
    if (cargo->label.sender == gateway->node->id)
        return;
    /* The sender must be lost with that host, even if nothing is ever sent to it. */
    dn_directory_bind(gateway->board, dn_site_of(cargo->label.sender), parcel->bill.from);
    cargo->shared |= parcel->bill.stop_count > 1;
    if (cargo->label.role == DN_CARGO_FAREWELL)
        hear_farewell(gateway, cargo);
    else
        for (uint32_t i = 0; i < parcel->bill.stop_count; i++)
            dn_resident_deliver(gateway, cargo, &parcel->stops[i], parcel->bill.from);
}

static void free_room(waiting_room *room) {
    dn_shipment_drop(&room->parcels);
    free(room);
}

static void on_settled(void *context, uint64_t site, dn_way way) {
    dn_gateway *gateway = context;
    waiting_room *room = dn_map_remove(&gateway->waiting, site);
    if (way.failure)
        tell_of_loss(gateway, site, way);
    if (!room)
        return;
    for (size_t i = 0; !way.failure && i < room->parcels.count; i++)
        route(gateway, room->parcels.parcels[i]->cargo, room->parcels.parcels[i]->stops, 1);
    free_room(room);
}

static void on_searched(void *context, danaus_address caller, danaus_status status,
                        uint64_t found) {
    dn_gateway *gateway = context;
    char *text = dn_strdup(status ? danaus_last_error() : "");
    dn_frame reply = {.type = DN_FRAME_MAIL, .quiet = true, .port = caller.port, .tag = status};
    dn_peer_post_bytes(gateway->node, caller.node, &reply,
                       status ? (danaus_bytes){text, strlen(text)}
                              : (danaus_bytes){&found, sizeof found});
    free(text);
}

dn_switchboard *dn_gateway_board(danaus_node *node) {
    static const dn_switchboard_events events = {on_delivered, on_settled, on_searched};
    dn_gateway *gateway = dn_gateway_of(node);
    if (!gateway->board) {
        dn_station station = {.node = node->id, .loop = &node->loop, .pool = &node->pool};
        gateway->board = dn_switchboard_open(&station, node->host_timeout_ns, &events, gateway);
        (void)dn_shm_listen(marker_of(node->id), &gateway->marker);
    }
    return gateway->board;
}

void dn_gateway_run_errand(danaus_node *node, const dn_message *errand) {
    uint64_t alias = errand->frame.port, owner = errand->public.from.node;
    danaus_bytes part = errand->parts[0];
    dn_switchboard *board = dn_gateway_board(node);
    if (errand->frame.tag == DN_ERRAND_EXPECT && dn_is_alias(alias)) {
        dn_directory_expect(board, alias, owner);
        dn_resident_introduce(node->relay, owner, node->id);
    } else if (errand->frame.tag == DN_ERRAND_SEARCH && part.size == sizeof(dn_search)) {
        dn_switchboard_search(board, part.data);
        explicit_bzero(part.data, part.size);
    } else if (errand->frame.tag == DN_ERRAND_ABANDON && alias && memchr(part.data, 0, part.size)) {
        dn_directory_abandon(board, alias, owner, part.data);
    }
}

void dn_gateway_tick(dn_gateway *gateway, uint64_t now_ns) {
    dn_residents_tick(gateway, now_ns);
    if (gateway->board)
        dn_switchboard_tick(gateway->board, now_ns);
}

void dn_gateway_close(danaus_node *node) {
    dn_gateway *gateway = node->relay;
    node->relay = NULL;
    if (gateway->board)
        dn_switchboard_close(gateway->board);
    if (gateway->marker >= 0)
        close(gateway->marker);
    waiting_room *room;
    for (size_t cursor = 0; (room = dn_map_next(&gateway->waiting, &cursor));)
        free_room(room);
    dn_map_free(&gateway->waiting);
    dn_residents_free(gateway);
    free(gateway);
}

#include "world.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "link/site.h"

#define HOST_UNIT (2 * DN_ID_CLAIMED)

static uint64_t id_of(size_t node) {
    return DN_ID_SITED | (node / NODES * HOST_UNIT + node % NODES);
}

static size_t node_of(uint64_t id) {
    return (id & ~DN_ID_SITED) / HOST_UNIT * NODES + (id & DN_ID_NUMBER);
}

static size_t pair_of(const world *self, size_t sender, size_t receiver) {
    return sender * self->host_count * NODES + receiver;
}

void world_check(const world *self, bool holds, const char *promise) {
    if (holds)
        return;
    fprintf(stderr, "seed %" PRIu64 ", at %" PRIu64 " ms, broke a promise: %s\n", self->seed,
            self->now_ns / DN_MILLISECOND, promise);
    abort();
}

size_t world_received(const world *self, size_t sender, size_t receiver) {
    return self->received[pair_of(self, sender, receiver)];
}

static bool has_arrived(const world *self, size_t sender, size_t at) {
    size_t first = pair_of(self, sender, at * NODES);
    return !memcmp(self->sent + first, self->received + first, NODES * sizeof *self->sent);
}

bool world_is_complete(const world *self) {
    for (size_t sender = 0; sender < self->host_count * NODES; sender++)
        for (size_t at = 0; at < self->host_count; at++)
            if (!self->hosts[sender / NODES].dead && !self->hosts[at].dead &&
                !has_arrived(self, sender, at))
                return false;
    return true;
}

/* ---- The exchange's actions ---- */

static side *side_of(world *self, size_t own, size_t peer) {
    side **slot = &self->hosts[own].sides[peer];
    if (!*slot) {
        *slot = dn_alloc(1, sizeof **slot);
        **slot = (side){.world = self, .host = own, .peer = peer, .decoder.pool = &self->pool};
        dn_encoder_init(&(*slot)->encoder);
        dn_exchange_open(&self->hosts[own].exchange, &(*slot)->session, id_of(peer * NODES),
                         self->now_ns);
    }
    return *slot;
}

static dn_session *reach(void *context, uint64_t gateway) {
    host *own = context;
    size_t peer = node_of(gateway) / NODES;
    bool buried = own->world->hosts[peer].dead && !own->sides[peer];
    return buried ? NULL : &side_of(own->world, own->index, peer)->session;
}

static void transmit(void *context, dn_session *session, const dn_record *record) {
    host *own = context;
    side *out = DN_CONTAINER(session, side, session);
    world_check(own->world, session->connected, "records go only where there is a connection");
    own->shipments += record->kind == DN_RECORD_SHIPMENT;
    dn_encoder_put(&out->encoder, record);
    if (!out->busy)
        own->world->busy[own->world->busy_count++] = out;
    out->busy = true;
}

static void deliver(void *context, const dn_parcel *parcel) {
    host *own = context;
    world *self = own->world;
    const dn_cargo_label *label = &parcel->cargo->label;
    const uint8_t *body = parcel->cargo->body;
    size_t sender = node_of(label->sender);
    world_check(self, body[0] == (uint8_t)label->size && body[label->size - 1] == (uint8_t)sender,
                "a body arrives whole");
    if (label->role == DN_CARGO_FAREWELL) {
        world_check(self, has_arrived(self, sender, own->index), "an end follows the last message");
        return;
    }
    for (const dn_stop *stop = parcel->stops; stop < parcel->stops + parcel->bill.stop_count;
         stop++) {
        size_t receiver = node_of(stop->node);
        world_check(self, receiver / NODES == own->index, "a parcel reaches its own host");
        world_check(self, stop->credit == ++self->received[pair_of(self, sender, receiver)],
                    "messages arrive once and in order (M1)");
        if (label->role != DN_CARGO_CALL)
            continue;
        self->duties =
            dn_grow(self->duties, &self->duty_capacity, self->duty_count + 1, sizeof(duty));
        self->duties[self->duty_count++] = (duty){receiver, sender, label->call};
    }
}

static const dn_exchange_actions actions = {reach, transmit, deliver};

/* ---- Hosts and connections ---- */

world *world_open(uint64_t seed, size_t host_count) {
    world *self = dn_alloc(1, sizeof *self);
    size_t pairs = host_count * NODES * host_count * NODES;
    *self = (world){.seed = seed,
                    .now_ns = DN_SECOND,
                    .host_count = host_count,
                    .hosts = dn_alloc(host_count, sizeof(host)),
                    .sent = dn_alloc(pairs, sizeof(uint32_t)),
                    .received = dn_alloc(pairs, sizeof(uint32_t)),
                    .busy = (side **)dn_alloc(host_count * host_count, sizeof(side *))};
    dn_pool_init(&self->pool);
    for (size_t i = 0; i < host_count; i++) {
        host *each = &self->hosts[i];
        *each = (host){.exchange = {id_of(i * NODES), &actions, each},
                       .world = self,
                       .index = i,
                       .sides = (side **)dn_alloc(host_count, sizeof(side *))};
        dn_exchange_start(&each->exchange);
    }
    return self;
}

static void set_idle(side *end) {
    world *self = end->world;
    for (size_t i = 0; end->busy; i++)
        if (self->busy[i] == end) {
            self->busy[i] = self->busy[--self->busy_count];
            end->busy = false;
        }
}

static void hang_up(side *end) {
    set_idle(end);
    dn_encoder_free(&end->encoder);
    dn_decoder_free(&end->decoder);
    dn_encoder_init(&end->encoder);
    end->decoder = (dn_decoder){.pool = &end->world->pool};
}

static void close_side(host *own, size_t peer) {
    side *end = own->sides[peer];
    if (!end)
        return;
    dn_exchange_close(&own->exchange, &end->session);
    hang_up(end);
    free(end);
    own->sides[peer] = NULL;
}

void world_close(world *self) {
    for (host *each = self->hosts; each < self->hosts + self->host_count; each++) {
        for (size_t peer = 0; peer < self->host_count; peer++)
            close_side(each, peer);
        dn_exchange_free(&each->exchange);
        free((void *)each->sides);
    }
    dn_pool_trim(&self->pool, DANAUS_FOREVER);
    world_check(self, dn_list_is_empty(&self->pool.segments), "every segment is let go of");
    void *blocks[] = {self->hosts,        self->sent,   self->received,
                      (void *)self->busy, self->duties, self};
    for (size_t i = 0; i < DN_COUNT(blocks); i++)
        free(blocks[i]);
}

void world_connect(world *self, size_t a, size_t b) {
    side *ends[] = {side_of(self, a, b), side_of(self, b, a)};
    for (int i = 0; i < 2; i++) {
        hang_up(ends[i]);
        ends[i]->session.peer_epoch = ends[!i]->session.epoch;
        ends[i]->session.heard_ns = self->now_ns;
        dn_exchange_connected(&self->hosts[ends[i]->host].exchange, &ends[i]->session);
    }
}

void world_break(world *self, size_t a, size_t b) {
    side *ends[] = {self->hosts[a].sides[b], self->hosts[b].sides[a]};
    for (int i = 0; i < 2 && ends[0] && ends[1]; i++) {
        dn_exchange_disconnected(&self->hosts[ends[i]->host].exchange, &ends[i]->session);
        hang_up(ends[i]);
    }
}

void world_kill(world *self, size_t dead) {
    self->hosts[dead].dead = true;
    for (size_t other = 0; other < self->host_count; other++)
        world_break(self, dead, other);
}

void world_bury(world *self, size_t dead) {
    for (size_t other = 0; other < self->host_count; other++)
        close_side(&self->hosts[other], dead);
}

static bool runs(const host *own) {
    return !own->dead && !own->frozen;
}

static bool is_open(const side *from) {
    return !from->cut_off && runs(&from->world->hosts[from->host]) &&
           runs(&from->world->hosts[from->peer]);
}

void world_dial(world *self) {
    for (size_t a = 0; a < self->host_count; a++)
        DN_EACH (entry, &self->hosts[a].exchange.sessions) {
            side *end = DN_CONTAINER(entry, side, session.entry);
            const side *other = self->hosts[end->peer].sides[a];
            if (!end->session.connected && is_open(end) && !(other && other->cut_off))
                world_connect(self, a, end->peer);
        }
}

/* ---- Sending ---- */

static dn_cargo *load(world *self, size_t sender, dn_cargo_role role, uint64_t call, size_t size) {
    dn_cargo *cargo = dn_cargo_create(
        &(dn_cargo_label){.sender = id_of(sender), .role = role, .call = call, .size = size});
    if (!cargo->body) {
        world_check(self, !dn_bulk_acquire(&self->pool, size, &cargo->bulk), "there is memory");
        cargo->body = cargo->bulk->memory.data;
    }
    cargo->body[0] = (uint8_t)size;
    cargo->body[size - 1] = (uint8_t)sender;
    return cargo;
}

static void ship(world *self, dn_cargo *cargo, const size_t *receivers, size_t count) {
    size_t sender = node_of(cargo->label.sender), leg_count = 0;
    host *own = &self->hosts[sender / NODES];
    dn_stop *stops = dn_alloc(count, sizeof *stops);
    dn_leg *legs = dn_alloc(count, sizeof *legs);
    for (size_t i = 0; i < count; i++) {
        dn_session *session = reach(own, id_of(receivers[i] / NODES * NODES));
        if (!session)
            continue;
        stops[i].node = id_of(receivers[i]);
        if (cargo->label.role != DN_CARGO_FAREWELL)
            stops[i].credit = ++self->sent[pair_of(self, sender, receivers[i])];
        if (!leg_count || legs[leg_count - 1].session != session)
            legs[leg_count++] = (dn_leg){session, &stops[i], 0};
        legs[leg_count - 1].stop_count++;
    }
    dn_exchange_send(&own->exchange, cargo, legs, leg_count, self->now_ns);
    dn_cargo_drop(cargo);
    free(legs);
    free(stops);
}

static bool can_send(const world *self, size_t node) {
    const host *own = &self->hosts[node / NODES];
    return runs(own) && !own->ended[node % NODES];
}

void world_send(world *self, size_t sender, const size_t *receivers, size_t count,
                dn_cargo_role role, size_t size) {
    if (can_send(self, sender))
        ship(self, load(self, sender, role, role == DN_CARGO_CALL ? ++self->last_call : 0, size),
             receivers, count);
}

void world_reply(world *self, size_t index, size_t size) {
    duty due = self->duties[index];
    self->duties[index] = self->duties[--self->duty_count];
    if (can_send(self, due.node))
        ship(self, load(self, due.node, DN_CARGO_REPLY, due.call, size), &due.caller, 1);
}

void world_end_node(world *self, size_t node) {
    host *own = &self->hosts[node / NODES];
    for (size_t peer = 0; peer < self->host_count; peer++)
        if (own->sides[peer])
            world_send(self, node, &(size_t){peer * NODES}, 1, DN_CARGO_FAREWELL, 2);
    own->ended[node % NODES] = true;
}

/* ---- Bytes and time ---- */

static bool hear(void *context, const dn_record *record) {
    side *in = context;
    host *own = &in->world->hosts[in->host];
    own->shipments += record->kind == DN_RECORD_SHIPMENT;
    dn_exchange_receive(&own->exchange, &in->session, record, in->world->now_ns);
    return true;
}

bool world_carry(side *from, size_t size) {
    world *self = from->world;
    side *to = self->hosts[from->peer].sides[from->host];
    bool moved = false;
    while (size && is_open(from)) {
        struct iovec parts[2];
        if (!dn_encoder_peek(&from->encoder, parts)) {
            set_idle(from);
            break;
        }
        const struct iovec *part = &parts[!parts[0].iov_len];
        danaus_bytes space = dn_decoder_space(&to->decoder);
        size_t share = DN_MIN(DN_MIN(size, space.size), part->iov_len);
        memcpy(space.data, part->iov_base, share);
        dn_encoder_consume(&from->encoder, share);
        to->session.heard_ns = self->now_ns;
        world_check(self, dn_decoder_take(&to->decoder, share, hear, to), "records are sound");
        size -= share;
        moved = true;
    }
    return moved;
}

void world_pass_time(world *self, uint64_t span_ns) {
    bool beat = self->now_ns / DN_PULSE_NS != (self->now_ns + span_ns) / DN_PULSE_NS;
    self->now_ns += span_ns;
    for (host *each = self->hosts; each < self->hosts + self->host_count; each++) {
        if (!runs(each))
            continue;
        dn_exchange_tick(&each->exchange, self->now_ns);
        if (beat)
            DN_EACH (entry, &each->exchange.sessions)
                dn_exchange_pulse(&each->exchange, DN_CONTAINER(entry, dn_session, entry),
                                  self->now_ns);
    }
}

void world_run(world *self) {
    for (bool moved = true; moved;) {
        world_dial(self);
        while (self->duty_count)
            world_reply(self, 0, 2);
        moved = false;
        for (size_t i = self->busy_count; i--;)
            moved |= world_carry(self->busy[i], SIZE_MAX);
    }
}

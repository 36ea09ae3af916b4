#include "collective/messages.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/memory.h"

typedef struct envelope {
    uint64_t tag;
    uint64_t size;
} envelope;

/* The messages to or from one peer. Only the first is moving. */
typedef struct lane {
    dn_operation *first;
    dn_operation *last;
    envelope envelope;
} lane;

typedef struct mover {
    dn_channel *channel;
    const dn_message_source *source;
    lane lanes[2 * DN_MAX_MEMBERS];
    size_t lane_count;
    danaus_status status;
} mover;

static void add(mover *self, dn_operation *operation) {
    lane *its = &self->lanes[2 * operation->peer + (operation->kind == DN_SEND)];
    operation->next = NULL;
    *(its->first ? &its->last->next : &its->first) = operation;
    its->last = operation;
}

static void finish_first(const mover *self, lane *its, danaus_status status) {
    dn_operation *operation = its->first;
    its->first = operation->next;
    self->source->finish(self->source->context, operation, status);
}

/* Moves the part of the message that lies `offset` bytes into it. True once all of that is moved.
 */
static bool move(dn_transport *transport, dn_operation *operation, size_t offset, dn_span part) {
    while (operation->moved < offset + part.size) {
        size_t done = operation->moved - offset, left = part.size - done;
        uint8_t *data = (uint8_t *)part.data + done;
        size_t moved = operation->kind == DN_SEND
                           ? transport->ops->push(transport, operation->peer, data, left)
                           : transport->ops->pull(transport, operation->peer, data, left);
        if (!moved)
            return false;
        operation->moved += moved;
    }
    return true;
}

/* True when the lane's first message has ended, well or badly. */
static bool advance(mover *self, lane *its) {
    dn_transport *transport = self->channel->transport;
    dn_operation *operation = its->first;
    bool sends = operation->kind == DN_SEND;
    dn_span body = sends ? operation->inputs[0] : operation->outputs[0];
    if (sends)
        its->envelope = (envelope){operation->tag, body.size};
    if (!move(transport, operation, 0, (dn_span){&its->envelope, sizeof(envelope)}))
        return false;
    bool matches = its->envelope.tag == operation->tag && its->envelope.size == body.size;
    if (matches && !move(transport, operation, sizeof(envelope), body))
        return false;

    self->status = sends ? DANAUS_OK : transport->ops->confirm(transport);
    if (!self->status && !matches)
        self->status = dn_fail(DANAUS_EPROTOCOL,
                               "member %zu sent %" PRIu64 " bytes with tag %" PRIu64
                               ", where %zu with tag %" PRIu64 " were expected",
                               operation->peer, its->envelope.size, its->envelope.tag, body.size,
                               operation->tag);
    if (!self->status) {
        atomic_fetch_add(sends ? &self->channel->sent : &self->channel->received, body.size);
        finish_first(self, its, DANAUS_OK);
    }
    return true;
}

static bool something_changed(void *context) {
    mover *self = context;
    bool changed = self->source->has_next(self->source->context);
    for (size_t i = 0; i < self->lane_count && !self->status; i++)
        if (self->lanes[i].first)
            changed |= advance(self, &self->lanes[i]);
    return changed;
}

void dn_move_messages(dn_channel *channel, dn_operation *first, const dn_message_source *source) {
    dn_transport *transport = channel->transport;
    mover self = {.channel = channel, .source = source, .lane_count = 2 * channel->roster.size};
    dn_endurance endurance = {.interrupted = first->interrupted, .context = first->context};
    add(&self, first);
    while (!self.status) {
        for (dn_operation *next; (next = source->take_next(source->context));)
            add(&self, next);
        uint64_t peers = 0;
        endurance.deadline_ns = DANAUS_FOREVER;
        for (size_t i = 0; i < self.lane_count; i++) {
            const dn_operation *moving = self.lanes[i].first;
            if (moving) {
                peers |= dn_member_bit(moving->peer);
                endurance.deadline_ns = DN_MIN(endurance.deadline_ns, moving->deadline_ns);
            }
        }
        if (!peers)
            return;
        danaus_status status = transport->ops->check(transport);
        if (!status)
            status = transport->ops->reach(transport, peers, &endurance);
        if (!status)
            status = transport->ops->await(transport, peers, something_changed, &self, &endurance);
        if (status)
            self.status = status;
    }
    for (size_t i = 0; i < self.lane_count; i++)
        while (self.lanes[i].first)
            finish_first(&self, &self.lanes[i], self.status);
}

/* Detours: casts down a tree, and replies up it.
 *
 * A tree needs no set-up. A shipment lists its gateways; the first takes its own parcel, and splits
 * the rest among up to DN_FAN_OUT of them. It notes how many replies to expect and from where the
 * call came, and sends them back there together. */
#include "link/exchange.h"

/* How long a reply waits for the others. A larger part of a mesh takes longer to answer. */
#define LINGER_NS (2 * DN_MILLISECOND)
#define LINGER_PER_REPLY_NS (2 * DN_MILLISECOND)
#define MAX_LINGER_NS (50 * DN_MILLISECOND)

enum { MAX_GATHERS = 4096, MAX_GATHERED_BYTES = 256 * 1024, MAX_ERRANDS = 1024 };

typedef struct errand {
    dn_list entry;
    uint64_t since_ns;
    dn_shipment shipment;
} errand;

typedef struct gather {
    uint64_t call;
    uint64_t caller; /* gateways */
    uint64_t parent;
    uint64_t missing;
    uint64_t linger_ns;
    uint64_t due_ns;
    dn_shipment held;
    size_t held_bytes;
    dn_list entry;
    dn_list lingering;
} gather;

static dn_session *session_to(const dn_exchange *self, uint64_t peer) {
    return dn_map_get(&self->sessions_by_peer, peer);
}

static dn_session *connection_to(const dn_exchange *self, uint64_t peer) {
    dn_session *session = session_to(self, peer);
    return session && session->connected ? session : NULL;
}

static void note_detour(dn_list *detours, dn_parcel *parcel, uint64_t now_ns) {
    parcel->detoured_ns = now_ns;
    dn_list_append(detours, &parcel->detour);
}

/* ---- Down ---- */

/* One of DN_FAN_OUT runs of nearly equal length. It may be empty. */
static dn_shipment branch_of(dn_parcel **parcels, size_t count, size_t index) {
    size_t first = count * index / DN_FAN_OUT, end = count * (index + 1) / DN_FAN_OUT;
    return (dn_shipment){.parcels = parcels + first, .count = end - first};
}

void dn_tree_cast(dn_exchange *self, const dn_shipment *all, uint64_t now_ns) {
    for (size_t index = 0; all->count && index < DN_FAN_OUT; index++) {
        dn_shipment branch = branch_of(all->parcels, all->count, index);
        for (size_t i = 0; i < branch.count; i++) {
            dn_session *session = session_to(self, branch.parcels[i]->bill.to);
            dn_session_stamp(session, branch.parcels[i]);
            if (i)
                note_detour(&session->cast, branch.parcels[i], now_ns);
        }
        if (branch.count)
            dn_session_ship(self, session_to(self, branch.parcels[0]->bill.to), &branch);
    }
}

static void forward(dn_exchange *self, const dn_shipment *branch, uint64_t now_ns) {
    uint64_t head = branch->parcels[0]->bill.to;
    dn_session *session = head == self->gateway ? NULL : self->actions->reach(self->context, head);
    if (session && session->connected) {
        dn_session_ship(self, session, branch);
    } else if (session && session->errand_count < MAX_ERRANDS) {
        errand *later = dn_alloc(1, sizeof *later);
        later->since_ns = now_ns;
        for (size_t i = 0; i < branch->count; i++)
            dn_shipment_add(&later->shipment, branch->parcels[i]);
        dn_list_append(&session->errands, &later->entry);
        session->errand_count++;
    }
}

void dn_tree_drop_errands(dn_session *session, uint64_t before_ns) {
    DN_EACH (entry, &session->errands) {
        errand *old = DN_CONTAINER(entry, errand, entry);
        if (old->since_ns >= before_ns)
            break;
        dn_list_remove(entry);
        session->errand_count--;
        dn_shipment_drop(&old->shipment);
        free(old);
    }
}

void dn_tree_run_errands(dn_exchange *self, dn_session *session) {
    DN_EACH (entry, &session->errands)
        dn_session_ship(self, session, &DN_CONTAINER(entry, errand, entry)->shipment);
    dn_tree_drop_errands(session, DANAUS_FOREVER);
}

/* ---- Up ---- */

static void pass_on(dn_exchange *self, gather *replies) {
    dn_shipment *held = &replies->held;
    dn_session *next = connection_to(self, replies->parent);
    next = next ? next : connection_to(self, replies->caller);
    held->call = replies->call;
    bool last_hop = next && next->peer == replies->caller;
    if (next && (held->count || (held->answered && !last_hop)))
        dn_session_ship(self, next, held);
    for (size_t i = 0; last_hop && i < held->count; i++)
        dn_list_remove(&held->parcels[i]->detour);
    dn_shipment_drop(held);
    replies->held_bytes = 0;
    dn_list_remove(&replies->lingering);
}

static void end_gather(dn_exchange *self, gather *replies) {
    pass_on(self, replies);
    dn_map_remove(&self->gathers_by_call, replies->call);
    dn_list_remove(&replies->entry);
    free(replies);
}

static void begin_gather(dn_exchange *self, const dn_shipment *shipment, uint64_t parent) {
    const dn_parcel *ours = shipment->parcels[0];
    uint64_t call = ours->cargo->label.call, members = 0;
    for (size_t i = 0; i < shipment->count; i++)
        members += shipment->parcels[i]->bill.stop_count;
    if (!call || (members == 1 && parent == ours->bill.from) ||
        dn_map_get(&self->gathers_by_call, call))
        return;
    if (self->gathers_by_call.count == MAX_GATHERS)
        end_gather(self, DN_CONTAINER(self->gathers.next, gather, entry));
    gather *replies = dn_alloc(1, sizeof *replies);
    *replies =
        (gather){.call = call,
                 .caller = ours->bill.from,
                 .parent = parent,
                 .missing = members,
                 .linger_ns = DN_MIN(LINGER_NS + members * LINGER_PER_REPLY_NS, MAX_LINGER_NS)};
    dn_list_init(&replies->lingering);
    dn_list_append(&self->gathers, &replies->entry);
    dn_map_put(&self->gathers_by_call, call, replies);
}

static void hold(gather *replies, dn_parcel *reply) {
    dn_shipment_add(&replies->held, reply);
    replies->held_bytes += reply->cargo->label.size + sizeof *reply + sizeof *reply->cargo;
}

static void count_replies(dn_exchange *self, gather *replies, uint64_t count, uint64_t now_ns) {
    replies->held.answered += count;
    replies->missing -= DN_MIN(count, replies->missing);
    if (!replies->missing) {
        end_gather(self, replies);
    } else if (replies->held_bytes >= MAX_GATHERED_BYTES) {
        pass_on(self, replies);
    } else if (dn_list_is_empty(&replies->lingering)) {
        replies->due_ns = now_ns + replies->linger_ns;
        self->deadline_ns = DN_MIN(self->deadline_ns, replies->due_ns);
        dn_list_append(&self->lingering, &replies->lingering);
    }
}

bool dn_tree_gather(dn_exchange *self, dn_session *session, dn_parcel *reply, uint64_t now_ns) {
    gather *replies = dn_map_get(&self->gathers_by_call, reply->cargo->label.call);
    if (!replies || replies->caller != session->peer)
        return false;
    bool joins =
        reply->bill.lane == DN_EXPRESS && session->connected && session->direct_until_ns <= now_ns;
    if (joins) {
        dn_session_stamp(session, reply);
        note_detour(&session->gathered, reply, now_ns);
        hold(replies, reply);
    }
    count_replies(self, replies, 1, now_ns);
    return joins;
}

static void receive_replies(dn_exchange *self, const dn_shipment *shipment, uint64_t now_ns) {
    uint64_t caller = shipment->count ? shipment->parcels[0]->bill.to : 0;
    if (caller == self->gateway) {
        for (size_t i = 0; i < shipment->count; i++)
            dn_session_accept(self, shipment->parcels[i], now_ns);
        return;
    }
    gather *replies = dn_map_get(&self->gathers_by_call, shipment->call);
    if (replies && (!caller || caller == replies->caller)) {
        for (size_t i = 0; i < shipment->count; i++)
            hold(replies, shipment->parcels[i]);
        count_replies(self, replies, shipment->answered, now_ns);
    } else if (connection_to(self, caller)) {
        dn_session_ship(self, connection_to(self, caller), shipment);
    }
}

void dn_tree_receive(dn_exchange *self, dn_session *from, const dn_shipment *shipment,
                     uint64_t now_ns) {
    if (shipment->call) {
        receive_replies(self, shipment, now_ns);
        return;
    }
    dn_parcel *ours = shipment->parcels[0];
    if (ours->bill.to != self->gateway)
        return;
    if (ours->cargo->label.role == DN_CARGO_CALL)
        begin_gather(self, shipment, from->peer);
    for (size_t index = 0; ours->cargo->body && index < DN_FAN_OUT; index++) {
        dn_shipment branch = branch_of(shipment->parcels + 1, shipment->count - 1, index);
        if (branch.count)
            forward(self, &branch, now_ns);
    }
    dn_session_accept(self, ours, now_ns);
}

void dn_exchange_tick(dn_exchange *self, uint64_t now_ns) {
    if (now_ns < self->deadline_ns)
        return;
    self->deadline_ns = DANAUS_FOREVER;
    DN_EACH (entry, &self->lingering) {
        gather *replies = DN_CONTAINER(entry, gather, lingering);
        if (replies->due_ns <= now_ns)
            pass_on(self, replies);
        else
            self->deadline_ns = DN_MIN(self->deadline_ns, replies->due_ns);
    }
}

void dn_exchange_free(dn_exchange *self) {
    DN_EACH (entry, &self->gathers)
        end_gather(self, DN_CONTAINER(entry, gather, entry));
    dn_map_free(&self->gathers_by_call);
    dn_map_free(&self->sessions_by_peer);
}

/* Sessions: numbers, lanes, confirmations, and sending again. */
#include "link/exchange.h"

#include "base/random.h"

/* After a detour was late, there is none to that gateway for a while. That is short at first, since
 * hosts are often just busy, and grows while it happens again. */
#define FIRST_DIRECT_NS DN_SECOND
#define MAX_DIRECT_NS (256 * DN_SECOND)

enum {
    PARCEL_OVERHEAD = 256,
    CONFIRM_BYTES = 256 * 1024,
    MAX_EXPRESS_BYTES = 2 << 20, /* past this, a flood of small mail becomes freight */
    DETOUR_NS_PER_BYTE = 100,
};

static size_t weight_of(const dn_parcel *parcel) {
    return parcel->cargo->label.size + PARCEL_OVERHEAD;
}

void dn_exchange_start(dn_exchange *self) {
    self->deadline_ns = DANAUS_FOREVER;
    dn_list_init(&self->sessions);
    dn_list_init(&self->gathers);
    dn_list_init(&self->lingering);
}

void dn_exchange_open(dn_exchange *self, dn_session *session, uint64_t peer, uint64_t now_ns) {
    session->peer = peer;
    session->epoch = ++self->last_epoch;
    session->heard_ns = now_ns;
    for (int lane = 0; lane < DN_LANES; lane++)
        dn_list_init(&session->lanes[lane].outbox);
    dn_list_init(&session->cast);
    dn_list_init(&session->gathered);
    dn_list_init(&session->errands);
    dn_list_append(&self->sessions, &session->entry);
    dn_map_put(&self->sessions_by_peer, peer, session);
}

static void confirm(dn_lane *lane, uint64_t number, uint64_t now_ns) {
    if (number <= lane->confirmed || number > lane->sent)
        return;
    lane->confirmed = number;
    lane->confirmed_ns = now_ns;
    DN_EACH (entry, &lane->outbox) {
        dn_parcel *parcel = DN_CONTAINER(entry, dn_parcel, entry);
        if (parcel->bill.number > number)
            break;
        lane->outbox_bytes -= weight_of(parcel);
        dn_list_remove(&parcel->entry);
        dn_list_remove(&parcel->detour);
        dn_parcel_drop(parcel);
    }
}

void dn_exchange_close(dn_exchange *self, dn_session *session) {
    for (dn_lane *lane = session->lanes; lane < session->lanes + DN_LANES; lane++) {
        confirm(lane, lane->sent, 0);
        dn_parcel *early;
        for (size_t cursor = 0; (early = dn_map_next(&lane->early, &cursor));)
            dn_parcel_drop(early);
        dn_map_free(&lane->early);
    }
    dn_tree_drop_errands(session, DANAUS_FOREVER);
    dn_exchange_disconnected(self, session);
    dn_list_remove(&session->entry);
    dn_map_remove(&self->sessions_by_peer, session->peer);
}

/* ---- Sending ---- */

void dn_session_stamp(dn_session *session, dn_parcel *parcel) {
    parcel->bill.epoch = session->peer_epoch;
    for (int lane = 0; lane < DN_LANES; lane++)
        parcel->bill.delivered[lane] = session->lanes[lane].delivered;
    session->unconfirmed_bytes = 0;
}

void dn_session_ship(dn_exchange *self, dn_session *session, const dn_shipment *shipment) {
    self->actions->transmit(self->context, session,
                            &(dn_record){DN_RECORD_SHIPMENT, .shipment = *shipment});
}

static void transmit(dn_exchange *self, dn_session *session, dn_parcel *parcel) {
    dn_list_remove(&parcel->detour);
    if (!session->connected)
        return;
    dn_session_stamp(session, parcel);
    dn_session_ship(self, session, &(dn_shipment){.parcels = &parcel, .count = 1});
}

static void recall(dn_exchange *self, dn_session *session, dn_list *detours) {
    DN_EACH (entry, detours)
        transmit(self, session, DN_CONTAINER(entry, dn_parcel, detour));
}

static void recall_all(dn_exchange *self, dn_session *session) {
    recall(self, session, &session->cast);
    recall(self, session, &session->gathered);
}

void dn_session_send_directly(dn_exchange *self, dn_session *session, dn_parcel *parcel) {
    /* Replies may be waiting for others on their way, and this would wait for them. */
    recall(self, session, &session->gathered);
    transmit(self, session, parcel);
}

void dn_exchange_connected(dn_exchange *self, dn_session *session) {
    session->connected = true;
    session->hurried = false;
    for (int lane = 0; lane < DN_LANES; lane++)
        DN_EACH (entry, &session->lanes[lane].outbox)
            transmit(self, session, DN_CONTAINER(entry, dn_parcel, entry));
    dn_tree_run_errands(self, session);
}

void dn_exchange_disconnected(dn_exchange *self, dn_session *session) {
    if (!session->connected)
        return;
    session->connected = false;
    /* Any detour may have led through there. */
    DN_EACH (entry, &self->sessions)
        recall_all(self, DN_CONTAINER(entry, dn_session, entry));
}

/* Receiver 0 stands for all. Pairs that share a slot only wait more than they must. */
static uint64_t *slot_of(dn_session *session, uint64_t sender, uint64_t receiver) {
    return &session->last_freight[dn_mix(dn_mix(sender) + receiver) % DN_PAIR_SLOTS];
}

static dn_lane_kind choose_lane(const dn_exchange *self, const dn_cargo_label *label,
                                const dn_leg *leg) {
    dn_session *session = leg->session;
    bool crowded = session->lanes[DN_EXPRESS].outbox_bytes > MAX_EXPRESS_BYTES;
    if (label->size > DN_MAX_EXPRESS_BODY || (crowded && !leg->stops[0].flags))
        return DN_FREIGHT;
    /* What the gateway says of a proc's end must not overtake that proc's last words. */
    uint64_t ahead = label->sender == self->gateway ? session->last_farewell : 0;
    if (label->role == DN_CARGO_FAREWELL)
        ahead = DN_MAX(ahead, *slot_of(session, label->sender, 0));
    for (uint32_t i = 0; i < leg->stop_count; i++)
        ahead = DN_MAX(ahead, *slot_of(session, label->sender, leg->stops[i].node));
    return ahead > session->lanes[DN_FREIGHT].confirmed ? DN_FREIGHT : DN_EXPRESS;
}

static void note_freight(const dn_cargo_label *label, const dn_leg *leg, uint64_t number) {
    *slot_of(leg->session, label->sender, 0) = number;
    for (uint32_t i = 0; i < leg->stop_count; i++)
        *slot_of(leg->session, label->sender, leg->stops[i].node) = number;
    if (label->role == DN_CARGO_FAREWELL)
        leg->session->last_farewell = number;
}

static dn_parcel *enter(dn_exchange *self, dn_cargo *cargo, const dn_leg *leg) {
    dn_session *session = leg->session;
    dn_waybill bill = {.from = self->gateway,
                       .to = session->peer,
                       .after = session->lanes[DN_EXPRESS].sent,
                       .lane = choose_lane(self, &cargo->label, leg),
                       .stop_count = leg->stop_count};
    dn_lane *lane = &session->lanes[bill.lane];
    bill.number = ++lane->sent;
    if (bill.lane == DN_FREIGHT)
        note_freight(&cargo->label, leg, bill.number);
    dn_parcel *parcel = dn_parcel_create(cargo, &bill, leg->stops);
    dn_list_append(&lane->outbox, &parcel->entry);
    lane->outbox_bytes += weight_of(parcel);
    session->hurried = false;
    return parcel;
}

void dn_exchange_send(dn_exchange *self, dn_cargo *cargo, const dn_leg *legs, size_t count,
                      uint64_t now_ns) {
    dn_shipment all = {0};
    for (size_t i = 0; i < count; i++) {
        dn_session *session = legs[i].session;
        dn_parcel *parcel = enter(self, cargo, &legs[i]);
        if (count > DN_FAN_OUT && session->connected && session->direct_until_ns <= now_ns &&
            now_ns < session->heard_ns + DN_DETOUR_NS)
            dn_shipment_add(&all, parcel);
        else if (cargo->label.role != DN_CARGO_REPLY ||
                 !dn_tree_gather(self, session, parcel, now_ns))
            dn_session_send_directly(self, session, parcel);
    }
    dn_tree_cast(self, &all, now_ns);
    dn_shipment_drop(&all);
}

/* ---- Pulses ---- */

static void send_pulse(dn_exchange *self, dn_session *session) {
    if (!session->connected)
        return;
    dn_record record = {.kind = DN_RECORD_PULSE};
    for (int i = 0; i < DN_LANES; i++) {
        const dn_lane *lane = &session->lanes[i];
        record.pulse.delivered[i] = lane->delivered;
        record.pulse.awaited[i] = session->hurried && lane->confirmed < lane->sent ? lane->sent : 0;
    }
    session->unconfirmed_bytes = 0;
    self->actions->transmit(self->context, session, &record);
}

static void confirm_if_due(dn_exchange *self, dn_session *session) {
    bool due = session->unconfirmed_bytes >= CONFIRM_BYTES;
    for (dn_lane *lane = session->lanes; lane < session->lanes + DN_LANES; lane++)
        if (lane->awaited && lane->awaited <= lane->delivered) {
            lane->awaited = 0;
            due = true;
        }
    if (due)
        send_pulse(self, session);
}

/* A parcel that waits its turn behind others is not late while those arrive. */
static bool is_late(const dn_session *session, const dn_list *detours, uint64_t now_ns) {
    if (dn_list_is_empty(detours))
        return false;
    const dn_parcel *oldest = DN_CONTAINER(detours->next, dn_parcel, detour);
    uint64_t since_ns = DN_MAX(oldest->detoured_ns, session->lanes[oldest->bill.lane].confirmed_ns);
    return now_ns >= since_ns + DN_DETOUR_NS + oldest->cargo->label.size * DETOUR_NS_PER_BYTE;
}

void dn_exchange_pulse(dn_exchange *self, dn_session *session, uint64_t now_ns) {
    if (is_late(session, &session->cast, now_ns) || is_late(session, &session->gathered, now_ns)) {
        bool again = session->direct_ns && now_ns < session->direct_until_ns + MAX_DIRECT_NS;
        session->direct_ns =
            again ? DN_MIN(4 * session->direct_ns, MAX_DIRECT_NS) : FIRST_DIRECT_NS;
        session->direct_until_ns = now_ns + session->direct_ns;
        recall_all(self, session);
    }
    dn_tree_drop_errands(session, now_ns - DN_MIN(now_ns, DN_DETOUR_NS));
    send_pulse(self, session);
}

bool dn_exchange_hurry(dn_exchange *self) {
    bool confirmed = true;
    DN_EACH (entry, &self->sessions) {
        dn_session *session = DN_CONTAINER(entry, dn_session, entry);
        if (!session->lanes[DN_EXPRESS].outbox_bytes && !session->lanes[DN_FREIGHT].outbox_bytes)
            continue;
        confirmed = false;
        if (session->hurried)
            continue;
        session->hurried = true;
        recall_all(self, session);
        send_pulse(self, session);
    }
    return confirmed;
}

/* ---- Receiving ---- */

static bool is_next(const dn_session *session, const dn_waybill *bill) {
    return bill->number == session->lanes[bill->lane].delivered + 1 &&
           bill->after <= session->lanes[DN_EXPRESS].delivered;
}

static void deliver(dn_exchange *self, dn_session *session, const dn_parcel *parcel) {
    session->lanes[parcel->bill.lane].delivered++;
    session->unconfirmed_bytes += weight_of(parcel);
    self->actions->deliver(self->context, parcel);
}

static void deliver_early(dn_exchange *self, dn_session *session) {
    for (dn_lane *lane = session->lanes; lane < session->lanes + DN_LANES; lane++)
        for (dn_parcel *next; (next = dn_map_get(&lane->early, lane->delivered + 1)) &&
                              is_next(session, &next->bill);) {
            dn_map_remove(&lane->early, next->bill.number);
            deliver(self, session, next);
            dn_parcel_drop(next);
        }
}

void dn_session_accept(dn_exchange *self, dn_parcel *parcel, uint64_t now_ns) {
    const dn_waybill *bill = &parcel->bill;
    dn_session *session = dn_map_get(&self->sessions_by_peer, bill->from);
    if (!session || session->epoch != bill->epoch)
        return;
    for (int i = 0; i < DN_LANES; i++)
        confirm(&session->lanes[i], bill->delivered[i], now_ns);
    dn_lane *lane = &session->lanes[bill->lane];
    if (bill->number <= lane->delivered || dn_map_get(&lane->early, bill->number))
        return;
    if (!is_next(session, bill)) {
        parcel->references++;
        dn_map_put(&lane->early, bill->number, parcel);
        return;
    }
    deliver(self, session, parcel);
    deliver_early(self, session);
    confirm_if_due(self, session);
}

void dn_exchange_receive(dn_exchange *self, dn_session *session, const dn_record *record,
                         uint64_t now_ns) {
    if (record->kind == DN_RECORD_SHIPMENT) {
        dn_tree_receive(self, session, &record->shipment, now_ns);
        return;
    }
    for (int i = 0; i < DN_LANES; i++) {
        dn_lane *lane = &session->lanes[i];
        confirm(lane, record->pulse.delivered[i], now_ns);
        lane->awaited = DN_MAX(lane->awaited, record->pulse.awaited[i]);
    }
    confirm_if_due(self, session);
}

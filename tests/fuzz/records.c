/* A gateway's records arrive in any pieces. They go on to an exchange, which answers and forwards
 * them, and what that delivers is read as a node's frame. */
#include <string.h>

#include "actor/message.h"
#include "fuzz.h"
#include "link/exchange.h"
#include "link/site.h"

enum { MAX_SESSIONS = 16 };

typedef struct gateway {
    dn_exchange exchange;
    dn_session sessions[MAX_SESSIONS];
    size_t session_count;
    dn_encoder out;
    uint64_t now_ns;
} gateway;

static dn_session *reach(void *context, uint64_t peer) {
    gateway *self = context;
    dn_session *session = dn_map_get(&self->exchange.sessions_by_peer, peer);
    if (session || self->session_count == MAX_SESSIONS)
        return session;
    session = &self->sessions[self->session_count++];
    dn_exchange_open(&self->exchange, session, peer, self->now_ns);
    if (self->session_count % 4)
        dn_exchange_connected(&self->exchange, session);
    return session;
}

static void transmit(void *context, dn_session *session, const dn_record *record) {
    (void)session;
    dn_encoder_put(&((gateway *)context)->out, record);
}

static void deliver(void *context, const dn_parcel *parcel) {
    gateway *self = context;
    const dn_cargo *cargo = parcel->cargo;
    dn_arrival arrival = {cargo->label.head, cargo->body, cargo->label.size, NULL};
    free(dn_message_arrived(NULL, cargo->label.sender, &arrival));
    dn_cargo *reply = dn_cargo_create(&(dn_cargo_label){
        .sender = parcel->stops[0].node, .role = DN_CARGO_REPLY, .call = cargo->label.call});
    dn_leg leg = {reach(self, parcel->bill.from), &(dn_stop){.node = cargo->label.sender}, 1};
    dn_exchange_send(&self->exchange, reply, &leg, 1, self->now_ns);
    dn_cargo_drop(reply);
}

static bool hear(void *context, const dn_record *record) {
    gateway *self = context;
    if (record->kind == DN_RECORD_SHIPMENT || record->kind == DN_RECORD_PULSE)
        dn_exchange_receive(&self->exchange, &self->sessions[0], record, self->now_ns);
    else if (record->kind == DN_RECORD_ANSWER)
        DN_ASSERT(strlen(record->answer.failure) < sizeof record->answer.failure);
    self->now_ns += DN_PULSE_NS;
    dn_exchange_tick(&self->exchange, self->now_ns);
    dn_exchange_pulse(&self->exchange, &self->sessions[0], self->now_ns);
    return true;
}

/* Chance would seldom make a waybill that gets past the checks, so one byte stands for each field.
 */
static void put_shipment(dn_buffer *bytes, dn_reader *input) {
    dn_buffer fields = {0};
    uint8_t call = dn_get_u8(input) % 4, count = dn_get_u8(input) % 24;
    dn_put_u64(&fields, call);
    dn_put_u64(&fields, dn_get_u8(input));
    for (uint8_t i = 0; i < count; i++) {
        if (!i || call) {
            dn_cargo_label label = {.sender = 1, .role = dn_get_u8(input) % 4};
            label.call = dn_get_u8(input) % 4;
            dn_reader head = take_run(input), body = take_run(input);
            dn_get_bytes(&head, label.head, DN_MIN(head.left, sizeof label.head));
            label.size = body.left;
            dn_put_bytes(&fields, &label, sizeof label);
            dn_put_bytes(&fields, body.data, body.left);
        }
        dn_waybill bill = {.from = DN_ID_SITED | 2 * DN_ID_CLAIMED, .epoch = 1, .stop_count = 1};
        bill.to = DN_ID_SITED | dn_get_u8(input) % 24 * 2 * DN_ID_CLAIMED;
        bill.number = dn_get_u8(input) % 8;
        bill.after = dn_get_u8(input) % 4;
        bill.lane = dn_get_u8(input) % DN_LANES;
        dn_put_bytes(&fields, &bill, sizeof bill);
        dn_put_bytes(&fields, &(dn_stop){.node = 1}, sizeof(dn_stop));
    }
    dn_put_bytes(bytes, &(dn_record_header){(uint32_t)fields.size, DN_RECORD_SHIPMENT},
                 sizeof(dn_record_header));
    dn_put_bytes(bytes, fields.data, fields.size);
    dn_buffer_free(&fields);
}

static bool feed(gateway *self, dn_decoder *decoder, dn_reader bytes) {
    while (bytes.left) {
        danaus_bytes space = dn_decoder_space(decoder);
        size_t size = DN_MIN(space.size, bytes.left);
        dn_get_bytes(&bytes, space.data, size);
        if (!dn_decoder_take(decoder, size, hear, self))
            return false;
    }
    return true;
}

static bool take_step(gateway *self, dn_decoder *decoder, dn_reader *input) {
    enum { RAW, SHIPMENT, LARGE, CHUNK, STEPS };
    static const uint8_t zeros[DN_MAX_CHUNK];
    dn_buffer bytes = {0};
    uint8_t step = dn_get_u8(input) % STEPS;
    size_t label_end = sizeof(dn_record_header) + 2 * sizeof(uint64_t) + sizeof(dn_cargo_label);
    if (step == RAW)
        return feed(self, decoder, take_run(input));
    if (step == CHUNK) {
        dn_record_header header = {dn_get_u8(input) * (DN_MAX_CHUNK / 256), DN_RECORD_CHUNK};
        return feed(self, decoder, dn_reader_of(&header, sizeof header)) &&
               feed(self, decoder, dn_reader_of(zeros, header.size));
    }
    put_shipment(&bytes, input);
    if (step == LARGE && bytes.size >= label_end) {
        uint64_t size = DN_MAX_INLINE_BODY + (UINT64_C(1024) << dn_get_u8(input) % 54);
        memcpy(bytes.data + label_end - sizeof size, &size, sizeof size);
    }
    bool sound = feed(self, decoder, dn_reader_of(bytes.data, bytes.size));
    dn_buffer_free(&bytes);
    return sound;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const dn_exchange_actions actions = {reach, transmit, deliver};
    gateway *self = dn_alloc(1, sizeof *self);
    dn_pool pool;
    dn_pool_init(&pool);
    dn_decoder decoder = {.pool = &pool};
    self->exchange = (dn_exchange){.gateway = DN_ID_SITED, .actions = &actions, .context = self};
    dn_exchange_start(&self->exchange);
    dn_encoder_init(&self->out);
    reach(self, DN_ID_SITED | 2 * DN_ID_CLAIMED);
    for (dn_reader input = dn_reader_of(data, size);
         input.left && !input.failed && take_step(self, &decoder, &input);)
        continue;
    for (size_t i = 0; i < self->session_count; i++)
        dn_exchange_close(&self->exchange, &self->sessions[i]);
    dn_exchange_free(&self->exchange);
    dn_encoder_free(&self->out);
    dn_decoder_free(&decoder);
    dn_pool_trim(&pool, DANAUS_FOREVER);
    DN_ASSERT(dn_list_is_empty(&pool.segments));
    free(self);
    return 0;
}

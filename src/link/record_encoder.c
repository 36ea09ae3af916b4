#include <string.h>

#include "link/record.h"

enum { MAX_IDLE_BUFFER = 1 << 20 };

/* A record in the freight lane, and the large body that follows it. */
typedef struct wagon {
    dn_list entry;
    dn_buffer record;
    bool begun;
    dn_cargo *cargo;
    size_t sent; /* of the body */
} wagon;

size_t dn_record_size(dn_record_kind kind) {
    static const size_t sizes[DN_RECORD_SHIPMENT] = {[DN_RECORD_HELLO] = sizeof(dn_hello),
                                                     [DN_RECORD_PULSE] = sizeof(dn_pulse),
                                                     [DN_RECORD_QUERY] = sizeof(dn_query),
                                                     [DN_RECORD_ANSWER] = sizeof(dn_answer)};
    return sizes[kind];
}

void dn_encoder_init(dn_encoder *encoder) {
    *encoder = (dn_encoder){0};
    dn_list_init(&encoder->freight);
}

static void free_wagon(wagon *done) {
    dn_list_remove(&done->entry);
    dn_buffer_free(&done->record);
    dn_cargo_drop(done->cargo);
    free(done);
}

void dn_encoder_free(dn_encoder *encoder) {
    dn_buffer_free(&encoder->express);
    DN_EACH (entry, &encoder->freight)
        free_wagon(DN_CONTAINER(entry, wagon, entry));
}

/* On the way out, all parcels have the cargo of the first. */
static void put_shipment(dn_buffer *out, const dn_shipment *shipment) {
    dn_put_u64(out, shipment->call);
    dn_put_u64(out, shipment->answered);
    for (size_t i = 0; i < shipment->count; i++) {
        const dn_parcel *parcel = shipment->parcels[i];
        const dn_cargo *cargo = parcel->cargo;
        if (!i || shipment->call) {
            dn_put_bytes(out, &cargo->label, sizeof cargo->label);
            if (cargo->label.size <= DN_MAX_INLINE_BODY)
                dn_put_bytes(out, cargo->body, cargo->label.size);
        }
        dn_put_bytes(out, &parcel->bill, sizeof parcel->bill);
        dn_put_bytes(out, parcel->stops, parcel->bill.stop_count * sizeof(dn_stop));
    }
}

static dn_buffer *choose_lane(dn_encoder *encoder, const dn_record *record) {
    if (record->kind != DN_RECORD_SHIPMENT || record->shipment.call)
        return &encoder->express;
    const dn_parcel *first = record->shipment.parcels[0];
    if (first->bill.lane == DN_EXPRESS)
        return &encoder->express;
    wagon *next = dn_alloc(1, sizeof *next);
    if (first->cargo->label.size > DN_MAX_INLINE_BODY) {
        next->cargo = first->cargo;
        next->cargo->references++;
    }
    dn_list_append(&encoder->freight, &next->entry);
    return &next->record;
}

void dn_encoder_put(dn_encoder *encoder, const dn_record *record) {
    dn_buffer *out = choose_lane(encoder, record);
    size_t start = out->size;
    dn_record_header header = {.kind = record->kind};
    dn_buffer_extend(out, sizeof header);
    if (record->kind == DN_RECORD_SHIPMENT)
        put_shipment(out, &record->shipment);
    else
        dn_put_bytes(out, &record->hello, dn_record_size(record->kind));
    header.size = (uint32_t)(out->size - start - sizeof header);
    memcpy(out->data + start, &header, sizeof header);
}

static size_t piece_size(const dn_encoder *encoder) {
    return encoder->piece[0].iov_len + encoder->piece[1].iov_len;
}

static void cut_piece(dn_encoder *encoder, wagon *first) {
    if (!first->begun) {
        first->begun = true;
        encoder->piece[0] = (struct iovec){first->record.data, first->record.size};
        return;
    }
    size_t size =
        DN_MIN(first->cargo->label.size - first->sent, DN_MAX_CHUNK - sizeof encoder->chunk);
    encoder->chunk = (dn_record_header){(uint32_t)size, DN_RECORD_CHUNK};
    encoder->piece[0] = (struct iovec){&encoder->chunk, sizeof encoder->chunk};
    encoder->piece[1] = (struct iovec){first->cargo->body + first->sent, size};
    first->sent += size;
}

size_t dn_encoder_peek(dn_encoder *encoder, struct iovec parts[2]) {
    if (!piece_size(encoder) && encoder->express.size) {
        parts[0] = (struct iovec){encoder->express.data + encoder->express_sent,
                                  encoder->express.size - encoder->express_sent};
        parts[1] = (struct iovec){0};
        return parts[0].iov_len;
    }
    if (!piece_size(encoder) && !dn_list_is_empty(&encoder->freight))
        cut_piece(encoder, DN_CONTAINER(encoder->freight.next, wagon, entry));
    memcpy(parts, encoder->piece, sizeof encoder->piece);
    return piece_size(encoder);
}

static void consume_express(dn_encoder *encoder, size_t size) {
    dn_buffer *express = &encoder->express;
    encoder->express_sent += size;
    /* Moving the rest only when it is the smaller half keeps the cost linear. */
    if (encoder->express_sent < express->size - encoder->express_sent)
        return;
    dn_buffer_consume(express, encoder->express_sent);
    encoder->express_sent = 0;
    if (!express->size && express->capacity > MAX_IDLE_BUFFER)
        dn_buffer_free(express);
}

void dn_encoder_consume(dn_encoder *encoder, size_t size) {
    if (!piece_size(encoder)) {
        consume_express(encoder, size);
        return;
    }
    for (struct iovec *part = encoder->piece; size; part++) {
        size_t share = DN_MIN(size, part->iov_len);
        *part = (struct iovec){(uint8_t *)part->iov_base + share, part->iov_len - share};
        size -= share;
    }
    wagon *first = DN_CONTAINER(encoder->freight.next, wagon, entry);
    if (!piece_size(encoder) && (!first->cargo || first->sent == first->cargo->label.size))
        free_wagon(first);
}

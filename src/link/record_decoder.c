#include <string.h>

#include "link/record.h"
#include "link/site.h"

#define MAX_BODY (UINT64_C(1) << 46)

enum { LEAST_SPACE = 16 * 1024, MAX_IDLE_BUFFER = 1 << 20 };

void dn_decoder_free(dn_decoder *decoder) {
    dn_buffer_free(&decoder->input);
    dn_shipment_drop(&decoder->pending);
}

static dn_cargo *filling(const dn_decoder *decoder) {
    return decoder->pending.count ? decoder->pending.parcels[0]->cargo : NULL;
}

static bool reads_in_place(const dn_decoder *decoder) {
    return decoder->chunk_left && filling(decoder)->body;
}

danaus_bytes dn_decoder_space(dn_decoder *decoder) {
    if (reads_in_place(decoder))
        return (danaus_bytes){filling(decoder)->body + decoder->filled, decoder->chunk_left};
    dn_buffer *input = &decoder->input;
    input->data = dn_grow(input->data, &input->capacity, input->size + LEAST_SPACE, 1);
    /* What is read here with a chunk's header has to be copied. */
    return (danaus_bytes){input->data + input->size,
                          filling(decoder) ? LEAST_SPACE : input->capacity - input->size};
}

static dn_cargo *get_cargo(dn_reader *in, bool is_reply) {
    dn_cargo_label label;
    dn_get_bytes(in, &label, sizeof label);
    if (in->failed || !label.sender || label.role > DN_CARGO_FAREWELL ||
        label.size > (is_reply ? DN_MAX_EXPRESS_BODY : MAX_BODY))
        return NULL;
    if (label.size > DN_MAX_INLINE_BODY)
        return dn_cargo_create(&label);
    const void *body = dn_get_view(in, label.size);
    if (in->failed)
        return NULL;
    dn_cargo *cargo = dn_cargo_create(&label);
    memcpy(cargo->room, body, label.size);
    return cargo;
}

static bool get_parcel(dn_reader *in, dn_cargo *cargo, dn_shipment *shipment) {
    dn_waybill bill;
    dn_get_bytes(in, &bill, sizeof bill);
    const void *stops = dn_get_view(in, bill.stop_count * sizeof(dn_stop));
    if (in->failed || !dn_is_gateway(bill.from) || !dn_is_gateway(bill.to) || !bill.stop_count ||
        bill.lane >= DN_LANES ||
        (bill.lane == DN_EXPRESS && cargo->label.size > DN_MAX_EXPRESS_BODY))
        return false;
    dn_parcel *parcel = dn_parcel_create(cargo, &bill, stops);
    dn_shipment_add(shipment, parcel);
    bool sound = true;
    for (uint32_t i = 0; i < bill.stop_count; i++)
        sound &= parcel->stops[i].node != 0;
    dn_parcel_drop(parcel);
    return sound;
}

static bool get_shipment(dn_reader in, dn_shipment *shipment) {
    shipment->call = dn_get_u64(&in);
    shipment->answered = dn_get_u64(&in);
    dn_cargo *cargo = NULL;
    bool sound = !in.failed && (in.left || shipment->call);
    while (sound && in.left) {
        if (!cargo || shipment->call) {
            dn_cargo_drop(cargo);
            cargo = get_cargo(&in, shipment->call);
        } else {
            cargo->shared = true;
        }
        sound = cargo && get_parcel(&in, cargo, shipment);
    }
    dn_cargo_drop(cargo);
    return sound;
}

static bool hand_over(dn_shipment *shipment, dn_record_visit visit, void *context) {
    bool going = visit(context, &(dn_record){DN_RECORD_SHIPMENT, .shipment = *shipment});
    dn_shipment_drop(shipment);
    return going;
}

static bool read_shipment(dn_decoder *decoder, dn_reader in, dn_record_visit visit, void *context) {
    dn_shipment shipment = {0};
    bool sound = get_shipment(in, &shipment);
    dn_cargo *cargo = sound && shipment.count ? shipment.parcels[0]->cargo : NULL;
    if (sound && (!cargo || cargo->body))
        return hand_over(&shipment, visit, context);
    if (!sound || filling(decoder)) {
        dn_shipment_drop(&shipment);
        return false;
    }
    /* In a segment, it can be lent to its receivers with no copy. */
    if (!dn_pool_is_crowded(decoder->pool) &&
        dn_bulk_acquire(decoder->pool, cargo->label.size, &cargo->bulk) == DANAUS_OK)
        cargo->body = cargo->bulk->memory.data;
    else
        cargo->body = cargo->heap = malloc(cargo->label.size);
    decoder->pending = shipment;
    decoder->filled = 0;
    return true;
}

static bool read_record(dn_decoder *decoder, dn_record_kind kind, dn_reader in,
                        dn_record_visit visit, void *context) {
    if (kind == DN_RECORD_SHIPMENT)
        return read_shipment(decoder, in, visit, context);
    dn_record record = {.kind = kind};
    dn_get_bytes(&in, &record.hello, dn_record_size(kind));
    if (kind == DN_RECORD_ANSWER)
        record.answer.failure[sizeof record.answer.failure - 1] = '\0';
    return visit(context, &record);
}

static bool begin_chunk(dn_decoder *decoder, size_t size) {
    dn_cargo *cargo = filling(decoder);
    if (!cargo || !size || size > DN_MAX_CHUNK || size > cargo->label.size - decoder->filled)
        return false;
    if (cargo->body && cargo->bulk && dn_bulk_touch(cargo->bulk, decoder->filled + size))
        cargo->body = NULL;
    decoder->chunk_left = size;
    return true;
}

static bool fill(dn_decoder *decoder, size_t size, dn_record_visit visit, void *context) {
    decoder->filled += size;
    decoder->chunk_left -= size;
    return decoder->filled < filling(decoder)->label.size ||
           hand_over(&decoder->pending, visit, context);
}

static bool is_plausible(dn_record_header header) {
    if (header.kind < DN_RECORD_SHIPMENT)
        return header.size == dn_record_size(header.kind);
    return header.kind == DN_RECORD_SHIPMENT && header.size <= DN_MAX_RECORD;
}

/* Leaves in `in` the start of a record that is not whole yet. */
static bool read_all(dn_decoder *decoder, dn_reader *in, dn_record_visit visit, void *context) {
    for (bool going = true; going;) {
        if (decoder->chunk_left && in->left) {
            size_t size = DN_MIN(decoder->chunk_left, in->left);
            const void *bytes = dn_get_view(in, size);
            if (reads_in_place(decoder))
                memcpy(filling(decoder)->body + decoder->filled, bytes, size);
            going = fill(decoder, size, visit, context);
            continue;
        }
        dn_record_header header;
        if (in->left < sizeof header)
            return true;
        memcpy(&header, in->data, sizeof header);
        bool is_chunk = header.kind == DN_RECORD_CHUNK;
        if (!is_chunk && !is_plausible(header))
            return false;
        if (!is_chunk && in->left - sizeof header < header.size)
            return true;
        dn_get_view(in, sizeof header);
        going = is_chunk ? begin_chunk(decoder, header.size)
                         : read_record(decoder, header.kind,
                                       dn_reader_of(dn_get_view(in, header.size), header.size),
                                       visit, context);
    }
    return false;
}

bool dn_decoder_take(dn_decoder *decoder, size_t size, dn_record_visit visit, void *context) {
    if (reads_in_place(decoder))
        return fill(decoder, size, visit, context);
    dn_buffer *input = &decoder->input;
    input->size += size;
    dn_reader in = dn_reader_of(input->data, input->size);
    if (!read_all(decoder, &in, visit, context))
        return false;
    if (in.left < input->size)
        dn_buffer_consume(input, input->size - in.left);
    if (!input->size && input->capacity > MAX_IDLE_BUFFER)
        dn_buffer_free(input);
    return true;
}

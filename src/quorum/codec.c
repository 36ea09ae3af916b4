#include "quorum/codec.h"

#include <string.h>

/* Seven bits a byte: most numbers here are small. */
void dn_code_u64(dn_codec *codec, uint64_t *value) {
    if (codec->out) {
        uint8_t bytes[10];
        size_t size = 0;
        uint64_t rest = *value;
        for (; rest >= 0x80; rest >>= 7)
            bytes[size++] = (uint8_t)(rest | 0x80);
        bytes[size++] = (uint8_t)rest;
        dn_put_bytes(codec->out, bytes, size);
        return;
    }
    *value = 0;
    for (unsigned shift = 0; dn_codec_require(codec, shift < 64); shift += 7) {
        const uint8_t *byte = dn_get_view(&codec->in, 1);
        if (!byte)
            return;
        *value |= (uint64_t)(*byte & 0x7f) << shift;
        if (*byte < 0x80)
            return;
    }
}

void dn_code_u32(dn_codec *codec, uint32_t *value) {
    uint64_t wide = *value;
    dn_code_u64(codec, &wide);
    if (!codec->out)
        *value = dn_codec_require(codec, wide <= UINT32_MAX) ? (uint32_t)wide : 0;
}

void dn_code_f64(dn_codec *codec, double *value) {
    if (codec->out)
        dn_put_f64(codec->out, *value);
    else
        *value = dn_get_f64(&codec->in);
}

void dn_code_choice(dn_codec *codec, uint8_t *value, uint8_t count) {
    uint64_t wide = *value;
    dn_code_u64(codec, &wide);
    if (!codec->out)
        *value = dn_codec_require(codec, wide < count) ? (uint8_t)wide : 0;
}

void dn_code_bool(dn_codec *codec, bool *value) {
    uint8_t byte = *value;
    dn_code_choice(codec, &byte, 2);
    if (!codec->out)
        *value = byte;
}

void dn_blob_set(dn_buffer *blob, const void *data, size_t size) {
    blob->size = 0;
    dn_put_bytes(blob, data, size);
}

void dn_code_blob(dn_codec *codec, dn_buffer *blob, size_t max_size) {
    uint64_t size = blob->size;
    dn_code_u64(codec, &size);
    if (codec->out)
        dn_put_bytes(codec->out, blob->data, blob->size);
    else if (dn_codec_require(codec, size <= max_size && size <= codec->in.left))
        dn_blob_set(blob, dn_get_view(&codec->in, size), size);
}

size_t dn_frame_begin(dn_buffer *out, uint8_t type) {
    size_t begin = out->size;
    dn_put_u32(out, 0);
    dn_put_u8(out, type);
    return begin;
}

void dn_frame_end(dn_buffer *out, size_t begin, size_t more) {
    uint32_t size = (uint32_t)(out->size - begin - sizeof size + more);
    memcpy(out->data + begin, &size, sizeof size);
}

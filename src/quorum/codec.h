/* One function both writes and reads each message or record, so that the two cannot disagree. */
#ifndef DN_QUORUM_CODEC_H
#define DN_QUORUM_CODEC_H

#include "link/channel.h"

/* Writes to `out`, or reads from `in` when that is NULL. */
typedef struct dn_codec {
    dn_buffer *out;
    dn_reader in;
} dn_codec;

static inline dn_codec dn_encoder(dn_buffer *out) {
    return (dn_codec){.out = out};
}

static inline dn_codec dn_decoder(const void *data, size_t size) {
    return (dn_codec){.in = dn_reader_of(data, size)};
}

/* Whether all the input was read, and was well formed. */
static inline bool dn_codec_done(const dn_codec *codec) {
    return !codec->in.failed && !codec->in.left;
}

/* Marks the input as malformed unless `condition` holds. Returns whether to go on. */
static inline bool dn_codec_require(dn_codec *codec, bool condition) {
    if (!codec->out && !condition)
        codec->in.failed = true;
    return !codec->in.failed;
}

void dn_code_u32(dn_codec *codec, uint32_t *value);
void dn_code_u64(dn_codec *codec, uint64_t *value);
void dn_code_f64(dn_codec *codec, double *value);
void dn_code_bool(dn_codec *codec, bool *value);
/* A value below `count`. */
void dn_code_choice(dn_codec *codec, uint8_t *value, uint8_t count);
/* Reading replaces what `blob` holds. */
void dn_code_blob(dn_codec *codec, dn_buffer *blob, size_t max_size);

void dn_blob_set(dn_buffer *blob, const void *data, size_t size);

/* A frame is a 32-bit length, then a type of one byte, then the fields. */
size_t dn_frame_begin(dn_buffer *out, uint8_t type);
/* `more` counts bytes of the frame that are sent from elsewhere. */
void dn_frame_end(dn_buffer *out, size_t begin, size_t more);

#endif /* DN_QUORUM_CODEC_H */

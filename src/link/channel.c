#include "link/channel.h"

#include "base/error.h"

enum { READ_BYTES = 16 << 10, BYTES_A_TURN = 256 << 10 };

void dn_channel_close(dn_channel *channel) {
    dn_stream_close(channel->stream);
    dn_buffer_free(&channel->received);
    dn_buffer_free(&channel->unsent);
    *channel = (dn_channel){.max_frame = channel->max_frame};
}

int dn_channel_fd(const dn_channel *channel) {
    return channel->stream ? dn_stream_fd(channel->stream) : -1;
}

/* Looks at each length that has come, since the caller will not be back for the later ones. */
static danaus_status check_lengths(dn_channel *channel) {
    dn_reader bytes = dn_reader_of(channel->received.data, channel->received.size);
    while (!bytes.failed) {
        size_t begin = channel->received.size - bytes.left;
        uint32_t size = dn_get_u32(&bytes);
        if (size > channel->max_frame) {
            channel->received.size = begin;
            dn_stream_break(channel->stream);
            return dn_fail(DANAUS_EPROTOCOL, "a message is longer than %u bytes",
                           channel->max_frame);
        }
        dn_get_view(&bytes, size);
    }
    return DANAUS_OK;
}

danaus_status dn_channel_read(dn_channel *channel, bool *more) {
    dn_buffer_consume(&channel->received, channel->delivered);
    channel->delivered = 0;
    danaus_status status = DANAUS_OK;
    size_t got = 1;
    for (size_t total = 0; got && total < BYTES_A_TURN; total += got) {
        uint8_t space[READ_BYTES];
        status = dn_stream_read(channel->stream, space, sizeof space, &got);
        dn_put_bytes(&channel->received, space, got);
    }
    danaus_status verdict = check_lengths(channel);
    *more = got && !verdict;
    return verdict ? verdict : status;
}

bool dn_frame_next(dn_reader *bytes, dn_reader *frame) {
    dn_reader rest = *bytes;
    uint32_t size = dn_get_u32(&rest);
    const void *body = dn_get_view(&rest, size);
    if (rest.failed)
        return false;
    *frame = dn_reader_of(body, size);
    *bytes = rest;
    return true;
}

bool dn_channel_next(dn_channel *channel, dn_reader *frame) {
    if (channel->delivered == channel->received.size)
        return false;
    dn_reader bytes = dn_reader_of(channel->received.data + channel->delivered,
                                   channel->received.size - channel->delivered);
    if (!dn_frame_next(&bytes, frame))
        return false;
    channel->delivered = channel->received.size - bytes.left;
    return true;
}

void dn_channel_put(dn_channel *channel, const void *frame, size_t size) {
    DN_ASSERT(size <= channel->max_frame);
    dn_put_u32(&channel->unsent, (uint32_t)size);
    dn_put_bytes(&channel->unsent, frame, size);
}

void dn_channel_write(dn_channel *channel, const dn_buffer *bytes) {
    dn_put_bytes(&channel->unsent, bytes->data, bytes->size);
}

bool dn_channel_flush(dn_channel *channel) {
    dn_buffer *unsent = &channel->unsent;
    dn_stream *stream = channel->stream;
    if (!stream)
        return false;
    /* A write would carry the handshake on, and might read ahead behind the caller's back. */
    if (!dn_stream_ready(stream))
        return dn_stream_pending(stream);
    size_t taken = 0;
    struct iovec rest = {unsent->size ? unsent->data + channel->taken : NULL,
                         dn_channel_backlog(channel)};
    if (dn_stream_write(stream, &rest, rest.iov_len > 0, &taken))
        taken = rest.iov_len;
    channel->taken += taken;
    if (channel->taken >= dn_channel_backlog(channel)) {
        dn_buffer_consume(unsent, channel->taken);
        channel->taken = 0;
    }
    return unsent->size || dn_stream_pending(stream);
}

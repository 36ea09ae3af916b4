/* Messages over a stream, each after its 32-bit length. Never blocks; not thread-safe. */
#ifndef DN_LINK_CHANNEL_H
#define DN_LINK_CHANNEL_H

#include "link/stream.h"

/* To open one, zero it and set the first two fields. */
typedef struct dn_channel {
    dn_stream *stream; /* NULL while closed */
    uint32_t max_frame;
    dn_buffer received;
    size_t delivered; /* bytes at the start of `received` */
    dn_buffer unsent;
    size_t taken; /* bytes at the start of `unsent` */
} dn_channel;

/* Closes the stream. Harmless on a closed channel. */
void dn_channel_close(dn_channel *channel);
/* -1 while closed. */
int dn_channel_fd(const dn_channel *channel);

/* Reads what has come, but stops with `*more` set once it has 256 KiB: then read again before
 * waiting. Frames that came before a failure can still be taken. Memory grows only as bytes
 * arrive, and a length over `max_frame` is DANAUS_EPROTOCOL. */
danaus_status dn_channel_read(dn_channel *channel, bool *more);
/* Take all frames between reads. A frame is valid until the next read. */
bool dn_channel_next(dn_channel *channel, dn_reader *frame);

/* Both only queue, without bound: see dn_channel_backlog. The second adds no length. */
void dn_channel_put(dn_channel *channel, const void *frame, size_t size);
void dn_channel_write(dn_channel *channel, const dn_buffer *bytes);
/* Returns whether bytes wait for room in the socket. A broken stream shows when it is read. */
bool dn_channel_flush(dn_channel *channel);

static inline size_t dn_channel_backlog(const dn_channel *channel) {
    return channel->unsent.size - channel->taken;
}

/* Takes the next frame off `bytes` if it is whole. */
bool dn_frame_next(dn_reader *bytes, dn_reader *frame);

#endif /* DN_LINK_CHANNEL_H */

/* A stream of frames over TLS 1.3, keyed by the job's key. Never blocks; not thread-safe.
 *
 * Nothing is read or written in the clear, or before the other end has shown that it has the key
 * (M4). */
#ifndef DN_QUORUM_CHANNEL_H
#define DN_QUORUM_CHANNEL_H

#include "danaus/base.h"
#include "quorum/codec.h"

typedef struct dn_tls dn_tls;

/* `key_file` is as for dn_key_load. */
danaus_status dn_tls_new(const char *key_file, dn_tls **tls);
void dn_tls_free(dn_tls *tls);

typedef struct dn_channel {
    int fd;
    struct ssl_st *ssl; /* NULL while closed */
    bool secure;
    dn_buffer received;
    size_t delivered; /* bytes at the start of `received` */
    dn_buffer unsent; /* encrypted */
} dn_channel;

/* Takes over `fd`, even when it fails. */
danaus_status dn_channel_open(dn_channel *channel, dn_tls *tls, int fd, bool accepting);
void dn_channel_close(dn_channel *channel);

/* Reads once, and carries the handshake on. Fails with DANAUS_EPEER at the end of the stream,
 * DANAUS_EAUTH or DANAUS_EPROTOCOL. Follow it with dn_channel_flush in every case. */
danaus_status dn_channel_read(dn_channel *channel);
/* A frame is valid until the next read. */
bool dn_channel_next(dn_channel *channel, dn_reader *frame);

/* The channel must be secure. */
void dn_channel_write(dn_channel *channel, const dn_buffer *bytes);
/* Returns whether bytes wait for room in the socket. A broken socket shows when it is read. */
bool dn_channel_flush(dn_channel *channel);

#endif /* DN_QUORUM_CHANNEL_H */

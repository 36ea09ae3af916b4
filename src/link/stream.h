/* The secure stream: the only way in which Danaus uses TCP.
 *
 * A stream is ready once both ends have shown the job's key, by TLS 1.3, and agreed on a purpose
 * and its version. Until then it takes and gives no bytes (M4).
 *
 * Calls are safe from any thread, so one may read while another writes. Only those with a
 * dn_patience block. Failures are final, and later calls repeat them:
 *   DANAUS_EPEER      closed, reset or unreachable: worth dialling again
 *   DANAUS_EAUTH      the other end does not have our key
 *   DANAUS_EPROTOCOL  another purpose or version (the message names both), or damaged bytes
 * A forked child inherits no stream's socket. */
#ifndef DN_LINK_STREAM_H
#define DN_LINK_STREAM_H

#include <sys/uio.h>

#include "base/wire.h"
#include "link/address.h"
#include "link/key.h"

enum { DN_MAX_PURPOSE = 31, DN_MAX_GREETING = 1024 };

/* All of it is copied. */
typedef struct dn_stream_options {
    const char *purpose; /* a noun for messages, such as "worker" */
    uint32_t version;
    const dn_key *key; /* or NULL, to load it now */
    /* Once authenticated, go on in the clear if both ends say this and DANAUS_ENCRYPT_BULK=0. */
    bool bulk;
    /* For the other end, which has it as soon as its stream is ready. */
    const void *greeting;
    size_t greeting_size;
    /* Unless 0, the kernel probes the other host, and fails the stream when that has acknowledged
     * nothing, or has had no room, for about so long. */
    uint64_t silence_ns;
} dn_stream_options;

typedef struct dn_stream dn_stream;

/* Starts to connect. Reads, writes and dn_stream_advance carry that on. */
danaus_status dn_stream_dial(const dn_address *address, const dn_stream_options *options,
                             dn_stream **stream);
/* Takes over a non-blocking socket of dn_guard_keep, even when it fails. */
danaus_status dn_stream_adopt(int fd, bool accepting, const dn_stream_options *options,
                              dn_stream **stream);
/* Ignores NULL. Drops what dn_stream_pending has, and no other thread may be in a call. */
void dn_stream_close(dn_stream *stream);
/* Fails the stream, for both ends, and wakes whoever waits on it. */
void dn_stream_break(dn_stream *stream);

/* Watch it for input, and for output while dn_stream_pending or after a short write. */
int dn_stream_fd(const dn_stream *stream);
/* Carries the handshake on, and sends what is pending. */
danaus_status dn_stream_advance(dn_stream *stream);
bool dn_stream_ready(dn_stream *stream);
/* Whether bytes that it has taken, or those of the handshake, wait for room in the socket. */
bool dn_stream_pending(dn_stream *stream);
/* Whether the other end's first message showed the key, though the stream may not be ready. */
bool dn_stream_promising(dn_stream *stream);
/* Whether it was reset or timed out. Unlike a close, that does not show that the peer is gone. */
bool dn_stream_severed(dn_stream *stream);
/* Whether the other host answered that nothing listens there. */
bool dn_stream_refused(dn_stream *stream);

/* Gives up to `size` bytes. The stream reads ahead, also while it becomes ready: WAIT FOR INPUT
 * ONLY AFTER A READ HAS GIVEN 0. That rule also suits edge-triggered epoll. */
danaus_status dn_stream_read(dn_stream *stream, void *into, size_t size, size_t *got);
/* Takes as many bytes as there is room for, perhaps none. Up to 256 KiB of them may be pending. */
danaus_status dn_stream_write(dn_stream *stream, const struct iovec *parts, size_t count,
                              size_t *taken);

/* Of a ready stream; valid until it is closed. */
typedef struct dn_stream_facts {
    dn_address own;
    dn_address peer;
    uint64_t host; /* the peer's dn_host_id */
    dn_reader greeting;
    bool encrypted;
} dn_stream_facts;

const dn_stream_facts *dn_stream_about(const dn_stream *stream);

/* The bytes that all of this process's streams have put on the network, and taken from it. */
void dn_stream_totals(uint64_t *sent, uint64_t *received);

/* Blocking use. A wait ends with DANAUS_ETIMEDOUT at the deadline, and with DANAUS_EABORTED when
 * `abort_fd` is readable. Neither harms the stream. Signals do not end it. */
typedef struct dn_patience {
    uint64_t deadline_ns; /* or DANAUS_FOREVER */
    int abort_fd;         /* or -1 */
} dn_patience;

/* Dials once, and waits until the stream is ready. */
danaus_status dn_stream_connect(const dn_address *address, const dn_stream_options *options,
                                dn_patience patience, dn_stream **stream);
/* Waits for POLLIN or POLLOUT, and sends what is pending meanwhile. May return early. */
danaus_status dn_stream_wait(dn_stream *stream, short events, dn_patience patience);
/* These move all the bytes. After a failure, some of them may have been moved. */
danaus_status dn_stream_send(dn_stream *stream, const struct iovec *parts, size_t count,
                             dn_patience patience);
danaus_status dn_stream_receive(dn_stream *stream, void *into, size_t size, dn_patience patience);

#endif /* DN_LINK_STREAM_H */

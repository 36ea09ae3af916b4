/* A TCP port that hands out ready streams. Safe from any thread.
 *
 * A thread of its own does the handshakes, so strangers take no time from its user. It keeps a
 * bounded number of them, each for a bounded time and with a few KiB. */
#ifndef DN_LINK_LISTENER_H
#define DN_LINK_LISTENER_H

#include "link/stream.h"

typedef struct dn_listener dn_listener;

/* Port 0 picks a free one. The wildcard [::] takes IPv4 too. */
danaus_status dn_listener_open(const dn_address *address, const dn_stream_options *options,
                               dn_listener **listener);
/* Takes over a bound TCP socket, even when it fails. Those who connected already are served. */
danaus_status dn_listener_adopt(int fd, const dn_stream_options *options, dn_listener **listener);
/* Ignores NULL. Streams that were taken live on. No other thread may be in a call. */
void dn_listener_close(dn_listener *listener);

/* What to dial: with the real port, and dn_interface_guess in place of a wildcard. */
const dn_address *dn_listener_address(const dn_listener *listener);
/* Readable while streams wait to be taken. With edge-triggered epoll, take until NULL. */
int dn_listener_fd(const dn_listener *listener);
/* The next ready stream, or NULL. Read from it before waiting on it. */
dn_stream *dn_listener_take(dn_listener *listener);
danaus_status dn_listener_accept(dn_listener *listener, dn_patience patience, dn_stream **stream);
/* For the callers to come. A connection that began under BBR stays paced, whatever replaces it. */
void dn_listener_stop_pacing(dn_listener *listener);

#endif /* DN_LINK_LISTENER_H */

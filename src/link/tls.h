/* TLS 1.3 from OpenSSL, keyed by the job's key, between two buffers. Not thread-safe.
 *
 * OpenSSL never touches the socket, so that sends are batched and cannot raise SIGPIPE. */
#ifndef DN_LINK_TLS_H
#define DN_LINK_TLS_H

#include "base/wire.h"
#include "link/key.h"

enum { DN_TLS_RECORD = 16384 };

/* To start, zero it and set the first two fields. It must not move. */
typedef struct dn_tls {
    dn_key key;
    bool accepting;
    bool trusting;
    bool promising; /* the other end's first message showed the key */
    bool secure;
    struct ssl_st *ssl;
    uint32_t records;  /* written under the present traffic key */
    dn_reader inbound; /* for the caller to point at what has arrived; whole records are taken */
    dn_buffer outbound;
} dn_tls;

/* Takes the handshake as far as `inbound` allows. */
danaus_status dn_tls_shake(dn_tls *tls);
/* Gives fewer than `size` bytes only when `inbound` is used up. */
danaus_status dn_tls_read(dn_tls *tls, void *into, size_t size, size_t *got);
/* Makes one record. */
danaus_status dn_tls_write(dn_tls *tls, const void *data, size_t size);
/* Frees OpenSSL's state, and leaves the two buffers. */
void dn_tls_end(dn_tls *tls);

#endif /* DN_LINK_TLS_H */

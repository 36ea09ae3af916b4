/* The first thing that each end of a stream says, inside TLS.
 *
 * Its length, its mark and the fields up to `release` keep their form in every version, so that any
 * two can say why they cannot talk. */
#ifndef DN_LINK_HELLO_H
#define DN_LINK_HELLO_H

#include "base/wire.h"
#include "danaus/base.h"

enum { DN_MAX_HELLO = 2048 }; /* with its length */

typedef struct dn_stream_hello {
    const char *purpose;
    uint32_t version;
    const char *release;
    uint64_t host;
    bool clear;
    dn_reader greeting;
} dn_stream_hello;

/* Writes a 32-bit length, and the hello. */
void dn_stream_hello_put(dn_buffer *out, const dn_stream_hello *hello);
/* Reads what follows the length, and points into it. Fails unless it goes with `ours`, with a
 * message that can follow the other end's name. */
danaus_status dn_stream_hello_get(dn_reader in, const dn_stream_hello *ours,
                                  dn_stream_hello *theirs);

#endif /* DN_LINK_HELLO_H */

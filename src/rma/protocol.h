/* What is said on a line to an owner of windows. Each request has one reply.
 *
 * A reply of DANAUS_ENOTFOUND says that the path is closed, and that another may serve. An owner
 * that cannot go on with a STREAM hangs up, and a CHECK on a new line tells why. */
#ifndef DN_RMA_PROTOCOL_H
#define DN_RMA_PROTOCOL_H

#include "rma/peek.h"
#include "rma/queue.h"

#define DN_WINDOWS_PURPOSE "server of memory"

/* Work on a window comes in slices. Between them a drop or a deadline takes effect. */
enum { DN_SLICE_BYTES = 2 << 20 };

typedef enum dn_verb {
    DN_VERB_CHECK = 1,
    DN_VERB_DROP,
    DN_VERB_STREAM, /* the bytes follow a read's reply, or a write's request */
    DN_VERB_DIRECT, /* on one host: a read's reply, or a write's request, has their place */
    DN_VERB_UNLOCK, /* gives the window's remote key, and the NIC that it is for */
    DN_VERB_MEET,   /* swaps cards for that NIC, in place of any earlier ones */
} dn_verb;

typedef struct dn_request {
    uint32_t verb;
    uint32_t writing;
    uint64_t window, offset, size;
    /* Of the whole transfer that this is a piece of, so that none of a bad one is carried out. */
    uint64_t end;
    union {
        dn_place place;
        dn_card card;
    };
} dn_request;

typedef struct dn_grant {
    dn_remote_key key;
    uint64_t size;
    uint32_t nic;
    uint32_t writable;
} dn_grant;

typedef struct dn_reply {
    uint64_t status;
    union {
        char reason[248];
        dn_place place;
        dn_grant grant;
        dn_card card;
    };
} dn_reply;

#endif /* DN_RMA_PROTOCOL_H */

/* What the collective algorithms need from whatever carries their bytes.
 *
 * Collectives go in rounds: each member fills its outbox, and then sees the others'. Messages
 * between two members go through a stream of bytes. One thread at a time uses a transport, except
 * where a call says otherwise. */
#ifndef DN_COLLECTIVE_TRANSPORT_H
#define DN_COLLECTIVE_TRANSPORT_H

#include "collective/operation.h"

enum {
    DN_ADDRESS_SIZE = 96,
    /* An outbox is a note followed by a payload. */
    DN_NOTE_SIZE = 4096,
    DN_PAYLOAD_SIZE = 1 << 20,
};

typedef struct dn_roster {
    uint64_t epoch;
    size_t rank;
    size_t size;
    char addresses[DN_MAX_MEMBERS][DN_ADDRESS_SIZE];
} dn_roster;

/* What an outbox holds. The payload has a region for each member, `stride` bytes apart. Members
 * read the note, the region of their own rank, and the region of the sender's rank. */
typedef struct dn_layout {
    size_t stride;
    uint32_t used[DN_MAX_MEMBERS];
} dn_layout;

typedef struct dn_patience {
    uint64_t deadline_ns;
    bool (*interrupted)(void *context);
    void *context;
} dn_patience;

typedef struct dn_transport dn_transport;

/* Calls that wait fail with DANAUS_EABORTED, DANAUS_EPEER or DANAUS_ETIMEDOUT. */
typedef struct dn_transport_ops {
    /* Tells the others, and lets go of all but what the next three calls need. */
    void (*close)(dn_transport *transport);
    /* These two are safe from any thread, and never block. */
    void (*abort_before)(dn_transport *transport, uint64_t epoch);
    /* Makes `await` test its condition again. */
    void (*nudge)(dn_transport *transport);
    void (*free)(dn_transport *transport);

    /* Enters an epoch. The roster is borrowed until the next one. */
    void (*enter)(dn_transport *transport, const dn_roster *roster);
    /* DANAUS_EABORTED if this member has aborted the epoch. */
    danaus_status (*check)(dn_transport *transport);
    /* Waits for links to a set of members. Rounds need all of them, and a stream its peer. */
    danaus_status (*reach)(dn_transport *transport, uint64_t members, const dn_patience *patience);

    uint8_t *(*outbox)(dn_transport *transport);
    /* Sends the outbox and waits for everyone's, its own among them. They last until the next
     * exchange. */
    danaus_status (*exchange)(dn_transport *transport, const dn_layout *layout,
                              const uint8_t **inboxes, const dn_patience *patience);
    /* Fails if something read in this epoch may have been overwritten meanwhile. */
    danaus_status (*confirm)(dn_transport *transport);

    /* These move as many bytes as they can without waiting. */
    size_t (*push)(dn_transport *transport, size_t peer, const void *data, size_t size);
    size_t (*pull)(dn_transport *transport, size_t peer, void *data, size_t size);
    /* Waits until `ready` says so. Fails when one of `members` is lost before that. */
    danaus_status (*await)(dn_transport *transport, uint64_t members, bool (*ready)(void *context),
                           void *context, const dn_patience *patience);
} dn_transport_ops;

struct dn_transport {
    const dn_transport_ops *ops;
    char address[DN_ADDRESS_SIZE];
};

/* Shared memory, among one user's processes on one host. */
danaus_status dn_shm_transport_open(dn_transport **transport);

#endif /* DN_COLLECTIVE_TRANSPORT_H */

/* What the collective algorithms need from whatever carries their bytes.
 *
 * Collectives go in rounds: each member fills its outbox, and then sees the others'. Messages
 * between two members go through a stream of bytes. One thread at a time uses a transport, except
 * where a call says otherwise. */
#ifndef DN_COLLECTIVE_TRANSPORT_H
#define DN_COLLECTIVE_TRANSPORT_H

#include "collective/roster.h"

enum {
    /* An outbox is a note followed by a payload. */
    DN_NOTE_SIZE = 4096,
    DN_PAYLOAD_SIZE = 1 << 20,
    DN_OUTBOX_SIZE = DN_NOTE_SIZE + DN_PAYLOAD_SIZE,
    /* How many bytes of one member's messages another is sure to have room for. */
    DN_STREAM_SIZE = 1 << 18,
};

/* What an outbox holds. The payload has a region for each member, `stride` bytes apart. Members
 * read the note, the region of their own rank, and the region of the sender's rank. */
typedef struct dn_layout {
    size_t stride;
    uint32_t note_size;
    uint32_t used[DN_MAX_MEMBERS];
    /* These save copies across hosts. A region that only far members read may be lent from other
     * memory. What a far member sends to everyone may be given a place, and `landed` tells whose
     * went there instead of to its inbox. */
    const void *lent[DN_MAX_MEMBERS];
    dn_span landings[DN_MAX_MEMBERS];
    uint64_t landed;
} dn_layout;

typedef struct dn_endurance {
    uint64_t deadline_ns;
    bool (*interrupted)(void *context);
    void *context;
} dn_endurance;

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
    danaus_status (*reach)(dn_transport *transport, uint64_t members,
                           const dn_endurance *endurance);
    /* The members to which a connection has failed, and none has been made since. */
    uint64_t (*cut_off)(dn_transport *transport);

    uint8_t *(*outbox)(dn_transport *transport);
    /* Sends the outbox and waits for everyone's, its own among them. They last until the next
     * exchange. */
    danaus_status (*exchange)(dn_transport *transport, dn_layout *layout, const uint8_t **inboxes,
                              const dn_endurance *endurance);
    /* Fails if something read in this epoch may have been overwritten meanwhile. */
    danaus_status (*confirm)(dn_transport *transport);

    /* These move as many bytes as they can without waiting. */
    size_t (*push)(dn_transport *transport, size_t peer, const void *data, size_t size);
    size_t (*pull)(dn_transport *transport, size_t peer, void *data, size_t size);
    /* Waits until `ready` says so. Fails when one of `members` is lost before that. */
    danaus_status (*await)(dn_transport *transport, uint64_t members, bool (*ready)(void *context),
                           void *context, const dn_endurance *endurance);
} dn_transport_ops;

struct dn_transport {
    const dn_transport_ops *ops;
    char address[DN_ADDRESS_SIZE];
};

/* Over TCP and shared memory if this process listens for other hosts; else over the latter. */
danaus_status dn_transport_open(dn_transport **transport);

#endif /* DN_COLLECTIVE_TRANSPORT_H */

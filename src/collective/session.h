/* One collective as it runs: its rounds, and the notes by which members agree on what it is. */
#ifndef DN_COLLECTIVE_SESSION_H
#define DN_COLLECTIVE_SESSION_H

#include "collective/transport.h"

enum { DN_CACHE_LINE = 64, DN_SCRATCH_SIZE = 1 << 18 };

/* What outlasts an operation. */
typedef struct dn_channel {
    dn_transport *transport;
    dn_roster roster;
    uint64_t roster_digest;
    void *scratch;
    _Atomic uint64_t sent;
    _Atomic uint64_t received;
} dn_channel;

/* What all members must say alike. */
typedef struct dn_call {
    uint64_t roster_digest;
    uint32_t kind;
    uint16_t dtype;
    uint16_t reduction;
    uint64_t size;
    uint64_t detail; /* a digest of the root, the leaves or the several sizes */
} dn_call;

typedef struct dn_note {
    /* In every round. The first two are what this member has found so far. */
    uint64_t nonfinite;
    uint32_t finite;
    uint32_t used[DN_MAX_MEMBERS];
    /* In the first round. */
    dn_call call;
    double scale;
    double weight;
    uint32_t inputs;
    union {
        dn_subtree subtrees[DN_MAX_PARTS];
        uint64_t sizes[DN_MAX_MEMBERS];
    };
} dn_note;

typedef struct dn_session {
    dn_channel *channel;
    dn_operation *operation;
    size_t rank;
    size_t size;
    dn_endurance endurance;
    dn_layout layout;
    uint8_t *outbox;
    const uint8_t *inboxes[DN_MAX_MEMBERS];
    /* Known after the first round. */
    bool agreed;
    double scales[DN_MAX_MEMBERS];
    double divisor;
} dn_session;

danaus_status dn_session_begin(dn_session *session, dn_channel *channel, dn_operation *operation);
/* Sends the note and the regions that were filled, and waits for everyone's. */
danaus_status dn_session_exchange(dn_session *session);

static inline dn_note *dn_session_note(const dn_session *session) {
    return (dn_note *)session->outbox;
}

static inline const dn_note *dn_session_note_of(const dn_session *session, size_t member) {
    return (const dn_note *)session->inboxes[member];
}

/* Where to put `size` bytes for `member`; for this member's own rank, for everyone. */
static inline uint8_t *dn_session_fill(dn_session *session, size_t member, size_t size) {
    session->layout.used[member] = (uint32_t)size;
    return session->outbox + DN_NOTE_SIZE + member * session->layout.stride;
}

/* Fills that region from memory that stays as it is until the exchange. Only others may read it. */
void dn_session_send(dn_session *session, size_t member, const void *data, size_t size);

/* Says where the next thing that `member` sends to everyone belongs. */
static inline void dn_session_expect(dn_session *session, size_t member, dn_span place) {
    session->layout.landings[member] = place;
}

/* Whether it went straight there. If not, it is at dn_session_public. */
static inline bool dn_session_landed(const dn_session *session, size_t member) {
    return session->layout.landed & dn_member_bit(member);
}

/* The same on all members. */
static inline bool dn_session_spans_hosts(const dn_session *session) {
    return session->channel->roster.far;
}

/* What `member` sent to this one alone. */
static inline const uint8_t *dn_session_private(const dn_session *session, size_t member) {
    return session->inboxes[member] + DN_NOTE_SIZE + session->rank * session->layout.stride;
}

/* What `member` sent to everyone. */
static inline const uint8_t *dn_session_public(const dn_session *session, size_t member) {
    return session->inboxes[member] + DN_NOTE_SIZE + member * session->layout.stride;
}

static inline bool dn_session_contributes(const dn_session *session, size_t member) {
    return session->operation->outcome.contributors & dn_member_bit(member);
}

/* The most that each member's region can hold. */
static inline size_t dn_session_widest_stride(const dn_session *session) {
    return DN_PAYLOAD_SIZE / session->size / DN_CACHE_LINE * DN_CACHE_LINE;
}

#endif /* DN_COLLECTIVE_SESSION_H */

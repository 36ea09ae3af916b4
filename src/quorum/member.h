/* One rank's side of the protocol, as a state machine with no I/O, threads or clock inside.
 *
 * After each call the driver sends `outbox`, and aborts the collective's epochs below
 * `live_epoch`. */
#ifndef DN_QUORUM_MEMBER_H
#define DN_QUORUM_MEMBER_H

#include "danaus/base.h"
#include "quorum/protocol.h"

typedef struct dn_roster {
    dn_peer *peers; /* by slot */
    size_t count;
    size_t capacity;
    uint64_t version;
} dn_roster;

void dn_roster_free(dn_roster *roster);

typedef struct dn_member {
    dn_hello hello;
    bool connected;
    bool welcomed; /* on this connection */
    bool roster_is_old;
    dn_welcome welcome;
    dn_buffer *siblings; /* the data of each of our replica's ranks, once welcomed */

    uint64_t serial; /* of the plan; 0 before the first */
    dn_plan plan;
    dn_roster roster;
    uint64_t live_epoch;

    /* What a new Lighthouse must be told again. */
    bool entered;
    dn_entry entry;
    bool healed;
    bool voted;
    dn_vote vote;
    uint64_t confirmations_asked;
    uint64_t confirmations;

    bool answer_taken;
    dn_heartbeat heartbeat;
    danaus_status failure;
    char *cause;
    dn_buffer outbox;
} dn_member;

/* Takes over the buffers of `hello`. */
void dn_member_init(dn_member *member, const dn_hello *hello);
void dn_member_fini(dn_member *member);

void dn_member_connect(dn_member *member);
void dn_member_disconnect(dn_member *member);
void dn_member_receive(dn_member *member, dn_reader frame);
/* Due every `welcome.heartbeat_ns`. */
void dn_member_beat(dn_member *member);
/* Ends the membership. Only the first cause is kept. */
void dn_member_fail(dn_member *member, danaus_status status, const char *cause);
/* DANAUS_OK, or the failure with its message. */
danaus_status dn_member_check(const dn_member *member);

/* Copies `entry`. */
danaus_status dn_member_enter(dn_member *member, const dn_entry *entry);
danaus_status dn_member_vote(dn_member *member, const dn_vote *vote);
danaus_status dn_member_healed(dn_member *member);
void dn_member_progress(dn_member *member, uint8_t activity);
/* Returns the value that `confirmations` will reach. */
uint64_t dn_member_confirm(dn_member *member);
void dn_member_leave(dn_member *member);

/* Our own line of the roster. There must be a plan. */
const dn_peer *dn_member_self(const dn_member *member);
/* Whether `plan` is one to act on: to vote on, or the last. Taking it uses up a commit that came
 * before a failure. */
bool dn_member_take_plan(dn_member *member);

#endif /* DN_QUORUM_MEMBER_H */

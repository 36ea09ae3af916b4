/* Quorums by torchft's rules, for its LighthouseClient. They carry no state and decide no step, so
 * they are kept apart from a run's quorums, and are not saved. */
#ifndef DN_QUORUM_ROLL_CALL_H
#define DN_QUORUM_ROLL_CALL_H

#include "quorum/lighthouse.h"

#define DN_MAX_ROLL_DATA (1u << 20)

/* DN_SAY_PRESENT is a heartbeat, of which only the name counts. DN_SAY_ROLL_CALL asks for a quorum.
 * The answer to both is DN_SAY_ROLL: a quorum id, then a dn_presence for each participant. */
typedef struct dn_presence {
    dn_buffer name;
    dn_buffer data;
    bool shrink_only;
} dn_presence;

void dn_code_presence(dn_codec *codec, dn_presence *presence);
void dn_presence_free(dn_presence *presence);

typedef struct dn_roll_call {
    struct dn_attendee *attendees; /* by name */
    size_t count;
    size_t capacity;
    size_t last_size;
    uint64_t quorum_id;
} dn_roll_call;

void dn_roll_call_free(dn_roll_call *roll);
void dn_roll_call_receive(dn_lighthouse *lighthouse, dn_caller *caller, uint8_t type,
                          dn_codec *codec);
void dn_roll_call_forget(dn_roll_call *roll, const dn_caller *caller);
void dn_roll_call_review(dn_lighthouse *lighthouse);

#endif /* DN_QUORUM_ROLL_CALL_H */

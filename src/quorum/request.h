/* One question to a Lighthouse and its answer, on a connection of their own: the client's side of
 * roll_call.h. */
#ifndef DN_QUORUM_REQUEST_H
#define DN_QUORUM_REQUEST_H

#include "quorum/dial.h"
#include "quorum/roll_call.h"

typedef struct dn_request {
    dn_dialler dialler;
    dn_channel channel;
    bool connected;
    bool has_more;
    dn_buffer question;
} dn_request;

/* `type` is DN_SAY_PRESENT or DN_SAY_ROLL_CALL. With no `presence`, the request only connects.
 * Call dn_request_fini whether or not this succeeds. */
danaus_status dn_request_init(dn_request *request, const char *address, const char *key_file,
                              uint8_t type, dn_presence *presence);
void dn_request_fini(dn_request *request);

/* Dials until a Lighthouse is there. The answer's fields are valid until dn_request_fini. After
 * DANAUS_EINTR the wait may be repeated. */
danaus_status dn_request_wait(dn_request *request, uint64_t deadline_ns, dn_reader *answer);

#endif /* DN_QUORUM_REQUEST_H */

/* A member with its connection and its thread, which sends heartbeats and aborts collectives while
 * the program is busy. Safe from any thread. */
#ifndef DN_QUORUM_CLIENT_H
#define DN_QUORUM_CLIENT_H

#include "collective/abort_hook.h"
#include "quorum/member.h"

typedef struct dn_member_client dn_member_client;

typedef struct dn_member_client_options {
    const char *address;
    const char *key_file; /* as for dn_key_load */
    dn_hello hello;       /* copied; only who the member is need be set */
    dn_abort_hook hook;   /* or zeros; used until the client is stopped */
    uint64_t connect_timeout_ns;
} dn_member_client_options;

danaus_status dn_member_client_start(const dn_member_client_options *options,
                                     dn_member_client **started);
/* Unless `failed`, it tells the Lighthouse that it leaves in good order. */
void dn_member_client_stop(dn_member_client *client, bool failed);
void dn_member_client_free(dn_member_client *client);

/* Lends the state machine to the caller. Giving it back sends what it has to say, from the calling
 * thread. */
dn_member *dn_member_client_borrow(dn_member_client *client);
void dn_member_client_give_back(dn_member_client *client);

/* While it is borrowed: waits for the state machine to change, letting go of it meanwhile. Fails as
 * dn_member_check does, or with DANAUS_ETIMEDOUT or DANAUS_EINTR. */
danaus_status dn_member_client_wait(dn_member_client *client, uint64_t deadline_ns);

#endif /* DN_QUORUM_CLIENT_H */

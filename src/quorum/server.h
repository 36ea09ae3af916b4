/* A Lighthouse on a TCP port, with its thread and its state file. Safe from any thread. */
#ifndef DN_QUORUM_SERVER_H
#define DN_QUORUM_SERVER_H

#include "quorum/lighthouse.h"

typedef struct dn_lighthouse_server dn_lighthouse_server;

typedef struct dn_lighthouse_server_options {
    dn_lighthouse_options run;
    const char *bind;
    const char *state_file; /* or NULL */
    const char *key_file;   /* as for dn_key_load */
    bool keep_events;
} dn_lighthouse_server_options;

danaus_status dn_lighthouse_server_start(const dn_lighthouse_server_options *options,
                                         dn_lighthouse_server **started);
/* Members are not evicted: they wait for a replacement. Later calls fail with DANAUS_ECLOSED. */
void dn_lighthouse_server_stop(dn_lighthouse_server *server);
void dn_lighthouse_server_free(dn_lighthouse_server *server);

const char *dn_lighthouse_server_address(const dn_lighthouse_server *server);

/* Forgets the events up to `after`, and waits for later ones, which it appends to `events`.
 * DANAUS_ETIMEDOUT and DANAUS_EINTR come with no message. */
danaus_status dn_lighthouse_server_events(dn_lighthouse_server *server, uint64_t after,
                                          uint64_t deadline_ns, dn_buffer *events);

/* Lends the state machine to the caller, who must give it back soon if this succeeds. Giving it
 * back saves and sends whatever has changed. */
danaus_status dn_lighthouse_server_borrow(dn_lighthouse_server *server, dn_lighthouse **lighthouse);
void dn_lighthouse_server_give_back(dn_lighthouse_server *server);

#endif /* DN_QUORUM_SERVER_H */

/* Procs, from the request to the account of their end. */
#ifndef DN_AGENT_PROC_H
#define DN_AGENT_PROC_H

#include "host/agent/child.h"
#include "host/agent/client.h"
#include "host/agent/stream.h"
#include "host/agent/vigil.h"

typedef struct proc {
    child process;
    client *owner;
    dn_spec spec;
    int fds[DN_SPAWN_FDS]; /* as they came with the request, until it is born */
    int control;
    stream *outputs[2]; /* stdout's is NULL unless it is forwarded */
    bool streamed;
    uint64_t window_ns;
    bool stop_requested;
    bool overstayed;
    uint64_t kill_at_ns;
    bool is_starting; /* it was not forked, and has yet to send DN_ALIVE */
    vigil start_vigil;
    vigil frozen_vigil;
    vigil owner_vigil;
    char *verdict; /* why a vigil had it killed */
    struct template *waits_for;
    TAILQ_ENTRY(proc) queue;
} proc;

/* Takes the request's descriptors. */
void proc_spawn(client *owner, dn_packet *request);
void proc_stop(uint64_t id, uint64_t grace_ns);
void proc_stream(uint64_t id, bool on, uint64_t window_ns);

/* Makes the spare `pid` this proc, and takes `control`. When that is false the proc has ended. */
bool proc_take_spare(proc *waiting, pid_t pid, int control);
/* Ends a proc that never had a process. */
void proc_fail(proc *waiting, const char *reason, const char *tail);

void procs_kill_owned_by(const client *owner);
/* Kills those whose grace has run out, and returns when the next one's does. */
uint64_t procs_enforce_graces(void);
/* Kills those that are stuck or frozen, and returns when to look again. */
uint64_t procs_keep_vigil(void);
void procs_list(client *to);

#endif /* DN_AGENT_PROC_H */

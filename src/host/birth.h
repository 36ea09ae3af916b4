/* A started process's side of its socket to the agent. */
#ifndef DN_HOST_BIRTH_H
#define DN_HOST_BIRTH_H

#include "host/protocol.h"

/* The address of this proc's agent, or NULL when this process is not a proc. */
const char *dn_agent_address(void);

/* The socket of a process that the agent started as a template, or -1. */
int dn_template_control(void);

/* Turns a spare into the proc that `birth` describes, or ends the process. Closes `control`. */
void dn_become_proc(int control, dn_packet *birth);

/* Tells the agent danaus_last_error, as the reason for not starting, and ends the process. */
_Noreturn void dn_refuse_to_start(int control);

/* Has the kernel kill the calling process when its parent, the agent, dies (S2). */
void dn_die_with_agent(pid_t agent);

#endif /* DN_HOST_BIRTH_H */

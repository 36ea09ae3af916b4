/* Templates, which supply the spares that become procs: by a fork where that is safe, and
 * otherwise by being started ahead of time. */
#ifndef DN_AGENT_TEMPLATE_H
#define DN_AGENT_TEMPLATE_H

#include "host/agent/proc.h"

/* Leads to proc_take_spare or proc_fail, perhaps before it returns. */
void template_request(proc *waiting);
/* Harmless when the proc is not waiting. */
void template_withdraw(proc *waiting);

/* Gives up on those that are stuck while procs wait, and returns when to look again. */
uint64_t templates_keep_vigil(void);

void templates_list(client *to);

#endif /* DN_AGENT_TEMPLATE_H */

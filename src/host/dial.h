/* Reaching the agent: a controller starts one, and a proc calls the one that started it. */
#ifndef DN_HOST_DIAL_H
#define DN_HOST_DIAL_H

#include <sys/types.h>

#include "danaus/base.h"

/* The caller must reap `pid`. */
danaus_status dn_agent_start(int *fd, pid_t *pid);
danaus_status dn_agent_connect(const char *address, int *fd, pid_t *pid);

#endif /* DN_HOST_DIAL_H */

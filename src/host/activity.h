/* Telling a slow process from one that is stuck or frozen, by what /proc says. */
#ifndef DN_HOST_ACTIVITY_H
#define DN_HOST_ACTIVITY_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* A number that changes whenever a thread of that process, or of a descendant, has run or wants
 * to. The calling thread and a node's own do not count. It reads all of /proc: keep it rare. */
uint64_t dn_activity(pid_t pid);

/* The same number for as long as a signal keeps the process stopped, and otherwise a new one each
 * time. A process that a debugger holds counts as running. */
uint64_t dn_sign_of_life(pid_t pid);

#endif /* DN_HOST_ACTIVITY_H */

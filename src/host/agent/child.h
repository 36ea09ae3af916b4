/* The agent's child processes. Each leads a process group, which ends with it. */
#ifndef DN_AGENT_CHILD_H
#define DN_AGENT_CHILD_H

#include "host/ending.h"
#include "host/protocol.h"
#include "host/spec.h"

/* Part of whatever the process is at the moment: a template, a spare or a proc. */
typedef struct child {
    pid_t pid; /* 0 until it exists, and again when it has ended */
    void (*on_end)(struct child *process, pid_t pid, const dn_ending *ending);
} child;

/* Makes the agent the parent of its descendants' orphans, and lifts its limit on descriptors. */
danaus_status children_open(void);

/* Runs the command of `spec`. If it cannot, the process says why on `control`, and exits. */
danaus_status child_launch(child *process, const dn_spec *spec, bool bound, int control,
                           int stdout_fd, int stderr_fd);

/* Starts or takes over the watch of `pid`. False if that is not a child, or has been reaped. */
bool child_adopt(child *process, pid_t pid);

/* Harmless when it has no process. */
void child_kill(const child *process);

/* Runs `on_end` for each that has ended. Returns whether any process is left, watched or not. */
bool children_reap(void);

/* Kills them all, with the strays that left their groups and were orphaned. */
void children_kill_all(void);

#endif /* DN_AGENT_CHILD_H */

/* Finding that a number, such as a process's activity, has stood still for too long. */
#ifndef DN_AGENT_VIGIL_H
#define DN_AGENT_VIGIL_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Starts zeroed. */
typedef struct vigil {
    uint64_t due_ns;
    uint64_t sample;
    uint64_t since_ns;
    unsigned repeats;
} vigil;

typedef uint64_t (*vigil_probe)(pid_t pid);

/* Takes a sample if one is due, and lowers `*next_ns` to when the next is. Never true for a limit
 * of 0. */
bool vigil_has_expired(vigil *self, uint64_t limit_ns, vigil_probe probe, pid_t pid,
                       uint64_t *next_ns);

#endif /* DN_AGENT_VIGIL_H */

/* How a thread that learns of a new quorum aborts a collective, knowing nothing else about it. */
#ifndef DN_COLLECTIVE_ABORT_HOOK_H
#define DN_COLLECTIVE_ABORT_HOOK_H

#include <stdint.h>

/* The name of a Python capsule that holds one. */
#define DN_ABORT_HOOK_CAPSULE "danaus.abort_hook"

typedef struct dn_abort_hook {
    /* Aborts every epoch below `epoch`. Safe from any thread, and never blocks. */
    void (*abort_before)(void *context, uint64_t epoch);
    void *context;
} dn_abort_hook;

#endif /* DN_COLLECTIVE_ABORT_HOOK_H */

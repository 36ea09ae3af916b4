/* What ends a transfer early. */
#ifndef DN_RMA_LIMITS_H
#define DN_RMA_LIMITS_H

#include "base/clock.h"

typedef struct dn_limits {
    /* Both give DANAUS_ETIMEDOUT, and may be DANAUS_FOREVER. */
    uint64_t deadline_ns;
    uint64_t stall_ns; /* the longest wait for any progress */
    int abort_fd;      /* when it is readable, DANAUS_EABORTED; or -1 */
} dn_limits;

#define DN_NO_LIMITS ((dn_limits){DANAUS_FOREVER, DANAUS_FOREVER, -1})

/* When a wait that starts now must end. */
uint64_t dn_limits_deadline_ns(dn_limits limits);
/* Fails as a wait does that has lasted for `stall_ns`. */
danaus_status dn_limits_stalled(dn_limits limits);
/* Waits for `events` on `fd`. DANAUS_EPEER if the socket `peer` is hung up. Either may be -1. */
danaus_status dn_limits_wait(dn_limits limits, int fd, short events, int peer);
/* The same without waiting, for work that never has to. */
danaus_status dn_limits_check(dn_limits limits, int peer);

#endif /* DN_RMA_LIMITS_H */

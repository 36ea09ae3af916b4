/* A lock with one condition, whose waits a signal can interrupt. Starts zeroed. */
#ifndef DN_QUORUM_MONITOR_H
#define DN_QUORUM_MONITOR_H

#include <stdbool.h>

#include "base/thread.h"

typedef struct dn_monitor {
    pthread_mutex_t lock;
    _Atomic uint32_t changes;
    uint32_t waiters;
    bool changed;
} dn_monitor;

static inline void dn_monitor_lock(dn_monitor *monitor) {
    pthread_mutex_lock(&monitor->lock);
}

/* Waiters wake when the lock is released, so that they do not wake only to wait for it. */
static inline void dn_monitor_notify(dn_monitor *monitor) {
    monitor->changes++;
    monitor->changed = true;
}

static inline void dn_monitor_unlock(dn_monitor *monitor) {
    bool wake = monitor->changed && monitor->waiters;
    monitor->changed = false;
    pthread_mutex_unlock(&monitor->lock);
    if (wake)
        dn_futex_wake_all(&monitor->changes);
}

/* Call it with the lock held. Returns as dn_futex_wait does. */
static inline danaus_status dn_monitor_wait(dn_monitor *monitor, uint64_t deadline_ns) {
    uint32_t seen = monitor->changes;
    monitor->waiters++;
    dn_monitor_unlock(monitor);
    danaus_status status = dn_futex_wait(&monitor->changes, seen, deadline_ns);
    dn_monitor_lock(monitor);
    monitor->waiters--;
    return status;
}

#endif /* DN_QUORUM_MONITOR_H */

/* Monotonic time, in nanoseconds. */
#ifndef DN_BASE_CLOCK_H
#define DN_BASE_CLOCK_H

#include <limits.h>
#include <stdint.h>
#include <time.h>

#include "danaus/base.h"

#define DN_MICROSECOND UINT64_C(1000)
#define DN_MILLISECOND UINT64_C(1000000)
#define DN_SECOND UINT64_C(1000000000)

static inline uint64_t dn_now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (uint64_t)now.tv_sec * DN_SECOND + (uint64_t)now.tv_nsec;
}

static inline uint64_t dn_deadline_ns(uint64_t timeout_ns) {
    uint64_t now_ns = dn_now_ns();
    return timeout_ns >= DANAUS_FOREVER - now_ns ? DANAUS_FOREVER : now_ns + timeout_ns;
}

static inline struct timespec dn_timespec(uint64_t ns) {
    return (struct timespec){.tv_sec = (time_t)(ns / DN_SECOND), .tv_nsec = (long)(ns % DN_SECOND)};
}

/* The timeout to give poll or epoll_wait, rounded up so that they do not wake early. */
static inline int dn_poll_timeout_ms(uint64_t deadline_ns) {
    if (deadline_ns == DANAUS_FOREVER)
        return -1;
    uint64_t now_ns = dn_now_ns();
    if (deadline_ns <= now_ns)
        return 0;
    uint64_t ms = (deadline_ns - now_ns - 1) / DN_MILLISECOND + 1;
    return ms > INT_MAX ? INT_MAX : (int)ms;
}

#endif /* DN_BASE_CLOCK_H */

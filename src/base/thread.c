#include "base/thread.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

danaus_status dn_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *context) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, run, context);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return dn_fail_errno("cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return DANAUS_OK;
}

danaus_status dn_futex_wait(const _Atomic uint32_t *word, uint32_t expected, uint64_t deadline_ns) {
    struct timespec deadline = dn_timespec(deadline_ns);
    if (syscall(SYS_futex, word, FUTEX_WAIT_BITSET, expected,
                deadline_ns == DANAUS_FOREVER ? NULL : &deadline, NULL,
                FUTEX_BITSET_MATCH_ANY) == 0)
        return DANAUS_OK;
    return errno == ETIMEDOUT ? DANAUS_ETIMEDOUT : errno == EINTR ? DANAUS_EINTR : DANAUS_OK;
}

void dn_futex_wake_all(const _Atomic uint32_t *word) {
    syscall(SYS_futex, word, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

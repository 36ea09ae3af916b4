/* The runtime's own threads, and waiting on a word of memory. */
#ifndef DN_BASE_THREAD_H
#define DN_BASE_THREAD_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>

#include "danaus/base.h"

/* Starts a thread with signals blocked, so that they reach the program's own threads. */
danaus_status dn_thread_start(pthread_t *thread, const char *name, void *(*run)(void *),
                              void *context);

/* Sleeps while `*word` is `expected`. The word may be in shared memory, even mapped read-only.
 * Returns DANAUS_OK (perhaps spuriously), DANAUS_ETIMEDOUT or DANAUS_EINTR, with no message. */
danaus_status dn_futex_wait(const _Atomic uint32_t *word, uint32_t expected, uint64_t deadline_ns);
void dn_futex_wake_all(const _Atomic uint32_t *word);

static inline void dn_cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

#endif /* DN_BASE_THREAD_H */

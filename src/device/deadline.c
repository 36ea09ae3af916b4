#include "device/deadline.h"

#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"

enum { DEFAULT_SECONDS = 30, MOST_SECONDS = 1000000 };

typedef struct chore {
    const char *what;
    void (*clean_up)(void *context);
    void *context;
    double seconds;
    _Atomic uint32_t done;
} chore;

static _Atomic uint32_t running;
static _Atomic uint32_t stuck;
static pid_t owner;

static double allowed_seconds(void) {
    const char *text = getenv("DANAUS_ABORT_TIMEOUT");
    char *end;
    double seconds = strtod(text ? text : "", &end);
    return !*end && seconds > 0 ? DN_MIN(seconds, MOST_SECONDS) : DEFAULT_SECONDS;
}

/* The supervisor starts another process, and the kernel takes the device back. */
static _Noreturn void give_up(const chore *task, const char *why) {
    dprintf(STDERR_FILENO, "danaus: %s %s, so this process ends\n", task->what, why);
    _exit(EXIT_FAILURE);
}

static void *perform(void *context) {
    chore *task = context;
    task->clean_up(task->context);
    atomic_store(&task->done, 1);
    dn_futex_wake_all(&task->done);
    return NULL;
}

static bool ends_in_half_the_time(chore *task) {
    uint64_t deadline_ns = dn_deadline_ns((uint64_t)(task->seconds / 2 * (double)DN_SECOND));
    while (!atomic_load(&task->done) && dn_now_ns() < deadline_ns)
        dn_futex_wait(&task->done, 0, deadline_ns);
    return atomic_load(&task->done);
}

static void *watch(void *context) {
    chore *task = context;
    pthread_t performer;
    if (dn_thread_start(&performer, "danaus-abort", perform, task))
        give_up(task, "cannot have a thread");
    if (!ends_in_half_the_time(task)) {
        atomic_fetch_add(&stuck, 1);
        char why[96];
        snprintf(why, sizeof why, "has not returned in %g s (DANAUS_ABORT_TIMEOUT)", task->seconds);
        if (!ends_in_half_the_time(task))
            give_up(task, why);
        atomic_fetch_sub(&stuck, 1);
    }
    pthread_join(performer, NULL);
    free(task);
    atomic_fetch_sub(&running, 1);
    dn_futex_wake_all(&running);
    return NULL;
}

/* Or the library's destructors would run under a thread that is inside it. */
static void await_all(void) {
    for (uint32_t left; getpid() == owner && (left = atomic_load(&running));)
        dn_futex_wait(&running, left, DANAUS_FOREVER);
}

static void hold_exit(void) {
    owner = getpid();
    atexit(await_all);
}

void dn_clean_up_by_deadline(const char *what, void (*clean_up)(void *context), void *context,
                             bool wait) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, hold_exit);
    chore *task = dn_alloc(1, sizeof *task);
    *task = (chore){what, clean_up, context, allowed_seconds(), 0};
    atomic_fetch_add(&running, 1);
    pthread_t watcher;
    if (wait)
        watch(task);
    else if (dn_thread_start(&watcher, "danaus-deadline", watch, task))
        give_up(task, "cannot have a thread");
    else
        pthread_detach(watcher);
}

bool dn_clean_up_is_stuck(void) {
    return atomic_load(&stuck);
}

#include "host/ending.h"

#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "base/memory.h"

#define NAMED(signal) [signal] = #signal

/* The C library has these only from glibc 2.32. */
static const char *const signal_names[] = {
    NAMED(SIGHUP),  NAMED(SIGINT),  NAMED(SIGQUIT), NAMED(SIGILL),  NAMED(SIGTRAP),
    NAMED(SIGABRT), NAMED(SIGBUS),  NAMED(SIGFPE),  NAMED(SIGKILL), NAMED(SIGUSR1),
    NAMED(SIGSEGV), NAMED(SIGUSR2), NAMED(SIGPIPE), NAMED(SIGALRM), NAMED(SIGTERM),
    NAMED(SIGXCPU), NAMED(SIGXFSZ), NAMED(SIGPROF), NAMED(SIGSYS),
};

dn_ending dn_ending_of(int wait_status) {
    dn_ending ending = {.exit_status = -1};
    if (WIFEXITED(wait_status)) {
        ending.exit_status = WEXITSTATUS(wait_status);
        snprintf(ending.text, sizeof ending.text, "exited with status %d", ending.exit_status);
        return ending;
    }
    ending.signal = WTERMSIG(wait_status);
    const char *name =
        (size_t)ending.signal < DN_COUNT(signal_names) ? signal_names[ending.signal] : NULL;
    if (name)
        snprintf(ending.text, sizeof ending.text, "was killed by %s", name);
    else
        snprintf(ending.text, sizeof ending.text, "was killed by signal %d", ending.signal);
    return ending;
}

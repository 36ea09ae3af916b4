/* The loop of a template, which forks a spare whenever the agent asks. A spare waits to be told
 * which proc it is. */
#include <errno.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "danaus/host.h"
#include "host/birth.h"
#include "host/forkable.h"

static void do_nothing(void) {}

static danaus_fork_hooks completed(const danaus_fork_hooks *given) {
    return (danaus_fork_hooks){
        .before = given && given->before ? given->before : do_nothing,
        .in_parent = given && given->in_parent ? given->in_parent : do_nothing,
        .in_child = given && given->in_child ? given->in_child : do_nothing,
    };
}

/* As fork, but the copy is an orphan, so the agent adopts it and learns how it ends.
 *
 * The go-between borrows our memory, so page tables are copied only once. The C library's own
 * fork does the copying, since a raw clone would skip its handlers and leave its state stale. */
static pid_t fork_orphan(const int ends[2]) {
    // NOLINTBEGIN(*vfork,*Vfork,bugprone-unsafe-functions): nothing of ours is overwritten.
    pid_t go_between = vfork();
    if (go_between == 0) {
        pid_t copy = fork();
        if (copy == 0)
            return 0;
        /* By the socket, since emulators and sanitizers make vfork a plain fork. */
        pid_t outcome = copy < 0 ? -errno : copy;
        _exit(write(ends[1], &outcome, sizeof outcome) < 0);
    }
    // NOLINTEND(*vfork,*Vfork,bugprone-unsafe-functions)
    if (go_between < 0)
        return -1;
    TEMP_FAILURE_RETRY(waitpid(go_between, NULL, 0));
    pid_t outcome;
    if (read(ends[0], &outcome, sizeof outcome) != sizeof outcome)
        outcome = -ECANCELED;
    errno = outcome < 0 ? -outcome : 0;
    return outcome < 0 ? -1 : outcome;
}

/* Returns the new socket to the agent in the spare, and -1 in the template. */
static int fork_spare(int control, const danaus_fork_hooks *hooks) {
    int ends[2] = {-1, -1};
    pid_t spare = -1;
    if (dn_packet_pair(ends)) {
        hooks->before();
        spare = fork_orphan(ends);
    }
    if (spare == 0) {
        setpgid(0, 0);
        close(control);
        close(ends[0]);
        return ends[1];
    }
    if (spare < 0) {
        dn_set_system_error("cannot fork");
        dn_refuse_to_start(control);
    }
    close(ends[1]);
    dn_packet_send_waiting(control, (dn_header){.kind = DN_FORKED, .pid = spare}, NULL, ends, 1);
    close(ends[0]);
    hooks->in_parent();
    return -1;
}

danaus_status danaus_template_serve(const danaus_fork_hooks *hooks) {
    if (danaus_proc_birth())
        return DANAUS_OK;
    int control = dn_template_control();
    if (control < 0)
        return dn_fail(DANAUS_EINVAL, "this process was not started by a host agent");

    /* Or each copy would write what is buffered. */
    fflush(NULL);
    danaus_fork_hooks mend = completed(hooks);
    dn_open_files files = {0};
    const char *obstacle = dn_check_forkable(control, &mend, &files) ? danaus_last_error() : NULL;
    dn_packet_send_waiting(control, (dn_header){.kind = DN_READY}, obstacle, NULL, 0);

    dn_packet *packet = malloc(sizeof *packet);
    DN_ASSERT(packet);
    bool is_copy = false;
    for (;;) {
        if (!dn_packet_await(control, packet))
            _exit(0);
        if (packet->header.kind == DN_BIRTH)
            break;
        int own_control = fork_spare(control, &mend);
        if (own_control >= 0) {
            control = own_control;
            is_copy = true;
            dn_reopen_files(&files);
        }
    }
    if (is_copy)
        dn_die_with_agent((pid_t)packet->header.pid);
    dn_become_proc(control, packet);
    free(packet);
    free(files.fds);
    if (is_copy)
        mend.in_child();
    return DANAUS_OK;
}

/* danaus-agent: the parent of every proc of one program on one host. */
#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "host/agent/template.h"

/* What the end waits for at most: killed processes to be gone, then their output to be read. */
static const uint64_t reaping_patience_ns = 5 * DN_SECOND;
static const uint64_t output_patience_ns = DN_SECOND;

static int ending_signal;

static void close_inherited_descriptors(void) {
    DIR *list = opendir("/proc/self/fd");
    if (!list)
        return;
    for (struct dirent *entry; (entry = readdir(list));) {
        int fd = (int)strtol(entry->d_name, NULL, 10);
        if (fd > DN_CONTROL_FD && fd != dirfd(list))
            close(fd);
    }
    closedir(list);
    fcntl(DN_CONTROL_FD, F_SETFD, FD_CLOEXEC);
    if (fcntl(STDERR_FILENO, F_GETFD) < 0)
        dup2(STDOUT_FILENO, STDERR_FILENO);
}

/* A child that the controller forked may hold its socket open, so the socket is not enough. */
static void check_controller(void) {
    client *controller = clients_controller();
    if (getppid() != controller->pid)
        client_dismiss(controller);
}

static void on_signal(watch *signals) {
    struct signalfd_siginfo arrived;
    while (read(signals->fd, &arrived, sizeof arrived) == sizeof arrived)
        if (arrived.ssi_signo != SIGCHLD)
            ending_signal = (int)arrived.ssi_signo;
    check_controller();
    if (!ending_signal)
        children_reap();
}

static void interrupt_write(int number) {
    (void)number;
}

static danaus_status watch_signals(void) {
    static watch signals = {.on_ready = on_signal};
    static const int ignored[] = {SIGPIPE, SIGTTOU, SIGXFSZ, SIGHUP};
    static const int handled[] = {SIGCHLD, SIGTERM, SIGINT};
    for (size_t i = 0; i < DN_COUNT(ignored); i++)
        signal(ignored[i], SIG_IGN);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = interrupt_write}, NULL);
    sigset_t set;
    sigemptyset(&set);
    for (size_t i = 0; i < DN_COUNT(handled); i++) {
        signal(handled[i], SIG_DFL);
        sigaddset(&set, handled[i]);
    }
    if (getenv(DN_SHELTERED_VARIABLE)) {
        signal(SIGTERM, SIG_IGN);
        signal(SIGUSR1, SIG_IGN);
        sigdelset(&set, SIGTERM);
    }
    sigprocmask(SIG_SETMASK, &set, NULL);
    if ((signals.fd = signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK)) < 0)
        return dn_fail_errno("cannot watch signals");
    loop_watch(&signals, EPOLLIN);
    /* Only a hint, as it also comes when the thread that started us ends. */
    prctl(PR_SET_PDEATHSIG, SIGCHLD);
    return DANAUS_OK;
}

static danaus_status set_up(pid_t controller) {
    close_inherited_descriptors();
    if (chdir("/") < 0 || !loop_open())
        return dn_fail_errno("cannot start the event loop");
    danaus_status status = children_open();
    if (!status)
        status = watch_signals();
    return status ? status : clients_open(DN_CONTROL_FD, controller);
}

/* After a signal the controller hears nothing more, and so reports that as each proc's cause. */
static void end_everything(void) {
    clients_close();
    uint64_t deadline_ns = dn_deadline_ns(reaping_patience_ns);
    while (children_reap() && dn_now_ns() < deadline_ns) {
        children_kill_all();
        uint64_t look_again_ns = dn_deadline_ns(100 * DN_MILLISECOND);
        loop_turn(DN_MIN(deadline_ns, look_again_ns));
    }
    streams_begin_flush();
    deadline_ns = dn_deadline_ns(output_patience_ns);
    while (!streams_are_flushed() && dn_now_ns() < deadline_ns)
        loop_turn(deadline_ns);
}

/* Returns when it is next due. */
static uint64_t enforce_limits(void) {
    uint64_t graces_ns = procs_enforce_graces();
    uint64_t procs_ns = procs_keep_vigil();
    uint64_t templates_ns = templates_keep_vigil();
    uint64_t vigils_ns = DN_MIN(procs_ns, templates_ns);
    return DN_MIN(graces_ns, vigils_ns);
}

int main(int argc, char **argv) {
    if (argc != 2 || !dn_is_packet_socket(DN_CONTROL_FD)) {
        fputs("danaus-agent: libdanaus starts this program; it is not run by hand\n", stderr);
        return 2;
    }
    if (set_up((pid_t)strtol(argv[1], NULL, 10))) {
        fprintf(stderr, "danaus-agent: %s\n", danaus_last_error());
        return 1;
    }
    check_controller();
    for (;;) {
        uint64_t deadline_ns = enforce_limits();
        clients_settle();
        if (clients_controller()->leaving || ending_signal)
            break;
        loop_turn(deadline_ns);
    }
    end_everything();
    if (ending_signal) {
        sigset_t none;
        sigemptyset(&none);
        raise(ending_signal);
        sigprocmask(SIG_SETMASK, &none, NULL);
    }
    return 0;
}

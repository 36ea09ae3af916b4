#include "host/agent/child.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"
#include "base/map.h"
#include "base/memory.h"
#include "host/birth.h"

static dn_map children;
static struct rlimit inherited_file_limit;

danaus_status children_open(void) {
    getrlimit(RLIMIT_NOFILE, &inherited_file_limit);
    rlim_t most = inherited_file_limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){most, most});
    if (prctl(PR_SET_CHILD_SUBREAPER, 1) < 0)
        return dn_fail_errno("cannot become the parent of orphans");
    return DANAUS_OK;
}

static void restore_signals(void) {
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

_Noreturn static void execute(dn_spec spec, bool bound) {
    if (!bound)
        spec.binding = (dn_binding){0};
    if (!dn_spec_apply(&spec)) {
        _Static_assert(DN_CONTROL_FD == 3, "spelled out below");
        setenv(DN_CONTROL_VARIABLE, "3", true);
        setrlimit(RLIMIT_NOFILE, &inherited_file_limit);
        restore_signals();
        execvp(spec.program, spec.argv);
        dn_set_system_error("cannot run %s", spec.program);
    }
    dn_refuse_to_start(DN_CONTROL_FD);
}

danaus_status child_launch(child *process, const dn_spec *spec, bool bound, int control,
                           int stdout_fd, int stderr_fd) {
    pid_t agent = getpid();
    pid_t pid = fork();
    if (pid < 0)
        return dn_fail_errno("cannot fork");
    if (pid == 0) {
        setpgid(0, 0);
        dn_die_with_agent(agent);
        /* The sources are all higher, since the agent keeps its own first four open. */
        dup2(stdout_fd, STDOUT_FILENO);
        dup2(stderr_fd, STDERR_FILENO);
        dup2(control, DN_CONTROL_FD);
        execute(*spec, bound);
    }
    child_adopt(process, pid);
    return DANAUS_OK;
}

static bool is_our_child(pid_t pid) {
    siginfo_t unused;
    return pid > 0 && waitid(P_PID, (id_t)pid, &unused, WEXITED | WNOHANG | WNOWAIT) == 0;
}

bool child_adopt(child *process, pid_t pid) {
    if (!is_our_child(pid))
        return false;
    /* The process does the same, but it may be killed before it has run. */
    setpgid(pid, pid);
    process->pid = pid;
    dn_map_put(&children, (uint64_t)pid, process);
    return true;
}

/* Only for a child that has not been reaped, whose id cannot have been reused. */
static void kill_with_group(pid_t pid) {
    kill(-pid, SIGKILL);
    kill(pid, SIGKILL);
}

void child_kill(const child *process) {
    if (process->pid)
        kill_with_group(process->pid);
}

bool children_reap(void) {
    for (;;) {
        siginfo_t ended = {0};
        if (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) < 0)
            return false;
        pid_t pid = ended.si_pid;
        if (!pid)
            return true;
        child *process = dn_map_remove(&children, (uint64_t)pid);
        if (process)
            kill_with_group(pid);
        int status = 0;
        waitpid(pid, &status, 0);
        if (process) {
            dn_ending ending = dn_ending_of(status);
            process->pid = 0;
            process->on_end(process, pid, &ending);
        }
    }
}

void children_kill_all(void) {
    const child *process;
    for (size_t cursor = 0; (process = dn_map_next(&children, &cursor));)
        child_kill(process);
    /* Strays are searched for only when they are all that is left, which is rare. */
    DIR *processes = children.count ? NULL : opendir("/proc");
    if (!processes)
        return;
    for (struct dirent *entry; (entry = readdir(processes));) {
        pid_t pid = (pid_t)strtol(entry->d_name, NULL, 10);
        if (is_our_child(pid))
            kill_with_group(pid);
    }
    closedir(processes);
}

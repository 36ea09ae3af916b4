#include "host/dial.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "host/protocol.h"

#define AGENT_NAME "danaus-agent"

/* Where an agent lies from `file`, or NULL. */
static char *agent_near(const char *file) {
    static const char *const places[] = {".", "../libexec", "../../libexec"};
    char *folder = realpath(file, NULL);
    char *slash = folder ? strrchr(folder, '/') : NULL;
    char *found = NULL;
    for (size_t i = 0; slash && !found && i < DN_COUNT(places); i++) {
        found = dn_format("%.*s/%s/" AGENT_NAME, (int)(slash - folder), folder, places[i]);
        if (access(found, X_OK) < 0) {
            free(found);
            found = NULL;
        }
    }
    free(folder);
    return found;
}

static char *find_agent(void) {
    static const char anchor = 0;
    const char *chosen = getenv("DANAUS_AGENT");
    if (chosen && *chosen)
        return dn_strdup(chosen);
    Dl_info library;
    char *found = dladdr(&anchor, &library) ? agent_near(library.dli_fname) : NULL;
    if (!found)
        found = agent_near("/proc/self/exe");
    return found ? found : dn_strdup(AGENT_NAME);
}

/* Returns an errno. In a process group of its own, the agent gets no signal from the terminal. */
static int spawn_agent(const char *path, int socket, pid_t *pid) {
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, socket, DN_CONTROL_FD);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    char *controller = dn_format("%d", getpid());
    char *argv[] = {AGENT_NAME, controller, NULL};
    int error = posix_spawnp(pid, path, &files, &attributes, argv, environ);
    free(controller);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return error;
}

danaus_status dn_agent_start(int *fd, pid_t *pid) {
    int ends[2];
    if (!dn_packet_pair(ends))
        return dn_fail_errno("cannot open a socket to the host agent");
    char *path = find_agent();
    danaus_status status = DANAUS_OK;
    if ((errno = spawn_agent(path, ends[1], pid))) {
        status = dn_fail_errno("cannot start the host agent %s", path);
        dn_close_fds(ends, 1);
    }
    free(path);
    close(ends[1]);
    *fd = ends[0];
    return status;
}

danaus_status dn_agent_connect(const char *address, int *fd, pid_t *pid) {
    danaus_status status;
    while ((status = dn_local_connect(address, SOCK_SEQPACKET, fd)) == DANAUS_EFULL)
        poll(NULL, 0, 1);
    if (status)
        return dn_fail(status, "cannot reach the host agent: %s", danaus_last_error());
    struct ucred agent = {0};
    socklen_t size = sizeof agent;
    getsockopt(*fd, SOL_SOCKET, SO_PEERCRED, &agent, &size);
    *pid = agent.pid;
    return DANAUS_OK;
}

#include "host/birth.h"

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "danaus/host.h"
#include "host/spec.h"

enum { EXIT_CANNOT_START = 127 };

static struct {
    int template_control;
    pid_t pid; /* a child that the proc forks is not the proc */
    dn_spec spec;
    danaus_birth birth;
    char *agent_address;
} self = {.template_control = -1};

static danaus_status record_birth(dn_packet *packet) {
    if (packet->fd_count <= DN_FD_STDERR)
        return dn_fail(DANAUS_ESYSTEM, "it has too many open files");
    danaus_status status = dn_spec_read(&self.spec, packet->fds[DN_FD_SPEC]);
    if (status)
        return status;
    self.birth = (danaus_birth){
        .id = self.spec.id,
        .name = self.spec.name,
        .payload = self.spec.payload,
        .payload_size = self.spec.payload_size,
        .listener = packet->fd_count > DN_FD_LISTENER ? packet->fds[DN_FD_LISTENER] : -1,
    };
    self.agent_address = dn_strdup(packet->body);
    self.pid = getpid();
    return DANAUS_OK;
}

/* The agent sends its first packet before the process exists, so there is nothing to wait for. */
static void read_first_packet(void) {
    const char *number = getenv(DN_CONTROL_VARIABLE);
    if (!number)
        return;
    int control = (int)strtol(number, NULL, 10);
    unsetenv(DN_CONTROL_VARIABLE);
    dn_packet *packet = dn_alloc(1, sizeof *packet);
    if (dn_is_packet_socket(control) && dn_packet_receive(control, packet) == DN_ARRIVED) {
        if (packet->header.kind == DN_BE_TEMPLATE) {
            fcntl(control, F_SETFD, FD_CLOEXEC);
            self.template_control = control;
        } else {
            if (record_birth(packet))
                dn_refuse_to_start(control);
            dn_packet_send_waiting(control, (dn_header){.kind = DN_ALIVE}, NULL, NULL, 0);
            dn_close_fds(packet->fds, DN_FD_LISTENER);
            close(control);
        }
    }
    free(packet);
}

const danaus_birth *danaus_proc_birth(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, read_first_packet);
    return self.pid == getpid() ? &self.birth : NULL;
}

const char *dn_agent_address(void) {
    return danaus_proc_birth() ? self.agent_address : NULL;
}

int dn_template_control(void) {
    return danaus_proc_birth() ? -1 : self.template_control;
}

void dn_become_proc(int control, dn_packet *birth) {
    if (record_birth(birth) || dn_spec_apply(&self.spec))
        dn_refuse_to_start(control);
    dup2(birth->fds[DN_FD_STDOUT], STDOUT_FILENO);
    dup2(birth->fds[DN_FD_STDERR], STDERR_FILENO);
    dn_close_fds(birth->fds, DN_FD_LISTENER);
    self.template_control = -1;
    close(control);
}

void dn_refuse_to_start(int control) {
    dn_packet_send_waiting(control, (dn_header){.kind = DN_REFUSED}, danaus_last_error(), NULL, 0);
    _exit(EXIT_CANNOT_START);
}

void dn_die_with_agent(pid_t agent) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (getppid() != agent)
        _exit(EXIT_CANNOT_START);
}

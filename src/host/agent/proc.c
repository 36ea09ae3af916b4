#include "host/agent/proc.h"

#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/map.h"
#include "base/memory.h"
#include "host/activity.h"
#include "host/agent/template.h"

enum { STDOUT_STREAM, STDERR_STREAM, CAUSE_BYTES = 4096 };

static dn_map procs;
static uint64_t next_kill_ns = DANAUS_FOREVER;
static uint64_t next_vigil_ns = DANAUS_FOREVER;

static const dn_ending never_ran = {.exit_status = -1};

static void report_end(client *owner, dn_header header, const dn_ending *ending, const char *cause,
                       const char *tail) {
    dn_buffer body = {0};
    dn_put_u32(&body, (uint32_t)ending->signal);
    dn_put_u32(&body, (uint32_t)ending->exit_status);
    char *brief = dn_format("%.*s", CAUSE_BYTES, cause);
    dn_put_text(&body, brief);
    dn_put_text(&body, tail);
    header.kind = DN_ENDED;
    client_send(owner, header, &body);
    free(brief);
    dn_buffer_free(&body);
}

/* If we are killed, only the controller is left to kill what the procs have started. */
static void tell_controller_of_group(const proc *leader, pid_t group) {
    dn_header header = {.kind = DN_GROUP, .id = leader->spec.id, .pid = group};
    if (leader->owner != clients_controller())
        client_send(clients_controller(), header, NULL);
}

static void conclude(proc *gone, pid_t pid, const dn_ending *ending, const char *cause,
                     const char *other_tail) {
    free(stream_finish(gone->outputs[STDOUT_STREAM]));
    char *tail = stream_finish(gone->outputs[STDERR_STREAM]);
    /* Before the report, so that the owner finds the proc's listener closed. */
    dn_close_fds(gone->fds, DN_SPAWN_FDS);
    dn_close_fds(&gone->control, 1);
    dn_header header = {.id = gone->spec.id, .pid = pid, .value = gone->stop_requested};
    report_end(gone->owner, header, ending, cause, other_tail ? other_tail : tail);
    free(tail);
    tell_controller_of_group(gone, 0);
    template_withdraw(gone);
    gone->owner->proc_count--;
    dn_map_remove(&procs, gone->spec.id);
    dn_spec_free(&gone->spec);
    free(gone->verdict);
    free(gone);
}

static char *could_not_start(const char *reason) {
    return dn_format("could not be started: %s", reason);
}

void proc_fail(proc *waiting, const char *reason, const char *tail) {
    char *cause = could_not_start(reason);
    conclude(waiting, 0, &never_ran, cause, tail);
    free(cause);
}

/* Takes DN_ALIVE if that has come, and leaves any other packet. */
static bool is_still_starting(proc *started) {
    dn_header next;
    if (started->is_starting &&
        recv(started->control, &next, sizeof next, MSG_PEEK | MSG_DONTWAIT) == sizeof next &&
        next.kind == DN_ALIVE)
        started->is_starting = recv(started->control, &next, sizeof next, MSG_DONTWAIT) < 0;
    return started->is_starting;
}

static void on_end(child *process, pid_t pid, const dn_ending *ending) {
    static dn_packet last_words;
    proc *gone = DN_CONTAINER(process, proc, process);
    char *cause;
    if (dn_packet_receive(gone->control, &last_words) == DN_ARRIVED &&
        last_words.header.kind != DN_ALIVE)
        cause = could_not_start(last_words.body);
    else if (gone->verdict && ending->signal == SIGKILL)
        cause = dn_format("%s, because %s", ending->text, gone->verdict);
    else if (gone->overstayed && ending->signal == SIGKILL)
        cause = dn_format("%s, because it did not exit in time", ending->text);
    else
        cause = dn_strdup(ending->text);
    clients_dismiss_process(pid);
    conclude(gone, pid, ending, cause, NULL);
    free(cause);
}

static void update_subscription(proc *target) {
    for (size_t i = 0; target->spec.forward_output && i < DN_COUNT(target->outputs); i++)
        if (target->outputs[i])
            stream_subscribe(target->outputs[i], target->streamed, target->process.pid,
                             target->window_ns);
}

static bool route_through_agent(proc *waiting, int which) {
    int *fd = &waiting->fds[DN_FD_STDOUT + which];
    int inlet;
    waiting->outputs[which] = stream_open(&waiting->spec, which == STDERR_STREAM, *fd, &inlet);
    if (!waiting->outputs[which])
        return false;
    close(*fd);
    *fd = inlet;
    return true;
}

static danaus_status send_birth(proc *waiting) {
    if (!route_through_agent(waiting, STDERR_STREAM) ||
        (waiting->spec.forward_output && !route_through_agent(waiting, STDOUT_STREAM)))
        return dn_fail_errno("cannot make a pipe for its output");
    const char *address = clients_address();
    size_t fd_count = waiting->fds[DN_FD_LISTENER] < 0 ? DN_FD_LISTENER : DN_SPAWN_FDS;
    /* A spare that has just died is reported like any other proc, once it is reaped. */
    if (!dn_packet_send(waiting->control, (dn_header){.kind = DN_BIRTH, .pid = getpid()}, address,
                        strlen(address), waiting->fds, fd_count) &&
        errno != EPIPE)
        return dn_fail_errno("cannot send it its options");
    return DANAUS_OK;
}

static void announce(proc *born) {
    dn_close_fds(born->fds, DN_SPAWN_FDS);
    dn_header started = {.kind = DN_STARTED, .id = born->spec.id, .pid = born->process.pid};
    tell_controller_of_group(born, born->process.pid);
    client_send(born->owner, started, NULL);
    update_subscription(born);
    next_vigil_ns = 0;
}

bool proc_take_spare(proc *waiting, pid_t pid, int control) {
    template_withdraw(waiting);
    waiting->control = control;
    if (send_birth(waiting)) {
        proc_fail(waiting, danaus_last_error(), "");
        return false;
    }
    child_adopt(&waiting->process, pid);
    announce(waiting);
    return true;
}

static danaus_status launch(proc *waiting) {
    int ends[2];
    if (!dn_packet_pair(ends))
        return dn_fail_errno("cannot open a socket to it");
    waiting->control = ends[0];
    waiting->is_starting = true;
    danaus_status status = send_birth(waiting);
    if (!status)
        status = child_launch(&waiting->process, &waiting->spec, true, ends[1],
                              waiting->fds[DN_FD_STDOUT], waiting->fds[DN_FD_STDERR]);
    close(ends[1]);
    if (!status)
        announce(waiting);
    return status;
}

static danaus_status read_request(const dn_packet *request, dn_spec *spec) {
    if (request->fd_count != request->header.value || request->fd_count <= DN_FD_STDERR ||
        request->fd_count > DN_SPAWN_FDS)
        return dn_fail(DANAUS_ESYSTEM, "the host agent has too many open files");
    if (dn_map_get(&procs, request->header.id))
        return dn_fail(DANAUS_EINVAL, "another proc has its id");
    return dn_spec_read(spec, request->fds[DN_FD_SPEC]);
}

void proc_spawn(client *owner, dn_packet *request) {
    dn_spec spec;
    if (read_request(request, &spec)) {
        char *cause = could_not_start(danaus_last_error());
        report_end(owner, (dn_header){.id = request->header.id}, &never_ran, cause, "");
        free(cause);
        dn_close_fds(request->fds, request->fd_count);
        return;
    }
    proc *waiting = dn_alloc(1, sizeof *waiting);
    *waiting = (proc){.process.on_end = on_end,
                      .owner = owner,
                      .spec = spec,
                      .fds[DN_FD_LISTENER] = -1,
                      .control = -1,
                      .kill_at_ns = DANAUS_FOREVER};
    memcpy(waiting->fds, request->fds, request->fd_count * sizeof(int));
    dn_map_put(&procs, spec.id, waiting);
    owner->proc_count++;
    if (spec.template_key)
        template_request(waiting);
    else if (launch(waiting))
        proc_fail(waiting, danaus_last_error(), "");
}

static void terminate(proc *target) {
    target->kill_at_ns = DANAUS_FOREVER;
    if (target->process.pid)
        child_kill(&target->process);
    else
        conclude(target, 0, &never_ran, "was stopped before it started", NULL);
}

/* From a copy of the table, which ending a proc changes. */
static void terminate_each(bool (*is_chosen)(proc *, const void *), const void *context) {
    proc **chosen = dn_alloc(procs.count, sizeof(proc *));
    size_t count = 0;
    proc *each;
    for (size_t cursor = 0; (each = dn_map_next(&procs, &cursor));)
        if (is_chosen(each, context))
            chosen[count++] = each;
    for (size_t i = 0; i < count; i++)
        terminate(chosen[i]);
    free(chosen);
}

static bool is_owned_by(proc *each, const void *owner) {
    return each->owner == owner;
}

void procs_kill_owned_by(const client *owner) {
    if (owner->proc_count)
        terminate_each(is_owned_by, owner);
}

void proc_stop(uint64_t id, uint64_t grace_ns) {
    proc *target = dn_map_get(&procs, id);
    if (!target)
        return;
    target->stop_requested = true;
    if (!grace_ns) {
        terminate(target);
        return;
    }
    uint64_t deadline_ns = dn_deadline_ns(grace_ns);
    target->kill_at_ns = DN_MIN(target->kill_at_ns, deadline_ns);
    next_kill_ns = DN_MIN(next_kill_ns, deadline_ns);
}

static bool has_overstayed(proc *each, const void *now_ns) {
    if (each->kill_at_ns <= *(const uint64_t *)now_ns)
        return each->overstayed = true;
    next_kill_ns = DN_MIN(next_kill_ns, each->kill_at_ns);
    return false;
}

uint64_t procs_enforce_graces(void) {
    uint64_t now_ns = dn_now_ns();
    if (next_kill_ns <= now_ns) {
        next_kill_ns = DANAUS_FOREVER;
        terminate_each(has_overstayed, &now_ns);
    }
    return next_kill_ns;
}

static char *judge(proc *each) {
    const dn_spec *spec = &each->spec;
    pid_t pid = each->process.pid, owner = each->owner->pid;
    uint64_t *next_ns = &next_vigil_ns;
    if (is_still_starting(each) &&
        vigil_has_expired(&each->start_vigil, spec->start_idle_ns, dn_activity, pid, next_ns))
        return dn_format("its start made no progress for %g s",
                         (double)spec->start_idle_ns / DN_SECOND);
    if (vigil_has_expired(&each->frozen_vigil, spec->frozen_ns, dn_sign_of_life, pid, next_ns))
        return dn_format("it was frozen for %g s", (double)spec->frozen_ns / DN_SECOND);
    if (vigil_has_expired(&each->owner_vigil, spec->owner_frozen_ns, dn_sign_of_life, owner,
                          next_ns))
        return dn_format("its owner (pid %d) was frozen for %g s", owner,
                         (double)spec->owner_frozen_ns / DN_SECOND);
    return NULL;
}

uint64_t procs_keep_vigil(void) {
    if (next_vigil_ns > dn_now_ns())
        return next_vigil_ns;
    next_vigil_ns = DANAUS_FOREVER;
    proc *each;
    for (size_t cursor = 0; (each = dn_map_next(&procs, &cursor));) {
        if (!each->process.pid || each->verdict)
            continue;
        each->verdict = judge(each);
        if (each->verdict)
            child_kill(&each->process);
    }
    return next_vigil_ns;
}

void proc_stream(uint64_t id, bool on, uint64_t window_ns) {
    proc *target = dn_map_get(&procs, id);
    if (!target)
        return;
    target->streamed = on;
    target->window_ns = window_ns;
    update_subscription(target);
}

void procs_list(client *to) {
    const proc *each;
    for (size_t cursor = 0; (each = dn_map_next(&procs, &cursor));) {
        const char *remark = each->stop_requested ? "stopping" : "";
        dn_header header = {
            .id = each->spec.id, .pid = each->process.pid, .value = (uint64_t)each->owner->pid};
        client_send_listing(to, header, each->spec.name, each->process.pid ? remark : "starting");
    }
}

/* A client of the agent.
 *
 * Callers send under `lock`, and may wait there for room: the agent never waits for us, so that
 * ends. Only the host's thread receives, closes the socket and runs callbacks, which it does
 * without the lock. */
#include "danaus/host.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/map.h"
#include "base/memory.h"
#include "base/thread.h"
#include "base/wire.h"
#include "host/birth.h"
#include "host/dial.h"
#include "host/ending.h"
#include "host/spec.h"

/* After this long an agent that has not finished is killed, and its procs die with it. */
static const uint64_t close_patience_ns = 10 * DN_SECOND;

typedef struct owned_proc {
    uint64_t id;
    char *name;
    pid_t pid;
    bool stop_requested;
    char *verdict; /* from danaus_host_kill */
} owned_proc;

struct danaus_host {
    danaus_proc_cb on_event;
    void *context;
    pid_t opener;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    bool has_thread;
    bool closing;
    int fd; /* -1 while there is no agent */
    pid_t agent;
    bool agent_is_child;
    dn_map procs;
    dn_map others_groups; /* the pids of procs that other processes own, by id */
    uint64_t flushes_asked;
    uint64_t flushes_done;
};

danaus_host *danaus_host_open(danaus_proc_cb on_event, void *context) {
    danaus_host *host = dn_alloc(1, sizeof *host);
    *host = (danaus_host){.on_event = on_event, .context = context, .opener = getpid(), .fd = -1};
    pthread_mutex_init(&host->lock, NULL);
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&host->changed, &monotonic);
    pthread_condattr_destroy(&monotonic);
    return host;
}

/* A forked child has a copy of the handle, but neither its thread nor a right to its procs. */
static bool lock_if_ours(danaus_host *host) {
    return host->opener == getpid() && pthread_mutex_lock(&host->lock) == 0;
}

static bool wait_for_change(danaus_host *host, uint64_t deadline_ns) {
    struct timespec deadline = dn_timespec(deadline_ns);
    return pthread_cond_timedwait(&host->changed, &host->lock, &deadline) != ETIMEDOUT;
}

static void emit_unlocked(danaus_host *host, danaus_proc_event event) {
    if (host->closing || !host->on_event)
        return;
    event.text = event.text ? event.text : "";
    event.tail = event.tail ? event.tail : "";
    pthread_mutex_unlock(&host->lock);
    host->on_event(host->context, &event);
    pthread_mutex_lock(&host->lock);
}

static void forget(owned_proc *proc) {
    free(proc->name);
    free(proc->verdict);
    free(proc);
}

static void on_packet(danaus_host *host, const dn_packet *packet) {
    const dn_header *header = &packet->header;
    dn_reader body = dn_reader_of(packet->body, packet->body_size);
    danaus_proc_event event = {.id = header->id, .pid = (int)header->pid, .exit_status = -1};
    owned_proc *proc = dn_map_get(&host->procs, header->id);
    if (header->kind == DN_STARTED && proc) {
        proc->pid = event.pid;
        event.kind = DANAUS_PROC_STARTED;
        event.name = proc->name;
        emit_unlocked(host, event);
    } else if (header->kind == DN_ENDED && proc) {
        dn_map_remove(&host->procs, header->id);
        event.kind = DANAUS_PROC_ENDED;
        event.name = proc->name;
        event.requested = (header->value && !proc->verdict) || proc->stop_requested;
        event.signal = (int)dn_get_u32(&body);
        event.exit_status = (int)dn_get_u32(&body);
        event.text = dn_get_text(&body);
        event.tail = dn_get_text(&body);
        if (proc->verdict && header->value)
            event.text = proc->verdict;
        emit_unlocked(host, event);
        forget(proc);
    } else if (header->kind == DN_STDOUT || header->kind == DN_STDERR) {
        event.kind = header->kind == DN_STDOUT ? DANAUS_PROC_STDOUT : DANAUS_PROC_STDERR;
        event.window_ns = header->value;
        event.name = dn_get_text(&body);
        event.text = dn_get_text(&body);
        emit_unlocked(host, event);
    } else if (header->kind == DN_GROUP && header->pid) {
        dn_map_put(&host->others_groups, header->id, (void *)(intptr_t)header->pid);
    } else if (header->kind == DN_GROUP) {
        dn_map_remove(&host->others_groups, header->id);
    } else if (header->kind == DN_FLUSHED) {
        host->flushes_done = header->value;
        pthread_cond_broadcast(&host->changed);
    }
}

/* When the agent is killed, the kernel kills the procs but not the rest of their groups. */
static void kill_groups(danaus_host *host) {
    void *each;
    for (size_t cursor = 0; (each = dn_map_next(&host->procs, &cursor));)
        if (((owned_proc *)each)->pid)
            kill(-((owned_proc *)each)->pid, SIGKILL);
    for (size_t cursor = 0; (each = dn_map_next(&host->others_groups, &cursor));)
        kill(-(pid_t)(intptr_t)each, SIGKILL);
}

/* Whatever is still listed has lost its agent. */
static void on_hang_up(danaus_host *host) {
    dn_close_fds(&host->fd, 1);
    int status;
    bool reaped = host->agent_is_child && TEMP_FAILURE_RETRY(waitpid(host->agent, &status, 0)) > 0;
    bool has_cleaned_up = reaped && (status == 0 || dn_ending_of(status).signal == SIGTERM);
    if (host->agent_is_child && !has_cleaned_up)
        kill_groups(host);
    dn_map_free(&host->others_groups);
    char *cause = dn_format("was lost with its host agent (pid %d), which %s", host->agent,
                            reaped ? dn_ending_of(status).text : "ended");
    dn_map lost = host->procs;
    host->procs = (dn_map){0};
    host->agent = 0;
    host->flushes_done = host->flushes_asked;
    pthread_cond_broadcast(&host->changed);

    owned_proc *proc;
    for (size_t cursor = 0; (proc = dn_map_next(&lost, &cursor));) {
        emit_unlocked(host, (danaus_proc_event){.kind = DANAUS_PROC_ENDED,
                                                .id = proc->id,
                                                .pid = proc->pid,
                                                .name = proc->name,
                                                .text = cause,
                                                .signal = proc->pid ? SIGKILL : 0,
                                                .exit_status = -1,
                                                .requested = proc->stop_requested});
        forget(proc);
    }
    dn_map_free(&lost);
    free(cause);
}

static void *run_thread(void *context) {
    danaus_host *host = context;
    dn_packet *packet = dn_alloc(1, sizeof *packet);
    pthread_mutex_lock(&host->lock);
    while (host->fd >= 0 || !host->closing) {
        int fd = host->fd;
        if (fd < 0) {
            pthread_cond_wait(&host->changed, &host->lock);
            continue;
        }
        pthread_mutex_unlock(&host->lock);
        bool arrived = dn_packet_await(fd, packet);
        pthread_mutex_lock(&host->lock);
        if (arrived)
            on_packet(host, packet);
        else
            on_hang_up(host);
    }
    pthread_mutex_unlock(&host->lock);
    free(packet);
    return NULL;
}

static danaus_status reach_agent(danaus_host *host) {
    if (host->closing)
        return dn_fail(DANAUS_ECLOSED, "the host is being closed");
    if (host->fd >= 0)
        return DANAUS_OK;
    danaus_status status = DANAUS_OK;
    if (!host->has_thread)
        status = dn_thread_start(&host->thread, "danaus-host", run_thread, host);
    if (status)
        return status;
    host->has_thread = true;
    const char *address = dn_agent_address();
    host->agent_is_child = !address;
    status = address ? dn_agent_connect(address, &host->fd, &host->agent)
                     : dn_agent_start(&host->fd, &host->agent);
    pthread_cond_broadcast(&host->changed);
    return status;
}

/* A proc may ask about procs that it does not own. A controller with no agent has none. */
static bool has_agent(danaus_host *host) {
    return host->fd >= 0 || (dn_agent_address() && !reach_agent(host));
}

void danaus_host_close(danaus_host *host) {
    if (!host || !lock_if_ours(host))
        return;
    host->closing = true;
    pthread_cond_broadcast(&host->changed);
    if (host->fd >= 0) {
        /* First, since a SIGCONT during its exit would hang a leak checker. */
        kill(host->agent, SIGCONT);
        shutdown(host->fd, SHUT_WR);
    }
    uint64_t deadline_ns = dn_deadline_ns(close_patience_ns);
    while (host->fd >= 0 && wait_for_change(host, deadline_ns))
        continue;
    if (host->fd >= 0) {
        if (host->agent_is_child)
            kill(host->agent, SIGKILL);
        shutdown(host->fd, SHUT_RD);
    }
    pthread_mutex_unlock(&host->lock);
    if (host->has_thread)
        pthread_join(host->thread, NULL);
    pthread_cond_destroy(&host->changed);
    pthread_mutex_destroy(&host->lock);
    free(host);
}

static danaus_status check_options(const danaus_proc_options *options) {
    if (!options->id)
        return dn_fail(DANAUS_EINVAL, "a proc's id must not be zero");
    if (!options->argv || !options->argv[0])
        return dn_fail(DANAUS_EINVAL, "a proc needs a command, but argv is empty");
    if (options->name && strlen(options->name) > DN_NAME_MAX)
        return dn_fail(DANAUS_EINVAL, "a proc's name has %zu bytes, and the limit is %d",
                       strlen(options->name), DN_NAME_MAX);
    if (options->listener && fcntl(*options->listener, F_GETFD) < 0)
        return dn_fail(DANAUS_EINVAL, "the listener, %d, is not open", *options->listener);
    return DANAUS_OK;
}

static danaus_status open_output(const char *path, int ours, bool forwarded, int *fd) {
    if (!path && !forwarded && (*fd = fcntl(ours, F_DUPFD_CLOEXEC, 0)) >= 0)
        return DANAUS_OK;
    path = path ? path : "/dev/null";
    *fd = open(path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC | O_NOCTTY, 0666);
    return *fd < 0 ? dn_fail_errno("cannot open %s for a proc's output", path) : DANAUS_OK;
}

static danaus_status request_proc(danaus_host *host, const danaus_proc_options *options, int *fds) {
    if (!lock_if_ours(host))
        return dn_fail(DANAUS_ECLOSED, "a forked child cannot spawn through its parent's host");
    danaus_status status = reach_agent(host);
    if (!status && dn_map_get(&host->procs, options->id))
        status = dn_fail(DANAUS_EINVAL, "the proc id %ju is in use", (uintmax_t)options->id);
    size_t fd_count = options->listener ? DN_SPAWN_FDS : DN_FD_LISTENER;
    dn_header request = {.kind = DN_SPAWN, .id = options->id, .value = fd_count};
    /* If the agent has just died, our thread is about to say so of this proc too. */
    if (!status && !dn_packet_send_waiting(host->fd, request, NULL, fds, fd_count) &&
        errno != EPIPE && errno != ECONNRESET)
        status = dn_fail_errno("cannot ask the host agent for a proc");
    if (!status) {
        owned_proc *proc = dn_alloc(1, sizeof *proc);
        proc->id = options->id;
        proc->name = dn_strdup(options->name ? options->name : "");
        dn_map_put(&host->procs, proc->id, proc);
    }
    pthread_mutex_unlock(&host->lock);
    return status;
}

danaus_status danaus_host_spawn(danaus_host *host, const danaus_proc_options *options) {
    if (!options || options->size < offsetof(danaus_proc_options, start_idle_ns))
        return dn_fail(DANAUS_EINVAL, "the options' size is not sizeof(danaus_proc_options)");
    danaus_proc_options whole = {0};
    options = memcpy(&whole, options, DN_MIN(options->size, sizeof whole));
    danaus_status status = check_options(options);
    if (status)
        return status;
    int fds[DN_SPAWN_FDS] = {-1, -1, -1, options->listener ? *options->listener : -1};
    bool forwarded = options->forward_output;
    status = open_output(options->stdout_path, STDOUT_FILENO, forwarded, &fds[DN_FD_STDOUT]);
    if (!status)
        status = open_output(options->stderr_path, STDERR_FILENO, forwarded, &fds[DN_FD_STDERR]);
    if (!status)
        status = dn_spec_write(options, &fds[DN_FD_SPEC]);
    if (!status)
        status = request_proc(host, options, fds);
    dn_close_fds(fds, DN_FD_LISTENER);
    return status;
}

static void tell_agent(danaus_host *host, dn_packet_kind kind, uint64_t id, uint64_t value) {
    if (has_agent(host))
        dn_packet_send_waiting(host->fd, (dn_header){.kind = kind, .id = id, .value = value}, NULL,
                               NULL, 0);
}

void danaus_host_stop(danaus_host *host, uint64_t id, uint64_t grace_ns) {
    if (!lock_if_ours(host))
        return;
    owned_proc *proc = dn_map_get(&host->procs, id);
    if (proc)
        proc->stop_requested = true;
    tell_agent(host, DN_STOP, id, grace_ns);
    pthread_mutex_unlock(&host->lock);
}

void danaus_host_kill(danaus_host *host, uint64_t id, const char *cause) {
    if (!lock_if_ours(host))
        return;
    owned_proc *proc = dn_map_get(&host->procs, id);
    if (proc && !proc->verdict) {
        proc->verdict = dn_strdup(cause);
        tell_agent(host, DN_STOP, id, 0);
    }
    pthread_mutex_unlock(&host->lock);
}

void danaus_host_stream(danaus_host *host, uint64_t id, bool on, uint64_t window_ns) {
    if (!lock_if_ours(host))
        return;
    tell_agent(host, on ? DN_STREAM_ON : DN_STREAM_OFF, id, window_ns);
    pthread_mutex_unlock(&host->lock);
}

danaus_status danaus_host_flush(danaus_host *host, uint64_t timeout_ns) {
    if (!lock_if_ours(host))
        return DANAUS_OK;
    uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
    uint64_t ticket = has_agent(host) ? ++host->flushes_asked : 0;
    if (ticket)
        tell_agent(host, DN_FLUSH, 0, ticket);
    while (host->flushes_done < ticket && wait_for_change(host, deadline_ns))
        continue;
    bool done = host->flushes_done >= ticket;
    pthread_mutex_unlock(&host->lock);
    return done ? DANAUS_OK : dn_fail(DANAUS_ETIMEDOUT, "the procs' output is not being read");
}

int danaus_host_agent_pid(danaus_host *host) {
    if (!lock_if_ours(host))
        return 0;
    pid_t agent = has_agent(host) ? host->agent : 0;
    pthread_mutex_unlock(&host->lock);
    return agent;
}

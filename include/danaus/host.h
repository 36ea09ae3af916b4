/* Procs: starting, watching and ending processes through the host agent.
 *
 * The agent is a small executable that is the parent of every proc of one program on one host.
 * The controller starts it with its first spawn, and procs spawn through the same one. A proc
 * and its process group end when its owner does, and everything ends with the controller (S2).
 *
 * All functions are safe from any thread. */
#ifndef DANAUS_HOST_H
#define DANAUS_HOST_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "danaus/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct danaus_host danaus_host;

/* How to start a proc. Zero means the default in every field but `size`, `id` and `argv`. */
typedef struct danaus_proc_options {
    size_t size; /* sizeof(danaus_proc_options), so that fields can be added */
    uint64_t id; /* not zero, and never used before */
    const char *name;
    const char *program;     /* looked up in PATH; the default is argv[0] */
    const char *const *argv; /* ends with NULL */
    const char *const *env;  /* all of it, as "NAME=value", ending with NULL; default: ours */
    const char *cwd;
    /* Set when the command calls danaus_template_serve. Procs with the same command and the
     * same key are then forked from one process, which runs with the first one's environment. */
    const char *template_key;
    const void *payload; /* reaches the proc as danaus_birth.payload */
    size_t payload_size;
    const int *listener;      /* a descriptor for the proc to have; it stays ours to close */
    const char *cpus;         /* a list such as "0-3,8" */
    const char *cpu_nodes;    /* NUMA nodes whose processors it may use */
    const char *memory_nodes; /* NUMA nodes whose memory it may use */
    /* Output goes where ours goes, unless it is appended to these files or is forwarded. */
    const char *stdout_path;
    const char *stderr_path;
    bool forward_output; /* lines are dropped until danaus_host_stream asks for them */
    uint32_t tail_lines; /* lines of stderr in the account of its end; the default is 20 */
    /* The proc dies after so long in one of these states; by default never. A process is idle when
     * neither it nor a descendant runs at all, and frozen when a signal has stopped it. */
    uint64_t start_idle_ns;   /* it or its template is idle before danaus_proc_birth has returned */
    uint64_t frozen_ns;       /* it is frozen */
    uint64_t owner_frozen_ns; /* the process that spawned it is */
} danaus_proc_options;

typedef enum danaus_proc_event_kind {
    DANAUS_PROC_STARTED, /* the process exists */
    DANAUS_PROC_ENDED,   /* it is gone, or could not be started; the last event, exactly once */
    DANAUS_PROC_STDOUT,  /* whole lines from a proc that is being streamed */
    DANAUS_PROC_STDERR,
} danaus_proc_event_kind;

typedef struct danaus_proc_event {
    danaus_proc_event_kind kind;
    uint64_t id;
    int pid;            /* 0 if it never started */
    const char *name;   /* as given in the options */
    const char *text;   /* ENDED: the cause, as "was killed by SIGSEGV"; otherwise the lines */
    int signal;         /* ENDED: the signal that killed it, or 0 */
    int exit_status;    /* ENDED: its status if it exited, or -1 */
    bool requested;     /* ENDED: after danaus_host_stop, so not a fault */
    const char *tail;   /* ENDED: its last lines of stderr */
    uint64_t window_ns; /* lines: as given to danaus_host_stream */
} danaus_proc_event;

/* Runs on the host's thread, one event at a time. It must not block, flush or close the host.
 * The event and its strings last for the call. */
typedef void (*danaus_proc_cb)(void *context, const danaus_proc_event *event);

/* Makes a handle on this machine, which owns the procs spawned through it. Starts nothing. */
DANAUS_API danaus_host *danaus_host_open(danaus_proc_cb on_event, void *context);

/* Kills the procs that are left, and waits until they are gone. No event follows. */
DANAUS_API void danaus_host_close(danaus_host *host);

/* Asks for a proc, without waiting for it. On DANAUS_OK an ENDED event is sure to come, even if
 * the command cannot run or the agent dies. Nothing of `options` is kept. */
DANAUS_API danaus_status danaus_host_spawn(danaus_host *host, const danaus_proc_options *options);

/* Says that the proc is about to exit, and kills it if it has not after `grace_ns`: at once for
 * 0. Asking it to exit is the caller's business. Harmless when it has already ended. */
DANAUS_API void danaus_host_stop(danaus_host *host, uint64_t id, uint64_t grace_ns);

/* Kills a proc that was spawned through this handle, as a fault: `cause` is the text of its ENDED
 * event, unless it was asked to stop. Harmless when it has already ended. */
DANAUS_API void danaus_host_kill(danaus_host *host, uint64_t id, const char *cause);

/* Turns on or off the sending of a forwarding proc's lines to the controller, as events.
 * It is sure to be in effect after the next danaus_host_flush. */
DANAUS_API void danaus_host_stream(danaus_host *host, uint64_t id, bool on, uint64_t window_ns);

/* Waits until what procs have written so far has been passed on. */
DANAUS_API danaus_status danaus_host_flush(danaus_host *host, uint64_t timeout_ns);

/* 0 while there is no agent. After an agent's death, the controller's next spawn starts another. */
DANAUS_API int danaus_host_agent_pid(danaus_host *host);

/* What a proc knows from its start. */
typedef struct danaus_birth {
    uint64_t id;
    const char *name;
    const void *payload;
    size_t payload_size;
    int listener; /* the caller's to use and close, or -1 */
} danaus_birth;

/* NULL unless this process is a proc. The result lasts as long as the process. Call it early:
 * the first call edits the environment, so that subprocesses do not take themselves for procs. */
DANAUS_API const danaus_birth *danaus_proc_birth(void);

/* For a runtime that has its own state to mend around a fork. */
typedef struct danaus_fork_hooks {
    void (*before)(void);
    void (*in_parent)(void);
    void (*in_child)(void);
} danaus_fork_hooks;

/* Makes this process a template. Returns DANAUS_OK in each proc, with its environment, directory
 * and descriptors in place, and never in the template itself.
 *
 * A process that a fork would break is not forked: one with a second thread, a GPU driver, or a
 * socket or pipe. It becomes one proc itself, and the agent keeps spares like it ready. */
DANAUS_API danaus_status danaus_template_serve(const danaus_fork_hooks *hooks);

#ifdef __cplusplus
}
#endif

#endif /* DANAUS_HOST_H */

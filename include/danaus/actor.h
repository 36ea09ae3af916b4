/* Nodes, ports, calls and actors.
 *
 * A node is one process's end of the runtime. A port is a queue of messages on a node. An actor is
 * a port with an owner, and a mesh is one port number on a list of nodes. The runtime runs no
 * actor code: a thread of yours takes each actor's messages.
 *
 * One node's messages reach one port once and in order (M1), also before the actor or its process
 * exists. No call waits for ever on something dead (M2).
 *
 * All functions are safe from any thread, and only those with a timeout block. A timeout of 0
 * polls, and its DANAUS_ETIMEDOUT sets no message. A signal handler that runs while a wait sleeps
 * ends it with DANAUS_EINTR; one that runs just before does not. A node is of no use after a fork.
 */
#ifndef DANAUS_ACTOR_H
#define DANAUS_ACTOR_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "danaus/base.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct danaus_node danaus_node;
typedef struct danaus_port danaus_port;
typedef struct danaus_call danaus_call;

/* The port of each node's root actor. */
#define DANAUS_ROOT_PORT UINT64_C(1)

/* Plain numbers, which any process may use. All zero means nobody. */
typedef struct danaus_address {
    uint64_t node;
    uint64_t port;
} danaus_address;

typedef struct danaus_bytes {
    void *data;
    size_t size;
} danaus_bytes;

typedef enum danaus_cause_kind {
    DANAUS_CAUSE_NONE,
    DANAUS_CAUSE_STOPPED,     /* on request: not a fault */
    DANAUS_CAUSE_FAILED,      /* the actor failed */
    DANAUS_CAUSE_DIED,        /* its process ended */
    DANAUS_CAUSE_UNREACHABLE, /* there is no such port, or its node is gone with no account */
} danaus_cause_kind;

/* Why something ended. The runtime passes it on unchanged. */
typedef struct danaus_cause {
    danaus_cause_kind kind;
    const char *text;
    danaus_bytes detail; /* yours; empty in the runtime's own causes */
} danaus_cause;

/* ---- Messages ---- */

typedef enum danaus_message_kind {
    /* Mail, in order of arrival. */
    DANAUS_MESSAGE, /* from danaus_send or danaus_call_start */
    DANAUS_SPAWN,   /* to a root: run `actor`. Its parts, tag and rank are the spawner's */
    DANAUS_STOP,    /* an actor's last mail, with the reason in `cause`: wind down and finish */
    /* Signals, which overtake mail. */
    DANAUS_FAILURE,     /* `from`, which this actor owns, failed: `rank` of mesh `tag` (S1) */
    DANAUS_UNDELIVERED, /* a message with this `tag` and `rank` did not reach `from` */
    DANAUS_READY, /* what danaus_call_notify or danaus_port_notify asked for, with its `tag` */
} danaus_message_kind;

typedef struct danaus_message {
    danaus_message_kind kind;
    uint32_t rank; /* the receiver's place in the envelope */
    uint64_t tag;
    danaus_address from;     /* the port is 0 if the envelope named no sender */
    danaus_address reply_to; /* nobody, when no reply is wanted */
    danaus_port *actor;      /* DANAUS_SPAWN: yours to run, and to give to danaus_port_free */
    danaus_cause cause;
    size_t part_count;
    /* Aligned to 16 bytes, writable and yours alone. Large ones are not copied on arrival. */
    const danaus_bytes *parts;
} danaus_message;

DANAUS_API void danaus_message_free(danaus_message *message);

/* What to send, and to whom. Nothing of it is kept. */
typedef struct danaus_envelope {
    const uint64_t *nodes;
    size_t count;
    uint64_t port;
    uint32_t first_rank; /* nodes[i] sees rank first_rank + i; 0 in calls and spawns */
    uint64_t tag;        /* yours */
    const danaus_bytes *parts;
    size_t part_count;
    danaus_port *from;       /* the sending actor, or NULL */
    bool quiet;              /* do not tell `from` of undelivered messages */
    danaus_address reply_to; /* a port for the replies, unless this is a call */
    uint64_t timeout_ns;     /* how long to wait for room in a full mailbox */
} danaus_envelope;

/* ---- Nodes ---- */

/* Zero means the default in every field but `size`. */
typedef struct danaus_node_options {
    size_t size;         /* sizeof(danaus_node_options), so that fields can be added */
    uint64_t id;         /* with `listener`: both as danaus_node_reserve made them */
    const int *listener; /* the node takes it over */
    uint64_t controller; /* the program's first node, which knows why procs ended; default: this */
    const char *name;
    uint64_t mailbox_bytes;       /* what this node may have queued at one port; 256 MiB */
    uint64_t message_bytes;       /* the largest message; 10 GiB */
    uint64_t delivery_timeout_ns; /* how long mail waits for its actor to be spawned; 30 s */
    uint64_t stop_timeout_ns;     /* how long a stopping actor gets before it is abandoned; 10 s */
    uint64_t account_timeout_ns;  /* how long to wait to hear why another's proc is gone; 5 s */
    /* Says that an adopted proc was asked to stop, or has long been cut off: the place for
     * danaus_host_stop. Runs on the node's thread with no lock held, and must not block. */
    void (*on_proc_stop)(void *context, uint64_t proc);
    void *context;
    uint64_t gateway;         /* see network.h; with `id`, the default is the controller */
    uint64_t host_timeout_ns; /* a gateway gives up a host that is silent for so long; 30 s */
} danaus_node_options;

/* Makes the id and the listener of a node to come, which can be sent to from now on. Hand both to
 * its process, and close the listener here. */
DANAUS_API danaus_status danaus_node_reserve(uint64_t *id, int *listener);

/* Starts a node and its thread. `options` may be NULL. */
DANAUS_API danaus_status danaus_node_open(const danaus_node_options *options, danaus_node **node);

/* Replaces the two sizes and the timeouts with those of `options` that are not zero. */
DANAUS_API void danaus_node_configure(danaus_node *node, const danaus_node_options *options);

/* Waits until what was sent has left, and disconnects. Waits end with DANAUS_ECLOSED, and handles
 * stay valid. Harmless when repeated, and in the child of a fork. */
DANAUS_API void danaus_node_close(danaus_node *node, uint64_t timeout_ns);

/* Closes and frees. Free its messages, calls and ports (but the root) first. */
DANAUS_API void danaus_node_free(danaus_node *node);

DANAUS_API uint64_t danaus_node_id(const danaus_node *node);

/* The actor that stands for the process. It receives DANAUS_SPAWN, so some thread must serve it.
 * Winding it down also stops every actor that lives on the node. The node frees it. */
DANAUS_API danaus_port *danaus_node_root(danaus_node *node);

/* ---- Ports ---- */

enum { DANAUS_MAIL = 1, DANAUS_SIGNALS = 2, DANAUS_ANY = 3 };

/* A channel: a port that is not an actor. */
DANAUS_API danaus_port *danaus_port_open(danaus_node *node);

/* Nobody may be waiting on it. An actor that has not finished is finished. */
DANAUS_API void danaus_port_free(danaus_port *port);

DANAUS_API danaus_address danaus_port_address(const danaus_port *port);

/* Takes the next of `what`: DANAUS_MAIL, DANAUS_SIGNALS or DANAUS_ANY. With `message` NULL, only
 * waits for it. DANAUS_ECLOSED once the actor has ended or the node is closed. */
DANAUS_API danaus_status danaus_receive(danaus_port *port, unsigned what, uint64_t timeout_ns,
                                        danaus_message **message);

/* Ends the current wait on the port, or else the next, with DANAUS_EINTR. */
DANAUS_API void danaus_port_interrupt(danaus_port *port);

/* Interrupts the port whenever `fd` gets something new to read; -1 ends that. Given its epoll
 * descriptor, an event loop can sleep in danaus_receive, where senders wake it directly. */
DANAUS_API danaus_status danaus_port_watch(danaus_port *port, int fd);

/* For an event loop that must sleep elsewhere, at the cost of a second wake-up: an eventfd, owned
 * by the port, that is added to when something arrives. Read it, then receive until none is left.
 */
DANAUS_API danaus_status danaus_port_fd(danaus_port *port, int *fd);

/* Signals DANAUS_READY to `target` once, when `port` has mail. Replaces an earlier request. */
DANAUS_API void danaus_port_notify(danaus_port *port, danaus_port *target, uint64_t tag);

/* ---- Sending and calling ---- */

/* Copies the parts to every node of the envelope, or to none: DANAUS_ETOOBIG at once, DANAUS_EFULL
 * if a mailbox had no room in time (M3). A dead receiver gives DANAUS_UNDELIVERED, not an error.
 *
 * To reply, send to a message's `reply_to` with its rank as `first_rank`, from any process.
 * Replies to calls never wait for room, and all but the first of a rank are dropped. */
DANAUS_API danaus_status danaus_send(danaus_node *node, const danaus_envelope *envelope);

/* Sends, and gathers a reply from each. The call fails as soon as a member that has not replied
 * ends. If one is known to have ended, it starts out failed and nothing is sent. */
DANAUS_API danaus_status danaus_call_start(danaus_node *node, const danaus_envelope *envelope,
                                           danaus_call **call);

/* Waits for `replies` replies, or for all if that is more than there can be (SIZE_MAX).
 * DANAUS_EPEER if the call failed before that. A timeout cancels nothing. */
DANAUS_API danaus_status danaus_call_wait(danaus_call *call, size_t replies, uint64_t timeout_ns);

/* Signals DANAUS_READY to `target` once, when that wait would end. Replaces an earlier request. */
DANAUS_API void danaus_call_notify(danaus_call *call, size_t replies, danaus_port *target,
                                   uint64_t tag);

/* Hands over the earliest reply that has not been taken, or NULL. Its `rank` says whose it is. */
DANAUS_API danaus_message *danaus_call_take(danaus_call *call);

/* Why the call failed, or NULL: `from`, `rank` and `cause` are set. It lasts as long as the call.
 */
DANAUS_API const danaus_message *danaus_call_failure(danaus_call *call);

/* Nobody may be waiting on it. Replies yet to come are dropped. */
DANAUS_API void danaus_call_free(danaus_call *call);

/* A message, for you to free, with the cause of the end of that actor or of its node. NULL if this
 * node has heard of none. It remembers the last 1,024 ends. */
DANAUS_API danaus_message *danaus_fate(danaus_node *node, danaus_address actor);

/* ---- Actors and supervision ---- */

/* A new mesh number, which is also the port of each actor of that mesh. */
DANAUS_API uint64_t danaus_mesh_id(danaus_node *node);

/* Makes an actor on each node, owned by `envelope->from`, with a new mesh number as its port. Each
 * root receives DANAUS_SPAWN. With `call` not NULL, that message wants a reply. */
DANAUS_API danaus_status danaus_spawn(danaus_node *node, const danaus_envelope *envelope,
                                      const char *name, danaus_call **call);

/* Makes `owner` the owner of a reserved node's process, as `rank` of `mesh`. Do so before starting
 * it; danaus_proc_ended must follow. The owner hears of its death as a failure of its root actor,
 * unless it hears of it through an actor of its own that lived there. */
DANAUS_API danaus_status danaus_proc_adopt(danaus_port *owner, uint64_t proc, uint64_t mesh,
                                           uint32_t rank);

/* Gives the account of an adopted proc's end, to all who wait for it: DANAUS_CAUSE_DIED, or
 * DANAUS_CAUSE_STOPPED for no fault. The end of a proc that was asked to stop is never a fault. */
DANAUS_API void danaus_proc_ended(danaus_node *node, uint64_t proc, const danaus_cause *cause);

/* Asks actors to stop after the mail that they have. With DANAUS_ROOT_PORT it stops procs.
 * `call`, unless NULL, gets an empty reply as each ends in any way, and never fails. An adopted
 * proc has ended when its process is gone. */
DANAUS_API danaus_status danaus_stop(danaus_node *node, const uint64_t *nodes, size_t count,
                                     uint64_t port, const char *reason, danaus_call **call);

/* An actor ends in three steps: wind down, your own clean-up, finish.
 *
 * This refuses further mail, and stops the actors and then the procs that it owns. `failure` is
 * NULL after DANAUS_STOP. The result, for you to free, gets one reply when they are gone. */
DANAUS_API danaus_call *danaus_actor_wind_down(danaus_port *actor, const danaus_cause *failure);

/* Ends the actor, and fails the calls that wait on it. Its owner is told of the first failure that
 * was given here or to danaus_actor_wind_down, if any. Harmless when it has ended. */
DANAUS_API void danaus_actor_finish(danaus_port *actor, const danaus_cause *failure);

/* ---- Inspection ---- */

/* Notes what the actor is doing, such as its endpoint; NULL when idle. Cheap. Keeps 63 bytes. */
DANAUS_API void danaus_actor_set_activity(danaus_port *actor, const char *activity);

/* Asks a node's own thread what lives there. The reply is one part of JSON, with ids in hex:
 * {"version": 1, "node", "name", "pid", "host", "gateway", "controller",
 *  "actors": [{"port", "name", "rank", "owner_node", "owner_port", "state", "activity", "queued"}],
 *  "procs": [{"node", "mesh", "rank", "owner_port"}]} */
DANAUS_API danaus_status danaus_inspect(danaus_node *node, uint64_t target, danaus_call **call);

#ifdef __cplusplus
}
#endif

#endif /* DANAUS_ACTOR_H */

/* One node's part of the supervision tree: a state machine with no I/O, clock or lock.
 *
 * It decides who stops in what order, and who is told of which failure (S1, S2). Its actions must
 * not call back into it. Notices between two nodes must arrive in order, a node's own included,
 * and the loss of a link or a node's account must come after that node's last notice.
 *
 * A lost link shows that a node is gone, but not why. Its keeper, the node that adopted it, gets
 * the account from the host agent and passes it to the controller, which the others ask. */
#ifndef DN_ACTOR_SUPERVISION_H
#define DN_ACTOR_SUPERVISION_H

#include "actor/cause.h"
#include "link/list.h"

typedef enum dn_actor_state {
    DN_UNBORN, /* someone has addressed it, and its spawn has yet to arrive */
    DN_RUNNING,
    DN_STOPPING,     /* working off the mail that it has */
    DN_WINDING_DOWN, /* waiting for what it owns to end */
    DN_CLEANING,
    DN_ENDED,
} dn_actor_state;

typedef struct dn_actor {
    uint64_t port;
    dn_actor_state state;
    danaus_address owner; /* nobody, for a root */
    uint32_t rank;
    danaus_cause *cause; /* set from the first request to stop; a failure replaces that once */
    bool abandoned;      /* it did not stop in time, so it gets no turn to clean up */
    bool procs_asked;
    uint64_t deadline_ns;
    dn_list entry;
    dn_list actors; /* children */
    dn_list procs;
    dn_map stoppers; /* nodes that wait for its end */
} dn_actor;

/* An actor or a proc, as its owner's node knows it. */
typedef struct dn_child {
    danaus_address address;
    uint64_t mesh;
    uint32_t rank;
    dn_actor *owner;    /* NULL for a proc that has outlived it */
    danaus_cause *stop; /* of a proc that was asked to */
    dn_list owner_entry;
    dn_list node_entry;
} dn_child;

/* A node that has our children, or whose account someone awaits. */
typedef struct dn_remote {
    uint64_t node;
    dn_list entry;
    dn_list actors;
    dn_child *proc;  /* if we adopted it */
    uint64_t keeper; /* on the controller: who else did */
    dn_map inquirers;
    bool lost;
    uint64_t deadline_ns;
} dn_remote;

typedef enum dn_notice_kind {
    DN_NOTICE_STOP,    /* the subject is a port of the receiver */
    DN_NOTICE_ENDED,   /* a port of the sender */
    DN_NOTICE_ADOPTED, /* a node, as in those below */
    DN_NOTICE_INQUIRY,
    DN_NOTICE_ACCOUNT,
} dn_notice_kind;

typedef struct dn_notice {
    dn_notice_kind kind;
    uint64_t subject;
    danaus_cause cause;
} dn_notice;

typedef struct dn_supervision_actions {
    /* Zeroed memory for an actor. */
    dn_actor *(*create)(void *context, uint64_t port);
    void (*send)(void *context, uint64_t node, const dn_notice *notice);
    /* The actor has entered a state past DN_RUNNING. After DN_ENDED its memory is the driver's,
     * to pass to dn_actor_release. */
    void (*entered)(void *context, dn_actor *actor);
    void (*report)(void *context, dn_actor *owner, const dn_child *child,
                   const danaus_cause *cause);
    /* Nothing more will come from there. Port 0 stands for the whole node. */
    void (*gone)(void *context, danaus_address who, const danaus_cause *cause);
    void (*proc_stopping)(void *context, uint64_t proc);
} dn_supervision_actions;

typedef struct dn_supervisor {
    uint64_t node;
    uint64_t controller;
    uint64_t delivery_timeout_ns;
    uint64_t stop_timeout_ns;
    uint64_t account_timeout_ns;
    const dn_supervision_actions *actions;
    void *context;

    uint64_t deadline_ns; /* when dn_supervision_tick is due */
    dn_actor *root;
    dn_map actors_by_port;
    dn_list actors;
    size_t resident_count; /* actors that are born, but the root */
    dn_map remotes_by_node;
    dn_list remotes;
    dn_fates fates;
} dn_supervisor;

/* Set the fields of the first group, and zero the rest, before this. */
void dn_supervision_start(dn_supervisor *self);
/* Takes no action, and leaves the actors' memory to the driver. */
void dn_supervision_free(dn_supervisor *self);
void dn_actor_release(dn_actor *actor);

/* The actor at that port, made unborn if it is new. NULL if it has ended. */
dn_actor *dn_supervision_find(dn_supervisor *self, uint64_t port, uint64_t now_ns);
/* Why that actor or its node ended, or NULL. Valid until the next event. */
const danaus_cause *dn_supervision_fate(const dn_supervisor *self, danaus_address who);
/* Whether this node adopted that one, and has yet to hear of its end. */
bool dn_supervision_keeps(const dn_supervisor *self, uint64_t node);

/* Takes back a node that was only out of reach. Returns false if it has ended. */
static inline bool dn_supervision_pardon(dn_supervisor *self, uint64_t node) {
    const dn_fate *fate = dn_fates_find(&self->fates, (danaus_address){node, 0});
    if (fate && fate->cause->kind != DANAUS_CAUSE_UNREACHABLE)
        return false;
    dn_fates_remove(&self->fates, (danaus_address){node, 0});
    return true;
}

static inline bool dn_actor_may_own(const dn_actor *actor) {
    return actor->state != DN_WINDING_DOWN && actor->state != DN_ENDED;
}

/* At the owner's node. The driver carries the spawn, in order with the notices. */
void dn_supervision_spawn(dn_supervisor *self, dn_actor *owner, danaus_address child,
                          uint32_t rank);
void dn_supervision_adopt(dn_supervisor *self, dn_actor *owner, uint64_t proc, uint64_t mesh,
                          uint32_t rank);
/* At the child's node. Returns the actor to run, or NULL if there is none. */
dn_actor *dn_supervision_birth(dn_supervisor *self, uint64_t port, danaus_address owner,
                               uint32_t rank, uint64_t now_ns);

/* Returns false if it has ended. Otherwise `gone` follows, for it or for its node. */
bool dn_supervision_stop(dn_supervisor *self, danaus_address who, const char *reason);
void dn_supervision_wind_down(dn_supervisor *self, dn_actor *actor, const danaus_cause *failure,
                              uint64_t now_ns);
void dn_supervision_finish(dn_supervisor *self, dn_actor *actor, const danaus_cause *failure,
                           uint64_t now_ns);

void dn_supervision_notice(dn_supervisor *self, uint64_t from, const dn_notice *notice,
                           uint64_t now_ns);
void dn_supervision_link_lost(dn_supervisor *self, uint64_t node, uint64_t now_ns);
void dn_supervision_proc_ended(dn_supervisor *self, uint64_t proc, const danaus_cause *cause,
                               uint64_t now_ns);
void dn_supervision_tick(dn_supervisor *self, uint64_t now_ns);

#endif /* DN_ACTOR_SUPERVISION_H */

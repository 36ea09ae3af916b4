/* The inside of a node.
 *
 * One lock guards all of it, and every dn_ function here needs that lock. Any thread that holds it
 * may read the rings and deliver what it finds. Nothing blocks under it.
 *
 * So that no handler runs inside another, what the node says to itself is queued, and handled
 * before the lock is given up. Stops and deaths are put off further, until all that was sent
 * before them, by anyone, has been delivered. */
#ifndef DN_ACTOR_NODE_H
#define DN_ACTOR_NODE_H

#include <pthread.h>

#include "actor/message.h"
#include "actor/supervision.h"
#include "base/error.h"
#include "base/wire.h"
#include "link/cargo.h"

/* Undelivered messages that one port, or one lost peer, keeps word of (M3). */
enum { DN_MAX_UNDELIVERED = 1024 };

/* A multiset of classes. */
typedef struct dn_tally {
    uint32_t classes;
    uint32_t counts[DN_CLASSES];
} dn_tally;

/* This node's mail at one port of a peer. */
typedef struct dn_flow {
    uint64_t port;
    uint64_t unbilled; /* bytes since the last frame that asked for credit */
    uint64_t owed;
} dn_flow;

typedef struct dn_peer {
    uint64_t node;
    dn_link *link; /* the one we send on; NULL for this node, and once the peer is lost */
    dn_flow *last_flow;
    bool lost;
    bool far;     /* we send through `via`, and not on the link */
    uint64_t via; /* a gateway that carries our packets or the peer's, and will tell of its end */
    danaus_cause *account; /* of its end, from another, until its last packets are in */
    dn_message *label;     /* of its next packet */
    dn_map flows;
    dn_list links; /* two, when both ends connected at once */
    dn_queue held; /* bounces that wait for the peer's account */
} dn_peer;

typedef struct dn_gateway dn_gateway;

/* A request for DANAUS_READY. */
typedef struct dn_subscription {
    danaus_port *target; /* NULL when there is none */
    uint64_t tag;
    dn_list entry;
} dn_subscription;

struct danaus_port {
    danaus_node *node;
    uint64_t id;
    dn_queue mail;
    dn_queue signals;
    uint32_t classes;   /* its own, and those of what it has subscribed to */
    uint16_t mesh_size; /* of the last mail */
    bool interrupted;
    uint64_t last_sender;
    dn_map senders; /* peers to tell of its end */
    dn_subscription subscription;
    dn_list subscriptions;
    int event_fd;
    uint32_t loop_classes; /* its share of the node's */
    dn_watch watch;
    dn_list entry;

    dn_actor actor;
    bool claimed;             /* the user frees it */
    uint64_t stopper;         /* a node whose request to stop is being put off, */
    danaus_cause *early_stop; /* and why its later mail is refused */
    dn_queue held;            /* its owner's mail, to bounce after the news of its failure */
    char *name;
    char activity[64];
};

struct danaus_node {
    pthread_mutex_t lock;
    uint64_t id;
    bool closing;
    bool closed;
    uint32_t to_wake;
    _Atomic uint32_t deliveries; /* changes when a spinning thread should look again */
    uint32_t brisk_classes;      /* whose last wait was short */
    uint64_t no_spin_until_ns;
    dn_bell *bell;
    dn_transport *transport;
    dn_queue loopback;
    dn_queue put_off;
    dn_map peers;
    dn_map channels;
    dn_map calls;
    dn_list pending_calls;
    uint64_t serial; /* of calls and channels */
    uint64_t mesh_count;
    uint64_t mailbox_bytes;
    uint64_t message_bytes;
    dn_tally sleepers;
    dn_tally loop_classes;
    dn_supervisor supervisor;
    dn_list ports;
    dn_pool pool;
    dn_loop loop;
    int bell_fd;
    int pid;
    pthread_t thread;
    char *name;
    void (*on_proc_stop)(void *context, uint64_t proc);
    void *context;
    dn_buffer stopping_procs; /* ids to pass to it */

    uint64_t gateway;
    dn_gateway *relay; /* in a gateway that has had work */
    uint64_t host_timeout_ns;
    _Atomic uint64_t last_number; /* of the ids that it has made */
    size_t far_backlog;           /* in `put_off` */
};

static inline danaus_port *dn_port_of(dn_actor *actor) {
    return DN_CONTAINER(actor, danaus_port, actor);
}

static inline danaus_status dn_fail_closed(void) {
    return dn_fail(DANAUS_ECLOSED, "the node is closed");
}

/* ---- wait.c ---- */

void dn_lock(danaus_node *node);
void dn_unlock(danaus_node *node);
/* Delivers what has arrived. */
void dn_poll(danaus_node *node);
void dn_tally_add(dn_tally *tally, uint32_t classes, int change);

static inline void dn_wake(danaus_node *node, uint32_t classes) {
    node->to_wake |= classes;
}

typedef struct dn_waiter {
    bool (*is_over)(void *context);
    void *context;
    const uint32_t *classes; /* may change during the wait */
    size_t mesh_size;        /* how many procs take part in what it waits for */
} dn_waiter;

/* Gives up the lock while it waits. */
danaus_status dn_wait(danaus_node *node, const dn_waiter *waiter, uint64_t timeout_ns);

/* ---- peer.c ---- */

extern const dn_transport_events dn_peer_events;

/* Connects if need be. `*peer` is NULL if the node is known to have ended. */
danaus_status dn_peer_reach(danaus_node *node, uint64_t id, dn_peer **peer);
/* Sends an urgent frame, with a cause unless that is NULL, if the node can be reached. */
void dn_peer_post(danaus_node *node, uint64_t id, const dn_frame *frame, const danaus_cause *cause);
void dn_peer_post_bytes(danaus_node *node, uint64_t id, const dn_frame *frame, danaus_bytes part);
/* The link to a node of this host, or NULL if that has ended. Connects if need be. */
dn_link *dn_peer_link(danaus_node *node, uint64_t id);
/* Notes that a packet of the peer's came through a gateway. False if it is known to have ended. */
bool dn_peer_heard(danaus_node *node, uint64_t id, uint64_t carrier);
void dn_peer_reply(danaus_node *node, const dn_message *request, danaus_bytes reply);
void dn_peer_link_lost(danaus_node *node, uint64_t id);
void dn_peer_forget(danaus_node *node, uint64_t id, const danaus_cause *cause);
void dn_peers_release(danaus_node *node, dn_view *view);
/* After the transport has closed. */
void dn_peers_free(danaus_node *node);

dn_flow *dn_flow_find(dn_peer *peer, uint64_t port);
dn_flow *dn_flow_open(dn_peer *peer, uint64_t port);
void dn_flow_credit(danaus_node *node, danaus_address to, uint64_t bytes);
void dn_flow_close(danaus_node *node, danaus_address to);

/* ---- far.c ---- */

/* The gateway through which to send to that node, or 0 if it is on this host. */
uint64_t dn_far_carrier(danaus_node *node, uint64_t id);
void dn_far_carrier_lost(danaus_node *node, uint64_t carrier);
void dn_far_send(danaus_node *node, uint64_t carrier, const dn_packet *packet, const dn_stop *stops,
                 size_t count);
/* Asks to be told of that node's end. */
void dn_far_watch(danaus_node *node, uint64_t carrier, uint64_t id);
/* Keeps another node's account of a far one until that one's own gateway has told of its end. The
 * two come by different ways. Returns false if there is nothing to wait for. */
bool dn_far_hold_account(danaus_node *node, uint64_t id, const danaus_cause *account);
/* As dn_message_arrived. */
dn_message *dn_far_read(danaus_node *node, uint64_t carrier, uint64_t sender,
                        const dn_arrival *arrival);
/* Each takes over its message. */
void dn_far_arrived(danaus_node *node, dn_message *label, const dn_arrival *arrival);
void dn_far_accept(danaus_node *node, dn_message *message);
void dn_far_put_off(danaus_node *node, dn_message *message);
void dn_far_dispatch_put_off(danaus_node *node, dn_message *message);

/* ---- dispatch.c: each takes over its message ---- */

void dn_dispatch(danaus_node *node, dn_message *message);
void dn_dispatch_put_off(danaus_node *node, dn_message *message);
void dn_bounce(danaus_node *node, dn_message *message, const danaus_cause *cause);

/* ---- port.c ---- */

danaus_port *dn_port_create(danaus_node *node, uint64_t id);
/* A channel or a live actor, or NULL. */
danaus_port *dn_port_find(danaus_node *node, uint64_t id);
void dn_port_destroy(danaus_port *port);
/* Ends it first, if need be. */
void dn_port_free(danaus_port *port);
void dn_port_add_sender(danaus_port *port, uint64_t sender);
void dn_port_tell_senders(danaus_port *port, const dn_frame *frame, const danaus_cause *cause);
void dn_port_push(danaus_port *port, dn_message *message);
void dn_port_wake(danaus_port *port);
/* Has the node's thread woken for the port while nobody may be waiting on it. */
void dn_port_update_loop_classes(danaus_port *port);
void dn_return_credit(danaus_node *node, dn_message *message);

/* `key` is the number of the call or the port that is watched. */
void dn_subscribe(dn_subscription *subscription, uint64_t key, danaus_port *target, uint64_t tag);
void dn_unsubscribe(dn_subscription *subscription);
void dn_subscription_fire(dn_subscription *subscription);

/* ---- call.c ---- */

typedef enum dn_call_kind {
    DN_CALL_REPLIES,
    DN_CALL_ENDS,     /* the end of a member counts as its reply */
    DN_CALL_CHILDREN, /* so does the end of its children */
    DN_CALL_WATCH,    /* nothing does, and it fails with no wait for an account */
} dn_call_kind;

danaus_call *dn_call_create(danaus_node *node, dn_call_kind kind, const uint64_t *nodes,
                            size_t count, uint64_t port, uint64_t from_port);
danaus_address dn_call_address(const danaus_call *call);
/* Gives it an empty reply. */
void dn_call_acknowledge(danaus_call *call, uint32_t rank);
void dn_call_fail(danaus_call *call, uint32_t rank, const danaus_cause *cause);
/* Takes over the message. */
void dn_calls_reply(danaus_node *node, dn_message *reply);
/* Port 0 stands for the whole node. */
void dn_calls_gone(danaus_node *node, danaus_address who, const danaus_cause *cause);
void dn_calls_failing(danaus_node *node, danaus_address who, uint64_t owner,
                      const danaus_cause *cause);
/* Fails the watches of that node. With no cause, its process has ended. */
void dn_calls_cut_off(danaus_node *node, uint64_t id, const danaus_cause *cause);
void dn_calls_children_gone(danaus_node *node, uint64_t port);

/* ---- actor.c ---- */

extern const dn_supervision_actions dn_actor_actions;

/* Each takes over its message. */
void dn_actor_accept_mail(danaus_port *port, dn_message *message);
void dn_actor_accept_spawn(danaus_node *node, dn_message *message);

/* ---- inspect.c ---- */

void dn_inspect(danaus_node *node, const dn_message *request);

#endif /* DN_ACTOR_NODE_H */

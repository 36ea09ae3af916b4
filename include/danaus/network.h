/* Nodes on other hosts.
 *
 * A node that is opened with no id is a gateway. It carries all traffic between its procs and other
 * hosts, over one authenticated TCP connection to each other gateway (M4). So procs open no TCP
 * socket, and a program that uses one host opens none at all. Gateways tell each other where the
 * rest are, so an id works wherever it is sent.
 *
 * A broken connection resumes with nothing lost or repeated (M1). A host is lost when it has closed
 * or refuses to connect, or has been silent for `host_timeout_ns`. Its nodes then count as ended,
 * and the procs among them as dead. That timeout is the one that a gateway had when it last located
 * the host. It holds at both ends, and between the hosts that meet through that gateway.
 *
 * All functions are safe from any thread, and from procs unless they say otherwise. */
#ifndef DANAUS_NETWORK_H
#define DANAUS_NETWORK_H

#include "danaus/actor.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Zero means the default in every field but `size` and `address`. */
typedef struct danaus_contact {
    size_t size;            /* sizeof(danaus_contact), so that fields can be added */
    const char *address;    /* HOST:PORT or [IPV6]:PORT */
    const char *key_file;   /* the default is DANAUS_KEY_FILE, or else the user's own key */
    bool trust_all;         /* use no key: anyone who can connect is obeyed */
    const char *advertised; /* to listen: what others dial, if that is not `address` */
    const int *socket;      /* to listen: one that is bound already, which the node takes over */
} danaus_contact;

enum { DANAUS_ADDRESS_BYTES = 320 };

/* The node that carries this one's traffic to other hosts: itself, another, or 0 for none. */
DANAUS_API uint64_t danaus_node_gateway(const danaus_node *node);

/* As danaus_node_reserve, for a proc on this machine that other hosts can reach. Open it with this
 * node's gateway. */
DANAUS_API danaus_status danaus_node_reserve_near(danaus_node *node, uint64_t *id, int *listener);

/* Gateways only. Accepts other hosts there, and gives the address that they dial. */
DANAUS_API danaus_status danaus_node_listen(danaus_node *node, const danaus_contact *contact,
                                            char address[DANAUS_ADDRESS_BYTES]);

/* ---- Procs on another host ---- */

/* Names a host that has yet to be found. Mail for its procs waits until danaus_node_locate
 * succeeds, and fails after danaus_node_abandon_host. */
DANAUS_API uint64_t danaus_node_new_host(danaus_node *node);

/* Tries once to reach the gateway that listens there, and gives its id. `host` then stands for it.
 * DANAUS_EPEER or DANAUS_ETIMEDOUT if nothing answers, DANAUS_EAUTH or DANAUS_EPROTOCOL if it has
 * another key or version. It may be repeated, and finds again a gateway that was lost.
 *
 * This node's gateway starts to listen too, on the address from which it dials. */
DANAUS_API danaus_status danaus_node_locate(danaus_node *node, uint64_t host,
                                            const danaus_contact *contact, uint64_t timeout_ns,
                                            uint64_t *gateway);

/* Harmless once the host has been located. */
DANAUS_API void danaus_node_abandon_host(danaus_node *node, uint64_t host, const char *reason);

/* The id of a proc to come on that host, or on that of a gateway, which can be adopted and sent to
 * from now on. Its gateway must claim it within the delivery timeout of the first mail. */
DANAUS_API uint64_t danaus_proc_id(danaus_node *node, uint64_t host);

/* Gateways only. Gives the listener for such an id: hand both to its process, and close the
 * listener here. danaus_proc_ended must follow on this node, and reaches the node that adopted
 * the proc after the proc's last message. */
DANAUS_API danaus_status danaus_node_claim(danaus_node *node, uint64_t id, int *listener);

/* ---- Watching ---- */

/* A call that gets no reply, and fails as soon as that node is cut off, with no wait for an
 * account. The cause is DANAUS_CAUSE_UNREACHABLE if it may live on, as after mere silence. */
DANAUS_API danaus_status danaus_watch(danaus_node *node, uint64_t target, danaus_call **call);

/* Totals since the node opened. Messages are frames with mail in them, not heartbeats. */
typedef struct danaus_traffic {
    size_t size; /* sizeof(danaus_traffic), set by the caller */
    uint64_t bytes_sent;
    uint64_t bytes_received;
    uint64_t messages_sent;
    uint64_t messages_received;
    uint64_t connections; /* that have been made or accepted */
} danaus_traffic;

/* What this node has itself carried over TCP: all zero but in a gateway. */
DANAUS_API void danaus_node_traffic(danaus_node *node, danaus_traffic *traffic);

#ifdef __cplusplus
}
#endif

#endif /* DANAUS_NETWORK_H */

/* A gateway's work for the other nodes of its host. gateway.c decides where packets go, and
 * resident.c looks after the nodes that are here. All of it needs the node's lock. */
#ifndef DN_ACTOR_GATEWAY_H
#define DN_ACTOR_GATEWAY_H

#include "actor/node.h"
#include "link/switchboard.h"

struct dn_gateway {
    danaus_node *node;
    dn_switchboard *board; /* NULL while the program uses one host */
    int marker;            /* tells gateways on this machine that this one is reached by TCP */
    dn_map waiting;        /* for aliases that have yet to be found */
    dn_map residents;
    dn_list unclaimed; /* oldest first */
    dn_fates accounts; /* of the procs that were claimed here */
};

/* What a proc asks of its gateway, in the `tag` of DN_FRAME_ERRAND. `port` is an alias. */
typedef enum dn_errand {
    DN_ERRAND_EXPECT,
    DN_ERRAND_SEARCH,  /* a dn_search; the reply's tag is a status, with an id or a message */
    DN_ERRAND_ABANDON, /* a reason */
} dn_errand;

/* NULL unless the node is a gateway that has been told of other hosts. */
static inline dn_switchboard *dn_board_of(const danaus_node *node) {
    return node->relay ? node->relay->board : NULL;
}

/* ---- gateway.c ---- */

/* These make it on first use. */
dn_gateway *dn_gateway_of(danaus_node *node);
dn_switchboard *dn_gateway_board(danaus_node *node);

/* Whether this gateway reaches that node through shared memory. */
bool dn_gateway_hosts(danaus_node *node, uint64_t id);
void dn_gateway_send(danaus_node *node, const dn_packet *packet, const dn_stop *stops,
                     size_t count);
/* Takes over the view. */
void dn_gateway_relay(danaus_node *node, const dn_message *label, const dn_arrival *arrival);
void dn_gateway_run_errand(danaus_node *node, const dn_message *errand);
void dn_gateway_tick(dn_gateway *gateway, uint64_t now_ns);
void dn_gateway_close(danaus_node *node);

/* ---- resident.c ---- */

/* `from` is the gateway through which it came. */
void dn_resident_deliver(dn_gateway *gateway, dn_cargo *cargo, const dn_stop *stop, uint64_t from);
/* Has the gateway `other` told of the end of a node that is here. */
void dn_resident_introduce(dn_gateway *gateway, uint64_t id, uint64_t other);
/* Makes the listener of a proc that has yet to be claimed, so that its mail can wait there. */
void dn_resident_expect(dn_gateway *gateway, uint64_t id);
danaus_status dn_resident_claim(dn_gateway *gateway, uint64_t id, int *listener);
/* After its last packet. */
void dn_resident_gone(dn_gateway *gateway, uint64_t id);
/* Returns whether it was claimed here. */
bool dn_resident_ended(dn_gateway *gateway, uint64_t id, const danaus_cause *cause);
/* Tells every resident, and the gateway's own node. */
void dn_residents_tell(dn_gateway *gateway, dn_far_end kind, uint64_t subject,
                       const danaus_cause *cause);
void dn_residents_tick(dn_gateway *gateway, uint64_t now_ns);
void dn_residents_free(dn_gateway *gateway);

#endif /* DN_ACTOR_GATEWAY_H */

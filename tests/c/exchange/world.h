/* Gateways in virtual time. They run the real exchange, and their bytes pass through the real
 * encoder and decoder. Each delivery is checked against M1 as it happens. */
#ifndef TESTS_EXCHANGE_WORLD_H
#define TESTS_EXCHANGE_WORLD_H

#include "link/exchange.h"

/* Node 0 of each host is its gateway. */
enum { NODES = 3 };

typedef struct world world;

/* One host's end of its connection with another. */
typedef struct side {
    dn_session session;
    world *world;
    size_t host;
    size_t peer;
    dn_encoder encoder;
    dn_decoder decoder;
    bool busy;    /* it is in the world's list */
    bool cut_off; /* no byte leaves, and no connection is made */
} side;

typedef struct host {
    dn_exchange exchange;
    world *world;
    size_t index;
    side **sides; /* by peer */
    bool dead;
    bool frozen;
    bool ended[NODES];
    size_t shipments; /* sent and received */
} host;

/* A call that a node has received. */
typedef struct duty {
    size_t node;
    size_t caller;
    uint64_t call;
} duty;

struct world {
    uint64_t seed;
    uint64_t now_ns;
    size_t host_count;
    host *hosts;
    dn_pool pool;
    uint32_t *sent; /* by sender and receiver */
    uint32_t *received;
    side **busy;
    size_t busy_count;
    duty *duties;
    size_t duty_count;
    size_t duty_capacity;
    uint64_t last_call;
};

/* Nodes are numbered host * NODES + k. */
world *world_open(uint64_t seed, size_t host_count);
void world_close(world *self);
void world_check(const world *self, bool holds, const char *promise);

void world_connect(world *self, size_t a, size_t b);
/* What was on its way is lost. */
void world_break(world *self, size_t a, size_t b);
/* The others see their connections break. They keep their sessions until world_bury. */
void world_kill(world *self, size_t dead);
void world_bury(world *self, size_t dead);
/* Makes the connections that are wanted and possible. */
void world_dial(world *self);

/* The receivers are in rising order, and on other hosts. */
void world_send(world *self, size_t sender, const size_t *receivers, size_t count,
                dn_cargo_role role, size_t size);
void world_reply(world *self, size_t index, size_t size);
/* The node's gateway tells all hosts that it has ended. */
void world_end_node(world *self, size_t node);

/* Moves up to `size` bytes. Returns whether there were any that could move. */
bool world_carry(side *from, size_t size);
void world_pass_time(world *self, uint64_t span_ns);
/* Dials, carries and replies until nothing is left to do. No time passes. */
void world_run(world *self);

size_t world_received(const world *self, size_t sender, size_t receiver);
/* Whether all that live hosts sent to each other has arrived. */
bool world_is_complete(const world *self);

#endif /* TESTS_EXCHANGE_WORLD_H */

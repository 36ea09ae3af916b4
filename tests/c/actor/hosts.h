/* Hosts for tests: gateways on loopback and their procs, all in this process. */
#ifndef TESTS_ACTOR_HOSTS_H
#define TESTS_ACTOR_HOSTS_H

#include "danaus/network.h"
#include "fixture.h"

typedef struct host {
    danaus_node *node;
    uint64_t id;
    char address[DANAUS_ADDRESS_BYTES];
    uint64_t alias; /* of the last attach */
} host;

/* The fixture's nodes, with a key of their own. Node 0 is the client. */
int open_network(void **state);
/* Also frees the nodes that are made below. */
int close_network(void **state);
#define NETWORK_TEST(test) cmocka_unit_test_setup_teardown(test, open_network, close_network)

/* A path in the test's own folder. */
const char *other_key_file(void);
danaus_contact contact_at(const char *address);
host open_host(void);
void attach(danaus_node *client, host *worker);
/* As a worker would, for an id from danaus_proc_id. */
danaus_node *claim_proc(const host *worker, uint64_t id);
/* One that the client's root owns. */
danaus_node *far_proc(const host *worker);
/* One on the spawner's host. */
danaus_node *near_proc(danaus_node *spawner);

static inline danaus_address root_of(danaus_node *node) {
    return danaus_port_address(danaus_node_root(node));
}

danaus_traffic traffic_of(danaus_node *node);
void set_host_timeout(danaus_node *node, uint64_t timeout_ns);
/* How much silence the gateway bears of that one, or 0 if they have no line. */
uint64_t timeout_between(danaus_node *gateway, uint64_t other);
/* As if it had been set before the attachment, which might then have failed on a slow machine. */
void shorten_timeout(danaus_node *gateway, uint64_t other, uint64_t timeout_ns);
danaus_call *watch(danaus_node *node, uint64_t target);
/* Breaks each connection that the gateway has, and returns how many that was. */
size_t break_connections(danaus_node *gateway);
/* Leaves unread what the gateway gets from that one, or reads it again. */
void hold_back(danaus_node *gateway, uint64_t other, bool held);
/* Ends a gateway as SIGKILL would, with no goodbye. */
void crash(danaus_node *gateway);

#endif /* TESTS_ACTOR_HOSTS_H */

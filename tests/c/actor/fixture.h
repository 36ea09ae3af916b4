/* Nodes for tests. A test's own thread plays every actor, so that it decides the order of events.
 */
#ifndef TESTS_ACTOR_FIXTURE_H
#define TESTS_ACTOR_FIXTURE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include <cmocka.h>

#include "base/clock.h"
#include "danaus/actor.h"

#define PATIENCE_NS (120 * DN_SECOND)
#define assert_ok(call) assert_int_equal((call), DANAUS_OK)

enum { NODES = 4 };

/* Node 0 is the controller. No timeout of the runtime fires unless a test shortens it. */
extern danaus_node *nodes[NODES];
extern uint64_t ids[NODES];
extern danaus_port *roots[NODES];

int open_nodes(void **state);
/* Fails if a descriptor is left open. */
int close_nodes(void **state);
#define NODE_TEST(test) cmocka_unit_test_setup_teardown(test, open_nodes, close_nodes)

danaus_node_options patient_options(void);
size_t count_descriptors(void);
/* Lines of /proc/self/maps that name it. */
size_t count_mappings(const char *label);
void pause_briefly(void);
#define wait_until(condition)                                                                      \
    for (uint64_t until_ns = dn_deadline_ns(PATIENCE_NS); !(condition); pause_briefly())           \
    assert_true(dn_now_ns() < until_ns)

danaus_envelope envelope_to(const danaus_address *to, uint64_t tag);
void send_tag(danaus_node *from, danaus_address to, uint64_t tag);
/* `from` is the calling actor. */
danaus_call *call_tag(int node, danaus_port *from, danaus_address to, uint64_t tag);
/* Frees the request. */
void reply_tag(danaus_node *from, danaus_message *request, uint64_t tag);

danaus_message *expect(danaus_port *port, danaus_message_kind kind);
void expect_tag(danaus_port *port, uint64_t tag);
/* Of FAILURE, UNDELIVERED or STOP. */
void expect_cause(danaus_port *port, danaus_message_kind kind, const char *text);
void expect_nothing(danaus_port *port);
/* These free the call. */
void expect_success(danaus_call *call);
void expect_failure(danaus_call *call, danaus_cause_kind kind, const char *text);
/* Returns once `to` has handled all that `from` sent before, and `from` all that came of it. */
void synchronise(int from, int to);

/* An actor on node `on`, owned by `owner` on node `by`. */
danaus_port *spawn_actor(int by, danaus_port *owner, int on);
void end_actor(danaus_port *actor, const danaus_cause *failure);

/* A process whose root and actors reply to each message with its tag and its parts. */
typedef struct proc {
    uint64_t id;
    pid_t pid;
    int gate;
} proc;

enum { TAG_IGNORE = 1000, TAG_REPLY_AND_DIE };

/* It opens its node only after release_proc. A test's main must first call serve_if_proc. */
proc start_proc(void);
void release_proc(proc *child);
/* Returns when it is gone. */
void kill_proc(proc *child);
void reap_proc(proc *child);
void serve_if_proc(int argc, char **argv);

#endif /* TESTS_ACTOR_FIXTURE_H */

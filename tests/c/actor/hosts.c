#include "hosts.h"

#include <unistd.h>

#include "actor/gateway.h"
#include "link/line.h"

enum { MAX_MADE = 256 };

static danaus_node *made[MAX_MADE];
static size_t made_count;
static char *folder, *key_file, *other_key;

int open_network(void **state) {
    const char *temporary = getenv("TMPDIR");
    folder = dn_format("%s/danaus-XXXXXX", temporary ? temporary : "/tmp");
    assert_non_null(mkdtemp(folder));
    key_file = dn_format("%s/key", folder);
    other_key = dn_format("%s/other", folder);
    setenv("DANAUS_KEY_FILE", key_file, 1);
    unsetenv("DANAUS_INTERFACE");
    open_nodes(state);
    set_host_timeout(nodes[0], DANAUS_FOREVER);
    return 0;
}

int close_network(void **state) {
    while (made_count)
        danaus_node_free(made[--made_count]);
    int result = close_nodes(state);
    unlink(key_file);
    unlink(other_key);
    assert_int_equal(rmdir(folder), 0);
    free(key_file);
    free(other_key);
    free(folder);
    return result;
}

const char *other_key_file(void) {
    return other_key;
}

danaus_contact contact_at(const char *address) {
    return (danaus_contact){.size = sizeof(danaus_contact), .address = address};
}

static danaus_node *make(const danaus_node_options *options) {
    DN_ASSERT(made_count < MAX_MADE);
    assert_ok(danaus_node_open(options, &made[made_count]));
    return made[made_count++];
}

host open_host(void) {
    danaus_node_options options = patient_options();
    options.controller = 0;
    options.host_timeout_ns = DANAUS_FOREVER;
    host worker = {.node = make(&options)};
    worker.id = danaus_node_id(worker.node);
    danaus_contact contact = contact_at("127.0.0.1:0");
    assert_ok(danaus_node_listen(worker.node, &contact, worker.address));
    return worker;
}

void attach(danaus_node *client, host *worker) {
    danaus_contact contact = contact_at(worker->address);
    uint64_t found = 0;
    worker->alias = danaus_node_new_host(client);
    assert_ok(danaus_node_locate(client, worker->alias, &contact, PATIENCE_NS, &found));
    assert_int_equal(found, worker->id);
}

static danaus_node *open_proc(uint64_t id, int listener, uint64_t gateway) {
    danaus_node_options options = patient_options();
    options.id = id;
    options.listener = &listener;
    options.gateway = gateway;
    return make(&options);
}

danaus_node *claim_proc(const host *worker, uint64_t id) {
    int listener = -1;
    assert_ok(danaus_node_claim(worker->node, id, &listener));
    return open_proc(id, listener, worker->id);
}

danaus_node *far_proc(const host *worker) {
    uint64_t id = danaus_proc_id(nodes[0], worker->alias);
    assert_ok(danaus_proc_adopt(roots[0], id, 1, 0));
    return claim_proc(worker, id);
}

danaus_node *near_proc(danaus_node *spawner) {
    uint64_t id = 0;
    int listener = -1;
    assert_ok(danaus_node_reserve_near(spawner, &id, &listener));
    return open_proc(id, listener, danaus_node_gateway(spawner));
}

danaus_traffic traffic_of(danaus_node *node) {
    danaus_traffic traffic = {.size = sizeof traffic};
    danaus_node_traffic(node, &traffic);
    return traffic;
}

void set_host_timeout(danaus_node *node, uint64_t timeout_ns) {
    danaus_node_options options = {.size = sizeof options, .host_timeout_ns = timeout_ns};
    danaus_node_configure(node, &options);
}

uint64_t timeout_between(danaus_node *gateway, uint64_t other) {
    dn_lock(gateway);
    const dn_line *line = dn_line_find(dn_board_of(gateway), other);
    uint64_t timeout_ns = line ? line->timeout_ns : 0;
    dn_unlock(gateway);
    return timeout_ns;
}

void shorten_timeout(danaus_node *gateway, uint64_t other, uint64_t timeout_ns) {
    dn_lock(gateway);
    dn_line *line = dn_line_find(dn_board_of(gateway), other);
    line->own_timeout_ns = timeout_ns;
    dn_line_settle_timeout(dn_board_of(gateway), line);
    dn_unlock(gateway);
}

danaus_call *watch(danaus_node *node, uint64_t target) {
    danaus_call *call = NULL;
    assert_ok(danaus_watch(node, target, &call));
    return call;
}

static size_t break_all(danaus_node *gateway) {
    size_t count = 0;
    DN_EACH (session, &dn_board_of(gateway)->exchange.sessions)
        DN_EACH (at, &dn_line_of(DN_CONTAINER(session, dn_session, entry))->trunks) {
            dn_stream_break(DN_CONTAINER(at, dn_trunk, entry)->stream);
            count++;
        }
    return count;
}

size_t break_connections(danaus_node *gateway) {
    dn_lock(gateway);
    size_t count = break_all(gateway);
    dn_unlock(gateway);
    return count;
}

void hold_back(danaus_node *gateway, uint64_t other, bool held) {
    dn_lock(gateway);
    dn_line *line = dn_line_find(dn_board_of(gateway), other);
    dn_watch *socket = &DN_CONTAINER(line->trunks.next, dn_trunk, entry)->watch;
    if (held)
        dn_loop_remove(&gateway->loop, socket);
    else
        DN_ASSERT(dn_loop_add(&gateway->loop, socket) == DANAUS_OK);
    dn_unlock(gateway);
}

void crash(danaus_node *gateway) {
    dn_lock(gateway);
    break_all(gateway);
    dn_gateway_close(gateway);
    dn_unlock(gateway);
    danaus_node_close(gateway, 0);
}

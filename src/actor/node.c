/* A node's life, and its thread. That thread handles what no other waits for: connections,
 * supervision, timeouts, and rings that have filled up. */
#include "actor/node.h"

#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "actor/gateway.h"
#include "base/clock.h"
#include "base/random.h"
#include "base/thread.h"
#include "link/site.h"

static const danaus_node_options defaults = {
    .mailbox_bytes = UINT64_C(256) << 20,
    .message_bytes = UINT64_C(10) << 30,
    .delivery_timeout_ns = 30 * DN_SECOND,
    .stop_timeout_ns = 10 * DN_SECOND,
    .account_timeout_ns = 5 * DN_SECOND,
    .host_timeout_ns = 30 * DN_SECOND,
};

static void take_turn(danaus_node *node) {
    dn_transport *transport = node->transport;
    dn_loop_run(&node->loop);
    dn_poll(node);
    uint64_t now_ns = dn_now_ns();
    dn_supervision_tick(&node->supervisor, now_ns);
    if (node->relay)
        dn_gateway_tick(node->relay, now_ns);
    dn_loop_alarm(&node->loop, transport->ops->tick(transport, now_ns));
    dn_loop_alarm(&node->loop, dn_pool_trim(&node->pool, now_ns));
    dn_poll(node);
    dn_loop_alarm(&node->loop, node->supervisor.deadline_ns);
    /* Unlocking would too, but an alarm that is set after the plan wakes this thread at once. */
    if (dn_board_of(node))
        dn_switchboard_flush(dn_board_of(node));
    if (node->closing)
        dn_wake(node, dn_class_of(DN_CLASS_NODE));
}

static void *run(void *context) {
    danaus_node *node = context;
    dn_lock(node);
    while (!node->closed) {
        take_turn(node);
        dn_buffer stopping = node->stopping_procs;
        node->stopping_procs = (dn_buffer){0};
        uint64_t deadline_ns = dn_loop_plan(&node->loop);
        dn_unlock(node);
        for (dn_reader ids = dn_reader_of(stopping.data, stopping.size); ids.left;)
            node->on_proc_stop(node->context, dn_get_u64(&ids));
        dn_buffer_free(&stopping);
        dn_loop_wait(&node->loop, deadline_ns);
        dn_lock(node);
    }
    dn_unlock(node);
    return NULL;
}

danaus_status danaus_node_reserve(uint64_t *id, int *listener) {
    *id = dn_random_id() >> 1 | 1;
    return dn_shm_listen(*id, listener);
}

/* A gateway has a site of its own, and a node that is given one joins that. */
static uint64_t choose_id(uint64_t gateway) {
    uint64_t random = dn_random_id();
    if (gateway)
        return gateway | (random % DN_ID_NUMBER + 1);
    return dn_site_of((random | DN_ID_SITED) & ~DN_ID_ALIAS);
}

static uint64_t choose_gateway(const danaus_node_options *options) {
    if (dn_is_gateway(options->id))
        return options->id;
    uint64_t gateway = options->gateway ? options->gateway : options->controller;
    return dn_site_of(options->id) && dn_is_gateway(gateway) ? gateway : 0;
}

/* Callers may have been built with fewer fields, or with more. */
static danaus_node_options read_options(const danaus_node_options *given) {
    danaus_node_options options = {0};
    if (given)
        memcpy(&options, given, DN_MIN(given->size, sizeof options));
    return options;
}

static void set_unless_zero(uint64_t *setting, uint64_t value) {
    if (value)
        *setting = value;
}

static void configure(danaus_node *node, const danaus_node_options *options) {
    set_unless_zero(&node->mailbox_bytes, options->mailbox_bytes);
    set_unless_zero(&node->message_bytes, options->message_bytes);
    set_unless_zero(&node->supervisor.delivery_timeout_ns, options->delivery_timeout_ns);
    set_unless_zero(&node->supervisor.stop_timeout_ns, options->stop_timeout_ns);
    set_unless_zero(&node->supervisor.account_timeout_ns, options->account_timeout_ns);
    set_unless_zero(&node->host_timeout_ns, options->host_timeout_ns);
    if (dn_board_of(node))
        dn_switchboard_set_timeout(dn_board_of(node), node->host_timeout_ns);
}

void danaus_node_configure(danaus_node *node, const danaus_node_options *given) {
    danaus_node_options options = read_options(given);
    dn_lock(node);
    configure(node, &options);
    dn_wake(node, dn_class_of(DN_CLASS_NODE));
    dn_unlock(node);
}

static void destroy(danaus_node *node) {
    dn_queue_drop(&node->loopback);
    dn_queue_drop(&node->put_off);
    dn_supervision_free(&node->supervisor);
    DN_EACH (entry, &node->ports)
        dn_port_destroy(DN_CONTAINER(entry, danaus_port, entry));
    dn_pool_trim(&node->pool, DANAUS_FOREVER);
    if (node->transport)
        node->transport->ops->free(node->transport);
    dn_map_free(&node->channels);
    dn_map_free(&node->calls);
    dn_buffer_free(&node->stopping_procs);
    dn_segment_unmap(&(dn_segment){node->bell, sizeof *node->bell});
    if (node->bell_fd >= 0)
        close(node->bell_fd);
    dn_loop_close(&node->loop);
    pthread_mutex_destroy(&node->lock);
    free(node->name);
    free(node);
}

/* Takes over the listener. */
static danaus_status start(danaus_node *node, int listener) {
    dn_segment bell = {0};
    danaus_status status = dn_loop_open(&node->loop);
    if (!status)
        status = dn_segment_create(&bell, "danaus-bell", sizeof(dn_bell), false, &node->bell_fd);
    node->bell = bell.data;
    dn_station station = {node->id,      &node->loop,     &node->pool, node->bell,
                          node->bell_fd, &dn_peer_events, node};
    if (!status)
        status = dn_shm_open(&station, listener, &node->transport);
    if (status) {
        close(listener);
        return status;
    }
    status = dn_thread_start(&node->thread, "danaus-node", run, node);
    if (status)
        node->transport->ops->close(node->transport);
    return status;
}

danaus_status danaus_node_open(const danaus_node_options *given, danaus_node **opened) {
    danaus_node_options options = read_options(given);
    if (given && !given->size)
        return dn_fail(DANAUS_EINVAL, "the options' size is not set");
    if (!options.id != !options.listener)
        return dn_fail(DANAUS_EINVAL, "a node's id and its listener go together");
    int listener = options.listener ? *options.listener : -1;
    if (options.gateway && !dn_is_gateway(options.gateway))
        return dn_fail(DANAUS_EINVAL, "node %016" PRIx64 " is not a gateway", options.gateway);
    options.id = options.id ? options.id : choose_id(options.gateway);
    danaus_status status = options.listener ? DANAUS_OK : dn_shm_listen(options.id, &listener);
    if (status)
        return status;
    danaus_node *node = dn_alloc(1, sizeof *node);
    pthread_mutex_init(&node->lock, NULL);
    node->id = options.id;
    node->gateway = choose_gateway(&options);
    node->last_number = dn_random_id();
    node->pid = getpid();
    node->name = dn_strdup(options.name ? options.name : "");
    node->on_proc_stop = options.on_proc_stop;
    node->context = options.context;
    node->bell_fd = -1;
    dn_list_init(&node->pending_calls);
    dn_list_init(&node->ports);
    dn_pool_init(&node->pool);
    node->supervisor =
        (dn_supervisor){.node = node->id,
                        .controller = options.controller ? options.controller : node->id,
                        .actions = &dn_actor_actions,
                        .context = node};
    configure(node, &defaults);
    configure(node, &options);
    dn_supervision_start(&node->supervisor);
    danaus_node_root(node)->claimed = true;
    danaus_node_root(node)->name = dn_strdup("root");
    status = start(node, listener);
    if (status)
        destroy(node);
    else
        *opened = node;
    return status;
}

static bool is_flushed(void *context) {
    danaus_node *node = context;
    if (node->closed)
        return true;
    dn_switchboard *board = dn_board_of(node);
    return (!board || dn_switchboard_is_flushed(board)) &&
           node->transport->ops->is_flushed(node->transport);
}

/* Nobody else gives an account of a controller's end. */
static void say_goodbye(danaus_node *node) {
    dn_frame account = {.type = DN_FRAME_NOTICE, .tag = DN_NOTICE_ACCOUNT, .port = node->id};
    danaus_cause closed = {DANAUS_CAUSE_UNREACHABLE, "its program has closed its node", {0}};
    const dn_peer *peer;
    for (size_t cursor = 0; (peer = dn_map_next(&node->peers, &cursor));)
        if (peer->link && !peer->far)
            dn_peer_post(node, peer->node, &account, &closed);
}

static void end_waits(danaus_node *node) {
    DN_EACH (entry, &node->ports) {
        danaus_port *port = DN_CONTAINER(entry, danaus_port, entry);
        DN_EACH (subscription, &port->subscriptions)
            dn_subscription_fire(DN_CONTAINER(subscription, dn_subscription, entry));
        dn_port_wake(port);
    }
    dn_wake(node, UINT32_MAX);
    dn_loop_wake(&node->loop);
}

void danaus_node_close(danaus_node *node, uint64_t timeout_ns) {
    if (node->pid != getpid())
        return;
    uint32_t classes = dn_class_of(DN_CLASS_NODE);
    dn_lock(node);
    bool first = !node->closing;
    node->closing = true;
    if (first) {
        /* Signals do not cut it short: what is dropped here is lost. */
        uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
        while (dn_wait(node, &(dn_waiter){is_flushed, node, &classes, 0}, timeout_ns) ==
               DANAUS_EINTR)
            timeout_ns = deadline_ns - DN_MIN(deadline_ns, dn_now_ns());
        if (node->supervisor.controller == node->id)
            say_goodbye(node);
        if (node->relay)
            dn_gateway_close(node);
        node->closed = true;
        node->transport->ops->close(node->transport);
        dn_peers_free(node);
        end_waits(node);
    }
    dn_unlock(node);
    if (first)
        pthread_join(node->thread, NULL);
}

void danaus_node_free(danaus_node *node) {
    if (!node || node->pid != getpid())
        return;
    danaus_node_close(node, 0);
    destroy(node);
}

uint64_t danaus_node_id(const danaus_node *node) {
    return node->id;
}

danaus_port *danaus_node_root(danaus_node *node) {
    return dn_port_of(node->supervisor.root);
}

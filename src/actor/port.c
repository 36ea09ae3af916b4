#include <sys/eventfd.h>
#include <unistd.h>

#include "actor/node.h"
#include "base/clock.h"

static void interrupt(void *context) {
    danaus_port *port = context;
    port->interrupted = true;
    dn_wake(port->node, dn_class_of(port->id));
}

danaus_port *dn_port_create(danaus_node *node, uint64_t id) {
    danaus_port *port = dn_alloc(1, sizeof *port);
    port->node = node;
    port->id = id;
    port->classes = dn_class_of(id);
    port->event_fd = -1;
    port->watch = (dn_watch){.fd = -1, .on_readable = interrupt, .context = port};
    dn_list_init(&port->subscriptions);
    dn_list_append(&node->ports, &port->entry);
    return port;
}

danaus_port *danaus_port_open(danaus_node *node) {
    dn_lock(node);
    uint64_t serial = ++node->serial;
    uint64_t class =
        DN_FIRST_CHANNEL_CLASS + serial % (DN_FIRST_CALL_CLASS - DN_FIRST_CHANNEL_CLASS);
    danaus_port *port = dn_port_create(node, serial << DN_CLASS_BITS | class);
    dn_map_put(&node->channels, port->id, port);
    dn_unlock(node);
    return port;
}

danaus_port *dn_port_find(danaus_node *node, uint64_t id) {
    if (!dn_is_actor(id))
        return dn_map_get(&node->channels, id);
    dn_actor *actor = dn_map_get(&node->supervisor.actors_by_port, id);
    return actor ? dn_port_of(actor) : NULL;
}

danaus_address danaus_port_address(const danaus_port *port) {
    return (danaus_address){port->node->id, port->id};
}

static void set_loop_classes(danaus_port *port, uint32_t classes) {
    danaus_node *node = port->node;
    if (classes == port->loop_classes)
        return;
    dn_tally_add(&node->loop_classes, classes & ~port->loop_classes, 1);
    dn_tally_add(&node->loop_classes, port->loop_classes & ~classes, -1);
    port->loop_classes = classes;
    atomic_store(&node->bell->loop_classes, node->loop_classes.classes);
    if (classes && dn_bell_is_marked(node->bell))
        dn_loop_alarm(&node->loop, 0);
}

void dn_port_update_loop_classes(danaus_port *port) {
    bool refusing = port->actor.state > DN_RUNNING && port->actor.state != DN_ENDED;
    set_loop_classes(port, port->event_fd >= 0 ? port->classes
                           : refusing          ? dn_class_of(port->id)
                                               : 0);
}

void dn_port_destroy(danaus_port *port) {
    dn_unsubscribe(&port->subscription);
    DN_EACH (entry, &port->subscriptions)
        dn_unsubscribe(DN_CONTAINER(entry, dn_subscription, entry));
    set_loop_classes(port, 0);
    dn_loop_remove(&port->node->loop, &port->watch);
    if (port->event_fd >= 0)
        close(port->event_fd);
    dn_queue_drop(&port->mail);
    dn_queue_drop(&port->signals);
    dn_queue_drop(&port->held);
    dn_map_free(&port->senders);
    dn_actor_release(&port->actor);
    dn_list_remove(&port->entry);
    free(port->early_stop);
    free(port->name);
    free(port);
}

void dn_port_free(danaus_port *port) {
    danaus_node *node = port->node;
    if (dn_is_actor(port->id)) {
        dn_supervision_finish(&node->supervisor, &port->actor, NULL, dn_now_ns());
    } else {
        dn_frame ended = {.type = DN_FRAME_NOTICE, .tag = DN_NOTICE_ENDED, .port = port->id};
        danaus_cause closed = {DANAUS_CAUSE_UNREACHABLE, "the port is closed", {0}};
        dn_map_remove(&node->channels, port->id);
        dn_port_tell_senders(port, &ended, &closed);
    }
    dn_port_destroy(port);
}

void danaus_port_free(danaus_port *port) {
    if (!port || port->id == DANAUS_ROOT_PORT)
        return;
    danaus_node *node = port->node;
    dn_lock(node);
    dn_port_free(port);
    dn_unlock(node);
}

void dn_port_add_sender(danaus_port *port, uint64_t sender) {
    if (sender == port->last_sender)
        return;
    dn_peer *peer = dn_map_get(&port->node->peers, sender);
    if (peer)
        dn_map_put(&port->senders, sender, peer);
    port->last_sender = sender;
}

void dn_port_tell_senders(danaus_port *port, const dn_frame *frame, const danaus_cause *cause) {
    const dn_peer *peer;
    for (size_t cursor = 0; (peer = dn_map_next(&port->senders, &cursor));)
        dn_peer_post(port->node, peer->node, frame, cause);
}

void dn_port_wake(danaus_port *port) {
    dn_wake(port->node, dn_class_of(port->id));
    if (port->event_fd >= 0)
        eventfd_write(port->event_fd, 1);
}

static void enqueue(danaus_port *port, dn_queue *queue, dn_message *message) {
    dn_queue_push(queue, message);
    /* Whoever reads the descriptor receives until none is left, so the first is enough. */
    if (queue->count == 1)
        dn_port_wake(port);
}

void dn_port_push(danaus_port *port, dn_message *message) {
    bool is_mail = message->public.kind <= DANAUS_STOP;
    enqueue(port, is_mail ? &port->mail : &port->signals, message);
    if (is_mail)
        dn_subscription_fire(&port->subscription);
}

void dn_return_credit(danaus_node *node, dn_message *message) {
    const dn_frame *frame = &message->frame;
    if (!frame->credit)
        return;
    dn_frame credit = {.type = DN_FRAME_CREDIT,
                       .port = frame->type == DN_FRAME_SPAWN ? DANAUS_ROOT_PORT : frame->port,
                       .credit = frame->credit};
    dn_peer_post(node, message->public.from.node, &credit, NULL);
}

/* ---- Receiving ---- */

typedef struct request {
    danaus_port *port;
    unsigned what;
} request;

static dn_queue *ready_queue(const request *wanted) {
    danaus_port *port = wanted->port;
    if ((wanted->what & DANAUS_SIGNALS) && port->signals.count)
        return &port->signals;
    return (wanted->what & DANAUS_MAIL) && port->mail.count ? &port->mail : NULL;
}

static bool can_return(void *context) {
    const request *wanted = context;
    return ready_queue(wanted) || wanted->port->interrupted ||
           wanted->port->actor.state == DN_ENDED;
}

static danaus_status take(const request *wanted, danaus_message **taken) {
    danaus_port *port = wanted->port;
    dn_queue *queue = ready_queue(wanted);
    if (queue && taken) {
        dn_message *message = dn_queue_pop(queue);
        if (queue == &port->mail) {
            port->mesh_size = message->frame.mesh_size;
            dn_return_credit(port->node, message);
        }
        *taken = &message->public;
    }
    if (queue)
        return DANAUS_OK;
    if (port->actor.state == DN_ENDED)
        return dn_fail(DANAUS_ECLOSED, "the actor has ended: %s", port->actor.cause->text);
    port->interrupted = false;
    return dn_fail(DANAUS_EINTR, "the wait was interrupted");
}

danaus_status danaus_receive(danaus_port *port, unsigned what, uint64_t timeout_ns,
                             danaus_message **message) {
    danaus_node *node = port->node;
    request wanted = {port, what};
    dn_lock(node);
    dn_waiter waiter = {can_return, &wanted, &port->classes, port->mesh_size};
    danaus_status status = dn_wait(node, &waiter, timeout_ns);
    if (!status)
        status = take(&wanted, message);
    dn_unlock(node);
    return status;
}

void danaus_port_interrupt(danaus_port *port) {
    danaus_node *node = port->node;
    dn_lock(node);
    interrupt(port);
    dn_unlock(node);
}

danaus_status danaus_port_watch(danaus_port *port, int fd) {
    danaus_node *node = port->node;
    dn_lock(node);
    dn_loop_remove(&node->loop, &port->watch);
    port->watch.fd = fd;
    danaus_status status = fd < 0 ? DANAUS_OK : dn_loop_add(&node->loop, &port->watch);
    dn_unlock(node);
    return status;
}

danaus_status danaus_port_fd(danaus_port *port, int *fd) {
    danaus_node *node = port->node;
    danaus_status status = DANAUS_OK;
    dn_lock(node);
    if (port->event_fd < 0) {
        port->event_fd =
            eventfd(port->mail.count || port->signals.count, EFD_CLOEXEC | EFD_NONBLOCK);
        if (port->event_fd < 0)
            status = dn_fail_errno("cannot make an eventfd");
        dn_port_update_loop_classes(port);
    }
    *fd = port->event_fd;
    dn_unlock(node);
    return status;
}

/* ---- Subscriptions ---- */

void dn_subscribe(dn_subscription *subscription, uint64_t key, danaus_port *target, uint64_t tag) {
    dn_unsubscribe(subscription);
    *subscription = (dn_subscription){.target = target, .tag = tag};
    dn_list_append(&target->subscriptions, &subscription->entry);
    if (target->classes & dn_class_of(key))
        return;
    target->classes |= dn_class_of(key);
    dn_port_update_loop_classes(target);
    dn_wake(target->node, dn_class_of(target->id)); /* to sleep again, on the new classes */
}

void dn_unsubscribe(dn_subscription *subscription) {
    danaus_port *target = subscription->target;
    if (!target)
        return;
    subscription->target = NULL;
    dn_list_remove(&subscription->entry);
    if (dn_list_is_empty(&target->subscriptions)) {
        target->classes = dn_class_of(target->id);
        dn_port_update_loop_classes(target);
    }
}

void dn_subscription_fire(dn_subscription *subscription) {
    danaus_port *target = subscription->target;
    if (!target)
        return;
    dn_message *ready =
        dn_message_of_frame(target->node->id, &(dn_frame){.tag = subscription->tag});
    ready->public.kind = DANAUS_READY;
    dn_unsubscribe(subscription);
    enqueue(target, &target->signals, ready);
}

void danaus_port_notify(danaus_port *port, danaus_port *target, uint64_t tag) {
    danaus_node *node = port->node;
    dn_lock(node);
    dn_subscribe(&port->subscription, port->id, target, tag);
    dn_poll(node);
    if (port->mail.count || node->closed)
        dn_subscription_fire(&port->subscription);
    dn_unlock(node);
}

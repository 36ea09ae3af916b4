/* Drives the supervision state machine, and carries out what it decides. */
#include "actor/node.h"
#include "base/clock.h"
#include "base/random.h"
#include "link/site.h"

static bool is_failing(const dn_actor *actor) {
    return actor->state != DN_ENDED && actor->cause && dn_cause_is_fault(actor->cause);
}

static void refuse(danaus_port *port, dn_message *message, const danaus_cause *cause) {
    danaus_node *node = port->node;
    danaus_address from = message->public.from, owner = port->actor.owner;
    if (message->public.kind == DANAUS_STOP) {
        dn_message_drop(message);
    } else if (message->public.kind == DANAUS_SPAWN) {
        dn_return_credit(node, message);
        message->frame.type = DN_FRAME_UNCLAIMED;
        dn_queue_push(&node->loopback, message);
    } else if (is_failing(&port->actor) && from.node == owner.node && from.port == owner.port) {
        dn_queue_push(&port->held, message);
    } else {
        dn_bounce(node, message, cause);
    }
}

static void refuse_all(danaus_port *port, dn_queue *queue) {
    for (dn_message *message; (message = dn_queue_pop(queue));)
        refuse(port, message, port->actor.cause);
}

void dn_actor_accept_mail(danaus_port *port, dn_message *message) {
    if (port->actor.state > DN_RUNNING)
        refuse(port, message, port->actor.cause);
    else if (port->stopper == message->public.from.node)
        refuse(port, message, port->early_stop);
    else
        dn_port_push(port, message);
}

void dn_actor_accept_spawn(danaus_node *node, dn_message *message) {
    danaus_message *public = &message->public;
    uint64_t now_ns = dn_now_ns();
    dn_actor *actor = dn_supervision_birth(&node->supervisor, message->frame.port, public->from,
                                           public->rank, now_ns);
    if (actor && message->unreadable)
        dn_supervision_finish(&node->supervisor, actor, &public->cause, now_ns);
    if (!actor || message->unreadable) {
        dn_return_credit(node, message);
        dn_message_drop(message);
        return;
    }
    danaus_port *port = dn_port_of(actor);
    port->claimed = true;
    port->name = dn_strdup(public->parts[--public->part_count].data);
    dn_port_add_sender(port, public->from.node);
    public->kind = DANAUS_SPAWN;
    public->actor = port;
    dn_port_push(danaus_node_root(node), message);
}

/* ---- The machine's actions ---- */

static dn_actor *create(void *context, uint64_t port) {
    return &dn_port_create(context, port)->actor;
}

static void send_notice(void *context, uint64_t node, const dn_notice *notice) {
    dn_frame frame = {.type = DN_FRAME_NOTICE, .tag = notice->kind, .port = notice->subject};
    dn_peer_post(context, node, &frame, &notice->cause);
}

static void ask_to_stop(danaus_port *port) {
    dn_message *stop = dn_message_of_cause(port->node->id, &(dn_frame){0}, port->actor.cause);
    stop->public.kind = DANAUS_STOP;
    dn_port_push(port, stop);
}

/* Callers hear at once, since they may be the children that it waits for. The owner hears when it
 * has cleaned up, of the failure and of its calls together. */
static void announce_failure(danaus_port *port) {
    const dn_actor *actor = &port->actor;
    const dn_peer *peer;
    for (size_t cursor = 0; (peer = dn_map_next(&port->senders, &cursor));) {
        dn_frame frame = {.type = DN_FRAME_FAILING,
                          .port = port->id,
                          .tag = peer->node == actor->owner.node ? actor->owner.port : 0};
        dn_peer_post(port->node, peer->node, &frame, actor->cause);
    }
}

static void announce_end(danaus_port *port) {
    dn_frame ended = {.type = DN_FRAME_NOTICE, .tag = DN_NOTICE_ENDED, .port = port->id};
    dn_map_remove(&port->senders, port->actor.owner.node); /* the machine has told it */
    dn_port_tell_senders(port, &ended, port->actor.cause);
    refuse_all(port, &port->held);
    refuse_all(port, &port->mail);
    dn_subscription_fire(&port->subscription);
    dn_port_wake(port);
}

static void note_what_was_abandoned(danaus_port *port) {
    danaus_cause *cause = port->actor.cause;
    char *text = dn_format("%s: it was in %s", cause->text, port->activity);
    port->actor.cause = dn_cause_copy(&(danaus_cause){cause->kind, text, cause->detail});
    free(text);
    free(cause);
}

static void entered(void *context, dn_actor *actor) {
    danaus_port *port = dn_port_of(actor);
    dn_port_update_loop_classes(port);
    if (actor->state == DN_STOPPING) {
        ask_to_stop(port);
    } else if (actor->state == DN_WINDING_DOWN) {
        if (actor->abandoned && port->activity[0])
            note_what_was_abandoned(port);
        if (is_failing(actor))
            announce_failure(port);
        refuse_all(port, &port->mail);
    } else {
        dn_calls_children_gone(context, port->id);
    }
    if (actor->state != DN_ENDED)
        return;
    announce_end(port);
    if (!port->claimed)
        dn_port_destroy(port);
}

static void report(void *context, dn_actor *owner, const dn_child *child,
                   const danaus_cause *cause) {
    (void)context;
    dn_frame frame = {.rank = child->rank, .tag = child->mesh, .from_port = child->address.port};
    dn_message *failure = dn_message_of_cause(child->address.node, &frame, cause);
    failure->public.kind = DANAUS_FAILURE;
    dn_port_push(dn_port_of(owner), failure);
}

static void gone(void *context, danaus_address who, const danaus_cause *cause) {
    dn_calls_gone(context, who, cause);
    if (who.port)
        dn_flow_close(context, who);
    else
        dn_peer_forget(context, who.node, cause);
}

static void proc_stopping(void *context, uint64_t proc) {
    danaus_node *node = context;
    if (!node->on_proc_stop)
        return;
    dn_put_u64(&node->stopping_procs, proc);
    dn_loop_alarm(&node->loop, 0);
}

const dn_supervision_actions dn_actor_actions = {create, send_notice, entered,
                                                 report, gone,        proc_stopping};

/* ---- Its events ---- */

uint64_t danaus_mesh_id(danaus_node *node) {
    dn_lock(node);
    uint64_t turn = node->mesh_count++ % (DN_FIRST_CHANNEL_CLASS - DN_FIRST_ACTOR_CLASS);
    dn_unlock(node);
    uint64_t random = (dn_random_id() << DN_CLASS_BITS) & ~DN_KEY_COUNTED;
    return DN_PORT_ACTOR | random | (DN_FIRST_ACTOR_CLASS + turn);
}

static danaus_status adopt(danaus_port *owner, uint64_t proc, uint64_t mesh, uint32_t rank) {
    danaus_node *node = owner->node;
    /* The account of such a proc comes from the gateway that claims it. */
    bool is_far = dn_is_claimed(proc) && node->gateway;
    dn_peer *peer;
    danaus_status status = is_far ? dn_peer_reach(node, proc, &peer) : DANAUS_OK;
    if (status)
        return status;
    dn_supervision_adopt(&node->supervisor, &owner->actor, proc, mesh, rank);
    if (is_far)
        dn_far_watch(node, node->gateway, proc);
    return DANAUS_OK;
}

danaus_status danaus_proc_adopt(danaus_port *owner, uint64_t proc, uint64_t mesh, uint32_t rank) {
    danaus_node *node = owner->node;
    dn_supervisor *supervisor = &node->supervisor;
    danaus_status status = DANAUS_OK;
    dn_lock(node);
    if (!dn_is_actor(owner->id) || !proc || proc == node->id ||
        dn_supervision_keeps(supervisor, proc))
        status = dn_fail(DANAUS_EINVAL, "only an actor can adopt a proc, and only a new one");
    else if (node->closed)
        status = dn_fail_closed();
    else if (!dn_actor_may_own(&owner->actor))
        status = dn_fail(DANAUS_ECLOSED, "an actor that is stopping cannot start procs");
    else
        status = adopt(owner, proc, mesh, rank);
    dn_unlock(node);
    return status;
}

void danaus_proc_ended(danaus_node *node, uint64_t proc, const danaus_cause *cause) {
    dn_lock(node);
    if (!node->closed)
        dn_queue_push(&node->put_off,
                      dn_message_of_cause(proc, &(dn_frame){.type = DN_FRAME_PROC_ENDED}, cause));
    dn_unlock(node);
}

danaus_status danaus_stop(danaus_node *node, const uint64_t *nodes, size_t count, uint64_t port,
                          const char *reason, danaus_call **call) {
    bool sound = dn_is_actor(port) && count <= UINT32_MAX;
    for (size_t i = 0; sound && i < count; i++)
        sound = nodes[i] != 0;
    if (!sound)
        return dn_fail(DANAUS_EINVAL, "only actors can be stopped");
    dn_lock(node);
    danaus_status status = node->closed ? dn_fail_closed() : DANAUS_OK;
    if (!status && call)
        *call = dn_call_create(node, DN_CALL_ENDS, nodes, count, port, 0);
    for (uint32_t i = 0; !status && i < count; i++)
        if (!dn_supervision_stop(&node->supervisor, (danaus_address){nodes[i], port}, reason) &&
            call)
            dn_call_acknowledge(*call, i);
    dn_unlock(node);
    return status;
}

danaus_call *danaus_actor_wind_down(danaus_port *actor, const danaus_cause *failure) {
    danaus_node *node = actor->node;
    dn_lock(node);
    if (dn_is_actor(actor->id))
        dn_supervision_wind_down(&node->supervisor, &actor->actor, failure, dn_now_ns());
    danaus_call *call = dn_call_create(node, DN_CALL_CHILDREN, &node->id, 1, actor->id, 0);
    if (actor->actor.state != DN_WINDING_DOWN)
        dn_call_acknowledge(call, 0);
    dn_unlock(node);
    return call;
}

void danaus_actor_finish(danaus_port *actor, const danaus_cause *failure) {
    danaus_node *node = actor->node;
    dn_lock(node);
    if (dn_is_actor(actor->id))
        dn_supervision_finish(&node->supervisor, &actor->actor, failure, dn_now_ns());
    dn_unlock(node);
}

danaus_message *danaus_fate(danaus_node *node, danaus_address actor) {
    dn_lock(node);
    const danaus_cause *cause = dn_supervision_fate(&node->supervisor, actor);
    dn_message *message =
        cause ? dn_message_of_cause(actor.node, &(dn_frame){.from_port = actor.port}, cause) : NULL;
    dn_unlock(node);
    if (!message)
        return NULL;
    message->public.kind = DANAUS_FAILURE;
    return &message->public;
}

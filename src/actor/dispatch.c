/* What the node does with each frame. */
#include "actor/gateway.h"
#include "base/clock.h"

void dn_bounce(danaus_node *node, dn_message *message, const danaus_cause *cause) {
    dn_frame frame = message->frame;
    frame.type = DN_FRAME_BOUNCE;
    dn_peer_post(node, message->public.from.node, &frame, cause);
    dn_message_drop(message);
}

static void on_mail(danaus_node *node, dn_message *message) {
    uint64_t id = message->frame.port;
    if (dn_is_call(id)) {
        dn_calls_reply(node, message);
        return;
    }
    if (message->unreadable) {
        dn_bounce(node, message, &message->public.cause);
        return;
    }
    danaus_port *port = dn_port_find(node, id);
    if (!port && dn_is_actor(id)) {
        dn_actor *unborn = dn_supervision_find(&node->supervisor, id, dn_now_ns());
        port = unborn ? dn_port_of(unborn) : NULL;
    }
    if (!port) {
        danaus_cause closed = {DANAUS_CAUSE_UNREACHABLE, "the port is closed", {0}};
        const danaus_cause *fate =
            dn_supervision_fate(&node->supervisor, (danaus_address){node->id, id});
        dn_bounce(node, message, fate ? fate : &closed);
        return;
    }
    dn_port_add_sender(port, message->public.from.node);
    if (dn_is_actor(id))
        dn_actor_accept_mail(port, message);
    else
        dn_port_push(port, message);
}

static void on_bounce(danaus_node *node, dn_message *message) {
    const dn_frame *frame = &message->frame;
    message->public.from.port = frame->port;
    dn_flow_close(node, message->public.from);
    if (frame->reply_to.node == node->id && dn_is_call(frame->reply_to.port)) {
        danaus_call *call = dn_map_get(&node->calls, frame->reply_to.port);
        if (call)
            dn_call_fail(call, frame->rank, &message->public.cause);
        dn_message_drop(message);
        return;
    }
    danaus_port *sender = frame->quiet ? NULL : dn_port_find(node, frame->from_port);
    if (!sender || sender->signals.count >= DN_MAX_UNDELIVERED) {
        dn_message_drop(message);
        return;
    }
    message->public.kind = DANAUS_UNDELIVERED;
    dn_port_push(sender, message);
}

static void hear_notice(danaus_node *node, const dn_message *message) {
    const dn_frame *frame = &message->frame;
    dn_notice notice = {(dn_notice_kind)frame->tag, frame->port, message->public.cause};
    dn_supervision_notice(&node->supervisor, message->public.from.node, &notice, dn_now_ns());
}

/* Others' mail still gets in while a stop is put off. The stopper's later mail must not (M1). */
static void note_stopper(danaus_node *node, const dn_message *message) {
    danaus_port *port = dn_port_find(node, message->frame.port);
    if (port && !port->early_stop) {
        port->stopper = message->public.from.node;
        port->early_stop = dn_cause_copy(&message->public.cause);
    }
}

static void on_notice(danaus_node *node, dn_message *message) {
    const dn_frame *frame = &message->frame;
    if (frame->tag == DN_NOTICE_STOP)
        note_stopper(node, message);
    if (frame->tag == DN_NOTICE_STOP || frame->tag == DN_NOTICE_ACCOUNT) {
        dn_queue_push(&node->put_off, message);
        return;
    }
    /* The end of a channel is no news for the supervision tree. */
    if (frame->tag == DN_NOTICE_ENDED && !dn_is_actor(frame->port))
        dn_actor_actions.gone(node, (danaus_address){message->public.from.node, frame->port},
                              &message->public.cause);
    else
        hear_notice(node, message);
    dn_message_drop(message);
}

static void on_label(danaus_node *node, dn_message *message) {
    dn_peer *peer = dn_map_get(&node->peers, message->public.from.node);
    DN_ASSERT(peer && !peer->label);
    peer->label = message;
}

void dn_dispatch(danaus_node *node, dn_message *message) {
    if (message->carrier) {
        dn_far_accept(node, message);
        return;
    }
    const dn_frame *frame = &message->frame;
    danaus_address subject = {message->public.from.node, frame->port};
    switch (frame->type) {
    case DN_FRAME_MAIL:
        on_mail(node, message);
        return;
    case DN_FRAME_SPAWN:
        dn_actor_accept_spawn(node, message);
        return;
    case DN_FRAME_BOUNCE:
        on_bounce(node, message);
        return;
    case DN_FRAME_NOTICE:
        on_notice(node, message);
        return;
    case DN_FRAME_RELAY:
    case DN_FRAME_RELAYED:
        on_label(node, message);
        return;
    case DN_FRAME_FAR_END:
        dn_far_put_off(node, message);
        return;
    case DN_FRAME_ERRAND:
        if (node->gateway == node->id)
            dn_gateway_run_errand(node, message);
        break;
    case DN_FRAME_CREDIT:
        dn_flow_credit(node, subject, frame->credit);
        break;
    case DN_FRAME_INSPECT:
        dn_inspect(node, message);
        break;
    case DN_FRAME_FAILING:
        dn_calls_failing(node, subject, frame->tag, &message->public.cause);
        break;
    default:
        DN_ASSERT(frame->type == DN_FRAME_UNCLAIMED);
        dn_port_free(message->public.actor);
    }
    dn_message_drop(message);
}

static void on_proc_ended(danaus_node *node, uint64_t proc, const danaus_cause *cause) {
    bool was_claimed = node->relay && dn_resident_ended(node->relay, proc, cause);
    if (was_claimed && !dn_supervision_keeps(&node->supervisor, proc))
        dn_supervision_notice(&node->supervisor, node->id,
                              &(dn_notice){DN_NOTICE_ACCOUNT, proc, *cause}, dn_now_ns());
    else
        dn_supervision_proc_ended(&node->supervisor, proc, cause, dn_now_ns());
}

void dn_dispatch_put_off(danaus_node *node, dn_message *message) {
    if (message->carrier || message->frame.type == DN_FRAME_FAR_END) {
        dn_far_dispatch_put_off(node, message);
        return;
    }
    uint64_t from = message->public.from.node;
    if (message->frame.type == DN_FRAME_LINK_LOST)
        dn_peer_link_lost(node, from);
    else if (message->frame.type == DN_FRAME_PROC_ENDED)
        on_proc_ended(node, from, &message->public.cause);
    else if (message->frame.tag != DN_NOTICE_ACCOUNT ||
             !dn_far_hold_account(node, message->frame.port, &message->public.cause))
        hear_notice(node, message);
    dn_message_drop(message);
}

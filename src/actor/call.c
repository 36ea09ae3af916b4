#include <string.h>

#include "actor/node.h"

struct danaus_call {
    danaus_node *node;
    uint64_t id;
    dn_call_kind kind;
    uint64_t port;
    uint64_t from_port;
    size_t count;
    size_t received;
    bool streaming; /* someone wants to hear of each reply */
    dn_queue replies;
    dn_message *failure;
    dn_subscription subscription;
    size_t subscribed_replies;
    dn_list entry;
    uint64_t members[]; /* by rank; 0 once it has replied */
};

/* Threads get different classes, so that one's reply does not wake another. */
static uint64_t class_of_thread(void) {
    static _Atomic unsigned threads;
    static _Thread_local unsigned class;
    if (!class)
        class = DN_FIRST_CALL_CLASS + threads++ % (DN_CLASSES - DN_FIRST_CALL_CLASS);
    return class;
}

danaus_call *dn_call_create(danaus_node *node, dn_call_kind kind, const uint64_t *nodes,
                            size_t count, uint64_t port, uint64_t from_port) {
    danaus_call *call = dn_alloc(1, sizeof *call + count * sizeof *nodes);
    call->node = node;
    call->id = DN_PORT_CALL | ++node->serial << DN_CLASS_BITS | class_of_thread();
    call->kind = kind;
    call->port = port;
    call->from_port = from_port;
    call->count = count;
    dn_list_init(&call->entry);
    if (!count)
        return call;
    memcpy(call->members, nodes, count * sizeof *nodes);
    if (kind == DN_CALL_REPLIES && count > 1) {
        call->id |= DN_KEY_COUNTED;
        dn_bell_start_countdown(node->bell, call->id, count);
    }
    dn_map_put(&node->calls, call->id, call);
    dn_list_append(&node->pending_calls, &call->entry);
    return call;
}

danaus_address dn_call_address(const danaus_call *call) {
    return (danaus_address){call->node->id, call->id};
}

static bool has_ended(const danaus_call *call, size_t replies) {
    return call->failure || call->received >= DN_MIN(replies, call->count);
}

static void retire(danaus_call *call) {
    if (dn_list_is_empty(&call->entry))
        return;
    dn_list_remove(&call->entry);
    dn_map_remove(&call->node->calls, call->id);
    dn_bell_cancel_countdown(call->node->bell, call->id);
}

static void progress(danaus_call *call) {
    bool over = has_ended(call, SIZE_MAX);
    if (over)
        retire(call);
    if (over || call->streaming)
        dn_wake(call->node, dn_class_of(call->id));
    if (has_ended(call, call->subscribed_replies))
        dn_subscription_fire(&call->subscription);
}

static bool awaits(const danaus_call *call, uint32_t rank) {
    return !call->failure && rank < call->count && call->members[rank];
}

static void accept(danaus_call *call, dn_message *reply) {
    call->members[reply->public.rank] = 0;
    call->received++;
    dn_queue_push(&call->replies, reply);
    progress(call);
}

void dn_call_acknowledge(danaus_call *call, uint32_t rank) {
    if (awaits(call, rank))
        accept(call, dn_message_of_frame(call->members[rank],
                                         &(dn_frame){.rank = rank, .from_port = call->port}));
}

void dn_call_fail(danaus_call *call, uint32_t rank, const danaus_cause *cause) {
    if (!awaits(call, rank))
        return;
    dn_frame frame = {.rank = rank, .from_port = call->port};
    call->failure = dn_message_of_cause(call->members[rank], &frame, cause);
    call->failure->public.kind = DANAUS_FAILURE;
    progress(call);
}

/* From now on every reply rings. Those that came silently are still in their rings. */
static void stop_counting(danaus_call *call) {
    if (!(call->id & DN_KEY_COUNTED))
        return;
    dn_bell_cancel_countdown(call->node->bell, call->id);
    if (dn_bell_is_marked(call->node->bell))
        dn_loop_alarm(&call->node->loop, 0);
}

void dn_calls_reply(danaus_node *node, dn_message *reply) {
    danaus_call *call = dn_map_get(&node->calls, reply->frame.port);
    if (call && reply->unreadable)
        dn_call_fail(call, reply->public.rank, &reply->public.cause);
    if (!call || call->kind != DN_CALL_REPLIES || !awaits(call, reply->public.rank)) {
        dn_message_drop(reply);
        return;
    }
    if (reply->public.from.node == node->id)
        stop_counting(call);
    accept(call, reply);
}

static void end_members(danaus_call *call, uint64_t node, const danaus_cause *cause) {
    for (uint32_t rank = 0; rank < call->count; rank++) {
        if (call->members[rank] != node)
            continue;
        if (call->kind == DN_CALL_REPLIES)
            dn_call_fail(call, rank, cause);
        else if (call->kind == DN_CALL_WATCH)
            dn_call_fail(call, rank,
                         &(danaus_cause){DANAUS_CAUSE_DIED, cause->text, cause->detail});
        else
            dn_call_acknowledge(call, rank);
    }
}

void dn_calls_gone(danaus_node *node, danaus_address who, const danaus_cause *cause) {
    bool process_remains =
        who.port == DANAUS_ROOT_PORT && dn_supervision_keeps(&node->supervisor, who.node);
    DN_EACH (entry, &node->pending_calls) {
        danaus_call *call = DN_CONTAINER(entry, danaus_call, entry);
        if ((!who.port || call->port == who.port) &&
            !(process_remains && call->kind == DN_CALL_ENDS))
            end_members(call, who.node, cause);
    }
}

void dn_calls_failing(danaus_node *node, danaus_address who, uint64_t owner,
                      const danaus_cause *cause) {
    DN_EACH (entry, &node->pending_calls) {
        danaus_call *call = DN_CONTAINER(entry, danaus_call, entry);
        if (call->kind == DN_CALL_REPLIES && call->port == who.port &&
            (!owner || call->from_port != owner))
            end_members(call, who.node, cause);
    }
}

void dn_calls_cut_off(danaus_node *node, uint64_t id, const danaus_cause *cause) {
    static const danaus_cause ended = {DANAUS_CAUSE_DIED, "its process has ended", {0}};
    DN_EACH (entry, &node->pending_calls) {
        danaus_call *call = DN_CONTAINER(entry, danaus_call, entry);
        if (call->kind == DN_CALL_WATCH && call->members[0] == id)
            dn_call_fail(call, 0, cause ? cause : &ended);
    }
}

void dn_calls_children_gone(danaus_node *node, uint64_t port) {
    DN_EACH (entry, &node->pending_calls) {
        danaus_call *call = DN_CONTAINER(entry, danaus_call, entry);
        if (call->kind == DN_CALL_CHILDREN && call->port == port)
            dn_call_acknowledge(call, 0);
    }
}

static void expect(danaus_call *call, size_t replies) {
    if (replies >= call->count || call->streaming)
        return;
    call->streaming = true;
    stop_counting(call);
}

typedef struct request {
    const danaus_call *call;
    size_t replies;
} request;

static bool is_met(void *context) {
    const request *wanted = context;
    return has_ended(wanted->call, wanted->replies);
}

danaus_status danaus_call_wait(danaus_call *call, size_t replies, uint64_t timeout_ns) {
    danaus_node *node = call->node;
    uint32_t classes = dn_class_of(call->id);
    dn_lock(node);
    expect(call, replies);
    dn_waiter waiter = {is_met, &(request){call, replies}, &classes, call->count};
    danaus_status status = dn_wait(node, &waiter, timeout_ns);
    if (!status && call->received < DN_MIN(replies, call->count))
        status = dn_fail(DANAUS_EPEER, "rank %u gave no reply: %s", call->failure->public.rank,
                         call->failure->public.cause.text);
    dn_unlock(node);
    return status;
}

void danaus_call_notify(danaus_call *call, size_t replies, danaus_port *target, uint64_t tag) {
    danaus_node *node = call->node;
    dn_lock(node);
    expect(call, replies);
    call->subscribed_replies = replies;
    dn_subscribe(&call->subscription, call->id, target, tag);
    dn_poll(node);
    if (has_ended(call, replies) || node->closed)
        dn_subscription_fire(&call->subscription);
    dn_unlock(node);
}

danaus_message *danaus_call_take(danaus_call *call) {
    dn_lock(call->node);
    dn_message *reply = dn_queue_pop(&call->replies);
    dn_unlock(call->node);
    return reply ? &reply->public : NULL;
}

const danaus_message *danaus_call_failure(danaus_call *call) {
    dn_lock(call->node);
    dn_message *failure = call->failure;
    dn_unlock(call->node);
    return failure ? &failure->public : NULL;
}

void danaus_call_free(danaus_call *call) {
    if (!call)
        return;
    dn_lock(call->node);
    retire(call);
    dn_unsubscribe(&call->subscription);
    dn_queue_drop(&call->replies);
    dn_unlock(call->node);
    free(call->failure);
    free(call);
}

#include "actor/message.h"

#include <string.h>

#include "actor/node.h"
#include "link/body.h"

static uint8_t *body_of(dn_message *message) {
    return (uint8_t *)message + ((offsetof(dn_message, parts) + 15) & ~(size_t)15) +
           message->public.part_count * sizeof(danaus_bytes);
}

static dn_message *allocate(uint64_t from, const dn_frame *frame, size_t count, size_t body_size) {
    size_t size = sizeof(dn_message) + 15 + count * sizeof(danaus_bytes) + body_size;
    dn_message *message = body_size < SIZE_MAX / 2 ? malloc(size) : NULL;
    if (!message) {
        dn_set_error("no memory for a message of %zu bytes", body_size);
        return NULL;
    }
    *message = (dn_message){.public = {.rank = frame->rank,
                                       .tag = frame->tag,
                                       .from = {from, frame->from_port},
                                       .reply_to = frame->reply_to,
                                       .cause.text = "",
                                       .part_count = count,
                                       .parts = message->parts},
                            .frame = *frame};
    return message;
}

dn_message *dn_message_of_parts(uint64_t from, const dn_frame *frame, const danaus_bytes *parts,
                                size_t count) {
    size_t size = dn_body_size(parts, count);
    dn_message *message = allocate(from, frame, count, size);
    if (message) {
        dn_body_write(body_of(message), parts, count);
        dn_body_read(body_of(message), size, message->parts, count);
    }
    return message;
}

dn_message *dn_message_of_frame(uint64_t from, const dn_frame *frame) {
    dn_message *message = allocate(from, frame, 0, 0);
    DN_ASSERT(message);
    return message;
}

void dn_cause_parts(const danaus_cause *cause, danaus_bytes parts[2]) {
    const char *text = cause->text ? cause->text : "";
    parts[0] = (danaus_bytes){(void *)text, strlen(text) + 1};
    parts[1] = cause->detail;
}

static bool is_text(danaus_bytes part) {
    return part.size && ((const char *)part.data)[part.size - 1] == '\0';
}

static void read_cause(dn_message *message, danaus_cause_kind kind) {
    message->public.cause = (danaus_cause){kind, message->parts[0].data, message->parts[1]};
    message->public.part_count = 0;
}

dn_message *dn_message_of_cause(uint64_t from, const dn_frame *frame, const danaus_cause *cause) {
    danaus_bytes parts[2];
    dn_cause_parts(cause, parts);
    dn_message *message = dn_message_of_parts(from, frame, parts, 2);
    DN_ASSERT(message);
    read_cause(message, cause->kind);
    return message;
}

static bool has_cause(const dn_frame *frame) {
    return frame->type >= DN_FRAME_BOUNCE;
}

static bool is_sound(const dn_frame *frame) {
    if (frame->type == DN_FRAME_SPAWN)
        return (frame->port & DN_PORT_ACTOR) != 0;
    if (frame->type == DN_FRAME_RELAYED && !frame->tag)
        return false;
    if (frame->type == DN_FRAME_NOTICE &&
        (frame->tag > DN_NOTICE_ACCOUNT || !frame->port ||
         (frame->tag == DN_NOTICE_STOP && !dn_is_actor(frame->port))))
        return false;
    return frame->type <= DN_FRAME_NOTICE && frame->cause_kind <= DANAUS_CAUSE_UNREACHABLE;
}

static bool interpret(dn_message *message) {
    size_t count = message->public.part_count;
    if (message->frame.type == DN_FRAME_SPAWN)
        return count && is_text(message->parts[count - 1]);
    if (message->frame.type == DN_FRAME_RELAY)
        return count == 1 && message->parts[0].size &&
               message->parts[0].size % sizeof(dn_stop) == 0;
    if (message->frame.type == DN_FRAME_ERRAND)
        return count == 1;
    if (!has_cause(&message->frame))
        return true;
    if (count != 2 || !is_text(message->parts[0]))
        return false;
    read_cause(message, message->frame.cause_kind);
    return true;
}

static dn_message *stand_in(uint64_t from, const dn_frame *frame) {
    danaus_cause why = {.kind = has_cause(frame) ? frame->cause_kind : DANAUS_CAUSE_UNREACHABLE,
                        .text = danaus_last_error()};
    dn_message *message = dn_message_of_cause(from, frame, &why);
    message->unreadable = true;
    return message;
}

static dn_message *read_arrival(uint64_t from, const dn_arrival *arrival) {
    dn_frame frame;
    memcpy(&frame, arrival->head, sizeof frame);
    size_t size = arrival->body_size;
    size_t count = arrival->body ? dn_body_count(arrival->body, size) : 0;
    if (!is_sound(&frame) || count == SIZE_MAX)
        return NULL;
    dn_message *message =
        arrival->body ? allocate(from, &frame, count, arrival->view ? 0 : size) : NULL;
    if (!message)
        return dn_is_for_gateways(&frame) && !has_cause(&frame) ? NULL : stand_in(from, &frame);
    uint8_t *body =
        arrival->view ? arrival->view->memory.data : memcpy(body_of(message), arrival->body, size);
    if (dn_body_read(body, size, message->parts, count) && interpret(message))
        return message;
    free(message);
    return NULL;
}

dn_message *dn_message_arrived(danaus_node *node, uint64_t from, const dn_arrival *arrival) {
    dn_message *message = read_arrival(from, arrival);
    if (message) {
        message->node = node;
        message->view = arrival->view;
    } else if (arrival->view) {
        dn_peers_release(node, arrival->view);
    }
    return message;
}

void dn_message_drop(dn_message *message) {
    if (message->view)
        dn_peers_release(message->node, message->view);
    free(message);
}

void dn_queue_drop(dn_queue *queue) {
    for (dn_message *message; (message = dn_queue_pop(queue));)
        dn_message_drop(message);
}

void danaus_message_free(danaus_message *public) {
    dn_message *message = (dn_message *)public;
    if (!message || !message->view) {
        free(message);
        return;
    }
    danaus_node *node = message->node;
    dn_lock(node);
    dn_message_drop(message);
    dn_unlock(node);
}

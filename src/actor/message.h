/* Frames, which are what nodes say to each other, and messages, which hold them in memory. */
#ifndef DN_ACTOR_MESSAGE_H
#define DN_ACTOR_MESSAGE_H

#include "danaus/actor.h"
#include "link/transport.h"

/* A port's number says what it is, and whom to wake (its class, in bell.h). */
#define DN_PORT_ACTOR (UINT64_C(1) << 63)
#define DN_PORT_CALL (UINT64_C(1) << 62)

enum {
    DN_CLASS_NODE = 0, /* waits for room, and for the last messages to leave */
    DN_FIRST_ACTOR_CLASS = 2,
    DN_FIRST_CHANNEL_CLASS = 18,
    DN_FIRST_CALL_CLASS = 24,
};

static inline bool dn_is_actor(uint64_t port) {
    return (port & DN_PORT_ACTOR) || port == DANAUS_ROOT_PORT;
}

static inline bool dn_is_call(uint64_t port) {
    return (port & (DN_PORT_ACTOR | DN_PORT_CALL)) == DN_PORT_CALL;
}

typedef enum dn_frame_type {
    DN_FRAME_MAIL,
    DN_FRAME_SPAWN,   /* its last part is the name */
    DN_FRAME_CREDIT,  /* the port has taken that much of the receiver's mail */
    DN_FRAME_INSPECT, /* wants a reply */
    /* These pass between a gateway and the nodes of its host. */
    DN_FRAME_RELAY,   /* the next packet is for the dn_stops in this one, and `tag` is its key */
    DN_FRAME_RELAYED, /* the next is from the node `tag`; with `quiet`, its body was lost */
    DN_FRAME_ERRAND,
    /* These have a cause for a body. */
    DN_FRAME_BOUNCE,  /* the frame of mail that was refused, but for its type */
    DN_FRAME_FAILING, /* the port will answer no call; those of its owner, `tag`, wait for its end
                       */
    DN_FRAME_FAR_END, /* from a gateway: `tag` is the kind, and `port` the subject */
    DN_FRAME_NOTICE,  /* of supervision: `tag` is the kind, and `port` the subject */
    /* These never leave the node. */
    DN_FRAME_LINK_LOST,
    DN_FRAME_PROC_ENDED,
    DN_FRAME_UNCLAIMED, /* a spawn that the root never took */
} dn_frame_type;

typedef enum dn_far_end {
    DN_FAR_LINK,    /* a node is gone */
    DN_FAR_ACCOUNT, /* and its gateway knows why */
    DN_FAR_SITE,    /* all of a site's nodes are gone, or out of reach */
    DN_FAR_CARRIER, /* so are all that were reached through that gateway */
} dn_far_end;

typedef struct dn_frame {
    uint8_t type;
    uint8_t quiet : 1;
    uint8_t cause_kind : 7;
    uint16_t mesh_size; /* how many were sent this, up to UINT16_MAX */
    uint32_t rank;
    uint64_t port;
    uint64_t tag;
    uint64_t from_port;
    danaus_address reply_to;
    uint64_t credit; /* to send back once this has left the mailbox */
} dn_frame;

_Static_assert(sizeof(dn_frame) == DN_HEAD_BYTES, "a frame is a packet's head");

static inline bool dn_is_for_gateways(const dn_frame *frame) {
    return (frame->type >= DN_FRAME_RELAY && frame->type <= DN_FRAME_ERRAND) ||
           frame->type == DN_FRAME_FAR_END;
}

typedef struct dn_message {
    danaus_message public;
    struct dn_message *next;
    dn_frame frame;
    bool unreadable;  /* its body was lost, and its cause says why */
    uint64_t carrier; /* the gateway that brought it, until it is dispatched */
    danaus_node *node;
    dn_view *view;
    danaus_bytes parts[];
} dn_message;

/* Starts zeroed. */
typedef struct dn_queue {
    dn_message *first;
    dn_message *last;
    size_t count;
} dn_queue;

static inline void dn_queue_push(dn_queue *queue, dn_message *message) {
    message->next = NULL;
    *(queue->count++ ? &queue->last->next : &queue->first) = message;
    queue->last = message;
}

static inline dn_message *dn_queue_pop(dn_queue *queue) {
    dn_message *message = queue->first;
    if (message) {
        queue->first = message->next;
        queue->count--;
    }
    return message;
}

/* Takes over the view, if there is one. NULL if the packet is malformed. */
dn_message *dn_message_arrived(danaus_node *node, uint64_t from, const dn_arrival *arrival);
/* A copy of the parts. NULL, with a message, if there is no memory. */
dn_message *dn_message_of_parts(uint64_t from, const dn_frame *frame, const danaus_bytes *parts,
                                size_t count) __attribute__((warn_unused_result));
dn_message *dn_message_of_frame(uint64_t from, const dn_frame *frame)
    __attribute__((returns_nonnull));
dn_message *dn_message_of_cause(uint64_t from, const dn_frame *frame, const danaus_cause *cause)
    __attribute__((returns_nonnull));
/* The two parts that stand for a cause. */
void dn_cause_parts(const danaus_cause *cause, danaus_bytes parts[2]);

/* With the node's lock held. */
void dn_message_drop(dn_message *message);
void dn_queue_drop(dn_queue *queue);

#endif /* DN_ACTOR_MESSAGE_H */

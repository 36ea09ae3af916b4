/* Packets on their way between hosts. Both kinds are counted, and guarded by the node's lock. */
#ifndef DN_LINK_CARGO_H
#define DN_LINK_CARGO_H

#include "link/transport.h"

/* Small parcels overtake large ones, unless they have the same sender and receiver (M1, M3). */
typedef enum dn_lane_kind { DN_EXPRESS, DN_FREIGHT, DN_LANES } dn_lane_kind;

enum { DN_MAX_EXPRESS_BODY = 32 * 1024 };

typedef enum dn_cargo_role {
    DN_CARGO_PLAIN,
    DN_CARGO_CALL,
    DN_CARGO_REPLY,
    DN_CARGO_FAREWELL, /* tells of its sender's end, so it follows all that came from there */
} dn_cargo_role;

typedef struct dn_cargo_label {
    uint8_t head[DN_HEAD_BYTES];
    uint64_t sender;
    uint64_t key; /* see bell.h */
    uint32_t role;
    uint32_t unreadable; /* its first gateway could not take the body */
    uint64_t call;       /* the same in a call and in its replies */
    uint64_t size;
} dn_cargo_label;

/* One packet, however many nodes get it. */
typedef struct dn_cargo {
    size_t references;
    dn_cargo_label label;
    uint8_t *body; /* NULL if there was no memory for it */
    uint8_t *heap; /* its own, if the body is there */
    dn_bulk *bulk; /* held, if the body is there */
    bool shared;   /* others read the body, so no receiver may work in it */
    dn_view *view;
    void (*release_view)(void *context, dn_view *view);
    void *context;
    uint8_t room[];
} dn_cargo;

enum {
    DN_STOP_URGENT = 1,
    DN_STOP_SILENT = 2, /* nothing is delivered: the sender only wants to hear of the node's end */
};

/* A receiver, and what differs in its copy. */
typedef struct dn_stop {
    uint64_t node;
    uint64_t credit;
    uint32_t rank;
    uint32_t flags;
} dn_stop;

typedef struct dn_waybill {
    uint64_t from; /* gateways */
    uint64_t to;
    uint64_t epoch;  /* of the session, at `to` */
    uint64_t number; /* in its lane, from 1 */
    uint64_t after;  /* the last express parcel before it */
    uint64_t delivered[DN_LANES];
    uint32_t lane;
    uint32_t stop_count;
} dn_waybill;

/* A cargo's passage to one gateway. */
typedef struct dn_parcel {
    size_t references;
    dn_cargo *cargo;
    dn_list entry; /* these three are the sender's */
    dn_list detour;
    uint64_t detoured_ns;
    dn_waybill bill;
    dn_stop stops[];
} dn_parcel;

/* Parcels that travel together: on the way out with one cargo, or on the way back as replies. */
typedef struct dn_shipment {
    dn_parcel **parcels;
    size_t count;
    size_t capacity;
    uint64_t call;     /* not 0 on the way back */
    uint64_t answered; /* how many replies it accounts for, with those that went another way */
} dn_shipment;

/* With room for the body, unless that is past DN_MAX_INLINE_BODY. */
dn_cargo *dn_cargo_create(const dn_cargo_label *label) __attribute__((returns_nonnull));
/* Ignores NULL. */
void dn_cargo_drop(dn_cargo *cargo);

/* The stops need not be aligned. */
dn_parcel *dn_parcel_create(dn_cargo *cargo, const dn_waybill *bill, const void *stops)
    __attribute__((returns_nonnull));
void dn_parcel_drop(dn_parcel *parcel);

void dn_shipment_add(dn_shipment *shipment, dn_parcel *parcel);
/* Of one that was zeroed and added to. Leaves it zeroed. */
void dn_shipment_drop(dn_shipment *shipment);

#endif /* DN_LINK_CARGO_H */

/* One gateway's parcels to and from the others: a state machine with no I/O, clock or lock.
 *
 * Two gateways share a session, in which each parcel has a number. The sender keeps it until the
 * receiver says that it was delivered, and the receiver delivers each once and in order, by
 * whatever way and however often it came (M1). So a connection may break, and a parcel may take a
 * detour through other gateways, which promise nothing: if it is late, it goes again directly.
 *
 * A cast to many gateways takes such detours down a tree, and its replies merge on the way up.
 *
 * Its actions may open sessions and send, but not close sessions. */
#ifndef DN_LINK_EXCHANGE_H
#define DN_LINK_EXCHANGE_H

#include "link/record.h"

/* The driver must send each session's pulse at least this often. */
#define DN_PULSE_NS DN_SECOND
/* How long a small parcel may be on a detour, and a gateway silent before detours avoid it. */
#define DN_DETOUR_NS (3 * DN_PULSE_NS)

enum { DN_FAN_OUT = 8, DN_PAIR_SLOTS = 128 };

typedef struct dn_lane {
    uint64_t sent;
    uint64_t confirmed;
    uint64_t confirmed_ns;
    dn_list outbox;
    size_t outbox_bytes;
    uint64_t delivered;
    uint64_t awaited; /* by the peer */
    dn_map early;     /* parcels by number */
} dn_lane;

typedef struct dn_session {
    uint64_t peer;
    uint64_t epoch;
    uint64_t peer_epoch; /* 0 until they have met */
    uint64_t heard_ns;   /* the driver keeps this */
    bool connected;
    bool hurried; /* the peer was asked to confirm all that has been sent */
    dn_lane lanes[DN_LANES];
    size_t unconfirmed_bytes;             /* delivered since the peer was last told */
    uint64_t last_freight[DN_PAIR_SLOTS]; /* by a hash of the sender and the receiver */
    uint64_t last_farewell;               /* in that lane */
    dn_list cast;                         /* our parcels on a detour down a tree, */
    dn_list gathered;                     /* and up one */
    uint64_t direct_ns;                   /* for how long they were last given up */
    uint64_t direct_until_ns;
    dn_list errands; /* others' shipments, until there is a connection */
    size_t errand_count;
    dn_list entry;
} dn_session;

typedef struct dn_exchange_actions {
    /* Finds or opens a session, and sees to its connection. NULL if that gateway has ended. */
    dn_session *(*reach)(void *context, uint64_t peer);
    /* A shipment or a pulse, on a session that is connected. It may be lost with the connection. */
    void (*transmit)(void *context, dn_session *session, const dn_record *record);
    void (*deliver)(void *context, const dn_parcel *parcel);
} dn_exchange_actions;

typedef struct dn_exchange {
    uint64_t gateway;
    const dn_exchange_actions *actions;
    void *context;

    uint64_t deadline_ns; /* when dn_exchange_tick is due */
    uint64_t last_epoch;
    dn_map sessions_by_peer;
    dn_list sessions;
    dn_map gathers_by_call;
    dn_list gathers;   /* oldest first */
    dn_list lingering; /* those that have something to pass on */
} dn_exchange;

/* Where a cargo goes at one gateway. */
typedef struct dn_leg {
    dn_session *session;
    const dn_stop *stops;
    uint32_t stop_count;
} dn_leg;

/* Set the fields of the first group, and zero the rest, before this. */
void dn_exchange_start(dn_exchange *self);
/* After its sessions have been closed. */
void dn_exchange_free(dn_exchange *self);

/* The memory is the driver's, and zeroed. */
void dn_exchange_open(dn_exchange *self, dn_session *session, uint64_t peer, uint64_t now_ns);
void dn_exchange_close(dn_exchange *self, dn_session *session);
/* Also when another connection replaces the one in use. */
void dn_exchange_connected(dn_exchange *self, dn_session *session);
void dn_exchange_disconnected(dn_exchange *self, dn_session *session);

/* No two legs may have the same session. */
void dn_exchange_send(dn_exchange *self, dn_cargo *cargo, const dn_leg *legs, size_t count,
                      uint64_t now_ns);
/* Takes a shipment or a pulse. */
void dn_exchange_receive(dn_exchange *self, dn_session *session, const dn_record *record,
                         uint64_t now_ns);
/* Confirms what has arrived, and gives up on detours that are late. */
void dn_exchange_pulse(dn_exchange *self, dn_session *session, uint64_t now_ns);
void dn_exchange_tick(dn_exchange *self, uint64_t now_ns);
/* Whether all that was sent has been confirmed. If not, it asks for that. */
bool dn_exchange_hurry(dn_exchange *self);

/* ---- Between exchange.c and exchange_tree.c ---- */

/* Brings the waybill up to date. */
void dn_session_stamp(dn_session *session, dn_parcel *parcel);
void dn_session_ship(dn_exchange *self, dn_session *session, const dn_shipment *shipment);
void dn_session_send_directly(dn_exchange *self, dn_session *session, dn_parcel *parcel);
void dn_session_accept(dn_exchange *self, dn_parcel *parcel, uint64_t now_ns);

/* Sends our parcels of one cargo, one to each session. */
void dn_tree_cast(dn_exchange *self, const dn_shipment *all, uint64_t now_ns);
/* Whether the reply will go with others. */
bool dn_tree_gather(dn_exchange *self, dn_session *session, dn_parcel *reply, uint64_t now_ns);
void dn_tree_receive(dn_exchange *self, dn_session *from, const dn_shipment *shipment,
                     uint64_t now_ns);
void dn_tree_run_errands(dn_exchange *self, dn_session *session);
/* Those that have waited since before that time. */
void dn_tree_drop_errands(dn_session *session, uint64_t before_ns);

#endif /* DN_LINK_EXCHANGE_H */

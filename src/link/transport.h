/* Transports: ordered, reliable links between nodes.
 *
 * The node's lock is held in every call, in both directions. Only `poll`, `settle` and the loop's
 * watches raise events. A handler may connect and send, but not close a link. */
#ifndef DN_LINK_TRANSPORT_H
#define DN_LINK_TRANSPORT_H

#include "danaus/actor.h"
#include "link/bell.h"
#include "link/bulk.h"
#include "link/loop.h"

enum { DN_HEAD_BYTES = 56, DN_MAX_INLINE_BODY = 256 * 1024 };

typedef struct dn_packet {
    const void *head; /* DN_HEAD_BYTES */
    const danaus_bytes *parts;
    size_t part_count;
    const uint8_t *body; /* in place of the parts, if it has been laid out already */
    size_t body_size;
    dn_bulk *bulk;  /* already holds the body, if that is past DN_MAX_INLINE_BODY */
    bool exclusive; /* no other link gets this bulk */
    uint64_t key;   /* says whom to wake; see bell.h */
    bool urgent;    /* must be handled even if no thread waits for it */
} dn_packet;

typedef struct dn_link {
    uint64_t peer;
    void *user;
    dn_list entry; /* the user's too */
} dn_link;

typedef struct dn_arrival {
    const void *head;
    /* Lasts for the call, unless there is a view. NULL, with a message, if it could not be had. */
    const uint8_t *body;
    size_t body_size;
    dn_view *view; /* the handler's, to give to `release` */
} dn_arrival;

typedef struct dn_transport_events {
    void (*accepted)(void *context, dn_link *link);
    /* Returns false if the packet is malformed, which breaks the link. */
    bool (*arrived)(void *context, dn_link *link, const dn_arrival *arrival);
    /* After the last arrival. The link is freed when this returns. */
    void (*lost)(void *context, dn_link *link);
} dn_transport_events;

typedef struct dn_transport dn_transport;

typedef struct dn_transport_ops {
    /* The link can be sent on at once. DANAUS_EPEER if the node is gone. */
    danaus_status (*connect)(dn_transport *transport, uint64_t node, dn_link **link);
    /* Never blocks or fails: what cannot leave yet is queued, so the caller must bound it. */
    void (*send)(dn_link *link, const dn_packet *packet);
    /* Ends a view. `link` leads to its lender, or is NULL. */
    void (*release)(dn_transport *transport, dn_link *link, dn_view *view);
    /* Has the peer handle all that was sent, as if it had been urgent. */
    void (*hurry)(dn_link *link);
    void (*close_link)(dn_link *link);
    /* Delivers what has arrived on known links. Cheap when nothing has. */
    void (*poll)(dn_transport *transport);
    /* Delivers all that anyone had finished sending before this call. */
    void (*settle)(dn_transport *transport);
    /* Runs at each turn of the loop, and returns the time by which it must run again. */
    uint64_t (*tick)(dn_transport *transport, uint64_t now_ns);
    bool (*is_flushed)(dn_transport *transport);
    /* Closes every link, with no event. Only `release` and `free` may follow. */
    void (*close)(dn_transport *transport);
    void (*free)(dn_transport *transport);
} dn_transport_ops;

struct dn_transport {
    const dn_transport_ops *ops;
};

/* What a node lends to its transports. */
typedef struct dn_station {
    uint64_t node;
    dn_loop *loop;
    dn_pool *pool;
    dn_bell *bell;
    int bell_fd;
    const dn_transport_events *events;
    void *context;
} dn_station;

/* The transport within one host: rings in shared memory, set up over a Unix socket. */
danaus_status dn_shm_listen(uint64_t node, int *listener);
/* Whether that node, or its listener, is on this machine. */
bool dn_shm_exists(uint64_t node);
/* Takes over the listener if it succeeds. */
danaus_status dn_shm_open(const dn_station *station, int listener, dn_transport **transport);

#endif /* DN_LINK_TRANSPORT_H */

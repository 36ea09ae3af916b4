/* What the two halves of the shared-memory transport share: shm.c makes and ends links, and
 * shm_traffic.c moves packets over them.
 *
 * The socket carries the greetings, the descriptors of bulk segments, and pokes that wake the
 * other node's loop. Its closing tells of the other end's death. */
#ifndef DN_LINK_SHM_H
#define DN_LINK_SHM_H

#include "base/wire.h"
#include "link/ring.h"
#include "link/transport.h"

/* One-byte packets on the socket. */
enum { DN_SHM_POKE = 'p', DN_SHM_DESCRIPTOR = 'd' };

typedef struct dn_shm_area {
    dn_ring rings[2];
    _Atomic uint32_t pokes_heard[2];
} dn_shm_area;

typedef struct dn_shm {
    dn_transport base;
    dn_station station;
    dn_watch listener;
    dn_map slots; /* to links */
    uint32_t highest_slot;
    dn_list links;
    dn_list strangers;  /* accepted, but yet to greet */
    dn_list backlogged; /* links with packets that could not leave */
    uint64_t retry_ns;  /* when to try again what the kernel had no room for */
} dn_shm;

typedef struct dn_shm_link {
    /* What each packet needs comes first, to keep a large mesh within the cache. */
    dn_shm *shm;
    dn_bell *bell; /* the peer's; NULL until it has greeted us */
    dn_bell_memo memo;
    uint32_t peer_slot;
    bool broken;
    bool uncounted; /* a counted packet left before there was a bell to count it on */
    dn_list backlog;
    dn_ring_writer out;
    dn_ring_reader in;
    dn_link base;

    dn_watch socket;
    dn_shm_area *area;
    int side; /* the index of the ring that we write */
    uint32_t slot;
    bool poked;
    uint32_t poked_at; /* the peer's `pokes_heard` at our last poke */
    dn_buffer descriptors;
    dn_list entry;
    dn_list backlog_entry;
} dn_shm_link;

static inline dn_shm_link *dn_shm_link_of(dn_link *link) {
    return DN_CONTAINER(link, dn_shm_link, base);
}

/* Reads all that is on the socket. False once the other end has closed it. */
bool dn_shm_listen_to(dn_shm_link *link);
/* Makes the loop lose the link. */
void dn_shm_break(dn_shm_link *link);
void dn_shm_retry_soon(dn_shm *shm);

void dn_shm_send(dn_link *link, const dn_packet *packet);
void dn_shm_release(dn_transport *transport, dn_link *link, dn_view *view);
/* Wakes the peer's loop, which then reads this link's ring. */
void dn_shm_poke(dn_shm_link *link);
void dn_shm_hurry(dn_link *link);
void dn_shm_drain(dn_shm_link *link);
void dn_shm_flush(dn_shm_link *link);
void dn_shm_drop_backlog(dn_shm_link *link);
/* The oldest descriptor that has arrived, or -1. */
int dn_shm_take_descriptor(dn_shm_link *link);

#endif /* DN_LINK_SHM_H */

/* A gateway's side of the network: its ports, a line to each other gateway, and the directory.
 *
 * It drives the exchange over secure streams (M4). The node's lock is held in every call, in both
 * directions. Events may send, but not listen or locate. */
#ifndef DN_LINK_SWITCHBOARD_H
#define DN_LINK_SWITCHBOARD_H

#include "danaus/network.h"
#include "link/address.h"
#include "link/exchange.h"
#include "link/key.h"

typedef struct dn_switchboard dn_switchboard;

/* Where a site is. With neither a gateway nor a failure, an event will say more. */
typedef struct dn_way {
    uint64_t gateway;
    const char *failure;
    bool certain; /* its nodes have ended, and are not merely out of reach */
} dn_way;

/* One attempt to reach whoever listens at an address. */
typedef struct dn_search {
    danaus_address caller;
    uint64_t alias;
    uint64_t timeout_ns;
    dn_address address;
    dn_key key;
    bool trust_all;
    char name[DANAUS_ADDRESS_BYTES]; /* the address as it was given */
} dn_search;

typedef struct dn_switchboard_events {
    void (*delivered)(void *context, const dn_parcel *parcel);
    /* An alias has been found, or a site has been lost with all that was on its way there. */
    void (*settled)(void *context, uint64_t site, dn_way way);
    /* A status other than DANAUS_OK comes with a message. */
    void (*searched)(void *context, danaus_address caller, danaus_status status, uint64_t gateway);
} dn_switchboard_events;

/* Opens no socket yet. */
dn_switchboard *dn_switchboard_open(const dn_station *station, uint64_t timeout_ns,
                                    const dn_switchboard_events *events, void *context);
/* Says goodbye, and frees it with no event. */
void dn_switchboard_close(dn_switchboard *board);
/* For the searches to come. */
void dn_switchboard_set_timeout(dn_switchboard *board, uint64_t timeout_ns);

typedef struct dn_listening {
    dn_address address;
    int socket;            /* to take over in place of that, or -1 */
    dn_address advertised; /* zeroed, unless others should dial that; port 0 is the listener's */
    dn_key key;
} dn_listening;

danaus_status dn_switchboard_listen(dn_switchboard *board, const dn_listening *request,
                                    dn_address *bound);
void dn_switchboard_search(dn_switchboard *board, const dn_search *search);

/* The session with that gateway. Without `open`, NULL if there is none. */
dn_session *dn_switchboard_session(dn_switchboard *board, uint64_t gateway, bool open);
void dn_switchboard_send(dn_switchboard *board, dn_cargo *cargo, const dn_leg *legs, size_t count);
/* Writes out what has been sent. Raises no event. */
void dn_switchboard_flush(dn_switchboard *board);
/* Whether all that was sent has been delivered. */
bool dn_switchboard_is_flushed(dn_switchboard *board);
/* Runs at each turn of the loop. */
void dn_switchboard_tick(dn_switchboard *board, uint64_t now_ns);
const danaus_traffic *dn_switchboard_traffic(const dn_switchboard *board);

/* ---- directory.c ---- */

/* Asks the other gateways about an alias that is unknown. A failure lasts until the next call. */
dn_way dn_directory_way(dn_switchboard *board, uint64_t site);
/* `owner` is a node of this host, which has named the alias and will search for it. */
void dn_directory_expect(dn_switchboard *board, uint64_t alias, uint64_t owner);
/* Gives up the aliases that are still expected: that one, or with 0, all of the owner's. */
void dn_directory_abandon(dn_switchboard *board, uint64_t alias, uint64_t owner,
                          const char *reason);
void dn_directory_bind(dn_switchboard *board, uint64_t alias, uint64_t gateway);

#endif /* DN_LINK_SWITCHBOARD_H */

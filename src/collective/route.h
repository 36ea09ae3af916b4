/* Collectives on a GPU's memory, and the choice of their way.
 *
 * An operation first waits for its inputs, on the group's thread, so that neither the caller nor
 * the device waits for a peer. Then the members swap cards through the host, and from the same
 * cards all choose alike: the vendor's library (direct.c), or pinned buffers and the host's own
 * collectives (staged.c). So the library is entered only when all members are there, with the same
 * call, and most faults find it idle. When an operation is done, the device no longer touches its
 * arrays. */
#ifndef DN_COLLECTIVE_ROUTE_H
#define DN_COLLECTIVE_ROUTE_H

#include "collective/session.h"
#include "device/communicator.h"

enum { DN_REASON_SIZE = 160 };

typedef danaus_status dn_host_collective(dn_channel *channel, dn_operation *operation);

/* A member's place in a communicator. A token of zero says that it has none. */
typedef struct dn_seat {
    uint64_t token;
    uint32_t rank;
    uint32_t size;
} dn_seat;

typedef struct dn_card {
    uint64_t kind;
    uint64_t call;    /* a digest of all else that members must say alike */
    uint64_t balance; /* adds up to zero if what each member sends is what the other expects */
    uint64_t longest; /* array, in bytes */
    uint64_t arrays;
    double scale;
    double weight;
    uint32_t contributes;
    uint32_t packed;  /* whether its arrays for the members lie end to end */
    uint64_t library; /* a digest of its name and version, or zero if this member cannot use one */
    uint8_t uuid[16];
    dn_seat seat;
} dn_card;

/* What a group keeps for such operations. Only its runner uses it. */
typedef struct dn_route {
    dn_channel *channel;
    dn_host_collective *on_host;
    const dn_device_ops *ops;
    int device;
    dn_device_info info;

    const dn_collective_library *library;
    char no_library[DN_REASON_SIZE]; /* why this member has given up on it */
    unsigned failures;               /* of the library's own, in a row */
    bool shrink_failed;
    dn_communicator *communicator;
    dn_seat seat;

    /* Of the operation that is running. */
    dn_operation *operation;
    dn_card cards[DN_MAX_MEMBERS];
} dn_route;

danaus_status dn_route_run(dn_route *route, dn_operation *operation);
/* Does not wait for the library's abort. */
void dn_route_close(dn_route *route);

/* Runs a collective on host memory, within the deadline of the operation. */
danaus_status dn_route_on_host(dn_route *route, dn_operation *part);
/* Waits until `poll` says so or fails, the epoch is aborted, a member is lost or time is up. */
danaus_status dn_route_await(dn_route *route, danaus_status (*poll)(void *context, bool *over),
                             void *context);

danaus_status dn_run_staged(dn_route *route);

/* Fills in what the card says of the library. */
void dn_direct_offer(dn_route *route, dn_card *card);
/* Whether the library can do the operation for these members. If not, `reason` says why. */
bool dn_direct_serves(const dn_route *route, char *reason, size_t size);
danaus_status dn_run_direct(dn_route *route);

/* What a member's input is multiplied by in a floating-point sum. */
double dn_route_factor(const dn_route *route, size_t member);

#endif /* DN_COLLECTIVE_ROUTE_H */

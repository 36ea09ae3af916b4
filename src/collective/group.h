/* A group: one process's end of collectives among members that come and go.
 *
 * A group lives as long as its process, and takes a new membership with each epoch. Members submit
 * the same collectives in the same order. The first failure in an epoch fails all later operations
 * of that epoch, here and on the members that wait for this one. Every call is safe from any
 * thread. A forked child finds the group closed. */
#ifndef DN_COLLECTIVE_GROUP_H
#define DN_COLLECTIVE_GROUP_H

#include "collective/operation.h"

enum { DN_GROUP_MAX_QUEUED = 1 << 16 };

typedef struct dn_group dn_group;

/* Payload bytes since the group was opened, counted once for each receiver. */
typedef struct dn_traffic {
    uint64_t sent;
    uint64_t received;
} dn_traffic;

/* All zero until the first dn_group_configure. */
typedef struct dn_place {
    uint64_t epoch;
    size_t rank;
    size_t size;
} dn_place;

danaus_status dn_group_open(dn_group **group);
/* Fails what is pending and lets go of all but the handle. Harmless when repeated. */
void dn_group_close(dn_group *group);
void dn_group_free(dn_group *group);

/* What the other members need to reach this one. Different for each group ever opened. */
const char *dn_group_address(const dn_group *group);
dn_traffic dn_group_traffic(const dn_group *group);
dn_place dn_group_place(dn_group *group);
/* The members on other hosts that could not be reached when the present epoch failed. */
uint64_t dn_group_cut_off(dn_group *group);

/* Aborts what is pending and takes a new membership, without waiting for any member.
 * Epochs start above zero and only rise. All members give the same addresses in the same order,
 * which is the order of every sum. */
danaus_status dn_group_configure(dn_group *group, uint64_t epoch, const char *const *addresses,
                                 size_t count);

/* Aborts every epoch below `epoch`, even one that is yet to be configured. Never blocks. */
void dn_group_abort_before(dn_group *group, uint64_t epoch);
/* Aborts the present epoch. Never blocks. */
void dn_group_abort(dn_group *group);

/* Queues an operation for the group's thread. On DANAUS_OK it and its buffers are borrowed until
 * dn_operation_wait says that it is done; how it went is in its outcome. */
danaus_status dn_group_submit(dn_group *group, dn_operation *operation);
/* The same, but runs the operation on this thread when nothing is ahead of it. */
danaus_status dn_group_run(dn_group *group, dn_operation *operation);

#endif /* DN_COLLECTIVE_GROUP_H */

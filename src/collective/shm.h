/* Shared memory, among one user's processes on one host: the transport, and the steps of its
 * exchange, for one that waits for other hosts at the same time. */
#ifndef DN_COLLECTIVE_SHM_H
#define DN_COLLECTIVE_SHM_H

#include "collective/transport.h"

danaus_status dn_shm_transport_open(dn_transport **transport);
/* Makes `await` test its condition again whenever `fd` has something new to read. */
danaus_status dn_shm_watch(dn_transport *transport, int fd);

/* Publishes the outbox. Returns the near members who have not yet published theirs. */
uint64_t dn_shm_post(dn_transport *transport);
/* Those of `members` who still have not. */
uint64_t dn_shm_unposted(dn_transport *transport, uint64_t members);
/* Once all have: sets their inboxes, and this member's own. */
void dn_shm_collect(dn_transport *transport, const uint8_t **inboxes);
/* Fails if one of these near members is gone, or has given up the epoch. */
danaus_status dn_shm_find_loss(dn_transport *transport, uint64_t members);

#endif /* DN_COLLECTIVE_SHM_H */

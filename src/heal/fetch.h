/* Reading one parcel from several donors at once.
 *
 * Each donor has a thread, which takes the next chunks that are left, so the quicker donors send
 * more. A donor that dies, falls silent or sends a damaged chunk is set aside, and the others
 * finish. */
#ifndef DN_HEAL_FETCH_H
#define DN_HEAL_FETCH_H

#include "heal/parcel.h"

typedef struct dn_fetch dn_fetch;

/* Waits until every donor has answered or failed, then keeps the largest set of them whose parcels
 * are equal; of sets as large, the one with the earliest donor. With none, it fails as the last
 * donor did. After DANAUS_ETIMEDOUT it may be repeated. Borrows the readers until the free. */
danaus_status dn_fetch_open(dn_fetch **fetch, dn_rma_reader *const *donors, size_t count,
                            uint64_t key, uint64_t deadline_ns);
const dn_manifest *dn_fetch_manifest(const dn_fetch *fetch);

/* Starts to fill `parts`, whose sizes are the manifest's, and whose memory it borrows until the
 * free. `bytes_per_second` limits all donors together, unless it is 0. Call it once. */
danaus_status dn_fetch_start(dn_fetch *fetch, const dn_part *parts, size_t count,
                             double bytes_per_second);
/* DANAUS_EPEER when every donor has failed. After DANAUS_ETIMEDOUT it may be repeated. */
danaus_status dn_fetch_wait(dn_fetch *fetch, uint64_t deadline_ns);
/* The checked bytes that have come from one of the donors given to dn_fetch_open. */
uint64_t dn_fetch_bytes_from(dn_fetch *fetch, size_t donor);

/* Cancels what is left. No part is written to once it returns. */
void dn_fetch_free(dn_fetch *fetch);

#endif /* DN_HEAL_FETCH_H */

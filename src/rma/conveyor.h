/* Bytes in one direction over a reliable connection, through a ring of registered slots.
 *
 * The sender fills a slot only when it has a credit for one, so a slow receiver causes no retries.
 * No call blocks. After a failure it can only be freed. */
#ifndef DN_RMA_CONVEYOR_H
#define DN_RMA_CONVEYOR_H

#include <sys/uio.h>

#include "rma/queue.h"

typedef struct dn_conveyor dn_conveyor;

/* Its queue is ready to be connected. */
danaus_status dn_conveyor_open(dn_conveyor **conveyor, bool sender);
/* Ignores NULL. */
void dn_conveyor_free(dn_conveyor *conveyor);
dn_queue *dn_conveyor_queue(const dn_conveyor *conveyor);

/* Takes in the completions, and has the next one make the queue's descriptor readable. */
danaus_status dn_conveyor_advance(dn_conveyor *conveyor);
danaus_status dn_conveyor_write(dn_conveyor *conveyor, const struct iovec *parts, size_t count,
                                size_t *taken);
/* Whether bytes that were taken have yet to reach the receiver's memory. */
bool dn_conveyor_pending(const dn_conveyor *conveyor);
/* Gives what came before a failure first. Wait only after it has given 0. */
danaus_status dn_conveyor_read(dn_conveyor *conveyor, void *into, size_t size, size_t *got);

#endif /* DN_RMA_CONVEYOR_H */

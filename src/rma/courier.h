/* Transfers to and from other processes' windows, in the background. Safe from any thread.
 *
 * Each owner has up to four threads, each with a conduit, which share its transfers and the pieces
 * of a large one. So an owner that is slow or silent holds up no other. Idle threads end. */
#ifndef DN_RMA_COURIER_H
#define DN_RMA_COURIER_H

#include "rma/conduit.h"

/* How many errands may be unfinished. */
enum { DN_MAX_ERRANDS = 1 << 20 };

typedef struct dn_errand {
    dn_locator owner;
    dn_move move; /* with a size of 0, it drops the window */
} dn_errand;

typedef struct dn_courier dn_courier;
typedef struct dn_batch dn_batch;

danaus_status dn_courier_start(dn_courier **courier);
/* Fails what is unfinished with DANAUS_EABORTED, and touches no memory afterwards. May be repeated.
 */
void dn_courier_stop(dn_courier *courier);
/* Its batches must have been freed. */
void dn_courier_free(dn_courier *courier);

/* Borrows the errands' memory until the batch is finished, which is when each has ended. After one
 * fails, those that have not started never do. */
danaus_status dn_courier_submit(dn_courier *courier, const dn_errand *errands, size_t count,
                                uint64_t deadline_ns, void *tag, dn_batch **batch);
/* Waits, and gives each finished batch's tag once. DANAUS_ECLOSED when it has stopped and none is
 * left. One thread should keep calling this: it also ends the errands that expire in a queue. */
danaus_status dn_courier_next_finished(dn_courier *courier, void **tag);

/* Returns whether it is finished. */
bool dn_batch_wait(dn_batch *batch, uint64_t deadline_ns);
/* Of a finished batch: its first failure, and the paths that its errands took. */
danaus_status dn_batch_result(const dn_batch *batch, unsigned *paths);
/* Only after dn_courier_next_finished has given its tag. */
void dn_batch_free(dn_batch *batch);

#endif /* DN_RMA_COURIER_H */

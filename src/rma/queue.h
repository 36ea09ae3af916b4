/* One end of a reliable connection between two RDMA ports, for one thread at a time.
 *
 * The ends swap cards over a connection that is authenticated (M4), and both must have connected
 * before either posts. After a failure a queue can only be freed. */
#ifndef DN_RMA_QUEUE_H
#define DN_RMA_QUEUE_H

#include "rma/fabric.h"
#include "rma/limits.h"

/* How many sends, and how many receives, may be posted. */
enum { DN_QUEUE_DEPTH = 32 };

#define DN_PROBE_NAP_NS (20 * DN_MILLISECOND)

typedef struct dn_queue dn_queue;

/* Plain bytes. */
typedef struct dn_card {
    uint8_t gid[16];
    uint64_t beacon_address, beacon_value;
    uint32_t beacon_key;
    uint32_t number, sequence;
    uint16_t lid;
    uint8_t mtu, reads_at_once;
} dn_card;

danaus_status dn_queue_open(dn_queue **queue, const dn_nic *nic);
/* Nothing that was posted touches memory once this returns. Ignores NULL. */
void dn_queue_free(dn_queue *queue);
const dn_card *dn_queue_card(const dn_queue *queue);
danaus_status dn_queue_connect(dn_queue *queue, const dn_card *peer);

typedef struct dn_transfer {
    bool writing;
    const dn_registration *local; /* covers the bytes from its start */
    dn_remote_key remote;
    size_t size;
    size_t posted, pending; /* start at 0 */
} dn_transfer;

/* These two wait until the bytes have arrived, or the socket `peer` is hung up, unless it is -1.
 * After DANAUS_ETIMEDOUT the transfer goes on, and may be waited for again. */
danaus_status dn_queue_transfer(dn_queue *queue, dn_transfer *transfer, dn_limits limits, int peer);
/* Reads the peer's beacon. DANAUS_ETIMEDOUT if that takes about two seconds. */
danaus_status dn_queue_probe(dn_queue *queue, dn_limits limits, int peer);

/* The rest never block. These two are dn_queue_probe in steps. Check whenever dn_queue_fd is
 * readable, and with `napped` after each DN_PROBE_NAP_NS. */
danaus_status dn_queue_start_probe(dn_queue *queue);
danaus_status dn_queue_check_probe(dn_queue *queue, bool napped, bool *done);

/* Each gives one completion. */
danaus_status dn_queue_send(dn_queue *queue, const dn_registration *local, size_t offset,
                            size_t size);
danaus_status dn_queue_receive(dn_queue *queue, const dn_registration *local, size_t offset,
                               size_t size);
/* Takes the next completion, if there is one. DANAUS_EPEER if that has failed. */
danaus_status dn_queue_poll(dn_queue *queue, struct dn_ibv_wc *completion, bool *found);
/* Has the next completion make dn_queue_fd readable. Poll once more before sleeping. */
danaus_status dn_queue_arm(dn_queue *queue);
int dn_queue_fd(const dn_queue *queue);

#endif /* DN_RMA_QUEUE_H */

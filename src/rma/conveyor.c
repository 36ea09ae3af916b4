#include "rma/conveyor.h"

#include <string.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/memory.h"

enum { SLOTS = DN_QUEUE_DEPTH, SLOT_BYTES = 64 << 10, RING_BYTES = SLOTS * SLOT_BYTES };
/* What one empty message back to the sender stands for. */
enum { CREDITS_A_NOTE = SLOTS / 4 };

struct dn_conveyor {
    bool sender;
    dn_queue *queue;
    char *ring;
    dn_registration registration;
    char *failure;

    /* Counts of slots, which are used in turn. */
    uint64_t posted, completed, credited; /* the sender's */
    uint64_t arrived, emptied;            /* the receiver's */
    uint32_t sizes[SLOTS];
    size_t taken; /* from the slot that is being emptied */
};

static size_t offset_of(uint64_t slot) {
    return (size_t)(slot % SLOTS) * SLOT_BYTES;
}

static danaus_status expect(dn_conveyor *conveyor, uint64_t slot) {
    return dn_queue_receive(conveyor->queue, &conveyor->registration, offset_of(slot),
                            conveyor->sender ? 0 : SLOT_BYTES);
}

static danaus_status set_up(dn_conveyor *conveyor) {
    const dn_fabric *fabric = dn_fabric_get();
    if (fabric->flaw)
        return dn_fail(DANAUS_ENOTFOUND, "%s", fabric->flaw);
    void *ring = mmap(NULL, RING_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED)
        return dn_fail_errno("cannot map %d bytes", RING_BYTES);
    conveyor->ring = ring;
    const dn_nic *nic;
    danaus_status status;
    if ((status = dn_fabric_nearest(fabric, ring, &nic)) ||
        (status = dn_register(&conveyor->registration, nic, ring, RING_BYTES,
                              DN_IBV_ACCESS_LOCAL_WRITE)) ||
        (status = dn_queue_open(&conveyor->queue, nic)))
        return status;
    for (uint64_t slot = 0; slot < SLOTS && !status; slot++)
        status = expect(conveyor, slot);
    return status;
}

danaus_status dn_conveyor_open(dn_conveyor **opened, bool sender) {
    dn_conveyor *conveyor = dn_alloc(1, sizeof *conveyor);
    conveyor->sender = sender;
    conveyor->credited = SLOTS;
    danaus_status status = set_up(conveyor);
    if (status)
        dn_conveyor_free(conveyor);
    else
        *opened = conveyor;
    return status;
}

void dn_conveyor_free(dn_conveyor *conveyor) {
    if (!conveyor)
        return;
    dn_queue_free(conveyor->queue);
    dn_deregister(&conveyor->registration);
    if (conveyor->ring)
        munmap(conveyor->ring, RING_BYTES);
    free(conveyor->failure);
    free(conveyor);
}

dn_queue *dn_conveyor_queue(const dn_conveyor *conveyor) {
    return conveyor->queue;
}

static void note_failure(dn_conveyor *conveyor, danaus_status status) {
    if (status && !conveyor->failure)
        conveyor->failure = dn_strdup(danaus_last_error());
}

static danaus_status verdict(const dn_conveyor *conveyor) {
    return conveyor->failure ? dn_fail(DANAUS_EPEER, "%s", conveyor->failure) : DANAUS_OK;
}

static void drain(dn_conveyor *conveyor) {
    for (bool found = true; found && !conveyor->failure;) {
        struct dn_ibv_wc completion;
        note_failure(conveyor, dn_queue_poll(conveyor->queue, &completion, &found));
        if (!found || conveyor->failure)
            break;
        if (!(completion.opcode & DN_IBV_WC_RECV)) {
            conveyor->completed++;
        } else if (conveyor->sender) {
            conveyor->credited += CREDITS_A_NOTE;
            note_failure(conveyor, expect(conveyor, 0));
        } else {
            conveyor->sizes[conveyor->arrived++ % SLOTS] = completion.byte_len;
        }
    }
}

danaus_status dn_conveyor_advance(dn_conveyor *conveyor) {
    note_failure(conveyor, dn_queue_arm(conveyor->queue));
    drain(conveyor);
    return verdict(conveyor);
}

static bool has_free_slot(const dn_conveyor *conveyor) {
    return !conveyor->failure && conveyor->posted < conveyor->credited &&
           conveyor->posted - conveyor->completed < SLOTS;
}

danaus_status dn_conveyor_write(dn_conveyor *conveyor, const struct iovec *parts, size_t count,
                                size_t *taken) {
    *taken = 0;
    for (size_t part = 0, done = 0; part < count && has_free_slot(conveyor);) {
        size_t offset = offset_of(conveyor->posted), size = 0;
        while (part < count && size < SLOT_BYTES) {
            size_t more = DN_MIN(parts[part].iov_len - done, SLOT_BYTES - size);
            if (more)
                memcpy(conveyor->ring + offset + size, (char *)parts[part].iov_base + done, more);
            size += more;
            done = done + more < parts[part].iov_len ? done + more : 0;
            part += !done;
        }
        if (!size)
            break;
        note_failure(conveyor,
                     dn_queue_send(conveyor->queue, &conveyor->registration, offset, size));
        conveyor->posted++;
        *taken += size;
    }
    return verdict(conveyor);
}

bool dn_conveyor_pending(const dn_conveyor *conveyor) {
    return conveyor->sender && !conveyor->failure && conveyor->completed < conveyor->posted;
}

static void give_back_slot(dn_conveyor *conveyor) {
    conveyor->taken = 0;
    note_failure(conveyor, expect(conveyor, conveyor->emptied));
    if (++conveyor->emptied % CREDITS_A_NOTE == 0)
        note_failure(conveyor, dn_queue_send(conveyor->queue, &conveyor->registration, 0, 0));
}

danaus_status dn_conveyor_read(dn_conveyor *conveyor, void *into, size_t size, size_t *got) {
    if (conveyor->emptied == conveyor->arrived)
        drain(conveyor);
    if (conveyor->emptied == conveyor->arrived)
        dn_conveyor_advance(conveyor);
    for (*got = 0; *got < size && conveyor->emptied < conveyor->arrived;) {
        size_t filled = conveyor->sizes[conveyor->emptied % SLOTS];
        size_t more = DN_MIN(filled - conveyor->taken, size - *got);
        memcpy((char *)into + *got, conveyor->ring + offset_of(conveyor->emptied) + conveyor->taken,
               more);
        *got += more;
        if ((conveyor->taken += more) == filled)
            give_back_slot(conveyor);
    }
    return *got ? DANAUS_OK : verdict(conveyor);
}

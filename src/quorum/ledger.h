/* The ledger of microbatches (Q5).
 *
 * Every number below `next` is in exactly one place: committed, in one replica's lease, or in the
 * queue. */
#ifndef DN_QUORUM_LEDGER_H
#define DN_QUORUM_LEDGER_H

#include "quorum/codec.h"

#define DN_MAX_LEASE (1u << 20)
#define DN_NO_BATCH UINT64_MAX

/* Microbatch numbers in order. Starts zeroed. */
typedef struct dn_batches {
    uint64_t *numbers;
    size_t count;
    size_t capacity;
} dn_batches;

void dn_batches_free(dn_batches *batches);
void dn_batches_add(dn_batches *batches, uint64_t number);
void dn_batches_add_all(dn_batches *batches, const dn_batches *more);
/* Moves the first `count` of `from` to the end of `to`. */
void dn_batches_move(dn_batches *from, size_t count, dn_batches *to);
bool dn_batches_has(const dn_batches *batches, uint64_t number);
/* Returns whether it was there. */
bool dn_batches_remove(dn_batches *batches, uint64_t number);
void dn_batches_sort(dn_batches *batches);
void dn_code_batches(dn_codec *codec, dn_batches *batches);

typedef struct dn_ledger {
    uint64_t next;
    dn_batches queue; /* ascending */
} dn_ledger;

/* Tops `lease` up to `count` numbers, from the queue first. */
void dn_ledger_lease(dn_ledger *ledger, dn_batches *lease, size_t count);
/* Empties `lease` into the queue. */
void dn_ledger_take_back(dn_ledger *ledger, dn_batches *lease);

/* How far a run has come: what a checkpoint keeps. All leases are back in its ledger's queue. */
typedef struct dn_position {
    uint64_t commits;
    uint64_t step;
    dn_ledger ledger;
} dn_position;

void dn_position_write(dn_position *position, dn_buffer *out);
/* Returns false, with nothing to free, if the bytes are not a position of this format. */
bool dn_position_read(dn_position *position, const void *data, size_t size);

#endif /* DN_QUORUM_LEDGER_H */

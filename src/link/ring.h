/* A ring of records in shared memory, with one writer and one reader.
 *
 * A writer that finds the ring empty starts again at its front. So a link in light use touches one
 * page and a few cache lines, however large the ring is. */
#ifndef DN_LINK_RING_H
#define DN_LINK_RING_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { DN_RING_BYTES = (1 << 20) - 128, DN_RING_MAX_RECORD = DN_RING_BYTES / 3 };

/* Starts zeroed. Positions count all bytes ever written. */
typedef struct dn_ring {
    _Atomic uint64_t head;
    _Atomic uint64_t origin; /* a position at the front; changes only while the ring is empty */
    _Atomic uint32_t wants_room;
    alignas(64) _Atomic uint64_t tail;
    alignas(64) uint8_t data[DN_RING_BYTES];
} dn_ring;

/* Each end keeps its own account, and trusts nothing in the ring. Zeroed but for `ring`. */
typedef struct dn_ring_writer {
    dn_ring *ring;
    uint64_t head;
    uint64_t origin;
    uint64_t tail; /* as last seen */
} dn_ring_writer;

typedef struct dn_ring_reader {
    dn_ring *ring;
    uint64_t tail;
} dn_ring_reader;

/* Room for a record, aligned to 8 bytes. On NULL the reader is asked to say when it makes some. */
void *dn_ring_reserve(dn_ring_writer *writer, size_t size);
/* Publishes the record that was last reserved. */
void dn_ring_commit(dn_ring_writer *writer, size_t size);

/* Returns false if the record is malformed. */
typedef bool (*dn_ring_visit)(void *context, const uint8_t *record, size_t size);

/* Visits the records that are there now, and gives up their room. False if the ring is damaged. */
bool dn_ring_read(dn_ring_reader *reader, dn_ring_visit visit, void *context);
/* After a read: whether the writer must be told that there is room. */
bool dn_ring_take_request(dn_ring_reader *reader);

#endif /* DN_LINK_RING_H */

#include "link/ring.h"

#include <string.h>

#include "base/error.h"

/* A record is its size, as 8 bytes, and its bytes. This size says to go on at the front. */
#define WRAP UINT64_MAX

enum { PREFIX = sizeof(uint64_t), REWIND_AFTER = 512 };

static size_t footprint(size_t size) {
    return PREFIX + ((size + 7) & ~(size_t)7);
}

static size_t write_offset(const dn_ring_writer *writer) {
    return (writer->head - writer->origin) % DN_RING_BYTES;
}

static bool has_room(dn_ring_writer *writer, size_t size) {
    if (writer->head + size - writer->tail <= DN_RING_BYTES)
        return true;
    writer->tail = atomic_load(&writer->ring->tail);
    return writer->head + size - writer->tail <= DN_RING_BYTES;
}

void *dn_ring_reserve(dn_ring_writer *writer, size_t size) {
    DN_ASSERT(size <= DN_RING_MAX_RECORD);
    dn_ring *ring = writer->ring;
    size_t offset = write_offset(writer);
    if (offset >= REWIND_AFTER && (writer->tail = atomic_load(&ring->tail)) == writer->head) {
        writer->origin = writer->head;
        atomic_store_explicit(&ring->origin, writer->origin, memory_order_relaxed);
        offset = 0;
    }
    size_t skipped = offset + footprint(size) > DN_RING_BYTES ? DN_RING_BYTES - offset : 0;
    if (!has_room(writer, skipped + footprint(size))) {
        atomic_store(&ring->wants_room, 1);
        if (!has_room(writer, skipped + footprint(size)))
            return NULL;
    }
    if (skipped) {
        memcpy(ring->data + offset, &(uint64_t){WRAP}, PREFIX);
        writer->head += skipped;
        offset = 0;
    }
    return ring->data + offset + PREFIX;
}

void dn_ring_commit(dn_ring_writer *writer, size_t size) {
    memcpy(writer->ring->data + write_offset(writer), &(uint64_t){size}, PREFIX);
    writer->head += footprint(size);
    atomic_store(&writer->ring->head, writer->head);
}

bool dn_ring_read(dn_ring_reader *reader, dn_ring_visit visit, void *context) {
    dn_ring *ring = reader->ring;
    uint64_t head = atomic_load(&ring->head);
    if (head == reader->tail)
        return true;
    uint64_t origin = atomic_load_explicit(&ring->origin, memory_order_relaxed);
    if (head - reader->tail > DN_RING_BYTES || origin % PREFIX)
        return false;
    while (reader->tail != head) {
        size_t offset = (reader->tail - origin) % DN_RING_BYTES;
        uint64_t size;
        memcpy(&size, ring->data + offset, PREFIX);
        if (size != WRAP && size > DN_RING_MAX_RECORD)
            return false;
        size_t step = size == WRAP ? DN_RING_BYTES - offset : footprint(size);
        if (offset + step > DN_RING_BYTES || step > head - reader->tail)
            return false;
        if (size != WRAP && !visit(context, ring->data + offset + PREFIX, size))
            return false;
        reader->tail += step;
    }
    atomic_store(&ring->tail, head);
    return true;
}

bool dn_ring_take_request(dn_ring_reader *reader) {
    return atomic_load(&reader->ring->wants_room) && atomic_exchange(&reader->ring->wants_room, 0);
}

/* A parcel is a list of byte strings in one region, cut into checksummed chunks.
 *
 *     header | each part's size | each chunk's checksum | the parts
 *
 * No chunk spans two parts, so each is read straight to where it belongs. */
#ifndef DN_HEAL_PARCEL_H
#define DN_HEAL_PARCEL_H

#include "rma/rma.h"

enum { DN_PARCEL_VERSION = 1, DN_PARCEL_CHUNK = 256 * 1024 };

typedef struct dn_part {
    void *data;
    size_t size;
} dn_part;

typedef struct dn_parcel_header {
    uint64_t version;
    uint64_t part_count;
    uint64_t chunk_count;
    /* Of the sizes and checksums, and so of the whole parcel. */
    uint64_t digest;
} dn_parcel_header;

typedef struct dn_manifest {
    dn_parcel_header header;
    uint64_t *sizes;
    const uint64_t *checksums; /* inside `sizes`' allocation */
    size_t data_offset;
} dn_manifest;

static inline size_t dn_parcel_chunks(size_t size) {
    return size / DN_PARCEL_CHUNK + (size % DN_PARCEL_CHUNK != 0);
}

/* Copies the parts into a new region. */
danaus_status dn_parcel_pack(const dn_part *parts, size_t count, dn_rma_region *region);

/* Reads and checks the manifest of an open region of `size` bytes. */
danaus_status dn_manifest_read(dn_manifest *manifest, dn_rma_reader *reader, uint64_t key,
                               size_t size);
/* Harmless on a zeroed manifest, as a failed read leaves it. */
void dn_manifest_free(dn_manifest *manifest);

#endif /* DN_HEAL_PARCEL_H */

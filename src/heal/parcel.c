#include "heal/parcel.h"

#include <inttypes.h>

#include "base/error.h"
#include "base/memory.h"
#include "heal/checksum.h"

static size_t table_size(const dn_parcel_header *header) {
    return (header->part_count + header->chunk_count) * sizeof(uint64_t);
}

static uint64_t digest_of(const dn_parcel_header *header, const uint64_t *table) {
    return dn_checksum(header->part_count, table, table_size(header));
}

static danaus_status fill(dn_rma_region region, dn_parcel_header header, const dn_part *parts,
                          uint64_t *table) {
    uint64_t *checksum = table + header.part_count;
    size_t offset = sizeof header + table_size(&header);
    danaus_status status = DANAUS_OK;
    for (size_t i = 0; i < header.part_count; i++) {
        table[i] = parts[i].size;
        for (size_t at = 0; at < parts[i].size; at += DN_PARCEL_CHUNK) {
            const char *chunk = (const char *)parts[i].data + at;
            size_t size = DN_MIN(parts[i].size - at, (size_t)DN_PARCEL_CHUNK);
            *checksum++ = dn_checksum(0, chunk, size);
            if ((status = dn_rma_region_write(region, offset, chunk, size)))
                return status;
            offset += size;
        }
    }
    header.digest = digest_of(&header, table);
    status = dn_rma_region_write(region, 0, &header, sizeof header);
    return status ? status : dn_rma_region_write(region, sizeof header, table, table_size(&header));
}

danaus_status dn_parcel_pack(const dn_part *parts, size_t count, dn_rma_region *region) {
    dn_parcel_header header = {.version = DN_PARCEL_VERSION, .part_count = count};
    size_t bytes = 0;
    for (size_t i = 0; i < count; i++) {
        header.chunk_count += dn_parcel_chunks(parts[i].size);
        bytes += parts[i].size;
    }
    danaus_status status =
        dn_rma_region_create(region, sizeof header + table_size(&header) + bytes);
    if (status)
        return status;
    uint64_t *table = dn_alloc(count + header.chunk_count + 1, sizeof *table);
    status = fill(*region, header, parts, table);
    free(table);
    if (status)
        dn_rma_region_free(*region);
    return status;
}

static danaus_status damaged(void) {
    return dn_fail(DANAUS_EPROTOCOL, "the donor's list of chunks is damaged");
}

static bool adds_up(const dn_manifest *manifest, size_t size) {
    size_t left = size - manifest->data_offset, chunks = 0;
    for (size_t i = 0; i < manifest->header.part_count; i++) {
        if (manifest->sizes[i] > left)
            return false;
        left -= manifest->sizes[i];
        chunks += dn_parcel_chunks(manifest->sizes[i]);
    }
    return left == 0 && chunks == manifest->header.chunk_count;
}

static danaus_status read_manifest(dn_manifest *manifest, dn_rma_reader *reader, uint64_t key,
                                   size_t size) {
    dn_parcel_header *header = &manifest->header;
    if (size < sizeof *header)
        return damaged();
    danaus_status status = dn_rma_read(reader, key, 0, header, sizeof *header, -1);
    if (status)
        return status;
    if (header->version != DN_PARCEL_VERSION)
        return dn_fail(DANAUS_EPROTOCOL, "the donor sends state in format %" PRIu64 ", not %d",
                       header->version, DN_PARCEL_VERSION);
    size_t room = (size - sizeof *header) / sizeof(uint64_t);
    if (header->part_count > room || header->chunk_count > room - header->part_count)
        return damaged();
    if (!(manifest->sizes = malloc(table_size(header) + 1)))
        return dn_fail(DANAUS_ENOMEM, "no memory for the donor's list of chunks");
    manifest->checksums = manifest->sizes + header->part_count;
    manifest->data_offset = sizeof *header + table_size(header);
    status = dn_rma_read(reader, key, sizeof *header, manifest->sizes, table_size(header), -1);
    if (status)
        return status;
    bool whole = digest_of(header, manifest->sizes) == header->digest && adds_up(manifest, size);
    return whole ? DANAUS_OK : damaged();
}

danaus_status dn_manifest_read(dn_manifest *manifest, dn_rma_reader *reader, uint64_t key,
                               size_t size) {
    *manifest = (dn_manifest){0};
    danaus_status status = read_manifest(manifest, reader, key, size);
    if (status)
        dn_manifest_free(manifest);
    return status;
}

void dn_manifest_free(dn_manifest *manifest) {
    free(manifest->sizes);
    *manifest = (dn_manifest){0};
}

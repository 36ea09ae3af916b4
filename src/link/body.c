#include "link/body.h"

#include <string.h>

enum { WORD = sizeof(uint64_t) };

/* Arrays start on a cache line; small parts are not worth the padding. */
static size_t place(size_t offset, size_t size) {
    size_t mask = size >= 4096 ? 63 : 15;
    return (offset + mask) & ~mask;
}

size_t dn_body_size(const danaus_bytes *parts, size_t count) {
    size_t offset = WORD * (1 + count);
    for (size_t i = 0; i < count; i++) {
        if (parts[i].size > SIZE_MAX / 4 || offset > SIZE_MAX / 4)
            return SIZE_MAX;
        offset = place(offset, parts[i].size) + parts[i].size;
    }
    return offset;
}

void dn_body_write(uint8_t *body, const danaus_bytes *parts, size_t count) {
    memcpy(body, &(uint64_t){count}, WORD);
    size_t offset = WORD * (1 + count);
    for (size_t i = 0; i < count; i++) {
        memcpy(body + WORD * (1 + i), &(uint64_t){parts[i].size}, WORD);
        offset = place(offset, parts[i].size);
        if (parts[i].size)
            memcpy(body + offset, parts[i].data, parts[i].size);
        offset += parts[i].size;
    }
}

size_t dn_body_count(const uint8_t *body, size_t size) {
    uint64_t count;
    if (size < WORD)
        return SIZE_MAX;
    memcpy(&count, body, WORD);
    return count < size / WORD ? count : SIZE_MAX;
}

bool dn_body_read(uint8_t *body, size_t size, danaus_bytes *parts, size_t count) {
    size_t offset = WORD * (1 + count);
    for (size_t i = 0; i < count; i++) {
        uint64_t part_size;
        memcpy(&part_size, body + WORD * (1 + i), WORD);
        offset = place(offset, part_size);
        if (offset > size || part_size > size - offset)
            return false;
        parts[i] = (danaus_bytes){body + offset, part_size};
        offset += part_size;
    }
    return offset == size;
}

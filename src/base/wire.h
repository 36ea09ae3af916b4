/* Writing and reading messages. Numbers are little-endian, as are all processors we run on. */
#ifndef DN_BASE_WIRE_H
#define DN_BASE_WIRE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A growing run of bytes. Starts zeroed. */
typedef struct dn_buffer {
    uint8_t *data;
    size_t size;
    size_t capacity;
} dn_buffer;

void dn_buffer_free(dn_buffer *buffer);
/* Adds `size` bytes at the end, for the caller to fill. */
uint8_t *dn_buffer_extend(dn_buffer *buffer, size_t size);
/* Removes the first `size` bytes. */
void dn_buffer_consume(dn_buffer *buffer, size_t size);

void dn_put_bytes(dn_buffer *buffer, const void *data, size_t size);
/* With its length and terminator. NULL is written as "". */
void dn_put_text(dn_buffer *buffer, const char *text);

/* A read past the end gives zeros and sets `failed`, so check once, after the last field. */
typedef struct dn_reader {
    const uint8_t *data;
    size_t left;
    bool failed;
} dn_reader;

static inline dn_reader dn_reader_of(const void *data, size_t size) {
    return (dn_reader){.data = data, .left = size};
}

/* Points into the message; NULL when it is too short. */
const void *dn_get_view(dn_reader *reader, size_t size);
void dn_get_bytes(dn_reader *reader, void *into, size_t size);
/* Points into the message; "" when it is malformed. */
const char *dn_get_text(dn_reader *reader);

#define DN_WIRE_NUMBER(name, type)                                                                 \
    static inline void dn_put_##name(dn_buffer *buffer, type value) {                              \
        dn_put_bytes(buffer, &value, sizeof value);                                                \
    }                                                                                              \
    static inline type dn_get_##name(dn_reader *reader) {                                          \
        type value;                                                                                \
        dn_get_bytes(reader, &value, sizeof value);                                                \
        return value;                                                                              \
    }

DN_WIRE_NUMBER(u8, uint8_t)
DN_WIRE_NUMBER(u32, uint32_t)
DN_WIRE_NUMBER(u64, uint64_t)
DN_WIRE_NUMBER(f64, double)

#endif /* DN_BASE_WIRE_H */

#include "base/wire.h"

#include <string.h>

#include "base/error.h"
#include "base/memory.h"

void dn_buffer_free(dn_buffer *buffer) {
    free(buffer->data);
    *buffer = (dn_buffer){0};
}

uint8_t *dn_buffer_extend(dn_buffer *buffer, size_t size) {
    buffer->data = dn_grow(buffer->data, &buffer->capacity, buffer->size + size, 1);
    buffer->size += size;
    return buffer->data + buffer->size - size;
}

void dn_buffer_consume(dn_buffer *buffer, size_t size) {
    DN_ASSERT(size <= buffer->size);
    buffer->size -= size;
    if (buffer->size)
        memmove(buffer->data, buffer->data + size, buffer->size);
}

void dn_put_bytes(dn_buffer *buffer, const void *data, size_t size) {
    if (size)
        memcpy(dn_buffer_extend(buffer, size), data, size);
}

void dn_put_text(dn_buffer *buffer, const char *text) {
    text = text ? text : "";
    size_t size = strlen(text) + 1;
    dn_put_u32(buffer, (uint32_t)size);
    dn_put_bytes(buffer, text, size);
}

const void *dn_get_view(dn_reader *reader, size_t size) {
    if (reader->failed || size > reader->left) {
        reader->failed = true;
        return NULL;
    }
    const uint8_t *view = reader->data;
    reader->data += size;
    reader->left -= size;
    return view;
}

void dn_get_bytes(dn_reader *reader, void *into, size_t size) {
    if (!size)
        return;
    const void *view = dn_get_view(reader, size);
    if (view)
        memcpy(into, view, size);
    else
        memset(into, 0, size);
}

const char *dn_get_text(dn_reader *reader) {
    uint32_t size = dn_get_u32(reader);
    const char *text = dn_get_view(reader, size);
    if (!text || !size || text[size - 1]) {
        reader->failed = true;
        return "";
    }
    return text;
}

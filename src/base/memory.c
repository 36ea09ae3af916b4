#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void *required(void *memory) {
    if (!memory) {
        fputs("danaus: out of memory\n", stderr);
        abort();
    }
    return memory;
}

void *dn_alloc(size_t count, size_t size) {
    return required(calloc(DN_MAX(count, 1), DN_MAX(size, 1)));
}

char *dn_strdup(const char *text) {
    return required(strdup(text));
}

char *dn_format(const char *format, ...) {
    char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    return required(length < 0 ? NULL : text);
}

void *dn_grow(void *items, size_t *capacity, size_t needed, size_t item_size) {
    if (items && needed <= *capacity)
        return items;
    size_t doubled = DN_MAX(*capacity * 2, 8);
    *capacity = DN_MAX(needed, doubled);
    return required(reallocarray(items, *capacity, item_size));
}

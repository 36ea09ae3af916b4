#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MESSAGE_BYTES = 1024 };

static _Thread_local char last_error[MESSAGE_BYTES];

const char *danaus_last_error(void) {
    return last_error;
}

const char *danaus_version(void) {
    return DANAUS_VERSION;
}

static void set_message(const char *format, va_list arguments) {
    char message[MESSAGE_BYTES];
    vsnprintf(message, sizeof message, format, arguments);
    memcpy(last_error, message, strlen(message) + 1);
}

void dn_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    set_message(format, arguments);
    va_end(arguments);
}

void dn_set_system_error(const char *format, ...) {
    int number = errno;
    va_list arguments;
    va_start(arguments, format);
    set_message(format, arguments);
    va_end(arguments);
    dn_set_error("%s: %s", last_error, strerror(number));
    errno = number;
}

void dn_panic(const char *file, int line, const char *what) {
    fprintf(stderr, "danaus: internal error at %s:%d: %s\n", file, line, what);
    abort();
}

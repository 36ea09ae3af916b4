/* Failing with a message, and asserting our own invariants. */
#ifndef DN_BASE_ERROR_H
#define DN_BASE_ERROR_H

#include "danaus/base.h"

/* Sets the message of danaus_last_error. The old message may be among the arguments. */
void dn_set_error(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The same, followed by the text of errno, which it preserves. */
void dn_set_system_error(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Macros, so that the analyser sees which status comes back. */
#define dn_fail(status, ...) (dn_set_error(__VA_ARGS__), (status))
#define dn_fail_errno(...) (dn_set_system_error(__VA_ARGS__), DANAUS_ESYSTEM)

_Noreturn void dn_panic(const char *file, int line, const char *what);

/* On in every build. For our own bugs only: bad input from a user or peer returns an error. */
#define DN_ASSERT(condition) ((condition) ? (void)0 : dn_panic(__FILE__, __LINE__, #condition))

#endif /* DN_BASE_ERROR_H */

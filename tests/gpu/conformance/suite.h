/* What any driver must do, real or a stand-in. It uses no test library, since a machine with a GPU
 * may have none, and no network to fetch one. */
#ifndef TESTS_GPU_CONFORMANCE_SUITE_H
#define TESTS_GPU_CONFORMANCE_SUITE_H

#include "device/device.h"

enum { MIB = 1 << 20 };

typedef struct test {
    const char *name;
    void (*run)(void);
} test;

/* clang-format off */
#define TEST(function) {#function, function}
/* clang-format on */

/* Each list ends with an empty entry. */
extern const test memory_tests[], collective_tests[];
extern const dn_device_ops *gpu;

_Noreturn void fail_at(const char *file, int line, const char *what);
#define CHECK(condition) ((condition) ? (void)0 : fail_at(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == DANAUS_OK)

/* Says that the running test has left out a part that this machine lacks. */
void leave_out(const char *why);

/* Bytes that follow from the seed. */
uint8_t *pattern(size_t size, uint64_t seed);
void *to_device(int device, const void *data, size_t size);
bool device_holds(const void *memory, const void *expected, size_t size);
/* Queues enough on the stream that what follows it is still waiting when the call returns. It
 * zeroes the front of `scratch`. */
void keep_busy(int device, dn_device_stream *stream, void *scratch, size_t size);

/* The other process of a test, which is this program again. */
int help_with_sharing(const char *kind);

#endif /* TESTS_GPU_CONFORMANCE_SUITE_H */

/* Usage: gpu_conformance [PART OF A TEST'S NAME] */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "suite.h"

const dn_device_ops *gpu;

void fail_at(const char *file, int line, const char *what) {
    printf("FAILED\n%s:%d: %s\nThe last error: %s\n", file, line, what, danaus_last_error());
    _exit(EXIT_FAILURE);
}

void leave_out(const char *why) {
    printf("(left out: %s) ", why);
}

uint8_t *pattern(size_t size, uint64_t seed) {
    uint64_t *words = dn_alloc(size / sizeof *words + 1, sizeof *words);
    for (size_t i = 0; i <= size / sizeof *words; i++)
        words[i] = dn_random_next(&seed);
    return (uint8_t *)words;
}

void *to_device(int device, const void *data, size_t size) {
    void *memory;
    OK(gpu->allocate(device, size + 1, &memory));
    OK(dn_device_copy(memory, data, size));
    return memory;
}

bool device_holds(const void *memory, const void *expected, size_t size) {
    void *copy = dn_alloc(size + 1, 1);
    OK(dn_device_copy(copy, memory, size));
    bool same = !memcmp(copy, expected, size);
    free(copy);
    return same;
}

void keep_busy(int device, dn_device_stream *stream) {
    static void *scratch[DN_MAX_DEVICES];
    if (!scratch[device])
        OK(gpu->allocate(device, MIB, &scratch[device]));
    for (int i = 0; i < 100; i++)
        OK(gpu->zero(device, scratch[device], MIB, stream));
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IONBF, 0);
    CHECK(!dn_device_in_use());
    OK(dn_device_open(&gpu));
    if (count == 3)
        return help_with_sharing(arguments[2]);
    dn_device_info info;
    OK(gpu->describe(0, &info));
    printf("%d x %s, through %s\n", gpu->count, info.name, gpu->library);
    const test *lists[] = {memory_tests, collective_tests};
    for (size_t i = 0; i < DN_COUNT(lists); i++) {
        for (const test *next = lists[i]; next->name; next++) {
            if (count == 2 && !strstr(next->name, arguments[1]))
                continue;
            printf("%s ", next->name);
            next->run();
            puts("ok");
        }
    }
    return EXIT_SUCCESS;
}

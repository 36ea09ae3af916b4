/* Usage: [SECONDS_A_TEST=LIMIT] gpu_conformance [PART OF A TEST'S NAME] */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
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

void keep_busy(int device, dn_device_stream *stream, void *scratch, size_t size) {
    for (int i = 0; i < 100; i++)
        OK(gpu->zero(device, scratch, DN_MIN(size, (size_t)MIB / 16), stream));
}

static void open_gpu(void) {
    CHECK(!dn_device_in_use());
    if (dn_device_open(&gpu)) {
        printf("There is no GPU to test: %s\n", danaus_last_error());
        _exit(EXIT_FAILURE);
    }
}

/* Runs the tests from the `*begun`th on, counting each as it begins. */
static void run_tests(const char *wanted, size_t *begun) {
    open_gpu();
    dn_device_info info;
    OK(gpu->describe(0, &info));
    printf("%d x %s, through %s\n", gpu->count, info.name, gpu->library);
    const char *patience = getenv("SECONDS_A_TEST");
    const test *lists[] = {memory_tests, collective_tests};
    size_t number = 0;
    for (size_t i = 0; i < DN_COUNT(lists); i++) {
        for (const test *next = lists[i]; next->name; next++) {
            if (++number <= *begun || !strstr(next->name, wanted))
                continue;
            *begun = number;
            printf("%s ", next->name);
            alarm(patience ? (unsigned)strtoul(patience, NULL, 10) : 0);
            next->run();
            puts("ok");
        }
    }
}

/* Time on a GPU is scarce, so after a failure a new process goes on with the next test. */
int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IONBF, 0);
    if (count == 3) {
        open_gpu();
        return help_with_sharing(arguments[2]);
    }
    size_t *begun =
        mmap(NULL, sizeof *begun, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(begun != MAP_FAILED);
    for (int status = EXIT_SUCCESS;; status = EXIT_FAILURE) {
        size_t before = *begun;
        pid_t child = fork();
        if (!child) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            run_tests(count == 2 ? arguments[1] : "", begun);
            return EXIT_SUCCESS;
        }
        int ending;
        CHECK(child > 0 && waitpid(child, &ending, 0) == child);
        if (!ending)
            return status;
        if (WIFSIGNALED(ending))
            printf("FAILED: %s\n", strsignal(WTERMSIG(ending)));
        if (*begun == before)
            return EXIT_FAILURE;
    }
}

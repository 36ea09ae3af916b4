/* A host whose events are recorded, and procs that are this test program in another role. */
#ifndef TESTS_HOST_RIG_H
#define TESTS_HOST_RIG_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <sys/types.h>

#include "base/clock.h"
#include "base/wire.h"
#include "danaus/host.h"

/* Far beyond what anything takes on a loaded machine: reaching it means a hang. */
#define PATIENCE_NS (120 * DN_SECOND)

enum { MAX_PROCS = 256 };

typedef struct history {
    int pid;
    int starts;
    int ends;
    char *cause;
    char *tail;
    int signal;
    int exit_status;
    bool requested;
    dn_buffer lines[2]; /* of stdout and of stderr, with a terminator once they are asked for */
    uint64_t window_ns;
} history;

typedef struct rig {
    danaus_host *host;
    pthread_mutex_t lock;
    history procs[MAX_PROCS]; /* by id */
    uint64_t last_id;
    char folder[256]; /* its own, and removed with what is in it */
} rig;

int rig_set_up(void **state);
int rig_tear_down(void **state);
#define RIG_TEST(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

/* Fills in the size and the id, and the rig's folder as the directory. Returns the id. */
uint64_t spawn(rig *test, danaus_proc_options options);
#define SHELL(script) ((const char *const[]){"sh", "-c", script, NULL})
/* This program again. Its `main` passes the arguments to the test's own roles. */
#define SELF(...) ((const char *const[]){own_path(), __VA_ARGS__, NULL})
const char *own_path(void);

pid_t await_start(rig *test, uint64_t id);
const history *await_end(rig *test, uint64_t id);
/* Flushes, and returns all that was streamed from that output: 0 for stdout, 1 for stderr. */
const char *streamed(rig *test, uint64_t id, int output);

/* These last until a few more have been asked for. */
const char *path_in(const rig *test, const char *name);
const char *contents(const rig *test, const char *name);
/* Waits until the file holds a line, and returns the number on it. */
long await_number(const rig *test, const char *name);
void write_number(const char *path, long number);

/* Until it is dead, whether or not it has been reaped. */
void await_death(pid_t pid);
bool is_alive(pid_t pid);
size_t count_descriptors(pid_t pid);

/* One round of a wait that began with dn_deadline_ns(PATIENCE_NS). */
void be_patient(uint64_t deadline_ns);
#define AWAIT(condition)                                                                           \
    for (uint64_t until_ns = dn_deadline_ns(PATIENCE_NS); !(condition); be_patient(until_ns))

#define assert_contains(text, part) (strstr(text, part) ? (void)0 : assert_string_equal(text, part))

#endif /* TESTS_HOST_RIG_H */

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <errno.h>
#include <sched.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/thread.h"
#include "link/local.h"

enum { NONE = -1, STOP = -2, SPINS = 2000 };

static atomic_int handed = NONE;

static void *send_and_close(void *unused) {
    for (int fd; (fd = atomic_exchange(&handed, NONE)) != STOP;) {
        if (fd == NONE) {
            sched_yield();
        } else {
            dn_local_send(fd, "x", 1, NULL, 0);
            close(fd);
        }
    }
    return unused;
}

static ssize_t await_packet(int fd) {
    for (int tries = 1;; tries++) {
        char byte;
        int fds[DN_LOCAL_MAX_FDS];
        size_t count;
        ssize_t size = dn_local_receive(fd, &byte, 1, fds, &count);
        if (size >= 0 || errno != EAGAIN)
            return size;
        if (tries % SPINS == 0)
            sched_yield();
    }
}

/* The kernel's race needs two cores, and many tries. */
static void a_last_packet_comes_before_the_end(void **state) {
    (void)state;
    pthread_t sender;
    assert_int_equal(dn_thread_start(&sender, "sender", send_and_close, NULL), DANAUS_OK);
    size_t missed = 0;
    for (uint64_t end_ns = dn_deadline_ns(DN_SECOND); dn_now_ns() < end_ns;) {
        int ends[2];
        assert_int_equal(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends), 0);
        atomic_store(&handed, ends[1]);
        missed += await_packet(ends[0]) != 1;
        assert_int_equal(await_packet(ends[0]), 0);
        close(ends[0]);
    }
    atomic_store(&handed, STOP);
    pthread_join(sender, NULL);
    assert_int_equal(missed, 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(a_last_packet_comes_before_the_end)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

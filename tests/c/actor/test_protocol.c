/* A peer that says something malformed loses its link, and harms nobody else. */
#include <inttypes.h>
#include <poll.h>
#include <stdio.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "actor/node.h"
#include "fixture.h"

static void expect_node_serves(void) {
    send_tag(nodes[2], danaus_port_address(roots[0]), 5);
    expect_tag(roots[0], 5);
    expect_nothing(roots[0]);
}

static void a_bad_greeting_is_hung_up_on(void **state) {
    (void)state;
    char name[32];
    snprintf(name, sizeof name, "node/%016" PRIx64, ids[0]);
    const uint32_t greetings[][4] = {{0x444e0002, 0, 1, 0}, {0x444e0001, 0, 1, 0}};
    const size_t sizes[] = {1, sizeof *greetings - 1, sizeof *greetings};
    int event_fd = eventfd(0, 0);
    for (size_t i = 0; i < DN_COUNT(greetings) * DN_COUNT(sizes) * 3; i++) {
        int fd;
        assert_ok(dn_local_connect(name, SOCK_SEQPACKET, &fd));
        const int not_memory[] = {event_fd, event_fd};
        assert_true(dn_local_send(fd, greetings[i % 2], sizes[i / 2 % 3], not_memory, i / 6) > 0);
        assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 120000), 1);
        char byte;
        assert_int_equal(read(fd, &byte, 1), 0);
        close(fd);
    }
    close(event_fd);
    expect_node_serves();
}

static void send_raw(danaus_node *from, const dn_frame *frame, danaus_bytes part) {
    dn_peer *peer = NULL;
    dn_lock(from);
    DN_ASSERT(dn_peer_reach(from, ids[0], &peer) == DANAUS_OK && peer);
    dn_packet packet = {.head = frame,
                        .parts = &part,
                        .part_count = 1,
                        .body_size = 16 + part.size,
                        .urgent = true};
    from->transport->ops->send(peer->link, &packet);
    dn_unlock(from);
}

static void a_bad_frame_breaks_its_link(void **state) {
    (void)state;
    const dn_frame frames[] = {
        {.type = 200},
        {.type = DN_FRAME_UNCLAIMED},
        {.type = DN_FRAME_SPAWN, .port = DANAUS_ROOT_PORT},
        {.type = DN_FRAME_SPAWN, .port = DN_PORT_ACTOR},
        {.type = DN_FRAME_BOUNCE},
        {.type = DN_FRAME_NOTICE, .tag = 99, .port = DANAUS_ROOT_PORT},
    };
    for (size_t i = 0; i < DN_COUNT(frames); i++) {
        danaus_node *peer = NULL;
        danaus_node_options options = patient_options();
        assert_ok(danaus_node_open(&options, &peer));
        send_raw(peer, &frames[i], (danaus_bytes){"no terminator", 13});
        danaus_call *call = NULL;
        assert_ok(danaus_inspect(peer, ids[0], &call));
        expect_failure(call, DANAUS_CAUSE_UNREACHABLE, "the controller is gone");
        danaus_node_free(peer);
    }
    expect_node_serves();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(a_bad_greeting_is_hung_up_on),
        NODE_TEST(a_bad_frame_breaks_its_link),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

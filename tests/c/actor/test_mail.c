#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "fixture.h"

enum { KIB = 1024, MIB = 1024 * KIB };

static danaus_bytes filled(size_t size, int value) {
    return (danaus_bytes){memset(dn_alloc(size, 1), value, size), size};
}

static bool is_filled(danaus_bytes part, size_t size, int value) {
    const uint8_t *data = part.data;
    return part.size == size &&
           (!size || (data[0] == (uint8_t)value && memcmp(data, data + 1, size - 1) == 0));
}

static danaus_status send_filled(danaus_node *from, danaus_address to, uint64_t tag, size_t size,
                                 uint64_t timeout_ns) {
    danaus_bytes part = filled(size, (int)tag);
    danaus_envelope envelope = envelope_to(&to, tag);
    envelope.parts = &part;
    envelope.part_count = 1;
    envelope.timeout_ns = timeout_ns;
    danaus_status status = danaus_send(from, &envelope);
    free(part.data);
    return status;
}

static void limit_mailboxes(int node, uint64_t bytes) {
    danaus_node_configure(nodes[node], &(danaus_node_options){.size = sizeof(danaus_node_options),
                                                              .mailbox_bytes = bytes});
}

static void parts_arrive_whole_and_aligned_at_any_size(void **state) {
    (void)state;
    const size_t sizes[] = {0, 1, 15, 4096, 256 * KIB - 64, 256 * KIB, 3 * MIB + 1};
    for (int node = 0; node < 2; node++) {
        danaus_port *port = danaus_port_open(nodes[node]);
        danaus_address to = danaus_port_address(port);
        for (size_t i = 0; i < DN_COUNT(sizes); i++) {
            danaus_bytes parts[] = {filled(3, 1), filled(sizes[i], 2), {0}, filled(5, 3)};
            danaus_envelope envelope = envelope_to(&to, i);
            envelope.parts = parts;
            envelope.part_count = DN_COUNT(parts);
            envelope.first_rank = 7;
            envelope.from = roots[0];
            assert_ok(danaus_send(nodes[0], &envelope));
            danaus_message *message = expect(port, DANAUS_MESSAGE);
            assert_int_equal(message->rank, 7);
            assert_int_equal(message->from.node, ids[0]);
            assert_int_equal(message->from.port, DANAUS_ROOT_PORT);
            assert_int_equal(message->part_count, DN_COUNT(parts));
            for (size_t k = 0; k < DN_COUNT(parts); k++) {
                assert_int_equal(message->parts[k].size, parts[k].size);
                assert_memory_equal(message->parts[k].data, parts[k].data, parts[k].size);
                assert_int_equal((uintptr_t)message->parts[k].data % 16, 0);
                free(parts[k].data);
            }
            danaus_message_free(message);
        }
    }
}

enum { MESSAGES_EACH = 1500 };

static size_t size_of(uint64_t tag) {
    uint64_t draw = dn_mix(tag);
    return draw % 97 == 0 ? 300 * KIB : draw % 13 == 0 ? draw % (100 * KIB) : draw % 200;
}

typedef struct sender {
    danaus_node *node;
    danaus_address to;
    uint64_t first_tag;
    pthread_t thread;
} sender;

static void *send_many(void *context) {
    const sender *self = context;
    for (uint64_t tag = self->first_tag; tag < self->first_tag + MESSAGES_EACH; tag++)
        DN_ASSERT(send_filled(self->node, self->to, tag, size_of(tag), PATIENCE_NS) == DANAUS_OK);
    return NULL;
}

static void each_senders_mail_stays_in_order_under_pressure(void **state) {
    (void)state;
    danaus_port *port = danaus_port_open(nodes[0]);
    sender senders[2 * NODES];
    uint64_t next[DN_COUNT(senders)];
    for (size_t i = 0; i < DN_COUNT(senders); i++) {
        limit_mailboxes((int)i / 2, i / 2 % 2 ? 64 * KIB : 8 * MIB);
        next[i] = i * MESSAGES_EACH;
        senders[i] = (sender){nodes[i / 2], danaus_port_address(port), next[i], 0};
        assert_int_equal(pthread_create(&senders[i].thread, NULL, send_many, &senders[i]), 0);
    }
    for (size_t i = 0; i < DN_COUNT(senders) * MESSAGES_EACH; i++) {
        danaus_message *message = expect(port, DANAUS_MESSAGE);
        uint64_t tag = message->tag;
        assert_int_equal(tag, next[tag / MESSAGES_EACH]++);
        assert_true(is_filled(message->parts[0], size_of(tag), (int)tag));
        danaus_message_free(message);
    }
    for (size_t i = 0; i < DN_COUNT(senders); i++)
        pthread_join(senders[i].thread, NULL);
    expect_nothing(port);
}

static uint64_t fill_mailbox(int from, danaus_address to) {
    uint64_t count = 0;
    danaus_status status;
    while (!(status = send_filled(nodes[from], to, count, KIB, 0)))
        assert_in_range(++count, 1, 2 * 64);
    assert_int_equal(status, DANAUS_EFULL);
    return count;
}

static void a_full_mailbox_refuses_mail_and_holds_up_no_other(void **state) {
    (void)state;
    limit_mailboxes(0, 64 * KIB);
    danaus_port *full = danaus_port_open(nodes[1]), *other = danaus_port_open(nodes[1]);
    danaus_address to = danaus_port_address(full);
    uint64_t count = fill_mailbox(0, to);
    assert_int_equal(send_filled(nodes[0], to, 0, 1, DN_MILLISECOND), DANAUS_EFULL);
    send_tag(nodes[0], danaus_port_address(other), 5);
    expect_tag(other, 5);
    for (uint64_t tag = 0; tag < count; tag++)
        expect_tag(full, tag);
    expect_nothing(full);
    send_tag(nodes[0], to, count);
    expect_tag(full, count);
}

static void a_cast_reaches_all_or_none(void **state) {
    (void)state;
    limit_mailboxes(0, 64 * KIB);
    fill_mailbox(0, danaus_port_address(roots[2]));
    danaus_envelope envelope = {.nodes = &ids[1], .count = 3, .port = DANAUS_ROOT_PORT};
    assert_int_equal(danaus_send(nodes[0], &envelope), DANAUS_EFULL);
    synchronise(0, 1);
    expect_nothing(roots[1]);
}

static void two_that_flood_each_other_both_get_an_error(void **state) {
    (void)state;
    uint64_t counts[2];
    for (int i = 0; i < 2; i++) {
        limit_mailboxes(i, 64 * KIB);
        counts[i] = fill_mailbox(i, danaus_port_address(roots[!i]));
    }
    for (int i = 0; i < 2; i++)
        for (uint64_t tag = 0; tag < counts[i]; tag++)
            expect_tag(roots[!i], tag);
}

static void *close_port(void *port) {
    danaus_port_free(port);
    return NULL;
}

static void a_wait_for_room_ends_with_the_port(void **state) {
    (void)state;
    limit_mailboxes(0, 64 * KIB);
    danaus_port *port = danaus_port_open(nodes[1]);
    danaus_address to = danaus_port_address(port);
    fill_mailbox(0, to);
    pthread_t closer;
    assert_int_equal(pthread_create(&closer, NULL, close_port, port), 0);
    send_tag(nodes[0], to, 1);
    pthread_join(closer, NULL);
    expect_cause(roots[0], DANAUS_UNDELIVERED, "closed");
}

static void bad_envelopes_are_refused_at_once(void **state) {
    (void)state;
    danaus_address to = danaus_port_address(roots[1]);
    danaus_envelope envelope = envelope_to(&to, 0);
    danaus_bytes parts[] = {{NULL, (size_t)11 << 30}, {NULL, SIZE_MAX - 8}};
    envelope.parts = parts;
    for (envelope.part_count = 1; envelope.part_count <= 2; envelope.part_count++)
        assert_int_equal(danaus_send(nodes[0], &envelope), DANAUS_ETOOBIG);
    assert_int_equal(send_filled(nodes[0], (danaus_address){0}, 0, 1, 0), DANAUS_EINVAL);
    envelope = envelope_to(&to, 0);
    assert_int_equal(danaus_spawn(nodes[0], &envelope, "", NULL), DANAUS_EINVAL);
    envelope.from = roots[0];
    assert_int_equal(danaus_spawn(nodes[0], &envelope, "", NULL), DANAUS_EINVAL);
    envelope.first_rank = 1;
    danaus_call *call;
    assert_int_equal(danaus_call_start(nodes[0], &envelope, &call), DANAUS_EINVAL);
    assert_int_equal(danaus_stop(nodes[0], ids, 1, 64, "", NULL), DANAUS_EINVAL);
    danaus_node *node;
    danaus_node_options lone_id = {.size = sizeof lone_id, .id = 5};
    assert_int_equal(danaus_node_open(&lone_id, &node), DANAUS_EINVAL);
}

static void each_receiver_of_a_large_cast_has_its_own_copy(void **state) {
    (void)state;
    danaus_bytes part = filled(MIB, 9);
    danaus_envelope envelope = {
        .nodes = ids, .count = NODES, .port = DANAUS_ROOT_PORT, .parts = &part, .part_count = 1};
    assert_ok(danaus_send(nodes[0], &envelope));
    free(part.data);
    for (int i = 0; i < NODES; i++) {
        danaus_message *message = expect(roots[i], DANAUS_MESSAGE);
        assert_int_equal(message->rank, i);
        assert_true(is_filled(message->parts[0], MIB, 9));
        memset(message->parts[0].data, 0, MIB);
        danaus_message_free(message);
    }
}

static void large_messages_that_are_kept_stay_intact_and_hold_no_descriptors(void **state) {
    (void)state;
    enum { KEPT = 40, SIZE = 300 * KIB };
    danaus_message *kept[KEPT];
    synchronise(0, 1);
    size_t descriptors = count_descriptors();
    for (int tag = 0; tag < 2 * KEPT; tag++) {
        assert_ok(send_filled(nodes[0], danaus_port_address(roots[1]), tag, SIZE, 0));
        danaus_message *message = expect(roots[1], DANAUS_MESSAGE);
        if (tag % 2)
            danaus_message_free(message);
        else
            kept[tag / 2] = message;
    }
    assert_in_range(count_descriptors(), 0, descriptors + KEPT / 2);
    for (int i = 0; i < KEPT; i++) {
        assert_true(is_filled(kept[i]->parts[0], SIZE, 2 * i));
        danaus_message_free(kept[i]);
    }
    wait_until(count_mappings("danaus-bulk") == 0);
}

static void a_closed_port_sends_mail_back_unless_that_is_quiet(void **state) {
    (void)state;
    danaus_port *port = danaus_port_open(nodes[1]);
    danaus_address to = danaus_port_address(port);
    send_tag(nodes[0], to, 1);
    expect_tag(port, 1);
    danaus_port_free(port);
    danaus_envelope quiet = envelope_to(&to, 2);
    quiet.from = roots[0];
    quiet.quiet = true;
    assert_ok(danaus_send(nodes[0], &quiet));
    send_tag(nodes[0], to, 3);
    danaus_message *back = expect(roots[0], DANAUS_UNDELIVERED);
    assert_int_equal(back->tag, 3);
    assert_memory_equal(&back->from, &to, sizeof to);
    danaus_message_free(back);
    expect_nothing(roots[0]);
}

static void a_call_gathers_one_reply_from_each_rank_in_order_of_arrival(void **state) {
    (void)state;
    danaus_envelope envelope = {.nodes = ids, .count = NODES, .port = DANAUS_ROOT_PORT};
    danaus_call *call = NULL;
    assert_ok(danaus_call_start(nodes[0], &envelope, &call));
    for (int rank = NODES - 1, replies = 1; rank >= 0; rank--, replies++) {
        assert_int_equal(danaus_call_wait(call, SIZE_MAX, 0), DANAUS_ETIMEDOUT);
        danaus_message *request = expect(roots[rank], DANAUS_MESSAGE);
        danaus_address reply_to = request->reply_to;
        reply_tag(nodes[rank], request, 10);
        danaus_envelope again = envelope_to(&reply_to, 11);
        again.first_rank = (uint32_t)rank;
        assert_ok(danaus_send(nodes[rank], &again));
        assert_ok(danaus_call_wait(call, replies, PATIENCE_NS));
        danaus_message *reply = danaus_call_take(call);
        assert_int_equal(reply->rank, rank);
        assert_int_equal(reply->tag, 10);
        danaus_message_free(reply);
        assert_null(danaus_call_take(call));
    }
    expect_success(call);
}

/* Each request is answered by the next node, so replies come over new links and from the caller. */
static void *answer_by_proxy(void *context) {
    for (int round = 0; round < *(int *)context; round++)
        for (int rank = 0; rank < NODES; rank++)
            reply_tag(nodes[(rank + round) % NODES], expect(roots[rank], DANAUS_MESSAGE), 0);
    return NULL;
}

static void a_gather_ends_whoever_replies(void **state) {
    (void)state;
    int rounds = 2000;
    pthread_t thread;
    assert_int_equal(pthread_create(&thread, NULL, answer_by_proxy, &rounds), 0);
    danaus_envelope envelope = {.nodes = ids, .count = NODES, .port = DANAUS_ROOT_PORT};
    for (int round = 0; round < rounds; round++) {
        danaus_call *call = NULL;
        assert_ok(danaus_call_start(nodes[0], &envelope, &call));
        uint64_t deadline_ns = dn_deadline_ns(PATIENCE_NS);
        expect_success(call);
        assert_true(dn_now_ns() < deadline_ns); /* a lost wake-up ends only with the timeout */
    }
    pthread_join(thread, NULL);
}

static void await_descriptor(int fd) {
    assert_int_equal(poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 120000), 1);
    eventfd_t count;
    eventfd_read(fd, &count);
}

static void expect_ready(danaus_port *port, uint64_t tag) {
    danaus_message *ready = expect(port, DANAUS_READY);
    assert_int_equal(ready->tag, tag);
    danaus_message_free(ready);
}

static void a_descriptor_tells_of_calls_and_mail_with_no_thread_waiting(void **state) {
    (void)state;
    danaus_port *waker = danaus_port_open(nodes[0]), *channel = danaus_port_open(nodes[0]);
    int fd;
    assert_ok(danaus_port_fd(waker, &fd));
    for (uint64_t round = 0; round < 20; round++) {
        danaus_call *call = call_tag(0, NULL, danaus_port_address(roots[1]), 0);
        danaus_call_notify(call, SIZE_MAX, waker, round);
        reply_tag(nodes[1], expect(roots[1], DANAUS_MESSAGE), 0);
        await_descriptor(fd);
        expect_ready(waker, round);
        expect_success(call);

        danaus_port_notify(channel, waker, round);
        send_tag(nodes[1], danaus_port_address(channel), round);
        await_descriptor(fd);
        expect_ready(waker, round);
        expect_tag(channel, round);
    }
    expect_nothing(waker);
}

static void a_wait_is_interrupted_by_request_or_by_a_watched_descriptor(void **state) {
    (void)state;
    danaus_port *port = danaus_port_open(nodes[0]);
    danaus_port_interrupt(port);
    assert_int_equal(danaus_receive(port, DANAUS_ANY, PATIENCE_NS, NULL), DANAUS_EINTR);
    expect_nothing(port);
    int fd = eventfd(0, 0);
    assert_ok(danaus_port_watch(port, fd));
    for (int round = 0; round < 3; round++) {
        eventfd_write(fd, 1);
        assert_int_equal(danaus_receive(port, DANAUS_ANY, PATIENCE_NS, NULL), DANAUS_EINTR);
    }
    assert_ok(danaus_port_watch(port, -1));
    close(fd);
}

static void *close_node(void *node) {
    danaus_node_close(node, PATIENCE_NS);
    return NULL;
}

static void closing_ends_waits_and_first_sends_what_is_queued(void **state) {
    (void)state;
    enum { COUNT = 40 };
    for (int tag = 0; tag < COUNT; tag++)
        assert_ok(send_filled(nodes[1], danaus_port_address(roots[0]), tag, 200 * KIB, 0));
    pthread_t closer;
    assert_int_equal(pthread_create(&closer, NULL, close_node, nodes[1]), 0);
    assert_int_equal(danaus_receive(roots[1], DANAUS_ANY, PATIENCE_NS, NULL), DANAUS_ECLOSED);
    pthread_join(closer, NULL);
    assert_int_equal(send_filled(nodes[1], danaus_port_address(roots[0]), 0, 1, 0), DANAUS_ECLOSED);
    for (int tag = 0; tag < COUNT; tag++)
        expect_tag(roots[0], tag);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(parts_arrive_whole_and_aligned_at_any_size),
        NODE_TEST(each_senders_mail_stays_in_order_under_pressure),
        NODE_TEST(a_full_mailbox_refuses_mail_and_holds_up_no_other),
        NODE_TEST(a_cast_reaches_all_or_none),
        NODE_TEST(two_that_flood_each_other_both_get_an_error),
        NODE_TEST(a_wait_for_room_ends_with_the_port),
        NODE_TEST(bad_envelopes_are_refused_at_once),
        NODE_TEST(each_receiver_of_a_large_cast_has_its_own_copy),
        NODE_TEST(large_messages_that_are_kept_stay_intact_and_hold_no_descriptors),
        NODE_TEST(a_closed_port_sends_mail_back_unless_that_is_quiet),
        NODE_TEST(a_call_gathers_one_reply_from_each_rank_in_order_of_arrival),
        NODE_TEST(a_gather_ends_whoever_replies),
        NODE_TEST(a_descriptor_tells_of_calls_and_mail_with_no_thread_waiting),
        NODE_TEST(a_wait_is_interrupted_by_request_or_by_a_watched_descriptor),
        NODE_TEST(closing_ends_waits_and_first_sends_what_is_queued),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

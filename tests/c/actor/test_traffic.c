/* Mail between hosts, over real connections. */
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "actor/node.h"
#include "hosts.h"
#include "link/exchange.h"

enum { LARGE = 3 * DN_MAX_INLINE_BODY + 5, WIDE = 3 * DN_FAN_OUT };

static danaus_status send_bytes(danaus_node *from, const uint64_t *to, size_t count, uint64_t tag,
                                size_t size, danaus_call **call) {
    danaus_bytes part = {memset(dn_alloc(1, size + 1), (int)tag, size), size};
    danaus_envelope envelope = {.nodes = to,
                                .count = count,
                                .port = DANAUS_ROOT_PORT,
                                .tag = tag,
                                .parts = &part,
                                .part_count = 1};
    danaus_status status =
        call ? danaus_call_start(from, &envelope, call) : danaus_send(from, &envelope);
    free(part.data);
    return status;
}

/* Then writes over it, as a receiver may. */
static void check_bytes(const danaus_message *message, uint64_t tag, size_t size) {
    assert_int_equal(message->tag, tag);
    assert_int_equal(message->parts[0].size, size);
    uint8_t *bytes = message->parts[0].data;
    assert_true(!size || (bytes[0] == (uint8_t)tag && !memcmp(bytes, bytes + 1, size - 1)));
    memset(bytes, (int)~tag, size);
}

static void expect_bytes(danaus_node *node, uint64_t tag, size_t size) {
    danaus_message *message = expect(danaus_node_root(node), DANAUS_MESSAGE);
    check_bytes(message, tag, size);
    danaus_message_free(message);
}

static void each_receiver_gets_a_body_of_its_own(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *first = far_proc(&worker);
    /* The last is on the same host as the first, but reached through the gateway. */
    danaus_node *all[] = {nodes[0],          near_proc(nodes[0]),
                          worker.node,       first,
                          far_proc(&worker), claim_proc(&worker, danaus_proc_id(first, worker.id))};
    uint64_t to[DN_COUNT(all)], tag = 0;
    for (size_t i = 0; i < DN_COUNT(all); i++)
        to[i] = danaus_node_id(all[i]);
    const size_t sizes[] = {0, DN_MAX_INLINE_BODY - 64, DN_MAX_INLINE_BODY - 63, LARGE};
    for (size_t from = 0; from < DN_COUNT(all); from++)
        for (const size_t *size = sizes; size < sizes + DN_COUNT(sizes); size++) {
            assert_ok(send_bytes(all[from], to, DN_COUNT(to), ++tag, *size, NULL));
            for (size_t i = 0; i < DN_COUNT(all); i++) {
                assert_ok(send_bytes(all[from], &to[i], 1, tag + 1, *size, NULL));
                expect_bytes(all[i], tag, *size);
                expect_bytes(all[i], tag + 1, *size);
            }
        }
}

static size_t size_of(uint64_t tag) {
    return tag % 64 == 0 ? LARGE : tag % 16 == 0 ? DN_MAX_EXPRESS_BODY : tag;
}

static void broken_connections_lose_and_repeat_nothing(void **state) {
    (void)state;
    enum { ROUNDS = 24, BURST = 40 };
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *ends[] = {near_proc(nodes[0]), far_proc(&worker)};
    uint64_t to[] = {danaus_node_id(ends[1]), danaus_node_id(ends[0])};
    for (uint64_t first = 0; first < (uint64_t)ROUNDS * BURST; first += BURST) {
        for (uint64_t tag = first; tag < first + BURST; tag++)
            for (int i = 0; i < 2; i++)
                assert_ok(send_bytes(ends[i], &to[i], 1, tag, size_of(tag), NULL));
        for (uint64_t tag = first; tag < first + BURST; tag++) {
            for (int i = 0; i < 2; i++)
                expect_bytes(ends[i], tag, size_of(tag));
            if (tag == first)
                break_connections(first % (UINT64_C(2) * BURST) ? nodes[0] : worker.node);
        }
    }
    assert_true(traffic_of(nodes[0]).connections >= ROUNDS / 2);
    expect_nothing(danaus_node_root(ends[0]));
    expect_nothing(danaus_node_root(ends[1]));
    expect_nothing(roots[0]);
}

static void a_far_mailbox_has_a_bound(void **state) {
    (void)state;
    enum { MAILBOX = 1 << 20, SIZE = 64 << 10 };
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *far = far_proc(&worker);
    uint64_t to = danaus_node_id(far), sent = 0;
    danaus_node_configure(
        nodes[0], &(danaus_node_options){sizeof(danaus_node_options), .mailbox_bytes = MAILBOX});
    while (send_bytes(nodes[0], &to, 1, sent, SIZE, NULL) == DANAUS_OK)
        assert_in_range(++sent, 1, MAILBOX / SIZE + 2);
    for (uint64_t tag = 0; tag < sent; tag++)
        expect_bytes(far, tag, SIZE);
    wait_until(send_bytes(nodes[0], &to, 1, 0, SIZE, NULL) == DANAUS_OK);
}

static void large_mail_that_waits_takes_few_descriptors(void **state) {
    (void)state;
    enum { COUNT = 100, SIZE = DN_MAX_INLINE_BODY };
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *far = far_proc(&worker);
    uint64_t to = danaus_node_id(far);
    dn_lock(worker.node);
    size_t before = count_descriptors(), sent = 0;
    while (sent < COUNT && send_bytes(nodes[0], &to, 1, sent, SIZE, NULL) == DANAUS_OK)
        sent++;
    size_t during = count_descriptors();
    dn_unlock(worker.node);
    assert_in_range(during, 0, before + COUNT / 2);
    assert_int_equal(sent, COUNT);
    for (uint64_t tag = 0; tag < COUNT; tag++)
        expect_bytes(far, tag, SIZE);
}

static void mail_for_a_far_port_that_is_closed_comes_back(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_port *channel = danaus_port_open(far_proc(&worker));
    danaus_address address = danaus_port_address(channel);
    send_tag(nodes[0], address, 1);
    expect_tag(channel, 1);
    danaus_port_free(channel);
    send_tag(nodes[0], address, 2);
    expect_cause(roots[0], DANAUS_UNDELIVERED, "the port is closed");
}

typedef struct gathering {
    danaus_call *call;
    _Atomic bool done;
} gathering;

static void *gather(void *context) {
    gathering *self = context;
    self->done = danaus_call_wait(self->call, SIZE_MAX, DANAUS_FOREVER) == DANAUS_OK;
    return NULL;
}

/* A gather's caller is woken by the last reply alone, wherever that is from. */
static void a_gather_counts_near_and_far_replies(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *members[] = {near_proc(nodes[0]), far_proc(&worker)};
    danaus_node *callers[] = {nodes[0], near_proc(nodes[0])};
    uint64_t to[] = {danaus_node_id(members[0]), danaus_node_id(members[1])};
    for (int turn = 0; turn < 16; turn++) {
        gathering wait = {0};
        pthread_t thread;
        assert_ok(send_bytes(callers[turn / 8], to, 2, 0, 0, &wait.call));
        assert_int_equal(pthread_create(&thread, NULL, gather, &wait), 0);
        for (int i = turn; i < turn + 2; i++) {
            reply_tag(members[i % 2], expect(danaus_node_root(members[i % 2]), DANAUS_MESSAGE), 0);
            pause_briefly();
        }
        wait_until(wait.done);
        pthread_join(thread, NULL);
        danaus_call_free(wait.call);
    }
}

static void casts_slices_and_direct_mail_keep_their_order_through_the_tree(void **state) {
    (void)state;
    host workers[WIDE];
    danaus_node *members[WIDE];
    uint64_t to[WIDE];
    for (size_t i = 0; i < WIDE; i++) {
        workers[i] = open_host();
        attach(nodes[0], &workers[i]);
        members[i] = far_proc(&workers[i]);
        to[i] = danaus_node_id(members[i]);
    }
    for (uint64_t round = 0; round < 3; round++) {
        danaus_call *call = NULL;
        assert_ok(send_bytes(nodes[0], to, WIDE, 1, round ? LARGE : 9, NULL));
        assert_ok(send_bytes(nodes[0], to + WIDE / 2, WIDE / 2, 2, 9, NULL));
        for (size_t i = 0; i < WIDE; i++) {
            assert_ok(send_bytes(nodes[0], &to[i], 1, 3, 9, NULL));
            if (round == 2 && i % 3 == 0)
                break_connections(workers[i].node);
        }
        assert_ok(send_bytes(nodes[0], to, WIDE, 4, 9, &call));
        for (size_t i = 0; i < WIDE; i++) {
            expect_bytes(members[i], 1, round ? LARGE : 9);
            if (i >= WIDE / 2)
                expect_bytes(members[i], 2, 9);
            expect_bytes(members[i], 3, 9);
            danaus_message *request = expect(danaus_node_root(members[i]), DANAUS_MESSAGE);
            assert_int_equal(request->rank, i);
            reply_tag(members[i], request, i);
        }
        assert_ok(danaus_call_wait(call, SIZE_MAX, PATIENCE_NS));
        for (danaus_message *reply; (reply = danaus_call_take(call)); danaus_message_free(reply))
            assert_int_equal(reply->from.node, to[reply->tag]);
        danaus_call_free(call);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NETWORK_TEST(each_receiver_gets_a_body_of_its_own),
        NETWORK_TEST(broken_connections_lose_and_repeat_nothing),
        NETWORK_TEST(a_far_mailbox_has_a_bound),
        NETWORK_TEST(large_mail_that_waits_takes_few_descriptors),
        NETWORK_TEST(mail_for_a_far_port_that_is_closed_comes_back),
        NETWORK_TEST(a_gather_counts_near_and_far_replies),
        NETWORK_TEST(casts_slices_and_direct_mail_keep_their_order_through_the_tree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Streams and listeners, over loopback. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <poll.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/thread.h"
#include "link/channel.h"
#include "link/listener.h"

static const dn_key KEY = {{1}}, OTHER_KEY = {{2}};
static const dn_stream_options OPTIONS = {.purpose = "test", .version = 3, .key = &KEY};
static const dn_patience PATIENT = {DANAUS_FOREVER, -1};

typedef struct pair {
    dn_listener *listener;
    dn_stream *near, *far;
} pair;

static dn_listener *listen_at(const char *text, const dn_stream_options *options) {
    dn_address address;
    dn_listener *listener = NULL;
    assert_int_equal(dn_address_parse(&address, text), DANAUS_OK);
    dn_listener_open(&address, options, &listener);
    return listener;
}

static pair join(dn_listener *listener, const dn_stream_options *options) {
    pair ends = {.listener = listener};
    assert_int_equal(dn_stream_connect(dn_listener_address(listener), options, PATIENT, &ends.near),
                     DANAUS_OK);
    assert_int_equal(dn_listener_accept(listener, PATIENT, &ends.far), DANAUS_OK);
    return ends;
}

static pair open_pair(const dn_stream_options *options) {
    return join(listen_at("127.0.0.1:0", options), options);
}

static void close_pair(pair ends) {
    dn_stream_close(ends.near);
    dn_stream_close(ends.far);
    dn_listener_close(ends.listener);
}

static void assert_said(const char *words) {
    if (!strstr(danaus_last_error(), words))
        fail_msg("'%s' lacks '%s'", danaus_last_error(), words);
}

enum { FLOW_BYTES = 6 << 20 };

static uint8_t byte_at(size_t place) {
    return (uint8_t)(place * 131 + (place >> 11));
}

static void *send_flow(void *stream) {
    uint8_t *data = dn_alloc(FLOW_BYTES, 1);
    for (size_t i = 0; i < FLOW_BYTES; i++)
        data[i] = byte_at(i);
    for (size_t done = 0, turn = 0; done < FLOW_BYTES;) {
        struct iovec parts[3];
        for (size_t i = 0; i < DN_COUNT(parts); i++) {
            uint64_t draw = dn_mix(++turn);
            parts[i] =
                (struct iovec){data + done, DN_MIN(draw >> (45 + draw % 19), FLOW_BYTES - done)};
            done += parts[i].iov_len;
        }
        DN_ASSERT(!dn_stream_send(stream, parts, DN_COUNT(parts), PATIENT));
    }
    free(data);
    return NULL;
}

static void *receive_flow(void *stream) {
    uint8_t *data = dn_alloc(FLOW_BYTES, 1);
    for (size_t done = 0, size; done < FLOW_BYTES; done += size) {
        uint64_t draw = dn_mix(done + 1);
        size = DN_MIN(1 + (draw >> (45 + draw % 19)), FLOW_BYTES - done);
        DN_ASSERT(!dn_stream_receive(stream, data + done, size, PATIENT));
    }
    for (size_t i = 0; i < FLOW_BYTES; i++)
        DN_ASSERT(data[i] == byte_at(i));
    free(data);
    return NULL;
}

static void flow_both_ways(pair ends) {
    pthread_t threads[3];
    assert_int_equal(dn_thread_start(&threads[0], "send", send_flow, ends.near), DANAUS_OK);
    assert_int_equal(dn_thread_start(&threads[1], "send", send_flow, ends.far), DANAUS_OK);
    assert_int_equal(dn_thread_start(&threads[2], "receive", receive_flow, ends.near), DANAUS_OK);
    receive_flow(ends.far);
    for (size_t i = 0; i < DN_COUNT(threads); i++)
        pthread_join(threads[i], NULL);
    close_pair(ends);
}

static void bytes_arrive_whole_and_in_order(void **state) {
    (void)state;
    dn_stream_options options = OPTIONS;
    options.greeting = "hi";
    options.greeting_size = 2;
    options.bulk = true;
    pair ends = open_pair(&options);
    const dn_stream_facts *facts = dn_stream_about(ends.far);
    assert_true(facts->encrypted);
    assert_int_equal(facts->host, dn_host_id());
    assert_int_equal(facts->greeting.left, 2);
    assert_memory_equal(facts->greeting.data, "hi", 2);
    assert_string_equal(facts->peer.text, dn_stream_about(ends.near)->own.text);
    flow_both_ways(ends);
}

static void only_bulk_goes_in_the_clear_and_only_if_both_agree(void **state) {
    (void)state;
    dn_stream_options bulk = OPTIONS;
    bulk.bulk = true;
    setenv("DANAUS_ENCRYPT_BULK", "0", 1);
    pair ends = join(listen_at("127.0.0.1:0", &OPTIONS), &bulk);
    assert_true(dn_stream_about(ends.near)->encrypted);
    close_pair(ends);

    ends = open_pair(&bulk);
    assert_false(dn_stream_about(ends.near)->encrypted);
    dn_stream *stranger;
    bulk.key = &OTHER_KEY;
    assert_int_equal(
        dn_stream_connect(dn_listener_address(ends.listener), &bulk, PATIENT, &stranger),
        DANAUS_EAUTH);
    flow_both_ways(ends);
    unsetenv("DANAUS_ENCRYPT_BULK");
}

static void a_refusal_names_its_cause(void **state) {
    (void)state;
    const struct {
        dn_stream_options options;
        danaus_status status;
        const char *words;
    } cases[] = {
        {{.purpose = "test", .version = 3, .key = &OTHER_KEY}, DANAUS_EAUTH, "DANAUS_KEY_FILE"},
        {{.purpose = "heal", .version = 3, .key = &KEY},
         DANAUS_EPROTOCOL,
         "the test protocol, not the heal"},
        {{.purpose = "test", .version = 4, .key = &KEY}, DANAUS_EPROTOCOL, "version 3 of the test"},
        {{.purpose = "test", .version = 2, .key = &KEY}, DANAUS_EPROTOCOL, "we speak version 2"},
    };
    dn_listener *listener = listen_at("127.0.0.1:0", &OPTIONS);
    for (size_t i = 0; i < DN_COUNT(cases); i++) {
        dn_stream *stream;
        assert_int_equal(
            dn_stream_connect(dn_listener_address(listener), &cases[i].options, PATIENT, &stream),
            cases[i].status);
        assert_said(cases[i].words);
    }
    pair ends = join(listener, &OPTIONS);
    assert_null(dn_listener_take(listener));
    close_pair(ends);
}

static void trusting_ends_need_no_common_key(void **state) {
    (void)state;
    dn_stream_options other = OPTIONS;
    other.key = &OTHER_KEY;
    setenv("DANAUS_TRUST_ALL_CONNECTIONS", "1", 1);
    close_pair(join(listen_at("127.0.0.1:0", &OPTIONS), &other));
    close_pair(open_pair(&OPTIONS));
    unsetenv("DANAUS_TRUST_ALL_CONNECTIONS");
}

/* A stream settles whom it trusts when it is dialled, and a listener's when its caller speaks. */
static danaus_status dial_with_trust(bool dialler_trusts, const dn_key *key) {
    dn_stream_options options = OPTIONS;
    options.key = key;
    dn_listener *listener = listen_at("127.0.0.1:0", &OPTIONS);
    dn_stream *stream;
    setenv("DANAUS_TRUST_ALL_CONNECTIONS", dialler_trusts ? "1" : "0", 1);
    danaus_status status = dn_stream_dial(dn_listener_address(listener), &options, &stream);
    setenv("DANAUS_TRUST_ALL_CONNECTIONS", dialler_trusts ? "0" : "1", 1);
    while (!status && !(status = dn_stream_advance(stream)) && !dn_stream_ready(stream))
        status = dn_stream_wait(stream, POLLIN, PATIENT);
    dn_stream_close(stream);
    dn_listener_close(listener);
    unsetenv("DANAUS_TRUST_ALL_CONNECTIONS");
    return status;
}

static void one_ends_trust_does_not_lower_the_others_guard(void **state) {
    (void)state;
    for (int dialler_trusts = 0; dialler_trusts < 2; dialler_trusts++) {
        assert_int_equal(dial_with_trust(dialler_trusts, &OTHER_KEY), DANAUS_EAUTH);
        assert_int_equal(dial_with_trust(dialler_trusts, &KEY), DANAUS_OK);
    }
}

static void waits_end_and_harm_nothing(void **state) {
    (void)state;
    pair ends = open_pair(&OPTIONS);
    char byte = 'x';
    int bell = eventfd(1, 0);
    assert_int_equal(dn_stream_receive(ends.far, &byte, 1, (dn_patience){0, -1}), DANAUS_ETIMEDOUT);
    assert_int_equal(dn_stream_receive(ends.far, &byte, 1, (dn_patience){DANAUS_FOREVER, bell}),
                     DANAUS_EABORTED);
    assert_int_equal(dn_stream_send(ends.near, &(struct iovec){"y", 1}, 1, PATIENT), DANAUS_OK);
    dn_stream_close(ends.near);
    ends.near = NULL;
    assert_int_equal(dn_stream_receive(ends.far, &byte, 1, PATIENT), DANAUS_OK);
    assert_int_equal(byte, 'y');
    assert_int_equal(dn_stream_receive(ends.far, &byte, 1, PATIENT), DANAUS_EPEER);
    assert_false(dn_stream_severed(ends.far));
    close(bell);
    close_pair(ends);
}

static void a_reset_is_told_from_a_close(void **state) {
    (void)state;
    pair ends = open_pair(&OPTIONS);
    struct linger at_once = {.l_onoff = 1};
    setsockopt(dn_stream_fd(ends.near), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    dn_stream_close(ends.near);
    ends.near = NULL;
    assert_int_equal(dn_stream_receive(ends.far, &(char){0}, 1, PATIENT), DANAUS_EPEER);
    assert_true(dn_stream_severed(ends.far));
    close_pair(ends);
}

static void a_channel_refuses_a_huge_length_after_the_frames_before_it(void **state) {
    (void)state;
    pair ends = open_pair(&OPTIONS);
    dn_channel channel = {.stream = ends.far, .max_frame = 100};
    ends.far = NULL;
    struct iovec bytes = {"\2\0\0\0hi\xff\xff\xff\x7f", 10};
    assert_int_equal(dn_stream_send(ends.near, &bytes, 1, PATIENT), DANAUS_OK);
    danaus_status status;
    for (bool more; !(status = dn_channel_read(&channel, &more));)
        dn_stream_wait(channel.stream, POLLIN, PATIENT);
    assert_int_equal(status, DANAUS_EPROTOCOL);
    dn_reader frame;
    assert_true(dn_channel_next(&channel, &frame));
    assert_int_equal(frame.left, 2);
    assert_false(dn_channel_next(&channel, &frame));
    dn_channel_close(&channel);
    close_pair(ends);
}

static void addresses_of_both_families(void **state) {
    (void)state;
    const char *const good[][2] = {{"tcp://10.1.2.3:80", "10.1.2.3:80"},
                                   {"http://localhost:1/", "127.0.0.1:1"},
                                   {"[fd00::0:1]:65535", "[fd00::1]:65535"},
                                   {"[::ffff:1.2.3.4]:5", "1.2.3.4:5"}};
    const char *const bad[] = {"", "10.1.2.3", "::1:80", "a b:1", "1.2.3.4:65536", "1.2.3.4:1x"};
    dn_address address;
    for (size_t i = 0; i < DN_COUNT(good); i++) {
        assert_int_equal(dn_address_parse(&address, good[i][0]), DANAUS_OK);
        assert_string_equal(address.text, good[i][1]);
    }
    for (size_t i = 0; i < DN_COUNT(bad); i++)
        assert_int_equal(dn_address_parse(&address, bad[i]), DANAUS_EINVAL);
    dn_listener *listener = listen_at("[::1]:0", &OPTIONS);
    if (!listener)
        skip();
    close_pair(join(listener, &OPTIONS));
}

static void one_setting_picks_the_interface(void **state) {
    (void)state;
    dn_address own;
    char name[IF_NAMESIZE];
    unsetenv("DANAUS_INTERFACE");
    assert_int_equal(dn_interface_join("http://localhost:1"), DANAUS_OK);
    assert_int_equal(dn_interface_join("127.0.0.1:1"), DANAUS_OK);
    assert_int_equal(dn_interface_get(&own), DANAUS_ENOTFOUND);
    setenv("DANAUS_INTERFACE", "127.0.0.2", 1);
    assert_int_equal(dn_interface_get(&own), DANAUS_OK);
    assert_string_equal(own.text, "127.0.0.2:0");
    assert_int_equal(dn_interface_name(&own, name), DANAUS_OK);
    setenv("DANAUS_INTERFACE", name, 1);
    assert_int_equal(dn_interface_get(&own), DANAUS_OK);
    assert_true(dn_address_is_loopback(&own));
    setenv("DANAUS_INTERFACE", "no-such", 1);
    assert_int_equal(dn_interface_get(&own), DANAUS_EINVAL);
    assert_said("'no-such'");
    unsetenv("DANAUS_INTERFACE");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bytes_arrive_whole_and_in_order),
        cmocka_unit_test(only_bulk_goes_in_the_clear_and_only_if_both_agree),
        cmocka_unit_test(a_refusal_names_its_cause),
        cmocka_unit_test(trusting_ends_need_no_common_key),
        cmocka_unit_test(one_ends_trust_does_not_lower_the_others_guard),
        cmocka_unit_test(waits_end_and_harm_nothing),
        cmocka_unit_test(a_reset_is_told_from_a_close),
        cmocka_unit_test(a_channel_refuses_a_huge_length_after_the_frames_before_it),
        cmocka_unit_test(addresses_of_both_families),
        cmocka_unit_test(one_setting_picks_the_interface),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

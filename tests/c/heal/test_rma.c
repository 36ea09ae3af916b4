#include "bed.h"

#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "link/guard.h"
#include "link/local.h"
#include "rma/words.h"

static danaus_status open_region(dn_rma_reader *reader, uint64_t key) {
    size_t size;
    return dn_rma_open(reader, key, patiently(), &size);
}

static void await_descriptors(size_t count) {
    for (uint64_t deadline_ns = patiently(); open_descriptors() != count; usleep(1000))
        assert_true(dn_now_ns() < deadline_ns);
}

static void a_request_waits_until_the_region_is_published(void **state) {
    (void)state;
    pair both = pair_start();
    size_t size;
    assert_int_equal(dn_rma_open(both.reader, 5, 0, &size), DANAUS_ETIMEDOUT);
    uint64_t seen = 0;
    assert_int_equal(dn_rma_await_request(both.owner, &seen), DANAUS_OK);
    assert_true(dn_rma_wanted(both.owner, 5));
    assert_false(dn_rma_wanted(both.owner, 6));

    publish_bytes(both.owner, 5, "abcdef", 6);
    assert_false(dn_rma_wanted(both.owner, 5));
    assert_int_equal(dn_rma_open(both.reader, 5, patiently(), &size), DANAUS_OK);
    assert_int_equal(size, 6);
    char text[4] = "";
    assert_int_equal(dn_rma_read(both.reader, 5, 2, text, 3, -1), DANAUS_OK);
    assert_string_equal(text, "cde");
    pair_free(both);
}

static void a_read_outside_a_region_touches_nothing(void **state) {
    (void)state;
    pair both = pair_start();
    publish_bytes(both.owner, 1, "abcdef", 6);
    char text[8] = "intact";
    assert_int_equal(dn_rma_read(both.reader, 1, 0, text, 1, -1), DANAUS_ENOTFOUND);
    assert_int_equal(open_region(both.reader, 1), DANAUS_OK);
    assert_int_equal(dn_rma_read(both.reader, 1, 4, text, 3, -1), DANAUS_ERANGE);
    assert_int_equal(dn_rma_read(both.reader, 1, SIZE_MAX, text, 2, -1), DANAUS_ERANGE);
    assert_string_equal(text, "intact");
    pair_free(both);
}

static void a_published_region_cannot_change(void **state) {
    (void)state;
    pair both = pair_start();
    dn_rma_region region;
    assert_int_equal(dn_rma_region_create(&region, 8), DANAUS_OK);
    dn_rma_region kept = {dup(region.fd)};
    assert_int_equal(dn_rma_publish(both.owner, 1, region), DANAUS_OK);
    assert_int_not_equal(dn_rma_region_write(kept, 0, "x", 1), DANAUS_OK);
    assert_int_equal(dn_rma_publish(both.owner, 1, kept), DANAUS_EINVAL);
    pair_free(both);
}

static void only_a_pin_keeps_a_region_behind_its_owner(void **state) {
    (void)state;
    pair both = pair_start();
    assert_int_equal(dn_rma_pin(both.reader, 2), DANAUS_OK);
    assert_int_equal(dn_rma_request(both.reader, 3), DANAUS_OK);
    uint64_t seen = 0;
    assert_int_equal(dn_rma_await_request(both.owner, &seen), DANAUS_OK);
    assert_int_equal(dn_rma_lowest_pin(both.owner), 2);
    size_t idle = open_descriptors();

    publish_bytes(both.owner, 1, "a", 1);
    publish_bytes(both.owner, 2, "b", 1);
    dn_rma_advance(both.owner, 10);
    /* While there is a pin, it is the reader's next word that frees regions. */
    assert_int_equal(dn_rma_pin(both.reader, 2), DANAUS_OK);
    await_descriptors(idle + 1);
    assert_int_equal(open_region(both.reader, 1), DANAUS_ENOTFOUND);
    assert_int_equal(open_region(both.reader, 2), DANAUS_OK);
    assert_int_equal(open_region(both.reader, 3), DANAUS_ENOTFOUND);

    assert_int_equal(dn_rma_pin(both.reader, 3), DANAUS_OK);
    await_descriptors(idle);
    pair_free(both);
}

static void a_dropped_reader_loses_even_what_it_has_open(void **state) {
    (void)state;
    pair both = pair_start();
    publish_bytes(both.owner, 4, "a", 1);
    assert_int_equal(dn_rma_pin(both.reader, 4), DANAUS_OK);
    assert_int_equal(open_region(both.reader, 4), DANAUS_OK);
    char byte;
    dn_rma_drop_readers(both.owner, 3);
    assert_int_equal(dn_rma_read(both.reader, 4, 0, &byte, 1, -1), DANAUS_OK);
    dn_rma_drop_readers(both.owner, 4);
    assert_int_equal(open_region(both.reader, 5), DANAUS_EPEER);
    assert_int_equal(dn_rma_read(both.reader, 4, 0, &byte, 1, -1), DANAUS_EPEER);
    assert_true(dn_rma_lowest_pin(both.owner) == DN_RMA_NO_PIN);
    pair_free(both);
}

static void a_stopped_owner_fails_every_wait_and_leaves_nothing(void **state) {
    (void)state;
    size_t before = open_descriptors();
    pair both = pair_start();
    publish_bytes(both.owner, 1, "a", 1);
    assert_int_equal(dn_rma_request(both.reader, 2), DANAUS_OK);
    dn_rma_owner_stop(both.owner);
    uint64_t seen = 0;
    assert_int_equal(dn_rma_await_request(both.owner, &seen), DANAUS_ECLOSED);
    assert_int_equal(open_region(both.reader, 2), DANAUS_EPEER);
    dn_rma_reader *late;
    danaus_status status = dn_rma_connect(address_of(both.owner).text, DANAUS_FOREVER, &late);
    if (!status) {
        status = open_region(late, 1);
        dn_rma_close(late);
    }
    assert_int_equal(status, DANAUS_EPEER);
    pair_free(both);
    assert_int_equal(open_descriptors(), before);
}

static void requests_are_bounded_and_bad_addresses_refused(void **state) {
    (void)state;
    pair both = pair_start();
    for (uint64_t key = 0; key < DN_RMA_MAX_REQUESTS; key++)
        assert_int_equal(dn_rma_request(both.reader, key), DANAUS_OK);
    assert_int_equal(dn_rma_request(both.reader, 100), DANAUS_EFULL);
    assert_int_equal(dn_rma_pin(both.reader, 1), DANAUS_OK);
    publish_bytes(both.owner, 100, "a", 1);
    assert_int_equal(open_region(both.reader, 100), DANAUS_OK);
    dn_rma_reader *other;
    assert_int_equal(dn_rma_connect("pigeon:loft", DANAUS_FOREVER, &other), DANAUS_EINVAL);
    dn_locator_text newer = address_of(both.owner);
    newer.text[strlen("rma")]++;
    assert_int_equal(dn_rma_connect(newer.text, DANAUS_FOREVER, &other), DANAUS_EINVAL);
    pair_free(both);
}

static void a_reader_that_talks_nonsense_is_hung_up_on(void **state) {
    (void)state;
    pair both = pair_start();
    int stranger;
    dn_locator owner;
    assert_int_equal(dn_locator_parse(&owner, dn_rma_owner_address(both.owner)), DANAUS_OK);
    assert_int_equal(dn_door_knock(&owner, SOCK_SEQPACKET, &stranger), DANAUS_OK);
    dn_rma_word message = {.verb = DN_RMA_REFUSE, .key = 1};
    publish_bytes(both.owner, 1, "a", 1);
    assert_int_equal(dn_local_send(stranger, &message, sizeof message, NULL, 0), sizeof message);
    poll(&(struct pollfd){.fd = stranger, .events = POLLIN}, 1, dn_poll_timeout_ms(patiently()));
    assert_int_equal(read(stranger, &message, sizeof message), 0);
    dn_guard_close(stranger);
    assert_int_equal(open_region(both.reader, 1), DANAUS_OK);
    pair_free(both);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_request_waits_until_the_region_is_published),
        cmocka_unit_test(a_read_outside_a_region_touches_nothing),
        cmocka_unit_test(a_published_region_cannot_change),
        cmocka_unit_test(only_a_pin_keeps_a_region_behind_its_owner),
        cmocka_unit_test(a_dropped_reader_loses_even_what_it_has_open),
        cmocka_unit_test(a_stopped_owner_fails_every_wait_and_leaves_nothing),
        cmocka_unit_test(requests_are_bounded_and_bad_addresses_refused),
        cmocka_unit_test(a_reader_that_talks_nonsense_is_hung_up_on),
    };
    return run_on_each_transport(tests, DN_COUNT(tests));
}

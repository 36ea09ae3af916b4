#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <string.h>

#include "base/memory.h"
#include "base/random.h"
#include "link/bell.h"
#include "link/body.h"
#include "link/ring.h"

static dn_ring ring;

static size_t size_of(uint64_t number) {
    uint64_t draw = dn_mix(number);
    return draw % 50 ? draw % 300 : draw % 100 ? draw % DN_RING_MAX_RECORD : DN_RING_MAX_RECORD;
}

static bool write_record(dn_ring_writer *writer, uint64_t number, size_t size) {
    void *record = dn_ring_reserve(writer, size);
    if (record) {
        memset(record, (int)number, size);
        dn_ring_commit(writer, size);
    }
    return record != NULL;
}

static bool check_record(void *context, const uint8_t *record, size_t size) {
    uint64_t number = (*(uint64_t *)context)++;
    assert_int_equal(size, size_of(number));
    assert_true(!size || (record[0] == (uint8_t)number && record[size - 1] == (uint8_t)number));
    return true;
}

static void records_come_out_as_they_went_in(void **state) {
    (void)state;
    memset(&ring, 0, sizeof ring);
    dn_ring_writer writer = {.ring = &ring};
    dn_ring_reader reader = {.ring = &ring};
    uint64_t written = 0, read = 0, seed = 1, times_full = 0;
    for (int round = 0; round < 200; round++) {
        bool full = false;
        for (uint64_t left = dn_random_below(&seed, 400); left && !full; left--)
            written += !(full = !write_record(&writer, written, size_of(written)));
        assert_true(dn_ring_read(&reader, check_record, &read));
        assert_int_equal(read, written);
        assert_int_equal(dn_ring_take_request(&reader), full);
        times_full += full;
    }
    assert_in_range(times_full, 10, 190);
}

static bool touch_record(void *context, const uint8_t *record, size_t size) {
    (void)context;
    assert_true(record >= ring.data && record + size <= ring.data + sizeof ring.data);
    return true;
}

static void a_ring_in_light_use_stays_on_its_first_page(void **state) {
    (void)state;
    memset(&ring, 0, sizeof ring);
    dn_ring_writer writer = {.ring = &ring};
    dn_ring_reader reader = {.ring = &ring};
    for (int round = 0; round < 1000; round++) {
        assert_true(write_record(&writer, 1, 200));
        assert_true(dn_ring_read(&reader, touch_record, NULL));
    }
    for (size_t at = 4096 - offsetof(dn_ring, data); at < 65536; at++)
        assert_int_equal(ring.data[at], 0);
}

static void a_damaged_ring_is_never_read_out_of_bounds(void **state) {
    (void)state;
    uint64_t seed = 1, refused = 0;
    for (int round = 0; round < 5000; round++) {
        memset(&ring, 0, offsetof(dn_ring, data));
        dn_ring_writer writer = {.ring = &ring};
        for (int i = 0; i < 3; i++)
            write_record(&writer, 1, 8);
        size_t at = dn_random_below(&seed, offsetof(dn_ring, data) + writer.head);
        ((uint8_t *)&ring)[at] ^= 1 + dn_random_below(&seed, 255);
        refused += !dn_ring_read(&(dn_ring_reader){.ring = &ring}, touch_record, NULL);
    }
    assert_true(refused > 0);
}

static void a_body_reads_back_and_every_cut_of_it_fails(void **state) {
    (void)state;
    danaus_bytes parts[] = {{"one", 3}, {0}, {"three", 5}}, read[64] = {{0}};
    size_t size = dn_body_size(parts, DN_COUNT(parts));
    uint8_t *body = dn_alloc(size, 1);
    dn_body_write(body, parts, DN_COUNT(parts));
    for (size_t cut = 0; cut <= size; cut++) {
        size_t count = dn_body_count(body, cut);
        assert_int_equal(count != SIZE_MAX && dn_body_read(body, cut, read, count), cut == size);
    }
    assert_memory_equal(read[2].data, "three", 5);
    for (size_t at = 0; at < 4 * sizeof(uint64_t); at++) {
        body[at] ^= 0x80;
        size_t count = dn_body_count(body, size);
        assert_false(count != SIZE_MAX && dn_body_read(body, size, read, count));
        body[at] ^= 0x80;
    }
    free(body);
}

static void add_slot(void *context, uint32_t slot) {
    *(uint64_t *)context = *(uint64_t *)context * 10000 + slot;
}

static void a_bell_gives_each_mark_once(void **state) {
    (void)state;
    dn_bell bell = {0};
    const uint32_t slots[] = {4095, 64, 3, 64};
    for (size_t i = 0; i < DN_COUNT(slots); i++)
        dn_bell_mark(&bell, slots[i]);
    uint64_t seen = 0;
    dn_bell_collect(&bell, add_slot, &seen);
    dn_bell_collect(&bell, add_slot, &seen);
    assert_int_equal(seen, 300644095);
    assert_false(dn_bell_is_marked(&bell));
}

static void a_bell_rings_once_a_sleep_and_only_for_sleepers(void **state) {
    (void)state;
    dn_bell bell = {0};
    dn_bell_memo memo = {0};
    for (int round = 0; round < 2; round++) {
        uint32_t ticket = dn_bell_arm(&bell, dn_class_of(3));
        dn_bell_ring(&bell, dn_class_of(4), &memo);
        assert_int_equal(dn_bell_sleep(&bell, ticket, dn_class_of(3), 0), DANAUS_ETIMEDOUT);
        dn_bell_ring(&bell, dn_class_of(3), &memo);
        dn_bell_ring(&bell, dn_class_of(3), &memo);
        assert_int_equal(bell.rung, ticket + 1);
    }
}

static void a_countdown_rings_for_its_last_message_and_after(void **state) {
    (void)state;
    dn_bell bell = {0};
    uint64_t key = DN_KEY_COUNTED | 7 << DN_CLASS_BITS;
    uint64_t rival = key + (DN_BELL_COUNTDOWNS << DN_CLASS_BITS);
    dn_bell_start_countdown(&bell, key, 3);
    dn_bell_start_countdown(&bell, rival, 3);
    assert_true(dn_bell_count_down(&bell, rival));
    dn_bell_cancel_countdown(&bell, rival);
    for (int message = 1; message <= 4; message++)
        assert_int_equal(dn_bell_count_down(&bell, key), message >= 3);
    dn_bell_start_countdown(&bell, rival, 3);
    assert_false(dn_bell_count_down(&bell, rival));
    dn_bell_cancel_countdown(&bell, rival);
    assert_true(dn_bell_count_down(&bell, rival));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(records_come_out_as_they_went_in),
        cmocka_unit_test(a_ring_in_light_use_stays_on_its_first_page),
        cmocka_unit_test(a_damaged_ring_is_never_read_out_of_bounds),
        cmocka_unit_test(a_body_reads_back_and_every_cut_of_it_fails),
        cmocka_unit_test(a_bell_gives_each_mark_once),
        cmocka_unit_test(a_bell_rings_once_a_sleep_and_only_for_sleepers),
        cmocka_unit_test(a_countdown_rings_for_its_last_message_and_after),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

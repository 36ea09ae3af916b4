#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/error.h"
#include "base/map.h"
#include "base/random.h"
#include "base/wire.h"

static void a_map_agrees_with_an_array(void **state) {
    (void)state;
    enum { KEYS = 300 };
    char values[KEYS];
    void *expected[KEYS] = {0};
    dn_map map = {0};
    uint64_t seed = 1;
    for (int i = 0; i < 100000; i++) {
        uint64_t key = dn_random_below(&seed, KEYS);
        assert_ptr_equal(dn_map_get(&map, key), expected[key]);
        if (dn_random_below(&seed, 2)) {
            expected[key] = &values[key];
            dn_map_put(&map, key, expected[key]);
        } else {
            assert_ptr_equal(dn_map_remove(&map, key), expected[key]);
            expected[key] = NULL;
        }
    }
    size_t seen = 0;
    for (size_t cursor = 0; dn_map_next(&map, &cursor);)
        seen++;
    assert_int_equal(seen, map.count);
    dn_map_free(&map);
}

static void a_message_reads_back_and_every_cut_of_it_fails(void **state) {
    (void)state;
    dn_buffer buffer = {0};
    dn_put_u64(&buffer, 7);
    dn_put_text(&buffer, "seven");
    for (size_t size = 0; size <= buffer.size; size++) {
        dn_reader reader = dn_reader_of(buffer.data, size);
        assert_int_equal(dn_get_u64(&reader), size < 8 ? 0 : 7);
        assert_string_equal(dn_get_text(&reader), size < buffer.size ? "" : "seven");
        assert_int_equal(reader.failed, size < buffer.size);
    }
    dn_buffer_free(&buffer);
}

static void an_error_can_wrap_the_last_one(void **state) {
    (void)state;
    dn_set_error("inner");
    assert_int_equal(dn_fail(DANAUS_EPEER, "outer: %s", danaus_last_error()), DANAUS_EPEER);
    assert_string_equal(danaus_last_error(), "outer: inner");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_map_agrees_with_an_array),
        cmocka_unit_test(a_message_reads_back_and_every_cut_of_it_fails),
        cmocka_unit_test(an_error_can_wrap_the_last_one),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "base/memory.h"
#include "danaus/mesh.h"

#define LABELS(...) ((const char *const[]){__VA_ARGS__})
#define SIZES(...) ((const size_t[]){__VA_ARGS__})
#define assert_ranks(shape, ...)                                                                   \
    check_ranks(shape, SIZES(__VA_ARGS__), DN_COUNT(SIZES(__VA_ARGS__)))

static danaus_shape grid(void) {
    danaus_shape shape;
    assert_int_equal(danaus_shape_init(LABELS("hosts", "gpus"), SIZES(2, 6), 2, &shape), DANAUS_OK);
    return shape;
}

static void check_ranks(const danaus_shape *shape, const size_t *expected, size_t count) {
    size_t ranks[12];
    assert_int_equal(danaus_shape_count(shape), count);
    danaus_shape_ranks(shape, ranks);
    for (size_t position = 0; position < count; position++) {
        assert_int_equal(ranks[position], expected[position]);
        assert_int_equal(danaus_shape_rank(shape, position), expected[position]);
    }
}

static void positions_count_in_row_major_order(void **state) {
    (void)state;
    danaus_shape shape = grid();
    size_t coordinates[2];
    danaus_shape_coordinates(&shape, 8, coordinates);
    assert_memory_equal(coordinates, SIZES(1, 2), sizeof coordinates);
    assert_ranks(&shape, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11);
}

static void views_of_views_keep_the_ranks_of_the_whole(void **state) {
    (void)state;
    danaus_shape shape = grid();
    assert_int_equal(danaus_shape_select(&shape, "gpus", 1, SIZE_MAX, 2, &shape), DANAUS_OK);
    assert_ranks(&shape, 1, 3, 5, 7, 9, 11);
    assert_int_equal(danaus_shape_at(&shape, "gpus", 2, &shape), DANAUS_OK);
    assert_ranks(&shape, 5, 11);
    assert_int_equal(danaus_shape_select(&shape, "hosts", 1, 2, SIZE_MAX, &shape), DANAUS_OK);
    assert_int_equal(danaus_shape_at(&shape, "hosts", 0, &shape), DANAUS_OK);
    assert_int_equal(shape.dim_count, 0);
    assert_ranks(&shape, 11);
}

static void a_split_infers_one_size(void **state) {
    (void)state;
    danaus_shape shape = grid();
    assert_int_equal(danaus_shape_split(&shape, "gpus", LABELS("dp", "tp"), SIZES(0, 2), 2, &shape),
                     DANAUS_OK);
    assert_int_equal(danaus_shape_split(&shape, "hosts", LABELS("pp"), SIZES(0), 1, &shape),
                     DANAUS_OK);
    assert_int_equal(danaus_shape_at(&shape, "dp", 2, &shape), DANAUS_OK);
    assert_string_equal(shape.dims[0].label, "pp");
    assert_ranks(&shape, 4, 5, 10, 11);
}

static void only_contiguous_ranks_flatten(void **state) {
    (void)state;
    danaus_shape shape = grid(), view;
    assert_int_equal(danaus_shape_select(&shape, "gpus", 2, 4, 1, &view), DANAUS_OK);
    assert_int_equal(danaus_shape_flatten(&view, "all", &view), DANAUS_EINVAL);
    assert_int_equal(danaus_shape_select(&view, "hosts", 1, 2, 1, &view), DANAUS_OK);
    assert_int_equal(danaus_shape_flatten(&view, "all", &view), DANAUS_OK);
    assert_int_equal(view.dim_count, 1);
    assert_ranks(&view, 8, 9);
}

static void a_refusal_says_why_and_changes_nothing(void **state) {
    (void)state;
    danaus_shape shape = grid();
    assert_int_equal(danaus_shape_at(&shape, "racks", 0, &shape), DANAUS_ENOTFOUND);
    assert_non_null(strstr(danaus_last_error(), "racks"));
    assert_int_equal(danaus_shape_at(&shape, "hosts", 2, &shape), DANAUS_ERANGE);
    assert_int_equal(danaus_shape_select(&shape, "gpus", 6, 9, 1, &shape), DANAUS_EINVAL);
    assert_int_equal(danaus_shape_select(&shape, "gpus", 0, 6, 0, &shape), DANAUS_EINVAL);
    const size_t bad_sizes[][2] = {{0, 0}, {0, 4}, {2, 2}, {SIZE_MAX, SIZE_MAX}};
    for (size_t i = 0; i < DN_COUNT(bad_sizes); i++)
        assert_int_equal(
            danaus_shape_split(&shape, "gpus", LABELS("a", "b"), bad_sizes[i], 2, &shape),
            DANAUS_EINVAL);
    assert_int_equal(danaus_shape_split(&shape, "gpus", LABELS("hosts"), SIZES(0), 1, &shape),
                     DANAUS_EINVAL);
    assert_string_equal(shape.dims[1].label, "gpus");
    assert_ranks(&shape, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11);
}

static void shapes_past_the_limits_are_refused(void **state) {
    (void)state;
    danaus_shape shape = grid();
    const char *labels[DANAUS_MAX_DIMS + 1] = {0};
    size_t sizes[DANAUS_MAX_DIMS + 1] = {0};
    assert_int_equal(danaus_shape_init(labels, sizes, DANAUS_MAX_DIMS + 1, &shape), DANAUS_EINVAL);
    assert_int_equal(danaus_shape_init(labels, sizes, 1, &shape), DANAUS_EINVAL);
    assert_int_equal(danaus_shape_split(&shape, "gpus", labels, sizes, DANAUS_MAX_DIMS, &shape),
                     DANAUS_EINVAL);
    assert_int_equal(danaus_shape_init(LABELS("a", "b"), SIZES(SIZE_MAX / 2, 3), 2, &shape),
                     DANAUS_EINVAL);
    shape.dims[1].stride = SIZE_MAX / 4;
    assert_int_equal(danaus_shape_check(&shape), DANAUS_EINVAL);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(positions_count_in_row_major_order),
        cmocka_unit_test(views_of_views_keep_the_ranks_of_the_whole),
        cmocka_unit_test(a_split_infers_one_size),
        cmocka_unit_test(only_contiguous_ranks_flatten),
        cmocka_unit_test(a_refusal_says_why_and_changes_nothing),
        cmocka_unit_test(shapes_past_the_limits_are_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

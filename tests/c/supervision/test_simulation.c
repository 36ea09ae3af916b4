/* Usage: supervision_simulation [FIRST_SEED COUNT] */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "world.h"

enum { SEEDS = 3000 };

static uint64_t first_seed = 1, seed_count = SEEDS;

static void supervision_keeps_its_promises_under_random_faults(void **state) {
    (void)state;
    sim_totals totals = {0};
    for (uint64_t i = 0; i < seed_count; i++)
        simulate(first_seed + i, &totals);
    if (seed_count < SEEDS)
        return;
    /* The checks mean little unless the runs reach these. */
    const uint64_t reached[] = {totals.failures, totals.deaths, totals.abandoned, totals.borrowed,
                                totals.unborn};
    for (size_t i = 0; i < DN_COUNT(reached); i++)
        assert_in_range(reached[i], seed_count / 10, UINT32_MAX);
}

int main(int argc, char **argv) {
    if (argc == 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(supervision_keeps_its_promises_under_random_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* What the tree and the lanes are for, in virtual time. Host 0 calls. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "world.h"

/* With 24 workers, host 1 passes casts on to hosts 2 and 3. */
enum { WORKERS = 24, FORWARDER = 1, LARGE = 4 << 20 };

static world *open_star(size_t workers) {
    world *all = world_open(0, workers + 1);
    for (size_t i = 1; i <= workers; i++)
        world_connect(all, 0, i);
    return all;
}

static void cast(world *all, dn_cargo_role role, size_t size) {
    size_t count = (all->host_count - 1) * NODES;
    size_t *receivers = dn_alloc(count, sizeof *receivers);
    for (size_t i = 0; i < count; i++)
        receivers[i] = NODES + i;
    world_send(all, 0, receivers, count, role, size);
    free(receivers);
}

static size_t count_replies(const world *all) {
    size_t count = 0;
    for (size_t node = NODES; node < all->host_count * NODES; node++)
        count += world_received(all, node, 0);
    return count;
}

static void carry_all(world *all) {
    world_dial(all);
    for (size_t i = all->busy_count; i--;)
        world_carry(all->busy[i], SIZE_MAX);
}

static void a_call_costs_each_host_the_same_however_many_there_are(void **state) {
    (void)state;
    for (size_t workers = DN_FAN_OUT; workers <= 512; workers *= 4) {
        world *all = open_star(workers);
        cast(all, DN_CARGO_CALL, 2);
        world_run(all);
        assert_int_equal(count_replies(all), workers * NODES);
        assert_int_equal(all->hosts[0].shipments, 2 * DN_FAN_OUT);
        for (size_t i = 1; i <= workers; i++)
            assert_in_range(all->hosts[i].shipments, 2, 2 + 2 * DN_FAN_OUT);
        world_close(all);
    }
}

static void a_slow_member_holds_back_no_reply_for_long(void **state) {
    (void)state;
    world *all = open_star(WORKERS);
    all->hosts[2].ended[1] = true;
    cast(all, DN_CARGO_CALL, 2);
    world_run(all);
    assert_true(count_replies(all) < WORKERS * NODES - 1);
    for (int level = 0; level < 2; level++) {
        world_pass_time(all, 50 * DN_MILLISECOND);
        world_run(all);
    }
    assert_int_equal(count_replies(all), WORKERS * NODES - 1);
    world_close(all);
}

static void a_large_reply_goes_directly_and_is_not_waited_for(void **state) {
    (void)state;
    world *all = open_star(WORKERS);
    cast(all, DN_CARGO_CALL, 2);
    while (all->duty_count < (size_t)WORKERS * NODES)
        carry_all(all);
    for (size_t i = all->duty_count; i--;)
        if (all->duties[i].node / NODES == 2)
            world_reply(all, i, DN_MAX_EXPRESS_BODY + 1);
    world_run(all);
    assert_int_equal(count_replies(all), WORKERS * NODES);
    world_close(all);
}

static void a_dead_forwarder_costs_no_time(void **state) {
    (void)state;
    world *all = open_star(WORKERS);
    cast(all, DN_CARGO_PLAIN, 2);
    world_send(all, 0, &(size_t){(size_t)2 * NODES}, 1, DN_CARGO_PLAIN, 2);
    world_carry(all->hosts[0].sides[2], SIZE_MAX);
    assert_int_equal(world_received(all, 0, (size_t)2 * NODES), 0);
    world_kill(all, FORWARDER);
    world_run(all);
    assert_true(world_is_complete(all));
    world_close(all);
}

static void a_frozen_forwarder_is_waited_for_once(void **state) {
    (void)state;
    world *all = open_star(WORKERS);
    all->hosts[FORWARDER].frozen = true;
    cast(all, DN_CARGO_CALL, 2);
    world_run(all);
    assert_int_equal(count_replies(all), (WORKERS - 3) * NODES);
    for (uint64_t waited_ns = 0; waited_ns <= DN_DETOUR_NS; waited_ns += DN_PULSE_NS) {
        world_pass_time(all, DN_PULSE_NS);
        world_run(all);
    }
    assert_int_equal(count_replies(all), (WORKERS - 1) * NODES);
    for (size_t calls = 2; calls < 10; calls++) {
        cast(all, DN_CARGO_CALL, 2);
        world_run(all);
        assert_int_equal(count_replies(all), calls * (WORKERS - 1) * NODES);
        world_pass_time(all, DN_PULSE_NS);
        world_run(all);
    }
    world_close(all);
}

static void workers_that_cannot_reach_each_other_are_seldom_waited_for(void **state) {
    (void)state;
    enum { SECONDS = 600 };
    world *all = open_star(WORKERS);
    world_connect(all, FORWARDER, 2);
    all->hosts[FORWARDER].sides[2]->cut_off = true;
    size_t waits = 0;
    for (int second = 0; second < SECONDS; second++) {
        if (world_is_complete(all))
            cast(all, DN_CARGO_PLAIN, 2);
        world_run(all);
        waits += !world_is_complete(all);
        world_pass_time(all, DN_SECOND);
        world_run(all);
    }
    assert_in_range(waits, 1, SECONDS / 20);
    world_close(all);
}

static void others_mail_and_pulses_overtake_a_large_message(void **state) {
    (void)state;
    world *all = open_star(1);
    side *out = all->hosts[0].sides[1];
    const dn_lane *answers = &all->hosts[1].sides[0]->session.lanes[DN_EXPRESS];
    size_t first = NODES, second = NODES + 1;
    world_send(all, 1, &first, 1, DN_CARGO_PLAIN, LARGE);
    world_send(all, 1, &first, 1, DN_CARGO_PLAIN, 2);
    world_carry(out, DN_MAX_CHUNK / 2);
    world_send(all, 1, &second, 1, DN_CARGO_PLAIN, 2);
    world_end_node(all, 1);
    world_send(all, first, &(size_t){0}, 1, DN_CARGO_PLAIN, 2);
    world_carry(all->hosts[1].sides[0], SIZE_MAX);
    world_pass_time(all, DN_PULSE_NS);
    world_carry(out, DN_MAX_CHUNK);
    assert_int_equal(world_received(all, 1, second), 1);
    assert_int_equal(answers->confirmed, 1);
    assert_int_equal(world_received(all, 1, first), 0);
    world_run(all);
    assert_true(world_is_complete(all));
    world_close(all);
}

static void what_is_confirmed_is_let_go_of(void **state) {
    (void)state;
    world *all = open_star(WORKERS);
    dn_exchange *caller = &all->hosts[0].exchange;
    cast(all, DN_CARGO_PLAIN, DN_MAX_INLINE_BODY + 1);
    world_run(all);
    assert_true(dn_exchange_hurry(caller));
    cast(all, DN_CARGO_PLAIN, 2);
    assert_false(dn_exchange_hurry(caller));
    world_run(all);
    assert_true(dn_exchange_hurry(caller));
    world_close(all);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_costs_each_host_the_same_however_many_there_are),
        cmocka_unit_test(a_slow_member_holds_back_no_reply_for_long),
        cmocka_unit_test(a_large_reply_goes_directly_and_is_not_waited_for),
        cmocka_unit_test(a_dead_forwarder_costs_no_time),
        cmocka_unit_test(a_frozen_forwarder_is_waited_for_once),
        cmocka_unit_test(workers_that_cannot_reach_each_other_are_seldom_waited_for),
        cmocka_unit_test(others_mail_and_pulses_overtake_a_large_message),
        cmocka_unit_test(what_is_confirmed_is_let_go_of),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

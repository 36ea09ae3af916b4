/* The verbs paths on a stand-in: ports that do not work, faults, and the conformance suite. */
#include "conformance.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/memory.h"
#include "collective/group.h"
#include "rma/fabric.h"
#include "stand_in/stand_in.h"

static void assert_mentions(const char *text, const char *part) {
    if (!text || !strstr(text, part))
        fail_msg("'%s' lacks '%s'", text ? text : "", part);
}

static dn_fabric *open_on(const stand_in_device *devices, size_t count) {
    stand_in_install(devices, count);
    return dn_fabric_open();
}

static void a_port_that_registers_and_never_completes_is_found_out(void **state) {
    (void)state;
    size_t objects = stand_in_count().objects;
    const stand_in_device devices[] = {{"mute", .mute = true}, {"down", .down = true}};
    dn_fabric *fabric = open_on(devices, DN_COUNT(devices));
    assert_mentions(fabric->flaw, "mute:1: a trial read on mute:1 never completed");
    assert_mentions(fabric->flaw, "down:1: its link is not active");
    assert_int_equal(stand_in_count().objects, objects);
    dn_fabric_free(fabric);
    fabric = open_on(NULL, 0);
    assert_string_equal(fabric->flaw, "there is no RDMA device");
    dn_fabric_free(fabric);
}

static void the_fastest_port_wins_and_of_those_the_nearest(void **state) {
    (void)state;
    const stand_in_device devices[] = {{"slow", .slow = true},
                                       {"down", .down = true},
                                       {"roce", .infiniband = false},
                                       {"ib", .infiniband = true}};
    const char *places[] = {"/pci0/a/x/nic", "/pci0/a/x/nic2", "/pci0/a/y/nic", "/pci1/b/z/nic"};
    dn_fabric *fabric = open_on(devices, DN_COUNT(devices));
    dn_nic *nics = fabric->nics;
    assert_null(fabric->flaw);
    assert_true(nics[2].ethernet && nics[2].gid_index == 3 && nics[2].gigabits == 200);
    assert_true(!nics[3].ethernet && !nics[3].flaw);
    for (size_t i = 0; i < DN_COUNT(places); i++) {
        nics[i].place = dn_strdup(places[i]);
        nics[i].numa_node = i == 3;
    }
    for (uint64_t turn = 0; turn < 2; turn++) {
        assert_ptr_equal(dn_fabric_choose(fabric, "/pci0/a/x/gpu", -1, turn), &nics[2]);
        assert_ptr_equal(dn_fabric_choose(fabric, "/pci1/c/gpu", -1, turn), &nics[3]);
        assert_ptr_equal(dn_fabric_choose(fabric, NULL, 1, turn), &nics[3]);
        assert_ptr_equal(dn_fabric_choose(fabric, NULL, -1, turn), &nics[2 + turn]);
    }
    dn_fabric_free(fabric);
}

static dn_fabric *open_with(const char *variable, const char *value) {
    static const stand_in_device devices[] = {{.name = "mlx1"}, {.name = "mlx10"}};
    setenv(variable, value, 1);
    dn_fabric *fabric = open_on(devices, DN_COUNT(devices));
    unsetenv(variable);
    return fabric;
}

static void settings_pick_the_ports_and_their_addresses(void **state) {
    (void)state;
    dn_fabric *fabric = open_with("DANAUS_RDMA_NICS", "other,mlx1");
    assert_null(fabric->nics[0].flaw);
    assert_mentions(fabric->nics[1].flaw, "DANAUS_RDMA_NICS");
    dn_fabric_free(fabric);
    /* Only its routable address leads anywhere. */
    fabric = open_with("DANAUS_RDMA_GID_INDEX", "1");
    assert_mentions(fabric->flaw, "a transfer on mlx1:1 failed");
    dn_fabric_free(fabric);
    fabric = open_with("DANAUS_RDMA_GID_INDEX", "7");
    assert_mentions(fabric->flaw, "no address at DANAUS_RDMA_GID_INDEX=7");
    dn_fabric_free(fabric);
    fabric = open_with("DANAUS_RDMA_DISABLE_IBVERBS", "1");
    assert_true(fabric->flaw && !fabric->count);
    dn_fabric_free(fabric);
}

static dn_path read_by_any_path(rig *on) {
    dn_move move = rig_move(on, false);
    move.paths = DN_ALL_PATHS;
    dn_path path;
    memset(on->ours, OURS, BLOCK_BYTES);
    assert_int_equal(dn_conduit_move(on->conduit, &move, patiently(), &path), DANAUS_OK);
    assert_true(is_filled(on->ours + MARGIN, WINDOW_BYTES, THEIRS));
    return path;
}

/* Takes what is said on stderr until the next call, which gives it. */
static const char *listen_in(void) {
    static char heard[1024];
    static int real = -1;
    ssize_t size = 0;
    int next = real < 0 ? memfd_create("stderr", 0) : real;
    if (real >= 0)
        size = pread(STDERR_FILENO, heard, sizeof heard - 1, 0);
    real = real < 0 ? dup(STDERR_FILENO) : -1;
    dup2(next, STDERR_FILENO);
    close(next);
    heard[DN_MAX(size, 0)] = '\0';
    return heard;
}

static void a_peer_that_the_fabric_does_not_reach_is_read_over_tcp(void **state) {
    rig *on = *state;
    stand_in_break((stand_in_faults){.mute = true});
    listen_in();
    dn_path paths = read_by_any_path(on);
    paths |= read_by_any_path(on);
    assert_string_equal(
        listen_in(), "danaus: using TCP instead of RDMA: a trial read on fake:1 never completed\n");
    assert_int_equal(paths, DN_PATH_TCP);
    assert_int_equal(rig_carry(on, rig_move(on, false)), DANAUS_EPEER);
    assert_mentions(danaus_last_error(), "never completed");
    stand_in_break((stand_in_faults){0});
}

static void memory_that_cannot_be_locked_goes_over_tcp(void **state) {
    rig *on = *state;
    stand_in_break((stand_in_faults){.lockable_bytes = 64 << 10});
    assert_int_equal(rig_carry(on, rig_move(on, false)), DANAUS_EPEER);
    assert_mentions(danaus_last_error(), "at the owner, fake:1 cannot register");
    assert_mentions(danaus_last_error(), "ulimit -l");
    assert_int_equal(read_by_any_path(on), DN_PATH_TCP);
    stand_in_break((stand_in_faults){0});
    assert_int_equal(read_by_any_path(on), DN_PATH_VERBS);
    stand_in_break((stand_in_faults){.lockable_bytes = 64 << 10});
    assert_int_equal(read_by_any_path(on), DN_PATH_TCP);
    stand_in_break((stand_in_faults){0});
    on->window =
        dn_windows_expose(on->windows, on->theirs + MARGIN, WINDOW_BYTES, DN_WINDOW_NO_VERBS);
    assert_int_equal(read_by_any_path(on), DN_PATH_TCP);
}

static void one_failed_completion_fails_one_transfer(void **state) {
    rig *on = *state;
    for (int writing = 0; writing < 2; writing++) {
        assert_int_equal(read_by_any_path(on), DN_PATH_VERBS);
        stand_in_break((stand_in_faults){.doomed = 1});
        assert_int_equal(rig_carry(on, rig_move(on, writing)), DANAUS_EPEER);
        assert_mentions(danaus_last_error(), "general error");
    }
    assert_int_equal(read_by_any_path(on), DN_PATH_VERBS);
}

static void a_fabric_that_falls_silent_times_a_transfer_out(void **state) {
    rig *on = *state;
    assert_int_equal(read_by_any_path(on), DN_PATH_VERBS);
    stand_in_break((stand_in_faults){.mute = true});
    dn_move move = rig_move(on, false);
    dn_limits limits = {DANAUS_FOREVER, 10 * DN_MILLISECOND, -1};
    dn_path path;
    assert_int_equal(dn_conduit_move(on->conduit, &move, limits, &path), DANAUS_ETIMEDOUT);
    stand_in_break((stand_in_faults){0});
    assert_int_equal(read_by_any_path(on), DN_PATH_VERBS);
}

static void a_drop_ends_a_read_that_the_fabric_never_answers(void **state) {
    rig *on = *state;
    assert_int_equal(read_by_any_path(on), DN_PATH_VERBS);
    stand_in_break((stand_in_faults){.mute = true});
    dn_windows_drop(on->windows, on->window);
    assert_int_equal(rig_carry(on, rig_move(on, false)), DANAUS_ECLOSED);
    stand_in_break((stand_in_faults){0});
}

enum { MEMBERS = 2, FLOATS = 1500001 };

typedef struct team {
    dn_group *groups[MEMBERS];
    float inputs[MEMBERS][FLOATS], outputs[MEMBERS][FLOATS];
    uint64_t epoch;
    size_t objects;
} team;

static int form_team(void **state) {
    team *all = *state = dn_alloc(1, sizeof *all);
    all->objects = stand_in_count().objects;
    for (size_t i = 0; i < MEMBERS; i++) {
        setenv("DANAUS_HOST_ID", i ? "b" : "a", 1);
        assert_int_equal(dn_group_open(&all->groups[i]), DANAUS_OK);
        for (size_t j = 0; j < FLOATS; j++)
            all->inputs[i][j] = (float)((i + 1) * j);
    }
    return 0;
}

static int disband_team(void **state) {
    team *all = *state;
    stand_in_break((stand_in_faults){0});
    for (size_t i = 0; i < MEMBERS; i++)
        dn_group_free(all->groups[i]);
    int leaked = stand_in_count().objects != all->objects;
    free(all);
    return leaked;
}

static void regroup(team *all) {
    const char *addresses[] = {dn_group_address(all->groups[0]), dn_group_address(all->groups[1])};
    all->epoch++;
    for (size_t i = 0; i < MEMBERS; i++)
        assert_int_equal(dn_group_configure(all->groups[i], all->epoch, addresses, MEMBERS),
                         DANAUS_OK);
}

/* Returns how many members failed. The others must have the sum. */
static int sum(team *all) {
    dn_span spans[MEMBERS][2];
    dn_operation operations[MEMBERS];
    for (size_t i = 0; i < MEMBERS; i++) {
        spans[i][0] = (dn_span){all->inputs[i], sizeof all->inputs[i]};
        spans[i][1] = (dn_span){memset(all->outputs[i], 0, spans[i][0].size), spans[i][0].size};
        operations[i] = (dn_operation){.kind = DN_ALLREDUCE,
                                       .inputs = &spans[i][0],
                                       .input_count = 1,
                                       .outputs = &spans[i][1],
                                       .output_count = 1,
                                       .timeout_ns = 120 * DN_SECOND,
                                       .scale = 1,
                                       .weight = 1};
        assert_int_equal(dn_group_submit(all->groups[i], &operations[i]), DANAUS_OK);
    }
    int failures = 0;
    for (size_t i = 0; i < MEMBERS; i++) {
        while (dn_operation_wait(&operations[i], DANAUS_FOREVER))
            continue;
        assert_int_not_equal(operations[i].outcome.status, DANAUS_ETIMEDOUT);
        size_t wrong = 0;
        for (size_t j = 0; j < FLOATS; j++)
            wrong += all->outputs[i][j] != (float)(3 * j);
        assert_true(operations[i].outcome.status || !wrong);
        failures += operations[i].outcome.status != DANAUS_OK;
    }
    return failures;
}

static void a_failed_completion_costs_a_collective_one_epoch(void **state) {
    team *all = *state;
    regroup(all);
    assert_int_equal(sum(all), 0);
    stand_in_break((stand_in_faults){.doomed = 1});
    assert_int_equal(sum(all), MEMBERS);
    regroup(all);
    size_t before = stand_in_count().bytes;
    assert_int_equal(sum(all), 0);
    assert_true(stand_in_count().bytes - before >= sizeof all->inputs);
}

static void members_that_the_fabric_does_not_join_use_tcp(void **state) {
    team *all = *state;
    stand_in_break((stand_in_faults){.mute = true});
    regroup(all);
    assert_int_equal(sum(all), 0);
}

#define IN_A_TEAM(test) cmocka_unit_test_setup_teardown(test, form_team, disband_team)

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_port_that_registers_and_never_completes_is_found_out),
        cmocka_unit_test(the_fastest_port_wins_and_of_those_the_nearest),
        cmocka_unit_test(settings_pick_the_ports_and_their_addresses),
        ON_A_RIG(a_peer_that_the_fabric_does_not_reach_is_read_over_tcp),
        ON_A_RIG(memory_that_cannot_be_locked_goes_over_tcp),
        ON_A_RIG(one_failed_completion_fails_one_transfer),
        ON_A_RIG(a_fabric_that_falls_silent_times_a_transfer_out),
        ON_A_RIG(a_drop_ends_a_read_that_the_fabric_never_answers),
        IN_A_TEAM(a_failed_completion_costs_a_collective_one_epoch),
        IN_A_TEAM(members_that_the_fabric_does_not_join_use_tcp),
    };
    rig_enter_network();
    setenv("DANAUS_LINK_TIMEOUT", "120", 1);
    unsetenv("DANAUS_RDMA_DISABLE_IBVERBS");
    unsetenv("DANAUS_RDMA_NICS");
    unsetenv("DANAUS_RDMA_GID_INDEX");
    static const stand_in_device device = {.name = "fake"};
    stand_in_install(&device, 1);
    dn_fabric_get();
    size_t objects = stand_in_count().objects;
    int failures = run_conformance(DN_PATH_VERBS, false);
    failures += cmocka_run_group_tests(tests, NULL, NULL);
    return failures + (stand_in_count().objects != objects);
}

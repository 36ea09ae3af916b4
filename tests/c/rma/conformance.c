#include "conformance.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"

static void scramble(unsigned char *bytes, size_t size, uint64_t seed) {
    enum { PERIOD = 8191 };
    for (size_t i = 0; i < DN_MIN(size, (size_t)PERIOD); i++)
        bytes[i] = (unsigned char)dn_random_next(&seed);
    for (size_t at = PERIOD; at < size; at += PERIOD)
        memcpy(bytes + at, bytes, DN_MIN(size - at, (size_t)PERIOD));
}

static void assert_untouched(const rig *on) {
    assert_true(is_filled(on->theirs, BLOCK_BYTES, THEIRS));
    assert_true(is_filled(on->ours, BLOCK_BYTES, OURS));
}

static dn_move part_of(dn_move move, size_t offset, size_t size) {
    move.data = (char *)move.data + offset;
    move.offset = offset;
    move.size = size;
    move.end = offset + size;
    return move;
}

/* So that what follows meets an open connection, and any key that it remembers. */
static void warm_up(rig *on) {
    assert_int_equal(rig_carry(on, part_of(rig_move(on, false), 0, 1)), DANAUS_OK);
    assert_int_equal(on->ours[MARGIN], THEIRS);
    on->ours[MARGIN] = OURS;
}

static void bytes_land_where_they_belong_and_nowhere_else(void **state) {
    static const size_t ranges[][2] = {
        {0, 1}, {WINDOW_BYTES - 1, 1}, {4095, 70001}, {0, WINDOW_BYTES}};
    rig *on = *state;
    for (size_t i = 0; i < 2 * DN_COUNT(ranges); i++) {
        bool writing = i % 2;
        size_t start = MARGIN + ranges[i / 2][0], size = ranges[i / 2][1];
        unsigned char *from = writing ? on->ours : on->theirs,
                      *to = writing ? on->theirs : on->ours;
        scramble(from, BLOCK_BYTES, i);
        memset(to, 0, BLOCK_BYTES);
        dn_move move = part_of(rig_move(on, writing), start - MARGIN, size);
        dn_path path;
        assert_int_equal(dn_conduit_move(on->conduit, &move, patiently(), &path), DANAUS_OK);
        assert_int_equal(path, move.paths);
        /* Also orders this thread after the owner's, as far as a sanitizer can see. */
        assert_int_equal(dn_conduit_drop(on->conduit, 0, patiently()), DANAUS_OK);
        assert_true(memcmp(to + start, from + start, size) == 0);
        assert_true(is_filled(to, start, 0));
        assert_true(is_filled(to + start + size, BLOCK_BYTES - start - size, 0));
    }
}

static void a_range_outside_the_window_touches_nothing(void **state) {
    rig *on = *state;
    for (int writing = 0; writing < 2; writing++) {
        dn_move whole = rig_move(on, writing);
        dn_move bad[] = {part_of(whole, 1, WINDOW_BYTES), whole, part_of(whole, 0, 2), whole};
        bad[1].end++; /* a good piece of a bad transfer */
        bad[2].offset = UINT64_MAX;
        bad[3].end--;
        for (size_t i = 0; i < DN_COUNT(bad); i++) {
            warm_up(on);
            assert_int_equal(rig_carry(on, bad[i]), DANAUS_ERANGE);
        }
    }
    assert_untouched(on);
}

static void a_read_only_window_refuses_a_write(void **state) {
    rig *on = *state;
    on->window = dn_windows_expose(on->windows, on->theirs + MARGIN, WINDOW_BYTES, 0);
    warm_up(on);
    assert_int_equal(rig_carry(on, rig_move(on, true)), DANAUS_EINVAL);
    assert_untouched(on);
}

static void a_dropped_window_touches_nothing_though_its_memory_is_lent_again(void **state) {
    rig *on = *state;
    for (int writing = 0; writing < 2; writing++) {
        warm_up(on);
        dn_move stale = rig_move(on, writing);
        dn_conduit *other = dn_conduit_new(&on->owner);
        assert_int_equal(dn_conduit_drop(other, on->window, patiently()), DANAUS_OK);
        assert_int_equal(dn_conduit_drop(other, on->window, patiently()), DANAUS_OK);
        dn_conduit_free(other);
        uint64_t dropped;
        assert_int_equal(dn_windows_next_dropped(on->windows, &dropped), DANAUS_OK);
        assert_int_equal(dropped, on->window);
        on->window =
            dn_windows_expose(on->windows, on->theirs + MARGIN, WINDOW_BYTES, DN_WINDOW_WRITABLE);
        warm_up(on);
        assert_int_equal(rig_carry(on, stale), DANAUS_ECLOSED);
    }
    assert_untouched(on);
}

static void an_owner_that_has_ended_touches_nothing(void **state) {
    rig *on = *state;
    warm_up(on);
    dn_windows_stop(on->windows);
    assert_int_equal(rig_carry(on, rig_move(on, false)), DANAUS_EPEER);
    assert_int_equal(rig_carry(on, rig_move(on, true)), DANAUS_EPEER);
    assert_untouched(on);
}

static void a_successor_at_the_same_port_is_not_taken_for_the_owner(void **state) {
    rig *on = *state;
    on->owner.id++;
    dn_conduit_free(on->conduit);
    on->conduit = dn_conduit_new(&on->owner);
    assert_int_equal(rig_carry(on, rig_move(on, true)), DANAUS_EPEER);
    assert_untouched(on);
}

static void a_deadline_or_an_abort_spoils_only_its_own_transfer(void **state) {
    rig *on = *state;
    dn_move move = rig_move(on, true);
    dn_limits late = patiently(), aborted = patiently();
    late.deadline_ns = 0;
    aborted.abort_fd = eventfd(1, EFD_CLOEXEC);
    dn_path path;
    assert_int_equal(dn_conduit_move(on->conduit, &move, late, &path), DANAUS_ETIMEDOUT);
    warm_up(on);
    assert_int_equal(dn_conduit_move(on->conduit, &move, aborted, &path), DANAUS_EABORTED);
    warm_up(on);
    close(aborted.abort_fd);
    assert_untouched(on);
}

/* Repeats a transfer until it fails, so that a fault always finds it under way or about to be. */
typedef struct treadmill {
    rig *on;
    bool writing;
    pthread_t thread;
    _Atomic bool running;
    bool torn;
    danaus_status end;
} treadmill;

static void *tread(void *context) {
    treadmill *mill = context;
    unsigned char *ours = mill->on->ours + MARGIN;
    while (!(mill->end = rig_carry(mill->on, rig_move(mill->on, mill->writing)))) {
        mill->torn |= !mill->writing && !is_filled(ours, WINDOW_BYTES, THEIRS);
        memset(ours, OURS, WINDOW_BYTES);
        mill->running = true;
    }
    mill->running = true;
    return NULL;
}

static void start_treading(treadmill *mill) {
    assert_int_equal(pthread_create(&mill->thread, NULL, tread, mill), 0);
    while (!mill->running)
        usleep(100);
    /* Aims at the middle of the next one. */
    usleep(300);
}

static void drop_under(rig *on, bool writing) {
    treadmill mill = {.on = on, .writing = writing};
    start_treading(&mill);
    dn_windows_drop(on->windows, on->window);
    memset(on->theirs, 0, BLOCK_BYTES);
    pthread_join(mill.thread, NULL);
    assert_int_equal(mill.end, DANAUS_ECLOSED);
    assert_false(mill.torn);
    assert_true(is_filled(on->theirs, BLOCK_BYTES, 0));
}

static void a_read_under_a_drop_is_whole_or_fails(void **state) {
    drop_under(*state, false);
}

static void nothing_is_written_after_a_drop(void **state) {
    drop_under(*state, true);
}

static danaus_status finish(dn_courier *courier, const dn_errand *errands, size_t count) {
    dn_batch *batch;
    void *tag;
    unsigned paths;
    assert_int_equal(
        dn_courier_submit(courier, errands, count, patiently().deadline_ns, &batch, &batch),
        DANAUS_OK);
    assert_true(dn_batch_wait(batch, DANAUS_FOREVER));
    assert_int_equal(dn_courier_next_finished(courier, &tag), DANAUS_OK);
    assert_ptr_equal(tag, &batch);
    danaus_status status = dn_batch_result(batch, &paths);
    dn_batch_free(batch);
    return status;
}

static void a_batch_runs_in_pieces_and_fails_if_any_does(void **state) {
    enum { SMALL = 20, LARGE = (8 << 20) + 1 };
    rig *on = *state;
    unsigned char *large = dn_alloc(2, LARGE);
    scramble(large, LARGE, 1);
    scramble(on->theirs, BLOCK_BYTES, 2);
    dn_errand errands[SMALL + 1];
    for (size_t i = 0; i <= SMALL; i++)
        errands[i] = (dn_errand){on->owner, part_of(rig_move(on, false), 100 * i, 100)};
    dn_move *last = &errands[SMALL].move;
    last->window = dn_windows_expose(on->windows, large, LARGE, 0);
    last->data = large + LARGE;
    *last = part_of(*last, 0, LARGE);

    dn_courier *courier;
    assert_int_equal(dn_courier_start(&courier), DANAUS_OK);
    assert_int_equal(finish(courier, errands, 0), DANAUS_OK);
    assert_int_equal(finish(courier, errands, SMALL + 1), DANAUS_OK);
    assert_true(memcmp(on->ours + MARGIN, on->theirs + MARGIN, 100 * SMALL) == 0);
    assert_true(memcmp(large, large + LARGE, LARGE) == 0);
    dn_windows_drop(on->windows, last->window);
    assert_int_equal(finish(courier, errands, SMALL + 1), DANAUS_ECLOSED);
    assert_int_equal(finish(courier, errands, SMALL), DANAUS_OK);
    dn_courier_free(courier);
    free(large);
}

/* Makes a rig whose owner is a child. */
static pid_t fork_owner(rig *on) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    pid_t child = fork();
    assert_true(child >= 0);
    if (!child) {
        void *theirs;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        rig_set_up(&theirs);
        if (write(ends[1], theirs, sizeof(rig)) == sizeof(rig))
            pause();
        _exit(1);
    }
    close(ends[1]);
    assert_int_equal(read(ends[0], on, sizeof *on), sizeof *on);
    close(ends[0]);
    on->ours = memset(dn_alloc(1, BLOCK_BYTES), OURS, BLOCK_BYTES);
    on->conduit = dn_conduit_new(&on->owner);
    return child;
}

static void kill_owner(rig *on, pid_t child, const treadmill *mill) {
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
    if (mill)
        pthread_join(mill->thread, NULL);
    memset(on->ours, OURS, BLOCK_BYTES);
    assert_int_equal(rig_carry(on, rig_move(on, false)), DANAUS_EPEER);
    assert_true(is_filled(on->ours, BLOCK_BYTES, OURS));
    dn_conduit_free(on->conduit);
    free(on->ours);
}

static void an_owner_killed_in_a_transfer_fails_it(void **state) {
    (void)state;
    rig on;
    pid_t child = fork_owner(&on);
    warm_up(&on);
    treadmill mill = {.on = &on};
    start_treading(&mill);
    kill_owner(&on, child, &mill);
    assert_int_equal(mill.end, DANAUS_EPEER);
    assert_false(mill.torn);
}

static void only_a_nic_reads_from_a_frozen_owner(void **state) {
    (void)state;
    rig on;
    pid_t child = fork_owner(&on);
    warm_up(&on);
    kill(child, SIGSTOP);
    waitpid(child, NULL, WUNTRACED);
    dn_move move = part_of(rig_move(&on, false), 0, 1);
    bool by_nic = move.paths == DN_PATH_VERBS;
    dn_limits limits = patiently();
    limits.stall_ns = by_nic ? DANAUS_FOREVER : 10 * DN_MILLISECOND;
    dn_path path;
    assert_int_equal(dn_conduit_move(on.conduit, &move, limits, &path),
                     by_nic ? DANAUS_OK : DANAUS_ETIMEDOUT);
    kill(child, SIGCONT);
    warm_up(&on);
    kill_owner(&on, child, NULL);
}

int run_conformance(dn_path path, bool forks) {
    enum { THAT_FORK = 2 };
    const struct CMUnitTest tests[] = {
        ON_A_RIG(bytes_land_where_they_belong_and_nowhere_else),
        ON_A_RIG(a_range_outside_the_window_touches_nothing),
        ON_A_RIG(a_read_only_window_refuses_a_write),
        ON_A_RIG(a_dropped_window_touches_nothing_though_its_memory_is_lent_again),
        ON_A_RIG(an_owner_that_has_ended_touches_nothing),
        ON_A_RIG(a_successor_at_the_same_port_is_not_taken_for_the_owner),
        ON_A_RIG(a_deadline_or_an_abort_spoils_only_its_own_transfer),
        ON_A_RIG(a_read_under_a_drop_is_whole_or_fails),
        ON_A_RIG(nothing_is_written_after_a_drop),
        ON_A_RIG(a_batch_runs_in_pieces_and_fails_if_any_does),
        cmocka_unit_test(an_owner_killed_in_a_transfer_fails_it),
        cmocka_unit_test(only_a_nic_reads_from_a_frozen_owner),
    };
    rig_choose(path);
    return _cmocka_run_group_tests(dn_path_name(path), tests,
                                   DN_COUNT(tests) - (forks ? 0 : THAT_FORK), NULL, NULL);
}

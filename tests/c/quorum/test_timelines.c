/* The state machines in virtual time, with every message delivered at once. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "quorum/lighthouse.h"
#include "quorum/member.h"

enum { MAX_SEATS = 4 };

typedef struct seat {
    dn_member member;
    dn_caller caller;
    bool frozen;
} seat;

typedef struct scene {
    dn_lighthouse *lighthouse;
    dn_lighthouse_options options;
    uint64_t now_ns;
    size_t count;
    seat seats[MAX_SEATS];
    dn_buffer snapshot;
    unsigned events[DN_EVENT_KINDS];
    dn_event last;
} scene;

static void save(void *context, const dn_buffer *snapshot, const dn_buffer *events) {
    scene *s = context;
    dn_blob_set(&s->snapshot, snapshot->data, snapshot->size);
    for (dn_reader rest = dn_reader_of(events->data, events->size), frame;
         dn_frame_next(&rest, &frame);) {
        assert_true(dn_event_read(&s->last, frame));
        s->events[s->last.kind]++;
    }
}

static void send_to(void *context, dn_caller *caller, const dn_buffer *head,
                    const dn_buffer *tail) {
    (void)context;
    dn_buffer bytes = {0};
    dn_put_bytes(&bytes, head->data, head->size);
    dn_put_bytes(&bytes, tail->data, tail->size);
    for (dn_reader rest = dn_reader_of(bytes.data, bytes.size), frame;
         dn_frame_next(&rest, &frame);)
        dn_member_receive(&DN_CONTAINER(caller, seat, caller)->member, frame);
    dn_buffer_free(&bytes);
}

static void exchange(scene *s) {
    for (seat *one = s->seats; one < s->seats + s->count; one++) {
        dn_buffer *outbox = &one->member.outbox;
        for (dn_reader rest = dn_reader_of(outbox->data, outbox->size), frame;
             dn_frame_next(&rest, &frame);)
            dn_lighthouse_receive(s->lighthouse, &one->caller, frame);
        outbox->size = 0;
    }
    dn_lighthouse_flush(s->lighthouse, &(dn_outlet){save, send_to, s});
}

static void pass_seconds(scene *s, unsigned seconds) {
    for (unsigned half = 0; half < 2 * seconds; half++) {
        s->now_ns += DN_SECOND / 2;
        dn_lighthouse_set_time(s->lighthouse, s->now_ns, 0);
        for (size_t i = 0; i < s->count; i++)
            if (!s->seats[i].frozen)
                dn_member_beat(&s->seats[i].member);
        exchange(s);
        dn_lighthouse_tick(s->lighthouse);
        exchange(s);
    }
}

static void cast(scene *s, size_t who, bool ok, uint64_t cut_off) {
    dn_member *member = &s->seats[who].member;
    dn_member_vote(member, &(dn_vote){.epoch = member->plan.epoch,
                                      .commits = member->plan.commits,
                                      .ok = ok,
                                      .cut_off = cut_off,
                                      .used = DN_DEFAULT_COUNT,
                                      .want = DN_DEFAULT_COUNT});
    exchange(s);
}

static void vote(scene *s, size_t who, bool ok) {
    cast(s, who, ok, 0);
}

static void take_steps(scene *s, unsigned steps, unsigned seconds_each) {
    for (unsigned step = 0; step < steps; step++) {
        pass_seconds(s, seconds_each);
        for (size_t i = 0; i < s->count; i++)
            vote(s, i, true);
    }
}

static void be(scene *s, size_t who, uint8_t activity) {
    dn_member_progress(&s->seats[who].member, activity);
}

/* A bit for each seat. */
static unsigned fenced(const scene *s) {
    unsigned seats = 0;
    for (size_t i = 0; i < s->count; i++)
        seats |= (unsigned)(s->seats[i].member.failure == DANAUS_EFENCED) << i;
    return seats;
}

static scene *open_scene_of(uint32_t replicas, uint32_t ranks, dn_entry entry, bool supervised) {
    scene *s = dn_alloc(1, sizeof *s);
    s->options = (dn_lighthouse_options){.replicas = supervised ? replicas : 0,
                                         .total_steps = UINT64_MAX,
                                         .join_timeout_ns = DANAUS_FOREVER,
                                         .heartbeat_timeout_ns = 5 * DN_SECOND};
    s->lighthouse = dn_lighthouse_new(&s->options, 1);
    entry.terms = (dn_terms){.microbatches = 1, .steps_per_commit = 1};
    dn_position_write(&(dn_position){0}, &entry.position);
    for (uint32_t i = 0; i < replicas * ranks; i++) {
        dn_member *member = &s->seats[s->count++].member;
        dn_member_init(member, &(dn_hello){.slot = i / ranks,
                                           .incarnation = 1,
                                           .rank = i % ranks,
                                           .ranks = ranks,
                                           .nonce = 1});
        dn_member_connect(member);
        dn_member_enter(member, &entry);
    }
    dn_buffer_free(&entry.position);
    exchange(s);
    return s;
}

static scene *open_scene(uint32_t replicas, uint32_t ranks) {
    return open_scene_of(replicas, ranks, (dn_entry){0}, true);
}

static void close_scene(scene *s) {
    for (size_t i = 0; i < s->count; i++) {
        dn_lighthouse_disconnect(s->lighthouse, &s->seats[i].caller);
        dn_member_fini(&s->seats[i].member);
    }
    dn_lighthouse_free(s->lighthouse);
    dn_buffer_free(&s->snapshot);
    dn_event_free(&s->last);
    free(s);
}

static void the_hang_limit_follows_step_times_and_spares_who_waits(void **state) {
    (void)state;
    scene *s = open_scene(2, 1);
    take_steps(s, 3, 4);
    be(s, 0, DN_WAITING);
    pass_seconds(s, 39);
    assert_int_equal(fenced(s), 0);
    pass_seconds(s, 2);
    assert_int_equal(fenced(s), 2);
    assert_int_equal(s->seats[0].member.live_epoch, 2);
    close_scene(s);
}

static void a_slow_first_step_or_save_is_no_hang(void **state) {
    (void)state;
    scene *s = open_scene(2, 1);
    be(s, 0, DN_WAITING);
    take_steps(s, 1, 600);
    take_steps(s, 100, 0);
    be(s, 0, DN_WAITING);
    be(s, 1, DN_BUSY);
    pass_seconds(s, 600);
    assert_int_equal(fenced(s), 0);
    be(s, 1, DN_WORKING);
    pass_seconds(s, 12);
    assert_int_equal(fenced(s), 2);
    close_scene(s);
}

static void a_rank_held_up_by_its_waiting_sibling_is_not_the_culprit(void **state) {
    (void)state;
    scene *s = open_scene(2, 2);
    take_steps(s, 3, 1);
    be(s, 1, DN_WAITING);
    pass_seconds(s, 12);
    assert_int_equal(fenced(s), 4 | 8);
    close_scene(s);
}

static void when_all_wait_an_abort_finds_who_is_stuck(void **state) {
    (void)state;
    scene *s = open_scene(2, 1);
    take_steps(s, 3, 1);
    be(s, 0, DN_WAITING);
    be(s, 1, DN_WAITING);
    pass_seconds(s, 29);
    assert_int_equal(s->seats[1].member.live_epoch, 1);
    pass_seconds(s, 3);
    assert_int_equal(s->seats[1].member.live_epoch, 2);
    vote(s, 1, false);
    pass_seconds(s, 11);
    assert_int_equal(fenced(s), 1);
    close_scene(s);
}

static void silence_evicts_only_while_another_holder_answers(void **state) {
    (void)state;
    scene *s = open_scene(2, 1);
    s->seats[0].frozen = s->seats[1].frozen = true;
    pass_seconds(s, 60);
    assert_int_equal(fenced(s), 0);
    assert_int_equal(s->events[DN_EVENT_STALLED], 2);
    assert_int_equal(s->last.reason, DN_SILENT);
    s->seats[0].frozen = false;
    pass_seconds(s, 1);
    assert_int_equal(fenced(s), 0);
    pass_seconds(s, 6);
    assert_int_equal(fenced(s), 2);
    close_scene(s);
}

static void fail_attempt(scene *s, const uint64_t *cut_off) {
    for (size_t i = 0; i < s->count; i++)
        cast(s, i, false, cut_off[i]);
}

static void a_lasting_cut_leaves_the_most_that_reach_each_other(void **state) {
    (void)state;
    static const struct {
        uint64_t cut_off[MAX_SEATS];
        unsigned evicted;
    } cases[] = {
        {{4 | 8, 4 | 8, 1 | 2, 1 | 2}, 4 | 8},
        {{2 | 4 | 8, 1, 1, 1}, 1},
        {{2 | 4 | 8, 0, 0, 0}, 1}, /* only the one that is cut off has noticed */
        {{0, 4, 0, 0}, 4},
        {{UINT64_MAX, UINT64_MAX, UINT64_MAX, UINT64_MAX}, 2 | 4 | 8},
    };
    for (size_t i = 0; i < DN_COUNT(cases); i++) {
        scene *s = open_scene(4, 1);
        for (int second = 0; second < 2; second++) {
            fail_attempt(s, cases[i].cut_off);
            pass_seconds(s, 1);
        }
        assert_int_equal(fenced(s), 0);
        assert_int_equal(s->seats[0].member.plan.epoch, 3);
        assert_int_equal(s->seats[0].member.plan.failures, 0);
        fail_attempt(s, cases[i].cut_off);
        assert_int_equal(fenced(s), cases[i].evicted);
        take_steps(s, 1, 0);
        assert_int_equal(s->events[DN_EVENT_COMMIT], 1);
        close_scene(s);
    }
}

static void cuts_that_mend_evict_nobody(void **state) {
    (void)state;
    scene *s = open_scene(2, 2);
    for (int time = 0; time < 3; time++) {
        fail_attempt(s, (uint64_t[MAX_SEATS]){0, 2});
        take_steps(s, 1, 3);
    }
    assert_int_equal(fenced(s), 0);
    close_scene(s);
}

static void a_cut_never_costs_the_last_holder(void **state) {
    (void)state;
    scene *s = open_scene_of(4, 1, (dn_entry){.init_sync = true}, true);
    for (int attempt = 0; attempt < 2; attempt++) {
        fail_attempt(s, (uint64_t[MAX_SEATS]){2 | 4 | 8, 1, 1, 1});
        pass_seconds(s, 3);
    }
    assert_int_equal(fenced(s), 2 | 4 | 8);
    assert_int_equal(s->events[DN_EVENT_STATE_LOST], 0);
    close_scene(s);
}

static void with_no_supervisor_a_holder_gets_time_to_dial_again_after_an_outage(void **state) {
    (void)state;
    scene *s = open_scene_of(1, 2, (dn_entry){0}, false);
    s->seats[0].frozen = s->seats[1].frozen = true;
    pass_seconds(s, 60);
    dn_lighthouse_lose_touch(s->lighthouse, &s->seats[0].caller);
    pass_seconds(s, 4);
    assert_int_equal(s->events[DN_EVENT_STATE_LOST], 0);
    pass_seconds(s, 2);
    assert_int_equal(s->events[DN_EVENT_STATE_LOST], 1);
    close_scene(s);
}

static void a_lighthouse_with_an_old_state_file_is_not_followed(void **state) {
    (void)state;
    scene *s = open_scene(1, 1);
    dn_lighthouse *stale = dn_lighthouse_restore(&s->options, s->snapshot.data, s->snapshot.size);
    take_steps(s, 1, 0);
    dn_lighthouse_disconnect(s->lighthouse, &s->seats[0].caller);
    dn_lighthouse_free(s->lighthouse);
    s->lighthouse = stale;
    dn_member_disconnect(&s->seats[0].member);
    dn_member_connect(&s->seats[0].member);
    exchange(s);
    assert_int_equal(fenced(s), 1);
    close_scene(s);
}

static void a_member_of_another_version_is_told_so(void **state) {
    (void)state;
    scene *s = open_scene(1, 1);
    seat *other = &s->seats[s->count++];
    dn_member_init(&other->member,
                   &(dn_hello){.slot = 1, .incarnation = 1, .ranks = 1, .nonce = 1});
    dn_member_connect(&other->member);
    other->member.outbox.data[sizeof(uint32_t) + 1]++;
    exchange(s);
    assert_int_equal(other->member.failure, DANAUS_EPROTOCOL);
    assert_non_null(strstr(other->member.cause, "another version"));
    close_scene(s);
}

static void a_member_that_talks_nonsense_harms_only_itself(void **state) {
    (void)state;
    uint64_t seed = 1;
    for (int round = 0; round < 2000; round++) {
        scene *s = open_scene(2, 1);
        for (int i = 0; i < 4; i++) {
            uint8_t bytes[24] = {(uint8_t)dn_random_below(&seed, DN_SAY_ROLL_CALL + 2)};
            for (size_t at = 1; at < sizeof bytes; at++)
                bytes[at] = (uint8_t)dn_random_below(&seed, round % 2 ? 3 : 256);
            dn_reader frame = dn_reader_of(bytes, dn_random_below(&seed, sizeof bytes));
            dn_lighthouse_receive(s->lighthouse, &s->seats[1].caller, frame);
        }
        dn_lighthouse_disconnect(s->lighthouse, &s->seats[1].caller);
        exchange(s);
        vote(s, 0, true);
        assert_int_equal(s->seats[0].member.plan.commits, 1);
        close_scene(s);
    }
}

static void ask_for_any_slot(scene *s, size_t who, uint64_t token, uint32_t rank) {
    dn_member *member = &s->seats[who].member;
    dn_member_init(
        member,
        &(dn_hello){
            .slot = DN_ANY_SLOT, .incarnation = token, .rank = rank, .ranks = 2, .nonce = 1});
    dn_member_connect(member);
    s->count = DN_MAX(s->count, who + 1);
}

static void an_evicted_rank_cannot_follow_its_sibling_to_a_new_slot(void **state) {
    (void)state;
    scene *s = open_scene(0, 2);
    ask_for_any_slot(s, 0, 7, 0);
    ask_for_any_slot(s, 1, 7, 1);
    exchange(s);
    assert_true(s->seats[0].member.welcomed);
    dn_lighthouse_disconnect(s->lighthouse, &s->seats[0].caller);
    dn_lighthouse_disconnect(s->lighthouse, &s->seats[1].caller);
    dn_member_disconnect(&s->seats[0].member);
    ask_for_any_slot(s, 2, 8, 0);
    exchange(s);
    /* The sibling's welcome was lost, so it starts afresh. */
    dn_member_fini(&s->seats[1].member);
    ask_for_any_slot(s, 1, 7, 1);
    exchange(s);
    assert_int_equal(fenced(s), 0);
    dn_member_connect(&s->seats[0].member);
    exchange(s);
    assert_int_equal(fenced(s), 1);
    close_scene(s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_hang_limit_follows_step_times_and_spares_who_waits),
        cmocka_unit_test(a_slow_first_step_or_save_is_no_hang),
        cmocka_unit_test(a_rank_held_up_by_its_waiting_sibling_is_not_the_culprit),
        cmocka_unit_test(when_all_wait_an_abort_finds_who_is_stuck),
        cmocka_unit_test(silence_evicts_only_while_another_holder_answers),
        cmocka_unit_test(a_lasting_cut_leaves_the_most_that_reach_each_other),
        cmocka_unit_test(cuts_that_mend_evict_nobody),
        cmocka_unit_test(a_cut_never_costs_the_last_holder),
        cmocka_unit_test(with_no_supervisor_a_holder_gets_time_to_dial_again_after_an_outage),
        cmocka_unit_test(a_lighthouse_with_an_old_state_file_is_not_followed),
        cmocka_unit_test(an_evicted_rank_cannot_follow_its_sibling_to_a_new_slot),
        cmocka_unit_test(a_member_of_another_version_is_told_so),
        cmocka_unit_test(a_member_that_talks_nonsense_harms_only_itself),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "fixture.h"

enum { MESH = 77, RANK = 3 };

static const danaus_cause killed = {.kind = DANAUS_CAUSE_DIED, .text = "was killed by SIGKILL"};

static danaus_address root_of(const proc *child) {
    return (danaus_address){child->id, DANAUS_ROOT_PORT};
}

static proc adopt_new(int by) {
    proc child = start_proc();
    assert_ok(danaus_proc_adopt(roots[by], child.id, MESH, RANK));
    release_proc(&child);
    return child;
}

static danaus_address spawn_on(int by, const proc *child) {
    danaus_address address = {child->id, danaus_mesh_id(nodes[by])};
    danaus_envelope envelope = envelope_to(&address, 0);
    envelope.from = roots[by];
    danaus_call *call = NULL;
    assert_ok(danaus_spawn(nodes[by], &envelope, "echo", &call));
    expect_success(call);
    return address;
}

/* More than the ring can take. */
static void calls_wait_for_a_process_that_has_not_started(void **state) {
    (void)state;
    enum { CALLS = 600, LARGE = 257 * 1024 };
    proc child = start_proc();
    danaus_address to = root_of(&child);
    danaus_bytes part = {dn_alloc(LARGE, 1), 0};
    danaus_call *calls[CALLS];
    for (int i = 0; i < CALLS; i++) {
        danaus_envelope envelope = envelope_to(&to, i);
        part.size = i % 10 ? 4096 : LARGE;
        envelope.parts = &part;
        envelope.part_count = 1;
        assert_ok(danaus_call_start(nodes[0], &envelope, &calls[i]));
    }
    free(part.data);
    release_proc(&child);
    for (int i = CALLS - 1; i >= 0; i--) {
        assert_ok(danaus_call_wait(calls[i], 1, i == CALLS - 1 ? PATIENCE_NS : 0));
        danaus_message *reply = danaus_call_take(calls[i]);
        assert_int_equal(reply->tag, i);
        assert_int_equal(reply->parts[0].size, i % 10 ? 4096 : LARGE);
        danaus_message_free(reply);
        danaus_call_free(calls[i]);
    }
    kill_proc(&child);
}

static void everyone_gets_the_keepers_account_of_a_death(void **state) {
    (void)state;
    proc child = adopt_new(1);
    danaus_address keepers = spawn_on(1, &child), borrowers = spawn_on(2, &child);
    danaus_call *calls[NODES];
    for (int i = 0; i < NODES; i++)
        calls[i] = call_tag(i, roots[i], keepers, TAG_IGNORE);
    kill_proc(&child);
    for (int i = 0; i < NODES; i++)
        assert_int_equal(danaus_call_wait(calls[i], 1, DN_MILLISECOND), DANAUS_ETIMEDOUT);
    danaus_proc_ended(nodes[1], child.id, &killed);
    for (int i = 0; i < NODES; i++)
        expect_failure(calls[i], DANAUS_CAUSE_DIED, "SIGKILL");
    for (int i = 1; i <= 2; i++) {
        danaus_message *failure = expect(roots[i], DANAUS_FAILURE);
        assert_int_equal(failure->tag, i == 1 ? keepers.port : borrowers.port);
        assert_string_equal(failure->cause.text, killed.text);
        danaus_message_free(failure);
    }
    for (int i = 0; i < NODES; i++)
        expect_nothing(roots[i]);
    send_tag(nodes[3], keepers, 0);
    expect_cause(roots[3], DANAUS_UNDELIVERED, "SIGKILL");
}

static void a_proc_that_dies_at_birth_is_reported_once(void **state) {
    (void)state;
    proc child = start_proc();
    assert_ok(danaus_proc_adopt(roots[0], child.id, MESH, RANK));
    kill_proc(&child);
    send_tag(nodes[0], root_of(&child), 0);
    danaus_proc_ended(nodes[0], child.id, &killed);
    danaus_message *failure = expect(roots[0], DANAUS_FAILURE);
    assert_int_equal(failure->tag, MESH);
    assert_int_equal(failure->rank, RANK);
    danaus_message_free(failure);
    expect_cause(roots[0], DANAUS_UNDELIVERED, "SIGKILL");

    danaus_address address = {child.id, danaus_mesh_id(nodes[0])};
    danaus_envelope envelope = envelope_to(&address, 0);
    envelope.from = roots[0];
    danaus_call *call = NULL;
    assert_ok(danaus_spawn(nodes[0], &envelope, "late", &call));
    expect_failure(call, DANAUS_CAUSE_DIED, "SIGKILL");
    expect_nothing(roots[0]);
}

static void a_reply_sent_just_before_death_arrives(void **state) {
    (void)state;
    for (int round = 0; round < 5; round++) {
        proc child = adopt_new(0);
        danaus_call *call = call_tag(0, NULL, root_of(&child), TAG_REPLY_AND_DIE);
        reap_proc(&child);
        danaus_proc_ended(nodes[0], child.id, &killed);
        expect_success(call);
    }
}

static void procs_die_with_the_proc_that_started_them(void **state) {
    (void)state;
    assert_ok(danaus_proc_adopt(roots[0], ids[1], MESH, RANK));
    proc child = adopt_new(1);
    danaus_call *call = call_tag(2, NULL, root_of(&child), TAG_IGNORE);
    danaus_node_close(nodes[1], PATIENCE_NS);
    kill_proc(&child);
    danaus_proc_ended(nodes[0], ids[1], &killed);
    expect_failure(call, DANAUS_CAUSE_DIED, "ended with the proc that started it");
}

static void a_call_fails_even_if_nobody_has_an_account(void **state) {
    (void)state;
    danaus_node_configure(nodes[0], &(danaus_node_options){.size = sizeof(danaus_node_options),
                                                           .account_timeout_ns = DN_MILLISECOND});
    for (int i = 0; i < 2; i++)
        expect_failure(call_tag(i, NULL, (danaus_address){ids[3] + 1 + i, DANAUS_ROOT_PORT}, 0),
                       DANAUS_CAUSE_UNREACHABLE, "nobody knows why");
    danaus_node_close(nodes[0], 0);
    expect_failure(call_tag(2, NULL, (danaus_address){ids[3] + 1, DANAUS_ROOT_PORT}, 0),
                   DANAUS_CAUSE_UNREACHABLE, "nobody knows why");
}

static void note_stop(void *context, uint64_t id) {
    *(_Atomic uint64_t *)context = id;
}

static _Atomic uint64_t stopping;

static void reopen_keeper(uint64_t account_timeout_ns) {
    danaus_node_options options = patient_options();
    options.account_timeout_ns = account_timeout_ns;
    options.on_proc_stop = note_stop;
    options.context = (void *)&stopping;
    danaus_node_free(nodes[1]);
    assert_ok(danaus_node_open(&options, &nodes[1]));
    ids[1] = danaus_node_id(nodes[1]);
    roots[1] = danaus_node_root(nodes[1]);
}

static void a_proc_that_lives_on_with_no_link_is_stopped(void **state) {
    (void)state;
    reopen_keeper(DN_MILLISECOND);
    assert_ok(danaus_proc_adopt(roots[1], ids[2], MESH, RANK));
    synchronise(1, 2);
    danaus_node_close(nodes[2], 0);
    wait_until(stopping == ids[2]);
}

static void a_stopped_proc_exits_and_is_no_fault(void **state) {
    (void)state;
    reopen_keeper(DANAUS_FOREVER);
    proc child = adopt_new(1);
    danaus_address actor = spawn_on(1, &child);
    expect_success(call_tag(1, NULL, root_of(&child), 0));
    danaus_call *call = NULL;
    assert_ok(danaus_stop(nodes[1], &child.id, 1, DANAUS_ROOT_PORT, "enough", &call));
    wait_until(stopping == child.id);
    reap_proc(&child);
    assert_int_equal(danaus_call_wait(call, 1, DN_MILLISECOND), DANAUS_ETIMEDOUT);
    danaus_proc_ended(nodes[1], child.id, &killed);
    expect_success(call);
    expect_failure(call_tag(1, NULL, actor, 0), DANAUS_CAUSE_STOPPED, "enough");
    expect_nothing(roots[1]);
}

static void a_frozen_proc_holds_up_no_other(void **state) {
    (void)state;
    enum { SIZE = 100 * 1024 };
    proc frozen = adopt_new(0), other = adopt_new(0);
    danaus_address to = root_of(&frozen);
    expect_success(call_tag(0, NULL, to, 0));
    kill(frozen.pid, SIGSTOP);
    assert_int_equal(waitpid(frozen.pid, NULL, WUNTRACED), frozen.pid);
    danaus_bytes part = {dn_alloc(SIZE, 1), SIZE};
    danaus_envelope envelope = envelope_to(&to, 0);
    envelope.parts = &part;
    envelope.part_count = 1;
    for (int i = 0; i < 30; i++)
        assert_ok(danaus_send(nodes[0], &envelope));
    free(part.data);
    danaus_call *call = call_tag(0, NULL, to, 0);
    expect_success(call_tag(0, NULL, root_of(&other), 0));
    kill(frozen.pid, SIGCONT);
    expect_success(call);
    kill_proc(&frozen);
    kill_proc(&other);
}

static void running_out_of_descriptors_is_an_error_that_passes(void **state) {
    (void)state;
    enum { SIZE = 1 << 20 };
    proc child = start_proc();
    danaus_address to = root_of(&child);
    danaus_bytes part = {dn_alloc(SIZE, 1), SIZE};
    danaus_envelope envelope = envelope_to(&to, 0);
    envelope.parts = &part;
    envelope.part_count = 1;
    release_proc(&child);
    expect_success(call_tag(0, NULL, to, 0));

    struct rlimit before;
    assert_int_equal(prlimit(child.pid, RLIMIT_NOFILE, NULL, &before), 0);
    assert_int_equal(prlimit(child.pid, RLIMIT_NOFILE, &(struct rlimit){0, before.rlim_max}, NULL),
                     0);
    danaus_call *call = NULL;
    assert_ok(danaus_call_start(nodes[0], &envelope, &call));
    expect_failure(call, DANAUS_CAUSE_UNREACHABLE, "too many open files");
    danaus_call *unaccepted = call_tag(1, NULL, to, 0);
    assert_int_equal(danaus_call_wait(unaccepted, 1, 5 * DN_MILLISECOND), DANAUS_ETIMEDOUT);

    assert_int_equal(prlimit(child.pid, RLIMIT_NOFILE, &before, NULL), 0);
    expect_success(unaccepted);
    assert_ok(danaus_call_start(nodes[0], &envelope, &call));
    expect_success(call);
    free(part.data);
    kill_proc(&child);
}

static void ended_procs_leave_nothing_behind(void **state) {
    (void)state;
    size_t descriptors = count_descriptors(), mappings = count_mappings("memfd:danaus");
    for (int round = 0; round < 10; round++) {
        proc child = adopt_new(0);
        expect_success(call_tag(0, NULL, spawn_on(0, &child), 0));
        kill_proc(&child);
        danaus_proc_ended(nodes[0], child.id, &killed);
        expect_cause(roots[0], DANAUS_FAILURE, "SIGKILL");
    }
    assert_int_equal(count_descriptors(), descriptors);
    assert_int_equal(count_mappings("memfd:danaus"), mappings);
}

int main(int argc, char **argv) {
    serve_if_proc(argc, argv);
    const struct CMUnitTest tests[] = {
        NODE_TEST(calls_wait_for_a_process_that_has_not_started),
        NODE_TEST(everyone_gets_the_keepers_account_of_a_death),
        NODE_TEST(a_proc_that_dies_at_birth_is_reported_once),
        NODE_TEST(a_reply_sent_just_before_death_arrives),
        NODE_TEST(procs_die_with_the_proc_that_started_them),
        NODE_TEST(a_call_fails_even_if_nobody_has_an_account),
        NODE_TEST(a_proc_that_lives_on_with_no_link_is_stopped),
        NODE_TEST(a_stopped_proc_exits_and_is_no_fault),
        NODE_TEST(a_frozen_proc_holds_up_no_other),
        NODE_TEST(running_out_of_descriptors_is_an_error_that_passes),
        NODE_TEST(ended_procs_leave_nothing_behind),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include <stdlib.h>
#include <string.h>

#include "base/memory.h"
#include "fixture.h"

static const danaus_cause boom = {DANAUS_CAUSE_FAILED, "boom", {"detail", 6}};

static danaus_call *stop(int by, danaus_port *actor, const char *reason) {
    danaus_address address = danaus_port_address(actor);
    danaus_call *call = NULL;
    assert_ok(danaus_stop(nodes[by], &address.node, 1, address.port, reason, &call));
    return call;
}

static void mail_waits_for_an_actor_that_is_not_yet_spawned(void **state) {
    (void)state;
    danaus_address address = {ids[1], danaus_mesh_id(nodes[0])};
    send_tag(nodes[2], address, 1);
    synchronise(2, 1);
    danaus_envelope envelope = envelope_to(&address, 9);
    envelope.from = roots[0];
    envelope.parts = &(danaus_bytes){"class", 5};
    envelope.part_count = 1;
    danaus_call *accepted = NULL;
    assert_ok(danaus_spawn(nodes[0], &envelope, "name", &accepted));
    send_tag(nodes[2], address, 2);
    danaus_message *spawn = expect(roots[1], DANAUS_SPAWN);
    assert_int_equal(spawn->tag, 9);
    assert_int_equal(spawn->part_count, 1);
    assert_memory_equal(spawn->parts[0].data, "class", 5);
    expect_tag(spawn->actor, 1);
    expect_tag(spawn->actor, 2);
    reply_tag(nodes[1], spawn, 0);
    expect_success(accepted);
}

static void a_call_to_an_actor_that_never_comes_fails(void **state) {
    (void)state;
    danaus_node_configure(nodes[1], &(danaus_node_options){.size = sizeof(danaus_node_options),
                                                           .delivery_timeout_ns = DN_MILLISECOND});
    danaus_address address = {ids[1], danaus_mesh_id(nodes[0])};
    expect_failure(call_tag(0, NULL, address, 0), DANAUS_CAUSE_UNREACHABLE, "no such actor");
    send_tag(nodes[0], address, 0);
    expect_cause(roots[0], DANAUS_UNDELIVERED, "no such actor");
}

static void a_stop_comes_after_earlier_mail_and_before_later(void **state) {
    (void)state;
    for (int on = 0; on < 2; on++) {
        danaus_port *actor = spawn_actor(0, roots[0], on);
        danaus_address address = danaus_port_address(actor);
        send_tag(nodes[2], address, 1);
        send_tag(nodes[2], address, 1);
        send_tag(nodes[0], address, 1);
        danaus_call *stopping = stop(0, actor, "enough");
        expect_failure(call_tag(0, roots[0], address, 0), DANAUS_CAUSE_STOPPED, "enough");
        for (int i = 0; i < 3; i++)
            expect_tag(actor, 1);
        expect_cause(actor, DANAUS_STOP, "enough");
        expect_failure(call_tag(2, NULL, address, 0), DANAUS_CAUSE_STOPPED, "enough");
        assert_int_equal(danaus_call_wait(stopping, 1, 0), DANAUS_ETIMEDOUT);
        end_actor(actor, NULL);
        expect_success(stopping);
        assert_int_equal(danaus_receive(actor, DANAUS_ANY, 0, NULL), DANAUS_ECLOSED);
        expect_success(stop(0, actor, "again"));
        expect_success(stop(3, actor, "again"));
        danaus_port_free(actor);
        expect_failure(call_tag(3, NULL, address, 0), DANAUS_CAUSE_STOPPED, "enough");
        expect_nothing(roots[0]);
    }
}

static void a_failure_reaches_the_owner_once_and_before_its_call_fails(void **state) {
    (void)state;
    danaus_port *actor = spawn_actor(0, roots[0], 1);
    danaus_address address = danaus_port_address(actor);
    danaus_call *owners = call_tag(0, roots[0], address, 0);
    danaus_message_free(expect(actor, DANAUS_MESSAGE));
    danaus_call *others = call_tag(2, roots[2], address, 0);
    expect_success(danaus_actor_wind_down(actor, &boom));
    expect_failure(others, DANAUS_CAUSE_FAILED, "boom");
    danaus_call *owners_later = call_tag(0, roots[0], address, 0);
    synchronise(0, 1);
    assert_int_equal(danaus_call_wait(owners, 1, 0), DANAUS_ETIMEDOUT);
    assert_int_equal(danaus_call_wait(owners_later, 1, 0), DANAUS_ETIMEDOUT);

    danaus_actor_finish(actor, &(danaus_cause){.kind = DANAUS_CAUSE_FAILED, .text = "second"});
    expect_failure(owners, DANAUS_CAUSE_FAILED, "boom");
    danaus_message *failure = NULL;
    assert_ok(danaus_receive(roots[0], DANAUS_SIGNALS, 0, &failure));
    assert_int_equal(failure->kind, DANAUS_FAILURE);
    assert_int_equal(failure->tag, address.port);
    assert_memory_equal(&failure->from, &address, sizeof address);
    assert_string_equal(failure->cause.text, "boom");
    assert_memory_equal(failure->cause.detail.data, "detail", 6);
    danaus_message_free(failure);
    expect_failure(owners_later, DANAUS_CAUSE_FAILED, "boom");
    danaus_port_free(actor);
    synchronise(0, 1);
    expect_nothing(roots[0]);
    expect_nothing(roots[2]);
}

static void a_large_cause_arrives_whole(void **state) {
    (void)state;
    enum { SIZE = 1 << 20 };
    danaus_cause cause = {DANAUS_CAUSE_FAILED, "large", {memset(dn_alloc(SIZE, 1), 7, SIZE), SIZE}};
    danaus_actor_finish(spawn_actor(0, roots[0], 1), &cause);
    danaus_message *failure = expect(roots[0], DANAUS_FAILURE);
    assert_int_equal(failure->cause.detail.size, SIZE);
    assert_memory_equal(failure->cause.detail.data, cause.detail.data, SIZE);
    danaus_message_free(failure);
    free(cause.detail.data);
}

static void a_mesh_with_a_dead_rank_fails_calls_and_its_other_ranks_live(void **state) {
    (void)state;
    danaus_envelope envelope = {
        .nodes = &ids[1], .count = 3, .port = danaus_mesh_id(nodes[0]), .from = roots[0]};
    assert_ok(danaus_spawn(nodes[0], &envelope, "mesh", NULL));
    danaus_port *actors[3];
    for (int rank = 0; rank < 3; rank++) {
        danaus_message *spawn = expect(roots[1 + rank], DANAUS_SPAWN);
        assert_int_equal(spawn->rank, rank);
        actors[rank] = spawn->actor;
        danaus_message_free(spawn);
    }
    danaus_call *call = NULL;
    assert_ok(danaus_call_start(nodes[0], &envelope, &call));
    danaus_message_free(expect(actors[0], DANAUS_MESSAGE));
    end_actor(actors[2], &boom);
    assert_int_equal(danaus_call_wait(call, SIZE_MAX, PATIENCE_NS), DANAUS_EPEER);
    assert_int_equal(danaus_call_failure(call)->rank, 2);
    danaus_call_free(call);
    danaus_message *fate = danaus_fate(nodes[0], danaus_port_address(actors[2]));
    assert_string_equal(fate->cause.text, "boom");
    danaus_message_free(fate);
    assert_null(danaus_fate(nodes[0], danaus_port_address(actors[0])));

    assert_ok(danaus_call_start(nodes[0], &envelope, &call));
    expect_failure(call, DANAUS_CAUSE_FAILED, "boom");
    call = call_tag(0, NULL, danaus_port_address(actors[0]), 4);
    danaus_message *request = expect(actors[0], DANAUS_MESSAGE);
    assert_int_equal(request->tag, 4);
    reply_tag(nodes[1], request, 0);
    expect_success(call);
}

static void children_end_first_and_cannot_hang_on_their_owner(void **state) {
    (void)state;
    danaus_port *parent = spawn_actor(0, roots[0], 1);
    danaus_port *child = spawn_actor(1, parent, 2);
    danaus_port *grandchild = spawn_actor(2, child, 1);
    danaus_call *in_hand = call_tag(2, child, danaus_port_address(parent), 0);
    danaus_message_free(expect(parent, DANAUS_MESSAGE));
    danaus_call *children = danaus_actor_wind_down(parent, &boom);
    expect_failure(in_hand, DANAUS_CAUSE_FAILED, "boom");
    expect_failure(call_tag(2, child, danaus_port_address(parent), 0), DANAUS_CAUSE_FAILED, "boom");
    expect_cause(child, DANAUS_STOP, "its owner failed");
    danaus_call *grandchildren = danaus_actor_wind_down(child, NULL);
    expect_cause(grandchild, DANAUS_STOP, "its owner failed");
    assert_int_equal(danaus_call_wait(grandchildren, 1, 0), DANAUS_ETIMEDOUT);
    end_actor(grandchild, NULL);
    expect_success(grandchildren);
    assert_int_equal(danaus_call_wait(children, 1, 0), DANAUS_ETIMEDOUT);
    danaus_actor_finish(child, NULL);
    expect_success(children);
}

static void an_actor_that_ignores_a_stop_is_abandoned(void **state) {
    (void)state;
    danaus_node_configure(nodes[1], &(danaus_node_options){.size = sizeof(danaus_node_options),
                                                           .stop_timeout_ns = DN_MILLISECOND});
    danaus_port *actor = spawn_actor(0, roots[0], 1);
    danaus_port *child = spawn_actor(1, actor, 2);
    danaus_call *queued = call_tag(0, roots[0], danaus_port_address(actor), 0);
    expect_success(stop(0, actor, "enough"));
    expect_failure(queued, DANAUS_CAUSE_STOPPED, "enough (the stop timed out");
    expect_cause(child, DANAUS_STOP, "its owner did not stop in time");
    assert_int_equal(danaus_receive(actor, DANAUS_MAIL, 0, NULL), DANAUS_ECLOSED);
    end_actor(actor, &boom);
    synchronise(0, 1);
    expect_nothing(roots[0]);
}

static void a_root_stops_what_lives_on_its_node_even_if_never_run(void **state) {
    (void)state;
    danaus_port *resident = spawn_actor(0, roots[0], 1);
    danaus_address unrun = {ids[1], danaus_mesh_id(nodes[0])};
    danaus_envelope envelope = envelope_to(&unrun, 0);
    envelope.from = roots[0];
    danaus_call *accepted = NULL;
    assert_ok(danaus_spawn(nodes[0], &envelope, "unrun", &accepted));
    synchronise(0, 1);
    danaus_call *residents = danaus_actor_wind_down(roots[1], NULL);
    expect_failure(accepted, DANAUS_CAUSE_STOPPED, "");
    unrun.port = envelope.port = danaus_mesh_id(nodes[0]);
    assert_ok(danaus_spawn(nodes[0], &envelope, "late", &accepted));
    expect_failure(accepted, DANAUS_CAUSE_STOPPED, "");
    envelope.from = roots[1];
    assert_int_equal(danaus_spawn(nodes[1], &envelope, "", NULL), DANAUS_ECLOSED);
    expect_cause(resident, DANAUS_STOP, "");
    assert_int_equal(danaus_call_wait(residents, 1, 0), DANAUS_ETIMEDOUT);
    end_actor(resident, NULL);
    expect_success(residents);
}

static void actors_stop_when_their_owners_node_goes(void **state) {
    (void)state;
    danaus_port *orphan = spawn_actor(1, roots[1], 2);
    danaus_node_close(nodes[1], 0);
    expect_cause(orphan, DANAUS_STOP, "its owner's process ended");
}

static void a_node_describes_its_actors(void **state) {
    (void)state;
    danaus_port *actor = spawn_actor(0, roots[0], 1);
    char activity[80] = "say \"hi\"\n";
    for (size_t at = strlen(activity); at < 63; at++)
        activity[at] = '.';
    memcpy(activity + 62, "\xc3\xa9", 3);
    danaus_actor_set_activity(actor, activity);
    send_tag(nodes[0], danaus_port_address(actor), 0);
    send_tag(nodes[0], danaus_port_address(actor), 0);
    danaus_call *call = NULL;
    assert_ok(danaus_inspect(nodes[0], ids[1], &call));
    assert_ok(danaus_call_wait(call, 1, PATIENCE_NS));
    danaus_message *reply = danaus_call_take(call);
    const char *expected[] = {"{\"version\": 1, ", "\"name\": \"actor\", \"rank\": 0",
                              "\"activity\": \"say \\u0022hi\\u0022\\u000a..",
                              "..\", \"queued\": 2}], \"procs\": []}"};
    for (size_t i = 0; i < DN_COUNT(expected); i++)
        assert_non_null(
            memmem(reply->parts[0].data, reply->parts[0].size, expected[i], strlen(expected[i])));
    danaus_message_free(reply);
    danaus_call_free(call);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NODE_TEST(mail_waits_for_an_actor_that_is_not_yet_spawned),
        NODE_TEST(a_call_to_an_actor_that_never_comes_fails),
        NODE_TEST(a_stop_comes_after_earlier_mail_and_before_later),
        NODE_TEST(a_failure_reaches_the_owner_once_and_before_its_call_fails),
        NODE_TEST(a_large_cause_arrives_whole),
        NODE_TEST(a_mesh_with_a_dead_rank_fails_calls_and_its_other_ranks_live),
        NODE_TEST(children_end_first_and_cannot_hang_on_their_owner),
        NODE_TEST(an_actor_that_ignores_a_stop_is_abandoned),
        NODE_TEST(a_root_stops_what_lives_on_its_node_even_if_never_run),
        NODE_TEST(actors_stop_when_their_owners_node_goes),
        NODE_TEST(a_node_describes_its_actors),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

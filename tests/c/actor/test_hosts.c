/* Finding other hosts, and losing them and their procs. */
#include <string.h>

#include "actor/gateway.h"
#include "hosts.h"

static const danaus_cause killed = {DANAUS_CAUSE_DIED, "was killed by SIGKILL", {"detail", 6}};

static void round_trip(danaus_node *from, danaus_node *to) {
    danaus_address address = root_of(to);
    danaus_envelope envelope = envelope_to(&address, 7);
    danaus_call *call = NULL;
    assert_ok(danaus_call_start(from, &envelope, &call));
    reply_tag(to, expect(danaus_node_root(to), DANAUS_MESSAGE), 8);
    expect_success(call);
}

static void one_host_opens_no_connection(void **state) {
    (void)state;
    host own = {.node = nodes[0], .id = ids[0], .alias = ids[0]};
    danaus_node *first = near_proc(nodes[0]), *second = far_proc(&own);
    round_trip(first, second);
    round_trip(second, nodes[0]);
    round_trip(first, nodes[1]);
    dn_lock(nodes[0]);
    assert_null(dn_board_of(nodes[0]));
    dn_unlock(nodes[0]);
}

static void mail_waits_for_the_host_and_for_the_proc(void **state) {
    (void)state;
    uint64_t alias = danaus_node_new_host(nodes[0]), found = 0;
    danaus_address proc_root = {danaus_proc_id(nodes[0], alias), DANAUS_ROOT_PORT};
    danaus_node *sibling = near_proc(nodes[0]);
    send_tag(nodes[0], proc_root, 1);
    host worker = open_host();
    danaus_contact contact = contact_at(worker.address);
    assert_ok(danaus_node_locate(sibling, alias, &contact, PATIENCE_NS, &found));
    assert_int_equal(found, worker.id);
    send_tag(nodes[0], proc_root, 2);
    round_trip(nodes[0], worker.node);
    danaus_node *far = claim_proc(&worker, proc_root.node);
    send_tag(nodes[0], proc_root, 3);
    for (uint64_t tag = 1; tag <= 3; tag++)
        expect_tag(danaus_node_root(far), tag);
    assert_true(traffic_of(nodes[0]).messages_sent >= 4);
    assert_int_equal(danaus_node_claim(worker.node, proc_root.node, &(int){0}), DANAUS_EINVAL);
}

static void an_id_works_wherever_it_is_sent(void **state) {
    (void)state;
    host first = open_host(), second = open_host(), third = open_host();
    attach(nodes[0], &first);
    attach(nodes[0], &second);
    danaus_node *all[8] = {nodes[0], near_proc(nodes[0]), far_proc(&first), far_proc(&first),
                           far_proc(&second)};
    all[5] = near_proc(all[4]);
    /* The client never hears of this attachment, and those of one host do not share a site. */
    attach(all[2], &third);
    all[6] = claim_proc(&third, danaus_proc_id(all[2], third.alias));
    all[7] = claim_proc(&first, danaus_proc_id(all[4], first.id));
    for (size_t i = DN_COUNT(all) * DN_COUNT(all); i--;)
        round_trip(all[i / DN_COUNT(all)], all[i % DN_COUNT(all)]);
    for (size_t i = 1; i < DN_COUNT(all); i++)
        assert_int_equal(traffic_of(all[i]).connections, 0);
}

static void a_gateway_finds_itself(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *parent = far_proc(&worker);
    attach(parent, &worker);
    round_trip(parent, claim_proc(&worker, danaus_proc_id(parent, worker.alias)));
}

static void a_search_says_why_it_failed(void **state) {
    (void)state;
    host worker = open_host();
    uint64_t found = 0, alias = danaus_node_new_host(nodes[0]);
    danaus_contact contact = contact_at(worker.address);
    contact.key_file = other_key_file();
    assert_int_equal(danaus_node_locate(near_proc(nodes[0]), alias, &contact, PATIENCE_NS, &found),
                     DANAUS_EAUTH);
    assert_non_null(strstr(danaus_last_error(), worker.address));
    assert_int_equal(traffic_of(worker.node).bytes_received, 0);

    dn_lock(worker.node);
    contact.key_file = NULL;
    danaus_status frozen =
        danaus_node_locate(nodes[0], alias, &contact, 20 * DN_MILLISECOND, &found);
    dn_unlock(worker.node);
    assert_int_equal(frozen, DANAUS_ETIMEDOUT);

    contact.address = "no port";
    assert_int_equal(danaus_node_locate(nodes[0], alias, &contact, PATIENCE_NS, &found),
                     DANAUS_EINVAL);
    assert_int_equal(danaus_node_listen(near_proc(nodes[0]),
                                        &(danaus_contact){sizeof contact, .address = ":0"},
                                        worker.address),
                     DANAUS_EINVAL);
}

static void a_listener_gives_what_it_advertises(void **state) {
    (void)state;
    char address[DANAUS_ADDRESS_BYTES];
    danaus_contact contact = contact_at("127.0.0.1:0");
    contact.advertised = "worker.invalid:77";
    assert_ok(danaus_node_listen(nodes[1], &contact, address));
    assert_string_equal(address, "worker.invalid:77");
    contact.advertised = "localhost:0";
    assert_ok(danaus_node_listen(nodes[2], &contact, address));
    host worker = {.node = nodes[2], .id = ids[2]};
    memcpy(worker.address, address, sizeof address);
    attach(nodes[0], &worker);
    contact.advertised = "localhost";
    assert_int_equal(danaus_node_listen(nodes[3], &contact, address), DANAUS_EINVAL);
}

static void the_procs_of_an_abandoned_host_die(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *other = far_proc(&worker);
    uint64_t alias = danaus_node_new_host(nodes[0]);
    danaus_address early = {danaus_proc_id(nodes[0], alias), DANAUS_ROOT_PORT};
    assert_ok(danaus_proc_adopt(roots[0], early.node, 2, 0));
    danaus_call *own = call_tag(0, roots[0], early, 1), *others = watch(other, early.node);
    danaus_node_abandon_host(nodes[0], alias, "nothing answers there");
    expect_failure(own, DANAUS_CAUSE_DIED, "nothing answers there");
    expect_failure(others, DANAUS_CAUSE_DIED, "nothing answers there");
    expect_cause(roots[0], DANAUS_FAILURE, "nothing answers there");
    assert_ok(danaus_proc_adopt(roots[0], danaus_proc_id(nodes[0], alias), 3, 0));
    expect_cause(roots[0], DANAUS_FAILURE, "nothing answers there");
}

static void a_proc_that_nobody_claims_dies(void **state) {
    (void)state;
    host worker = open_host();
    danaus_node_configure(
        worker.node,
        &(danaus_node_options){sizeof(danaus_node_options), .delivery_timeout_ns = DN_MILLISECOND});
    attach(nodes[0], &worker);
    uint64_t id = danaus_proc_id(nodes[0], worker.alias);
    assert_ok(danaus_proc_adopt(roots[0], id, 2, 0));
    expect_cause(roots[0], DANAUS_FAILURE, "never asked to start it");
    assert_int_equal(danaus_node_claim(worker.node, id, &(int){0}), DANAUS_EINVAL);
}

static void a_death_comes_after_the_last_message_and_with_its_account(void **state) {
    (void)state;
    host first = open_host(), second = open_host();
    attach(nodes[0], &first);
    attach(nodes[0], &second);
    danaus_node *victim = far_proc(&first), *other = far_proc(&second);
    danaus_address address = root_of(victim);
    danaus_call *answered = call_tag(0, roots[0], address, 1);
    danaus_message *request = expect(danaus_node_root(victim), DANAUS_MESSAGE);
    danaus_envelope envelope = envelope_to(&address, 2);
    danaus_call *unanswered = NULL, *watched = watch(other, address.node);
    assert_ok(danaus_call_start(other, &envelope, &unanswered));

    danaus_bytes large = {calloc(8, 1 << 20), 8 << 20};
    danaus_envelope reply = envelope_to(&request->reply_to, 3);
    reply.parts = &large;
    reply.part_count = 1;
    assert_ok(danaus_send(victim, &reply));
    free(large.data);
    danaus_message_free(request);
    danaus_node_close(victim, PATIENCE_NS);
    expect_failure(watched, DANAUS_CAUSE_DIED, "has ended");
    danaus_proc_ended(first.node, address.node, &killed);

    expect_success(answered);
    expect_failure(unanswered, DANAUS_CAUSE_DIED, killed.text);
    danaus_message *failure = expect(roots[0], DANAUS_FAILURE);
    assert_int_equal(failure->cause.detail.size, killed.detail.size);
    danaus_message_free(failure);
    assert_ok(danaus_call_start(near_proc(other), &envelope, &unanswered));
    expect_failure(unanswered, DANAUS_CAUSE_DIED, killed.text);
}

static void an_account_from_a_third_host_does_not_overtake_the_last_message(void **state) {
    (void)state;
    host first = open_host(), second = open_host();
    attach(nodes[0], &first);
    attach(nodes[0], &second);
    danaus_node *keeper = far_proc(&second);
    uint64_t id = danaus_proc_id(keeper, first.alias);
    assert_ok(danaus_proc_adopt(danaus_node_root(keeper), id, 2, 0));
    danaus_node *victim = claim_proc(&first, id);
    round_trip(keeper, victim);
    round_trip(victim, near_proc(nodes[0]));
    hold_back(nodes[0], first.id, true);
    send_tag(victim, root_of(nodes[0]), 1);
    danaus_node_close(victim, PATIENCE_NS);
    danaus_proc_ended(first.node, id, &killed);
    expect_cause(danaus_node_root(keeper), DANAUS_FAILURE, killed.text);
    round_trip(keeper, nodes[0]);
    hold_back(nodes[0], first.id, false);
    expect_tag(roots[0], 1);
    expect_failure(call_tag(0, roots[0], root_of(victim), 2), DANAUS_CAUSE_DIED, killed.text);
}

static void a_host_that_dies_is_known_to_be_dead(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *far = far_proc(&worker), *near = near_proc(nodes[0]);
    round_trip(near, far);
    danaus_call *call = call_tag(0, roots[0], root_of(far), 1);
    danaus_call *from_proc = watch(near, worker.id), *of_client = watch(far, ids[0]);
    crash(worker.node);
    expect_failure(call, DANAUS_CAUSE_DIED, worker.address);
    expect_failure(from_proc, DANAUS_CAUSE_DIED, "is gone");
    expect_failure(of_client, DANAUS_CAUSE_DIED, "gateway");
    expect_cause(roots[0], DANAUS_FAILURE, worker.address);
}

static void a_client_that_closes_is_heard_out_first(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_call *watched = watch(worker.node, ids[0]);
    for (uint64_t tag = 0; tag < 1000; tag++)
        send_tag(nodes[0], root_of(worker.node), tag);
    danaus_node_close(nodes[0], PATIENCE_NS);
    expect_failure(watched, DANAUS_CAUSE_DIED, "the host at 127.0.0.1");
    for (uint64_t tag = 0; tag < 1000; tag++)
        expect_tag(danaus_node_root(worker.node), tag);
}

static void a_silent_host_is_given_up_and_can_be_found_again(void **state) {
    (void)state;
    host worker = open_host();
    attach(nodes[0], &worker);
    danaus_node *old = far_proc(&worker), *near = near_proc(nodes[0]);
    round_trip(near, worker.node);
    danaus_call *of_worker = watch(near, worker.id), *of_client = watch(worker.node, ids[0]);
    dn_lock(worker.node);
    shorten_timeout(nodes[0], worker.id, 50 * DN_MILLISECOND);
    expect_failure(of_worker, DANAUS_CAUSE_UNREACHABLE, "has been silent for 0.05 s");
    dn_unlock(worker.node);
    expect_cause(roots[0], DANAUS_FAILURE, worker.address);
    assert_ok(danaus_proc_adopt(roots[0], danaus_proc_id(nodes[0], worker.alias), 2, 0));
    expect_cause(roots[0], DANAUS_FAILURE, "silent");
    expect_failure(of_client, DANAUS_CAUSE_UNREACHABLE, "the host at");

    attach(near, &worker);
    round_trip(near, worker.node);
    send_tag(near_proc(old), root_of(near), 1);
    expect_tag(danaus_node_root(near), 1);
    send_tag(old, root_of(nodes[0]), 2);
    danaus_node *new = far_proc(&worker);
    round_trip(nodes[0], new);
    expect_nothing(roots[0]);
}

static void the_clients_timeout_holds_for_all_that_it_brought_together(void **state) {
    (void)state;
    host first = open_host(), second = open_host();
    set_host_timeout(nodes[0], 3 * PATIENCE_NS);
    attach(nodes[0], &first);
    attach(nodes[0], &second);
    set_host_timeout(nodes[0], DN_MILLISECOND);
    wait_until(timeout_between(first.node, ids[0]) == 3 * PATIENCE_NS);
    round_trip(far_proc(&first), far_proc(&second));
    wait_until(timeout_between(second.node, first.id) == 3 * PATIENCE_NS);
    assert_int_equal(timeout_between(nodes[0], second.id), 3 * PATIENCE_NS);
}

static void an_actor_ends_with_its_far_owner(void **state) {
    (void)state;
    host first = open_host(), second = open_host();
    attach(nodes[0], &first);
    attach(nodes[0], &second);
    danaus_node *owner = far_proc(&first), *home = far_proc(&second);
    danaus_address address = {danaus_node_id(home), danaus_mesh_id(owner)};
    danaus_envelope envelope = envelope_to(&address, 0);
    envelope.from = danaus_node_root(owner);
    assert_ok(danaus_spawn(owner, &envelope, "child", NULL));
    danaus_message *spawn = expect(danaus_node_root(home), DANAUS_SPAWN);
    crash(first.node);
    expect_cause(spawn->actor, DANAUS_STOP, "its owner's process ended");
    danaus_port_free(spawn->actor);
    danaus_message_free(spawn);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        NETWORK_TEST(one_host_opens_no_connection),
        NETWORK_TEST(mail_waits_for_the_host_and_for_the_proc),
        NETWORK_TEST(an_id_works_wherever_it_is_sent),
        NETWORK_TEST(a_gateway_finds_itself),
        NETWORK_TEST(a_search_says_why_it_failed),
        NETWORK_TEST(a_listener_gives_what_it_advertises),
        NETWORK_TEST(the_procs_of_an_abandoned_host_die),
        NETWORK_TEST(a_proc_that_nobody_claims_dies),
        NETWORK_TEST(a_death_comes_after_the_last_message_and_with_its_account),
        NETWORK_TEST(an_account_from_a_third_host_does_not_overtake_the_last_message),
        NETWORK_TEST(a_host_that_dies_is_known_to_be_dead),
        NETWORK_TEST(a_client_that_closes_is_heard_out_first),
        NETWORK_TEST(a_silent_host_is_given_up_and_can_be_found_again),
        NETWORK_TEST(the_clients_timeout_holds_for_all_that_it_brought_together),
        NETWORK_TEST(an_actor_ends_with_its_far_owner),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* The server and clients with their threads and sockets, chiefly for the sanitizers. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/thread.h"
#include "link/address.h"
#include "quorum/client.h"
#include "quorum/server.h"

enum { REPLICAS = 3, TAKEOVERS = 5, COMMITS_A_TERM = 10 };

typedef struct trainer {
    dn_member_client *client;
    pthread_t thread;
    _Atomic uint64_t aborted_before;
    uint64_t commits;
    danaus_status status;
} trainer;

static void abort_before(void *context, uint64_t epoch) {
    ((trainer *)context)->aborted_before = epoch;
}

static void *train(void *context) {
    trainer *self = context;
    dn_entry entry = {.terms = {.microbatches = 1, .steps_per_commit = 1}};
    dn_position_write(&(dn_position){0}, &entry.position);
    dn_member *member = dn_member_client_borrow(self->client);
    self->status = dn_member_enter(member, &entry);
    while (!self->status && !member->plan.ending) {
        if (dn_member_take_plan(member))
            self->status = dn_member_vote(member, &(dn_vote){.epoch = member->plan.epoch,
                                                             .commits = member->plan.commits,
                                                             .ok = true,
                                                             .used = DN_DEFAULT_COUNT,
                                                             .want = DN_DEFAULT_COUNT});
        else
            self->status = dn_member_client_wait(self->client, DANAUS_FOREVER);
    }
    self->commits = member->plan.commits;
    dn_member_client_give_back(self->client);
    dn_buffer_free(&entry.position);
    return NULL;
}

typedef struct listener {
    uint64_t events;
    uint64_t commits;
    bool finished;
} listener;

static void hear(dn_lighthouse_server *server, listener *heard) {
    dn_buffer events = {0};
    dn_event event = {0};
    assert_int_equal(dn_lighthouse_server_events(server, heard->events, DANAUS_FOREVER, &events),
                     0);
    for (dn_reader rest = dn_reader_of(events.data, events.size), frame;
         dn_frame_next(&rest, &frame);) {
        assert_true(dn_event_read(&event, frame));
        assert_int_equal(event.number, ++heard->events);
        assert_int_not_equal(event.kind, DN_EVENT_EVICTED);
        heard->finished |= event.kind == DN_EVENT_FINISHED;
        if (event.kind == DN_EVENT_COMMIT)
            assert_int_equal(event.batches.numbers[0], REPLICAS * heard->commits++);
    }
    dn_event_free(&event);
    dn_buffer_free(&events);
}

/* A bound socket keeps the port from other programs between terms. */
static int reserve(char *text, size_t room) {
    dn_address address;
    assert_int_equal(dn_address_parse(&address, "localhost:0"), DANAUS_OK);
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    DN_ASSERT(fd >= 0);
    socklen_t size = sizeof address.v4;
    assert_int_equal(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), 0);
    assert_int_equal(bind(fd, &address.any, size), 0);
    assert_int_equal(getsockname(fd, &address.any, &size), 0);
    snprintf(text, room, "127.0.0.1:%d", dn_address_port(&address));
    return fd;
}

static void training_goes_on_through_takeovers(void **state) {
    (void)state;
    char folder[] = "/tmp/danaus-test-XXXXXX", address[32];
    assert_non_null(mkdtemp(folder));
    char *key_file = dn_format("%s/key", folder), *state_file = dn_format("%s/state", folder);
    int reserved = reserve(address, sizeof address);
    trainer trainers[REPLICAS] = {0};
    for (uint32_t slot = 0; slot < REPLICAS; slot++) {
        trainer *one = &trainers[slot];
        dn_member_client_options options = {.address = address,
                                            .key_file = key_file,
                                            .hello = {.slot = slot, .incarnation = 1, .ranks = 1},
                                            .hook = {abort_before, one},
                                            .connect_timeout_ns = DANAUS_FOREVER};
        assert_int_equal(dn_member_client_start(&options, &one->client), DANAUS_OK);
        assert_int_equal(dn_thread_start(&one->thread, "trainer", train, one), DANAUS_OK);
    }

    dn_lighthouse_server_options options = {.run = {.replicas = REPLICAS,
                                                    .total_steps = UINT64_MAX,
                                                    .join_timeout_ns = DANAUS_FOREVER,
                                                    .heartbeat_timeout_ns = DANAUS_FOREVER,
                                                    .hang_timeout_ns = DANAUS_FOREVER},
                                            .bind = address,
                                            .state_file = state_file,
                                            .key_file = key_file,
                                            .keep_events = true};
    dn_lighthouse_server *server = NULL;
    listener heard = {0};
    for (int term = 0; term <= TAKEOVERS; term++) {
        if (server)
            dn_lighthouse_server_free(server);
        assert_int_equal(dn_lighthouse_server_start(&options, &server), DANAUS_OK);
        for (uint64_t goal = heard.commits + COMMITS_A_TERM; heard.commits < goal;)
            hear(server, &heard);
    }
    dn_lighthouse *lighthouse;
    assert_int_equal(dn_lighthouse_server_borrow(server, &lighthouse), DANAUS_OK);
    dn_lighthouse_request_stop(lighthouse);
    dn_lighthouse_server_give_back(server);
    while (!heard.finished)
        hear(server, &heard);

    for (trainer *one = trainers; one < trainers + REPLICAS; one++) {
        pthread_join(one->thread, NULL);
        assert_int_equal(one->status, DANAUS_OK);
        assert_int_equal(one->commits, heard.commits);
        assert_true(one->aborted_before >= 2);
        dn_member_client_free(one->client);
    }
    dn_lighthouse_server_free(server);
    close(reserved);
    assert_int_equal(unlink(key_file) | unlink(state_file) | rmdir(folder), 0);
    free(key_file);
    free(state_file);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(training_goes_on_through_takeovers)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}

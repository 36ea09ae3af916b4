/* Groups under threads, for the sanitizers. The Python tests cover results and real processes. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "collective/group.h"

#define PATIENCE_NS (120 * DN_SECOND)

static void open_all(dn_group **groups, size_t count) {
    for (size_t i = 0; i < count; i++)
        assert_int_equal(dn_group_open(&groups[i]), DANAUS_OK);
}

static void free_all(dn_group **groups, size_t count) {
    for (size_t i = 0; i < count; i++)
        dn_group_free(groups[i]);
}

static danaus_status configure(dn_group *group, uint64_t epoch, dn_group **members, size_t count) {
    const char *addresses[DN_MAX_MEMBERS];
    for (size_t i = 0; i < count; i++)
        addresses[i] = dn_group_address(members[i]);
    return dn_group_configure(group, epoch, addresses, count);
}

static dn_operation operation_of(dn_collective kind, const dn_span *inputs, size_t input_count,
                                 const dn_span *outputs, size_t output_count) {
    return (dn_operation){.kind = kind,
                          .inputs = inputs,
                          .input_count = input_count,
                          .outputs = outputs,
                          .output_count = output_count,
                          .timeout_ns = PATIENCE_NS,
                          .scale = 1,
                          .weight = 1};
}

static danaus_status await(dn_operation *operation) {
    while (dn_operation_wait(operation, DANAUS_FOREVER))
        continue;
    return operation->outcome.status;
}

static void subtrees_are_those_of_halving(void **state) {
    (void)state;
    for (uint32_t leaves = 1; leaves < 40; leaves++) {
        size_t count = 0;
        for (uint32_t start = 0; start <= leaves; start++) {
            for (uint32_t stop = 0; stop <= leaves + 1; stop++) {
                bool expected = false;
                for (uint32_t width = 1; width < 2 * leaves; width *= 2)
                    expected |=
                        start < stop && start % width == 0 && stop == DN_MIN(start + width, leaves);
                assert_int_equal(dn_is_subtree((dn_subtree){start, stop}, leaves), expected);
                count += expected;
            }
        }
        assert_int_equal(count, 2 * leaves - 1);
    }
}

enum { MEMBERS = 3, EPOCHS = 60, LONGEST = 400000 };

typedef struct racer {
    dn_group **groups;
    size_t rank;
    size_t wrong;
    float input[LONGEST];
    float output[LONGEST];
} racer;

/* Inputs differ with each call, so that a stale or overwritten outbox gives a wrong sum. */
static danaus_status race_once(racer *self, uint64_t *seed) {
    static const dn_collective kinds[] = {DN_ALLREDUCE, DN_ALLREDUCE_TREE, DN_ALLREDUCE_QUANTIZED};
    dn_collective kind = kinds[dn_random_below(seed, DN_COUNT(kinds))];
    size_t length = 1 + dn_random_below(seed, dn_random_below(seed, 8) ? 3000 : LONGEST);
    float unit = 127 * (float)(1 + dn_random_below(seed, 1000));
    for (size_t i = 0; i < length; i++)
        self->input[i] = unit * (float)(1 << self->rank);
    dn_span input = {self->input, length * sizeof(float)}, output = {self->output, input.size};
    dn_operation operation = operation_of(kind, &input, 1, &output, 1);
    operation.leaves = MEMBERS;
    operation.subtrees = &(dn_subtree){(uint32_t)self->rank, (uint32_t)self->rank + 1};
    danaus_status status = (dn_random_below(seed, 2) ? dn_group_run : dn_group_submit)(
        self->groups[self->rank], &operation);
    if (!status)
        status = await(&operation);
    for (size_t i = 0; !status && i < length; i++)
        self->wrong += self->output[i] != unit * ((1 << MEMBERS) - 1);
    return status;
}

/* Every third epoch is left alone, and its first call must succeed. In the others one member
 * aborts another. Members move on to the next epoch without waiting for the rest. */
static void *race(void *context) {
    racer *self = context;
    dn_group *group = self->groups[self->rank];
    for (uint64_t epoch = 1; epoch <= EPOCHS; epoch++) {
        self->wrong += configure(group, epoch, self->groups, MEMBERS) != DANAUS_OK;
        uint64_t seed = epoch, quitter = dn_random_below(&seed, MEMBERS);
        bool calm = epoch % 3 == 0;
        for (uint64_t call = 0; call < 4; call++) {
            if (!calm && self->rank == quitter && call == epoch % 4)
                dn_group_abort_before(self->groups[epoch % MEMBERS], epoch + 1);
            danaus_status status = race_once(self, &seed);
            self->wrong += status && ((calm && !call) || status != DANAUS_EABORTED);
        }
    }
    return NULL;
}

static void race_all(dn_group **groups) {
    racer *racers = dn_alloc(MEMBERS, sizeof *racers);
    pthread_t threads[MEMBERS];
    for (size_t rank = 0; rank < MEMBERS; rank++) {
        racers[rank].groups = groups;
        racers[rank].rank = rank;
        assert_int_equal(pthread_create(&threads[rank], NULL, race, &racers[rank]), 0);
    }
    for (size_t rank = 0; rank < MEMBERS; rank++)
        pthread_join(threads[rank], NULL);
    for (size_t rank = 0; rank < MEMBERS; rank++)
        assert_int_equal(racers[rank].wrong, 0);
    free(racers);
    free_all(groups, MEMBERS);
}

static void aborts_at_any_moment_never_give_a_wrong_result(void **state) {
    (void)state;
    dn_group *groups[MEMBERS];
    open_all(groups, MEMBERS);
    race_all(groups);
}

static void nor_do_they_when_one_member_is_on_another_host(void **state) {
    (void)state;
    char key[] = "/tmp/danaus-key-XXXXXX";
    int fd = mkstemp(key);
    assert_int_equal(write(fd, key, strlen(key)), strlen(key));
    close(fd);
    setenv("DANAUS_KEY_FILE", key, 1);
    setenv("DANAUS_INTERFACE", "127.0.0.1", 1);
    setenv("DANAUS_LINK_TIMEOUT", "120", 1);
    dn_group *groups[MEMBERS];
    open_all(groups, MEMBERS - 1);
    setenv("DANAUS_HOST_ID", "another", 1);
    open_all(&groups[MEMBERS - 1], 1);
    unlink(key);
    race_all(groups);
    unsetenv("DANAUS_INTERFACE");
}

static void a_reader_survives_one_regrouping_of_the_writer_but_not_two(void **state) {
    (void)state;
    for (uint64_t regroupings = 1; regroupings <= 2; regroupings++) {
        dn_group *groups[2];
        open_all(groups, 2);
        dn_operation barriers[2];
        for (size_t i = 0; i < 2; i++) {
            assert_int_equal(configure(groups[i], 1, groups, 2), DANAUS_OK);
            barriers[i] = operation_of(DN_BARRIER, NULL, 0, NULL, 0);
            assert_int_equal(dn_group_submit(groups[i], &barriers[i]), DANAUS_OK);
        }
        assert_int_equal(await(&barriers[0]), DANAUS_OK);
        assert_int_equal(await(&barriers[1]), DANAUS_OK);

        char sent[] = "kept", received[sizeof sent] = "";
        dn_span from = {sent, sizeof sent}, to = {received, sizeof received};
        dn_operation send = operation_of(DN_SEND, &from, 1, NULL, 0);
        send.peer = 1;
        assert_int_equal(dn_group_run(groups[0], &send), DANAUS_OK);
        assert_int_equal(await(&send), DANAUS_OK);
        for (uint64_t epoch = 2; epoch < 2 + regroupings; epoch++) {
            assert_int_equal(configure(groups[0], epoch, groups, 1), DANAUS_OK);
            assert_int_equal(dn_group_run(groups[0], &barriers[0]), DANAUS_OK);
            assert_int_equal(await(&barriers[0]), DANAUS_OK);
        }
        dn_operation receive = operation_of(DN_RECEIVE, NULL, 0, &to, 1);
        assert_int_equal(dn_group_run(groups[1], &receive), DANAUS_OK);
        assert_int_equal(await(&receive), regroupings == 1 ? DANAUS_OK : DANAUS_EABORTED);
        assert_string_equal(received, regroupings == 1 ? "kept" : "");
        free_all(groups, 2);
    }
}

static void the_queue_is_bounded_and_closing_hands_everything_back(void **state) {
    (void)state;
    dn_group *groups[2];
    open_all(groups, 2);
    assert_int_equal(configure(groups[0], 1, groups, 2), DANAUS_OK);
    /* One more may be running. */
    dn_operation *barriers = dn_alloc(DN_GROUP_MAX_QUEUED + 2, sizeof *barriers);
    size_t accepted = 0;
    danaus_status status = DANAUS_OK;
    while (!status && accepted < DN_GROUP_MAX_QUEUED + 2) {
        barriers[accepted] = operation_of(DN_BARRIER, NULL, 0, NULL, 0);
        status = dn_group_submit(groups[0], &barriers[accepted]);
        accepted += !status;
    }
    assert_int_equal(status, DANAUS_EFULL);
    dn_group_close(groups[0]);
    for (size_t i = 0; i < accepted; i++) {
        assert_true(dn_operation_is_done(&barriers[i]));
        assert_int_equal(barriers[i].outcome.status, DANAUS_ECLOSED);
    }
    free(barriers);
    free_all(groups, 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(subtrees_are_those_of_halving),
        cmocka_unit_test(aborts_at_any_moment_never_give_a_wrong_result),
        cmocka_unit_test(nor_do_they_when_one_member_is_on_another_host),
        cmocka_unit_test(a_reader_survives_one_regrouping_of_the_writer_but_not_two),
        cmocka_unit_test(the_queue_is_bounded_and_closing_hands_everything_back),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

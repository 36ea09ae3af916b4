#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/memory.h"
#include "danaus/danaus.h"
#include "rig.h"

/* ---- The actors ---- */

typedef struct worker {
    long total;
    char notes[512]; /* a file, to which it adds its depth when it is cleaned up */
    long depth;
    bool forgiving;
    int forgiven;
    danaus_mesh children;
} worker;

static const danaus_actor_type worker_type;

static danaus_shape line_of(size_t count) {
    danaus_shape shape;
    danaus_shape_init((const char *[]){"at"}, &count, 1, &shape);
    return shape;
}

static danaus_status init(danaus_context *self, danaus_bytes settings) {
    /* The state comes first, so that a wrong clean-up would find its notes. */
    memcpy(danaus_state(self), settings.data, DN_MIN(settings.size, sizeof(worker)));
    if (settings.size != sizeof(worker))
        return danaus_error(DANAUS_EINVAL, "the settings are cut short");
    return DANAUS_OK;
}

static danaus_status append(danaus_context *self, danaus_bytes digit) {
    worker *state = danaus_state(self);
    if (digit.size)
        state->total = state->total * 10 + *(long *)digit.data;
    return danaus_reply(self, &state->total, sizeof state->total);
}

static danaus_status pid(danaus_context *self, danaus_bytes unused) {
    (void)unused;
    return danaus_reply(self, &(long){getpid()}, sizeof(long));
}

static danaus_status object(danaus_context *self, danaus_bytes unused) {
    (void)unused;
    return danaus_rank(self) ? danaus_error(DANAUS_ERANGE, "rank %zu objects", danaus_rank(self))
                             : DANAUS_OK;
}

static danaus_status hang(danaus_context *self, danaus_bytes path) {
    (void)self;
    AWAIT(access(path.data, F_OK) == 0);
    return DANAUS_OK;
}

static danaus_status die(danaus_context *self, danaus_bytes unused) {
    (void)self, (void)unused;
    fputs("a test's proc is about to die\n", stderr);
    return (danaus_status)kill(getpid(), SIGKILL);
}

/* Answers with the pid of its new child. */
static danaus_status breed(danaus_context *self, danaus_bytes unused) {
    (void)unused;
    worker *state = danaus_state(self), settings = *state;
    settings.depth++;
    danaus_shape one = line_of(1);
    danaus_mesh procs;
    const danaus_bytes *replies = NULL;
    danaus_status status = danaus_spawn_procs(self, "nursery", &one, &procs);
    if (!status)
        status = danaus_spawn_actors(self, &procs, "child", &worker_type, &settings,
                                     sizeof settings, &state->children);
    if (!status)
        status = danaus_gather(self, &state->children, "pid", NULL, 0, PATIENCE_NS, &replies);
    return status ? status : danaus_reply(self, replies[0].data, replies[0].size);
}

static danaus_status forgiven(danaus_context *self, danaus_bytes unused) {
    (void)unused;
    return danaus_reply(self, &(long){((worker *)danaus_state(self))->forgiven}, sizeof(long));
}

static bool supervise(danaus_context *self, const danaus_failure *failure) {
    worker *state = danaus_state(self);
    state->forgiven += failure->mesh == state->children.id;
    return state->forgiving;
}

static void cleanup(danaus_context *self) {
    worker *state = danaus_state(self);
    write_number(state->notes, state->depth);
}

static const danaus_actor_type worker_type = {
    .size = sizeof worker_type,
    .name = "Worker",
    .state_size = sizeof(worker),
    .endpoints = (const danaus_endpoint[]){{"append", append},
                                           {"pid", pid},
                                           {"object", object},
                                           {"hang", hang},
                                           {"die", die},
                                           {"breed", breed},
                                           {"forgiven", forgiven},
                                           {0}},
    .init = init,
    .supervise = supervise,
    .cleanup = cleanup,
};

/* ---- Tests ---- */

static const danaus_actor_type *const types[] = {&worker_type, NULL};
static char *const arguments[] = {"test", "as a proc", NULL};
static danaus_context *root;

static void end_program(int status) {
    danaus_context *ending = root;
    root = NULL;
    assert_int_equal(danaus_program_end(ending), status);
}

static int set_up(void **state) {
    return rig_set_up(state) || danaus_program_start(arguments, types, &root);
}

static int tear_down(void **state) {
    int status = root ? danaus_program_end(root) : 0;
    return rig_tear_down(state) || status;
}

#define PROGRAM_TEST(test) cmocka_unit_test_setup_teardown(test, set_up, tear_down)

static danaus_mesh spawn_procs(size_t count) {
    danaus_shape shape = line_of(count);
    danaus_mesh procs;
    assert_int_equal(danaus_spawn_procs(root, "procs", &shape, &procs), DANAUS_OK);
    return procs;
}

static danaus_mesh spawn_workers(rig *test, danaus_mesh procs, bool forgiving) {
    worker settings = {.forgiving = forgiving};
    snprintf(settings.notes, sizeof settings.notes, "%s", path_in(test, "notes"));
    danaus_mesh workers;
    assert_int_equal(danaus_spawn_actors(root, &procs, "workers", &worker_type, &settings,
                                         sizeof settings, &workers),
                     DANAUS_OK);
    return workers;
}

static danaus_mesh part_of(danaus_mesh mesh, size_t start, size_t stop, size_t step) {
    assert_int_equal(danaus_shape_select(&mesh.shape, "at", start, stop, step, &mesh.shape), 0);
    return mesh;
}

static long ask(danaus_mesh mesh, const char *endpoint, size_t position) {
    const danaus_bytes *replies;
    assert_int_equal(danaus_gather(root, &mesh, endpoint, NULL, 0, PATIENCE_NS, &replies), 0);
    assert_int_equal(replies[position].size, sizeof(long));
    return *(long *)replies[position].data;
}

static void cast(danaus_mesh mesh, const char *endpoint, long argument) {
    assert_int_equal(danaus_cast(root, &mesh, endpoint, &argument, sizeof argument), DANAUS_OK);
}

static const char *error_of(danaus_mesh mesh, const char *endpoint, danaus_status status) {
    assert_int_equal(danaus_gather(root, &mesh, endpoint, NULL, 0, PATIENCE_NS, NULL), status);
    return danaus_last_error();
}

static const char *await_cause(danaus_mesh mesh, size_t rank) {
    danaus_failure failure;
    assert_int_equal(danaus_await_failure(root, PATIENCE_NS, &failure), DANAUS_OK);
    assert_int_equal(failure.mesh, mesh.id);
    assert_int_equal(failure.rank, rank);
    assert_false(failure.undelivered);
    return failure.cause;
}

static void casts_reach_their_slices_in_order(void **state) {
    danaus_mesh workers = spawn_workers(*state, spawn_procs(4), false);
    cast(workers, "append", 1);
    cast(part_of(workers, 1, 4, 2), "append", 2);
    cast(part_of(workers, 2, 4, 1), "append", 3);
    const long expected[] = {1, 12, 13, 123};
    for (size_t i = 0; i < 4; i++)
        assert_int_equal(ask(workers, "append", i), expected[i]);
    assert_int_equal(ask(part_of(workers, 1, 4, 2), "append", 1), 123);
}

static void actors_on_a_slice_of_procs_are_a_whole_mesh(void **state) {
    danaus_mesh procs = spawn_procs(3);
    danaus_mesh all = spawn_workers(*state, procs, false);
    danaus_mesh some = spawn_workers(*state, part_of(procs, 1, 3, 1), false);
    assert_int_equal(ask(some, "pid", 0), ask(all, "pid", 1));
    assert_int_equal(ask(some, "pid", 1), ask(all, "pid", 2));
}

static void an_error_reaches_the_caller_and_the_actor_lives(void **state) {
    danaus_mesh workers = spawn_workers(*state, spawn_procs(3), false);
    const char *error = error_of(workers, "object", DANAUS_ERANGE);
    assert_contains(error, "workers.object failed: <root>.<Worker workers[1]> (pid ");
    assert_contains(error, "rank 1 objects");
    error = error_of(workers, "absent", DANAUS_ENOTFOUND);
    assert_contains(error, "no such endpoint");
    assert_int_equal(ask(workers, "append", 2), 0);
}

static void an_error_under_a_cast_fails_the_actor(void **state) {
    danaus_mesh workers = spawn_workers(*state, spawn_procs(2), false);
    cast(workers, "object", 0);
    const char *text = await_cause(workers, 1);
    assert_contains(text, "failed in object: rank 1 objects");
    assert_string_equal(contents(*state, "notes"), "0\n");
    text = error_of(workers, "pid", DANAUS_EPEER);
    assert_contains(text, "rank 1 objects");
    assert_int_equal(ask(part_of(workers, 0, 1, 1), "append", 0), 0);

    cast(workers, "append", 1);
    danaus_failure failure;
    assert_int_equal(danaus_await_failure(root, PATIENCE_NS, &failure), DANAUS_OK);
    assert_true(failure.undelivered);
    assert_int_equal(failure.mesh, workers.id);
}

static void a_failed_init_is_reported_and_not_cleaned_up(void **state) {
    danaus_mesh procs = spawn_procs(1), workers;
    worker settings = {0};
    snprintf(settings.notes, sizeof settings.notes, "%s", path_in(*state, "notes"));
    assert_int_equal(danaus_spawn_actors(root, &procs, "w", &worker_type, &settings,
                                         sizeof settings - 1, &workers),
                     DANAUS_OK);
    const char *cause = await_cause(workers, 0);
    assert_contains(cause, "failed in init: the settings are cut short");
    assert_string_equal(contents(*state, "notes"), "");
}

static void a_death_ends_the_call_and_is_reported_once(void **state) {
    danaus_mesh workers = spawn_workers(*state, spawn_procs(2), false);
    const char *text = error_of(part_of(workers, 1, 2, 1), "die", DANAUS_EPEER);
    assert_contains(text, "the proc procs[1] (pid ");
    assert_contains(text, "was killed by SIGKILL");
    text = await_cause(workers, 1);
    assert_contains(text, "a test's proc is about to die");
    end_program(0);
}

static void a_failure_that_nobody_takes_fails_the_program(void **state) {
    danaus_mesh workers = spawn_workers(*state, spawn_procs(1), false);
    error_of(workers, "die", DANAUS_EPEER);
    end_program(1);
}

static void a_supervisor_that_forgives_lives(void **state) {
    danaus_mesh parent = spawn_workers(*state, spawn_procs(1), true);
    kill((pid_t)ask(parent, "breed", 0), SIGKILL);
    AWAIT(ask(parent, "forgiven", 0));
    assert_true(is_alive((pid_t)ask(parent, "breed", 0)));
    assert_int_equal(ask(parent, "forgiven", 0), 1);
}

static void a_supervisor_that_does_not_passes_the_first_cause_up(void **state) {
    danaus_mesh parent = spawn_workers(*state, spawn_procs(1), false);
    kill((pid_t)ask(parent, "breed", 0), SIGKILL);
    const char *cause = await_cause(parent, 0);
    assert_contains(cause, "the proc nursery[0]");
}

static void a_stop_cleans_up_children_first(void **state) {
    danaus_mesh procs = spawn_procs(1);
    danaus_mesh parent = spawn_workers(*state, procs, false);
    pid_t parents = (pid_t)ask(parent, "pid", 0), childs = (pid_t)ask(parent, "breed", 0);
    assert_int_equal(danaus_mesh_stop(root, &parent), DANAUS_OK);
    assert_string_equal(contents(*state, "notes"), "1\n0\n");
    assert_false(is_alive(childs));
    assert_true(is_alive(parents));
    assert_int_equal(danaus_mesh_stop(root, &procs), DANAUS_OK);
    assert_false(is_alive(parents));
}

static void a_timeout_leaves_the_mesh_usable(void **state) {
    danaus_mesh workers = spawn_workers(*state, spawn_procs(1), false);
    const char *gate = path_in(*state, "gate");
    assert_int_equal(
        danaus_gather(root, &workers, "hang", gate, strlen(gate) + 1, DN_MILLISECOND, NULL),
        DANAUS_ETIMEDOUT);
    write_number(gate, 1);
    assert_int_equal(ask(workers, "append", 0), 0);
}

static void misuse_is_refused(void **state) {
    danaus_mesh procs = spawn_procs(2), workers = spawn_workers(*state, procs, false), unused;
    danaus_mesh slice = part_of(workers, 0, 1, 1);
    danaus_actor_type stranger = worker_type;
    danaus_context *second;
    assert_int_equal(danaus_cast(root, &procs, "pid", NULL, 0), DANAUS_EINVAL);
    assert_int_equal(danaus_spawn_actors(root, &workers, "w", &worker_type, NULL, 0, &unused),
                     DANAUS_EINVAL);
    assert_int_equal(danaus_spawn_actors(root, &procs, "w", &stranger, NULL, 0, &unused),
                     DANAUS_ENOTFOUND);
    assert_int_equal(danaus_mesh_stop(root, &slice), DANAUS_EINVAL);
    assert_int_equal(danaus_mesh_stop(root, &workers), DANAUS_OK);
    assert_int_equal(danaus_mesh_stop(root, &workers), DANAUS_ENOTFOUND);
    assert_int_equal(
        danaus_program_start(arguments,
                             (const danaus_actor_type *[]){&worker_type, &stranger, NULL}, &second),
        DANAUS_EINVAL);
}

int main(int argc, char **argv) {
    (void)argv;
    if (argc > 1)
        return (int)danaus_program_start(arguments, types, &root);
    const struct CMUnitTest tests[] = {
        PROGRAM_TEST(casts_reach_their_slices_in_order),
        PROGRAM_TEST(actors_on_a_slice_of_procs_are_a_whole_mesh),
        PROGRAM_TEST(an_error_reaches_the_caller_and_the_actor_lives),
        PROGRAM_TEST(an_error_under_a_cast_fails_the_actor),
        PROGRAM_TEST(a_failed_init_is_reported_and_not_cleaned_up),
        PROGRAM_TEST(a_death_ends_the_call_and_is_reported_once),
        PROGRAM_TEST(a_failure_that_nobody_takes_fails_the_program),
        PROGRAM_TEST(a_supervisor_that_forgives_lives),
        PROGRAM_TEST(a_supervisor_that_does_not_passes_the_first_cause_up),
        PROGRAM_TEST(a_stop_cleans_up_children_first),
        PROGRAM_TEST(a_timeout_leaves_the_mesh_usable),
        PROGRAM_TEST(misuse_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

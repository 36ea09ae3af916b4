#include <fcntl.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/memory.h"
#include "rig.h"

/* ---- The template, and what its procs do ---- */

static int forks_begun, forks_done, mendings;
static pthread_t pool;
static sem_t pool_gate;
static bool pool_runs;

static void count_before(void) {
    forks_begun++;
}

static void count_in_parent(void) {
    forks_done++;
}

static void count_in_child(void) {
    mendings++;
}

static void *run_pool(void *unused) {
    sem_wait(&pool_gate);
    return unused;
}

static void start_pool(void) {
    sem_init(&pool_gate, 0, 0);
    pool_runs = pthread_create(&pool, NULL, run_pool, NULL) == 0;
}

static void stop_pool(void) {
    if (pool_runs) {
        sem_post(&pool_gate);
        pthread_join(pool, NULL);
    }
    pool_runs = false;
}

static void die(void) {
    kill(getpid(), SIGKILL);
}

static int load(const char *what) {
    write_number("loads", getpid());
    if (strcmp(what, "gated") == 0)
        AWAIT(access("gate", F_OK) == 0);
    if (strcmp(what, "broken") == 0 && access("mended", F_OK) < 0) {
        fputs("no module named llama\n", stderr);
        _exit(3);
    }
    if (strcmp(what, "dies in fork") == 0)
        pthread_atfork(die, NULL, NULL);
    if (strcmp(what, "copies die") == 0)
        pthread_atfork(NULL, NULL, die);
    if (strcmp(what, "pool") == 0)
        pthread_atfork(stop_pool, NULL, NULL);
    if (strcmp(what, "pool") == 0 || strcmp(what, "thread") == 0)
        start_pool();
    /* Any device with state stands for a GPU's. */
    return open(strcmp(what, "device") == 0 ? "/dev/full" : "loads", O_RDONLY);
}

static int be_template(const char *what) {
    pid_t loader = getpid();
    int file = load(what);
    if (file < 0 || danaus_proc_birth() ||
        danaus_template_serve(&(danaus_fork_hooks){count_before, count_in_parent, count_in_child}))
        return 4;
    const danaus_birth *birth = danaus_proc_birth();
    const char *task = birth->payload_size ? birth->payload : "";
    if (strcmp(task, "describe") == 0) {
        char folder[256], word[8] = "";
        cpu_set_t cpus;
        sched_getaffinity(0, sizeof cpus, &cpus);
        printf("%s %s %s cpus=%d", birth->name, getenv("MINE"), getenv("FIRST") ? "stale" : "fresh",
               CPU_COUNT(&cpus));
        printf(" at=%s", getcwd(folder, sizeof folder));
        printf(" heard=%s\n", read(birth->listener, word, sizeof word - 1) > 0 ? word : "");
    } else if (strcmp(task, "seek") == 0) {
        return (int)lseek(file, 1, SEEK_CUR);
    } else if (strcmp(task, "crash") == 0) {
        fputs("last words\n", stderr);
        raise(SIGKILL);
    } else if (strcmp(task, "wait") == 0) {
        write_number("waiting", loader);
        pause();
    }
    stop_pool();
    bool is_copy = getpid() != loader;
    if (is_copy && (mendings != 1 || forks_begun != forks_done + 1))
        return 2;
    return getpgrp() == getpid() ? 10 + is_copy : 3;
}

enum { EXIT_ORIGINAL = 10, EXIT_COPY = 11 };

/* Some sanitizers keep a thread in every process, which then cannot be forked. */
static bool can_fork;

/* ---- Tests ---- */

static uint64_t spawn_from(rig *test, const char *what, const char *key, const char *task) {
    return spawn(test, (danaus_proc_options){.argv = SELF(what),
                                             .template_key = key,
                                             .payload = task,
                                             .payload_size = strlen(task) + 1,
                                             .stderr_path = "/dev/null"});
}

static int status_of(rig *test, const char *what, const char *key, const char *task) {
    return await_end(test, spawn_from(test, what, key, task))->exit_status;
}

static int count_loads(const rig *test) {
    int count = 0;
    for (const char *at = contents(test, "loads"); *at; at++)
        count += *at == '\n';
    return count;
}

static void require_forks(void) {
    if (!can_fork)
        skip();
}

static void many_procs_come_from_one_load(void **state) {
    require_forks();
    rig *test = *state;
    for (int i = 0; i < 40; i++)
        spawn_from(test, "plain", "", "");
    for (uint64_t id = 1; id <= 40; id++)
        assert_int_equal(await_end(test, id)->exit_status, EXIT_COPY);
    assert_int_equal(count_loads(test), 1);
}

static void each_key_and_command_has_its_own_template(void **state) {
    require_forks();
    rig *test = *state;
    for (int round = 0; round < 2; round++) {
        assert_int_equal(status_of(test, "plain", "a", ""), EXIT_COPY);
        assert_int_equal(status_of(test, "plain", "b", ""), EXIT_COPY);
        assert_int_equal(status_of(test, "other", "a", ""), EXIT_COPY);
    }
    assert_int_equal(count_loads(test), 3);
}

static void the_stalest_template_makes_room(void **state) {
    require_forks();
    rig *test = *state;
    for (char key[] = "a"; key[0] <= 'i'; key[0]++)
        status_of(test, "plain", key, "");
    await_death((pid_t)await_number(test, "loads"));
    status_of(test, "plain", "b", "");
    assert_int_equal(count_loads(test), 9);
    assert_int_equal(status_of(test, "plain", "a", ""), EXIT_COPY);
}

static void check_own_surroundings(rig *test, const char *what) {
    const char *const first_env[] = {"MINE=first", "FIRST=1", NULL};
    await_end(test, spawn(test, (danaus_proc_options){
                                    .argv = SELF(what), .template_key = "", .env = first_env}));
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    assert_int_equal(write(ends[1], "hello", 5), 5);
    char cpu[16];
    snprintf(cpu, sizeof cpu, "%d", sched_getcpu());
    await_end(test,
              spawn(test, (danaus_proc_options){.name = "second",
                                                .argv = SELF(what),
                                                .template_key = "",
                                                .env = (const char *const[]){"MINE=own", NULL},
                                                .cwd = "/",
                                                .cpus = cpu,
                                                .payload = "describe",
                                                .payload_size = sizeof "describe",
                                                .listener = &ends[0],
                                                .stdout_path = path_in(test, "out")}));
    assert_string_equal(contents(test, "out"), "second own fresh cpus=1 at=/ heard=hello\n");
    close(ends[0]);
    close(ends[1]);
}

static void a_copy_has_its_own_surroundings(void **state) {
    check_own_surroundings(*state, "plain");
}

static void a_spare_has_its_own_surroundings(void **state) {
    check_own_surroundings(*state, "thread");
}

static void copies_do_not_share_a_position_in_a_file(void **state) {
    assert_int_equal(status_of(*state, "plain", "", "seek"), 1);
    assert_int_equal(status_of(*state, "plain", "", "seek"), 1);
}

static void the_death_of_a_copy_is_told_in_full(void **state) {
    const history *proc = await_end(*state, spawn_from(*state, "plain", "", "crash"));
    assert_string_equal(proc->cause, "was killed by SIGKILL");
    assert_string_equal(proc->tail, "last words\n");
}

static void what_a_fork_would_break_starts_from_spares(void **state) {
    rig *test = *state;
    for (int i = 0; i < 4; i++)
        spawn_from(test, "device", "", "");
    for (uint64_t id = 1; id <= 4; id++)
        assert_int_equal(await_end(test, id)->exit_status, EXIT_ORIGINAL);
    AWAIT(count_loads(test) > 4);
    assert_int_equal(status_of(test, "thread", "", ""), EXIT_ORIGINAL);
}

static void a_pool_that_stops_for_a_fork_is_no_obstacle(void **state) {
#ifdef __SANITIZE_THREAD__
    skip(); /* it starts a thread of its own along with the pool */
#endif
    require_forks();
    assert_int_equal(status_of(*state, "pool", "", ""), EXIT_COPY);
}

static void a_template_that_cannot_load_fails_its_procs(void **state) {
    rig *test = *state;
    for (int i = 0; i < 3; i++)
        spawn_from(test, "broken", "", "");
    for (uint64_t id = 1; id <= 3; id++) {
        const history *proc = await_end(test, id);
        assert_contains(proc->cause, "could not be started: its template");
        assert_contains(proc->cause, "exited with status 3");
        assert_string_equal(proc->tail, "no module named llama\n");
        assert_int_equal(proc->starts, 0);
    }
    write_number(path_in(test, "mended"), 1);
    assert_true(status_of(test, "broken", "", "") >= EXIT_ORIGINAL);
}

/* Which process dies first depends on the scheduling, and on whether vfork is a plain fork. */
static void forks_that_keep_failing_end_in_an_account(void **state) {
    require_forks();
    const history *proc = await_end(*state, spawn_from(*state, "dies in fork", "", ""));
    assert_contains(proc->cause, "could not be started: ");
    proc = await_end(*state, spawn_from(*state, "copies die", "", ""));
    assert_contains(proc->cause, proc->starts ? "was killed by SIGKILL" : "could not be started: ");
}

static void a_template_may_run_under_a_wrapper(void **state) {
    const char *const kinds[] = {"plain", "thread"};
    for (size_t i = 0; i < DN_COUNT(kinds); i++) {
        const char *const argv[] = {"sh", "-c", "\"$0\" $1; exit", own_path(), kinds[i], NULL};
        uint64_t id = spawn(*state, (danaus_proc_options){.argv = argv,
                                                          .template_key = "",
                                                          .payload = "seek",
                                                          .payload_size = sizeof "seek"});
        assert_int_equal(await_end(*state, id)->exit_status, 1);
    }
}

static void a_killed_template_is_replaced_and_its_procs_live(void **state) {
    require_forks();
    rig *test = *state;
    pid_t survivor = await_start(test, spawn_from(test, "plain", "", "wait"));
    kill((pid_t)await_number(test, "waiting"), SIGKILL);
    assert_int_equal(status_of(test, "plain", "", ""), EXIT_COPY);
    assert_int_equal(count_loads(test), 2);
    assert_true(is_alive(survivor));
}

static void a_proc_can_be_stopped_while_its_template_loads(void **state) {
    rig *test = *state;
    uint64_t stopped = spawn_from(test, "gated", "", "");
    uint64_t kept = spawn_from(test, "gated", "", "");
    danaus_host_stop(test->host, stopped, 0);
    const history *proc = await_end(test, stopped);
    assert_true(proc->requested);
    assert_string_equal(proc->cause, "was stopped before it started");
    write_number(path_in(test, "gate"), 1);
    assert_true(await_end(test, kept)->exit_status >= EXIT_ORIGINAL);
}

static void copies_and_templates_die_with_the_agent(void **state) {
    rig *test = *state;
    pid_t copy = await_start(test, spawn_from(test, "plain", "", "wait"));
    pid_t template = (pid_t)await_number(test, "waiting");
    kill(danaus_host_agent_pid(test->host), SIGKILL);
    await_death(copy);
    await_death(template);
}

static void only_a_started_process_can_serve(void **state) {
    (void)state;
    assert_int_equal(danaus_template_serve(NULL), DANAUS_EINVAL);
    assert_null(danaus_proc_birth());
}

int main(int argc, char **argv) {
    if (argc > 1) {
        int status = be_template(argv[1]);
        /* Without the sanitizers' checks at exit, which take long. */
        fflush(NULL);
        syscall(SYS_exit_group, status);
    }
    struct stat tasks;
    can_fork = stat("/proc/self/task", &tasks) == 0 && tasks.st_nlink == 3;
    const struct CMUnitTest tests[] = {
        RIG_TEST(many_procs_come_from_one_load),
        RIG_TEST(each_key_and_command_has_its_own_template),
        RIG_TEST(the_stalest_template_makes_room),
        RIG_TEST(a_copy_has_its_own_surroundings),
        RIG_TEST(a_spare_has_its_own_surroundings),
        RIG_TEST(copies_do_not_share_a_position_in_a_file),
        RIG_TEST(the_death_of_a_copy_is_told_in_full),
        RIG_TEST(what_a_fork_would_break_starts_from_spares),
        RIG_TEST(a_pool_that_stops_for_a_fork_is_no_obstacle),
        RIG_TEST(a_template_that_cannot_load_fails_its_procs),
        RIG_TEST(forks_that_keep_failing_end_in_an_account),
        RIG_TEST(a_template_may_run_under_a_wrapper),
        RIG_TEST(a_killed_template_is_replaced_and_its_procs_live),
        RIG_TEST(a_proc_can_be_stopped_while_its_template_loads),
        RIG_TEST(copies_and_templates_die_with_the_agent),
        cmocka_unit_test(only_a_started_process_can_serve),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

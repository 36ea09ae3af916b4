#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "rig.h"

enum { PAYLOAD_BYTES = 3 << 20 };

static int check_birth(void) {
    const danaus_birth *birth = danaus_proc_birth();
    if (!birth || birth->id != 1 || strcmp(birth->name, "newborn") != 0)
        return 1;
    const char *payload = birth->payload;
    if (birth->payload_size != PAYLOAD_BYTES || payload[PAYLOAD_BYTES - 1] != 'z' ||
        (uintptr_t)payload % _Alignof(max_align_t))
        return 2;
    if (write(birth->listener, "x", 1) != 1 || danaus_template_serve(NULL))
        return 3;
    pid_t child = fork();
    if (child == 0)
        _exit(danaus_proc_birth() || getenv("DANAUS_CONTROL_FD"));
    int status;
    return waitpid(child, &status, 0) == child && status == 0 ? 0 : 4;
}

static const history *run(rig *test, danaus_proc_options options) {
    options.stderr_path = options.stderr_path ? options.stderr_path : "/dev/null";
    return await_end(test, spawn(test, options));
}

static void an_exit_is_told_with_its_status(void **state) {
    const history *proc = run(*state, (danaus_proc_options){.argv = SHELL("exit 7")});
    assert_int_equal(proc->starts, 1);
    assert_string_equal(proc->cause, "exited with status 7");
    assert_int_equal(proc->exit_status, 7);
    assert_int_equal(proc->signal, 0);
    assert_false(proc->requested);
    assert_int_equal(kill(proc->pid, 0), -1);
}

static void a_death_is_told_with_its_signal_and_last_lines(void **state) {
    const history *proc =
        run(*state, (danaus_proc_options){
                        .argv = SHELL("seq 50000 >&2; printf 'cut\\0off' >&2; kill -s TERM $$"),
                        .tail_lines = 3});
    assert_string_equal(proc->cause, "was killed by SIGTERM");
    assert_int_equal(proc->signal, SIGTERM);
    assert_int_equal(proc->exit_status, -1);
    assert_string_equal(proc->tail, "49999\n50000\ncut?off");
}

static void what_cannot_start_says_why(void **state) {
    const history *proc =
        run(*state, (danaus_proc_options){.argv = (const char *const[]){"./absent", NULL}});
    assert_contains(proc->cause, "could not be started: cannot run ./absent");
    proc = run(*state, (danaus_proc_options){.argv = SHELL(""), .cwd = path_in(*state, "absent")});
    assert_contains(proc->cause, "could not be started: cannot enter");
    proc = run(*state, (danaus_proc_options){.argv = SHELL(""), .cpus = "1023"});
    assert_contains(proc->cause, "cannot bind it to the processors");
}

static void refused(rig *test, danaus_proc_options options, const char *reason) {
    options.size = sizeof options;
    assert_int_not_equal(danaus_host_spawn(test->host, &options), DANAUS_OK);
    assert_contains(danaus_last_error(), reason);
}

static void bad_options_are_refused_at_once(void **state) {
    rig *test = *state;
    const char *const *argv = SHELL("exec sleep 600");
    assert_int_equal(danaus_host_spawn(test->host, &(danaus_proc_options){.id = 1, .argv = argv}),
                     DANAUS_EINVAL);
    refused(test, (danaus_proc_options){.argv = argv}, "must not be zero");
    refused(test, (danaus_proc_options){.id = 1}, "needs a command");
    refused(test, (danaus_proc_options){.id = 1, .argv = argv, .listener = &(int){-1}}, "not open");
    refused(test, (danaus_proc_options){.id = 1, .argv = argv, .stdout_path = test->folder},
            "cannot open");
    refused(test, (danaus_proc_options){.id = 1, .argv = argv, .cpu_nodes = "1000"}, "no NUMA");
    const char *const lists[] = {"", "a", "1,", "3-1", "-1", "1-", "0;1", "99999"};
    for (size_t i = 0; i < DN_COUNT(lists); i++)
        refused(test, (danaus_proc_options){.id = 1, .argv = argv, .cpus = lists[i]}, "not a list");
    assert_int_equal(danaus_host_agent_pid(test->host), 0);
    uint64_t id = spawn(test, (danaus_proc_options){.argv = argv});
    refused(test, (danaus_proc_options){.id = id, .argv = argv}, "in use");
}

static void a_missing_agent_is_named(void **state) {
    rig *test = *state;
    const char *configured = getenv("DANAUS_AGENT");
    char *real = dn_strdup(configured ? configured : "");
    setenv("DANAUS_AGENT", path_in(test, "absent"), true);
    refused(test, (danaus_proc_options){.id = 1, .argv = SHELL("")}, "cannot start the host agent");
    setenv("DANAUS_AGENT", real, true);
    free(real);
    assert_int_equal(run(test, (danaus_proc_options){.argv = SHELL("")})->exit_status, 0);
}

static void a_proc_gets_its_birth(void **state) {
    int ends[2];
    assert_int_equal(pipe2(ends, O_CLOEXEC), 0);
    char *payload = dn_alloc(PAYLOAD_BYTES, 1);
    payload[PAYLOAD_BYTES - 1] = 'z';
    const history *proc = run(*state, (danaus_proc_options){.name = "newborn",
                                                            .argv = SELF("birth"),
                                                            .payload = payload,
                                                            .payload_size = PAYLOAD_BYTES,
                                                            .listener = &ends[1]});
    assert_int_equal(proc->exit_status, 0);
    close(ends[1]);
    assert_int_equal(read(ends[0], payload, 2), 1);
    assert_int_equal(read(ends[0], payload, 2), 0);
    close(ends[0]);
    free(payload);
}

static void a_proc_inherits_the_environment_but_no_signals_or_descriptors(void **state) {
    rig *test = *state;
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    signal(SIGUSR1, SIG_IGN);
    run(test, (danaus_proc_options){.argv = SHELL("")});
    signal(SIGUSR1, SIG_DFL);
    close(ends[1]);
    assert_int_equal(read(ends[0], &(char){0}, 1), 0);
    close(ends[0]);
    setenv("SET_LATE", "yes", true);
    const history *proc =
        run(test, (danaus_proc_options){.argv = SHELL("cat; echo $SET_LATE >&2; kill -s USR1 $$")});
    assert_string_equal(proc->tail, "yes\n");
    assert_int_equal(proc->signal, SIGUSR1);
}

static void a_stop_kills_even_a_frozen_proc(void **state) {
    rig *test = *state;
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL("exec sleep 600")});
    kill(await_start(test, id), SIGSTOP);
    danaus_host_stop(test->host, id, 0);
    assert_true(await_end(test, id)->requested);
    assert_int_equal(await_end(test, id)->signal, SIGKILL);
    danaus_host_stop(test->host, id, 0);
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
}

static void a_grace_is_kept_and_then_enforced(void **state) {
    rig *test = *state;
    uint64_t patient =
        spawn(test, (danaus_proc_options){.argv = SHELL("until [ -e gate ]; do sleep 0.01; done")});
    uint64_t stubborn = spawn(test, (danaus_proc_options){.argv = SHELL("exec sleep 600")});
    danaus_host_stop(test->host, patient, DANAUS_FOREVER);
    uint64_t asked_ns = dn_now_ns();
    danaus_host_stop(test->host, stubborn, 50 * DN_MILLISECOND);
    assert_contains(await_end(test, stubborn)->cause, "did not exit in time");
    assert_true(dn_now_ns() - asked_ns >= 50 * DN_MILLISECOND);
    write_number(path_in(test, "gate"), 1);
    assert_int_equal(await_end(test, patient)->exit_status, 0);
    assert_true(await_end(test, patient)->requested);
}

static void a_kill_is_a_fault_with_the_given_cause(void **state) {
    rig *test = *state;
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL("exec sleep 600")});
    danaus_host_kill(test->host, id, "was not wanted");
    danaus_host_kill(test->host, id, "was not wanted again");
    assert_string_equal(await_end(test, id)->cause, "was not wanted");
    assert_false(await_end(test, id)->requested);
}

static void what_is_stuck_or_frozen_is_killed_and_what_works_is_not(void **state) {
    rig *test = *state;
    const uint64_t limit_ns = 40 * DN_MILLISECOND;
    danaus_proc_options busy = {.argv = SHELL("(until [ -e gate ]; do :; done) & wait"),
                                .start_idle_ns = limit_ns,
                                .frozen_ns = limit_ns,
                                .owner_frozen_ns = PATIENCE_NS};
    danaus_proc_options stuck = {.argv = SHELL("exec sleep 600"), .start_idle_ns = limit_ns};
    danaus_proc_options frozen = {.argv = SHELL("kill -STOP $$"), .frozen_ns = limit_ns};
    uint64_t worker = spawn(test, busy);
    assert_contains(await_end(test, spawn(test, stuck))->cause,
                    "start made no progress for 0.04 s");
    assert_contains(await_end(test, spawn(test, frozen))->cause, "it was frozen for 0.04 s");
    stuck.template_key = "";
    assert_contains(await_end(test, spawn(test, stuck))->cause,
                    "could not be started: its template");
    write_number(path_in(test, "gate"), 1);
    assert_int_equal(await_end(test, worker)->exit_status, 0);
}

static void options_from_an_older_header_are_taken(void **state) {
    rig *test = *state;
    danaus_proc_options old = {.size = offsetof(danaus_proc_options, start_idle_ns),
                               .id = ++test->last_id,
                               .argv = SHELL("exec sleep 0.1"),
                               .start_idle_ns = 1};
    assert_int_equal(danaus_host_spawn(test->host, &old), DANAUS_OK);
    assert_int_equal(await_end(test, old.id)->exit_status, 0);
}

static void output_is_appended_to_files(void **state) {
    rig *test = *state;
    for (int round = 0; round < 2; round++)
        run(test, (danaus_proc_options){.argv = SHELL("echo out; echo err >&2"),
                                        .stdout_path = path_in(test, "out"),
                                        .stderr_path = path_in(test, "err")});
    assert_string_equal(contents(test, "out"), "out\nout\n");
    assert_string_equal(contents(test, "err"), "err\nerr\n");
}

static void a_full_disk_does_not_stop_a_proc(void **state) {
    const history *proc = run(*state, (danaus_proc_options){.argv = SHELL("seq 50000 >&2"),
                                                            .stderr_path = "/dev/full",
                                                            .tail_lines = 1});
    assert_int_equal(proc->exit_status, 0);
    assert_string_equal(proc->tail, "50000\n");
}

static void lines_are_streamed_only_while_asked_for(void **state) {
    rig *test = *state;
    const char *script = "say() { echo $1; echo 1 >$1; until [ -e go_$1 ]; do sleep 0.01; done; };"
                         "say before; echo wrong >&2; printf 'two '; say parts; say after";
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL(script),
                                                    .forward_output = true,
                                                    .stdout_path = path_in(test, "out")});
    await_number(test, "before");
    assert_string_equal(streamed(test, id, 0), "");
    danaus_host_stream(test->host, id, true, 5);
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    write_number(path_in(test, "go_before"), 1);
    await_number(test, "parts");
    assert_string_equal(streamed(test, id, 0), "two parts\n");
    assert_string_equal(streamed(test, id, 1), "wrong\n");
    assert_int_equal(test->procs[id].window_ns, 5);
    danaus_host_stream(test->host, id, false, 0);
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    write_number(path_in(test, "go_parts"), 1);
    await_number(test, "after");
    assert_string_equal(streamed(test, id, 0), "two parts\n");
    assert_string_equal(contents(test, "out"), "before\ntwo parts\nafter\n");
}

static void a_flood_is_streamed_whole_and_in_order(void **state) {
    rig *test = *state;
    const char *script = "until [ -e gate ]; do sleep 0.01; done;"
                         "seq 300000; head -c 100000 /dev/zero | tr '\\0' x";
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL(script), .forward_output = true});
    danaus_host_stream(test->host, id, true, 0);
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    write_number(path_in(test, "gate"), 1);
    await_end(test, id);
    char *text = (char *)streamed(test, id, 0);
    for (long line = 1; line <= 300000; line++)
        assert_int_equal(strtol(text, &text, 10), line);
    size_t letters = 0;
    for (; *text; text++)
        letters += *text == 'x';
    assert_int_equal(letters, 100000);
    assert_int_equal(text[-1], '\n');
}

static void an_unread_output_holds_up_only_its_proc(void **state) {
    rig *test = *state;
    const char *path = path_in(test, "fifo");
    assert_int_equal(mkfifo(path, 0600), 0);
    int reader = open(path, O_RDONLY | O_NONBLOCK | O_CLOEXEC);
    int writer = open(path, O_WRONLY | O_NONBLOCK | O_CLOEXEC);
    while (write(writer, (char[4096]){0}, 4096) > 0)
        continue;
    close(writer);
    uint64_t id = spawn(
        test, (danaus_proc_options){.argv = SHELL("echo stuck >&2; echo 1 >said; exec sleep 600"),
                                    .stderr_path = path});
    await_number(test, "said");
    assert_int_equal(danaus_host_flush(test->host, DN_MILLISECOND), DANAUS_ETIMEDOUT);
    assert_int_equal(run(test, (danaus_proc_options){.argv = SHELL("exit 4")})->exit_status, 4);
    danaus_host_stop(test->host, id, 0);
    assert_string_equal(await_end(test, id)->tail, "stuck\n");
    char text[4096] = "";
    AWAIT(read(reader, text, sizeof text) > 0 && text[0]);
    assert_string_equal(text, "stuck\n");
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    close(reader);
}

static void procs_leave_no_descriptors_behind(void **state) {
    rig *test = *state;
    run(test, (danaus_proc_options){.argv = SHELL("")});
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    pid_t agent = danaus_host_agent_pid(test->host);
    size_t agents = count_descriptors(agent), ours = count_descriptors(getpid());
    for (int i = 0; i < 100; i++)
        spawn(test, (danaus_proc_options){.argv = SHELL("echo >&2"),
                                          .program = i % 4 ? NULL : "./absent",
                                          .template_key = i % 5 ? NULL : "never serves",
                                          .forward_output = true,
                                          .listener = &(int){STDERR_FILENO}});
    for (uint64_t id = 1; id <= test->last_id; id++)
        await_end(test, id);
    AWAIT(count_descriptors(agent) <= agents);
    AWAIT(count_descriptors(getpid()) <= ours);
}

static void an_agent_out_of_descriptors_fails_procs_and_recovers(void **state) {
    rig *test = *state;
    await_start(test, spawn(test, (danaus_proc_options){.argv = SHELL("exec sleep 600")}));
    pid_t agent = danaus_host_agent_pid(test->host);
    struct rlimit plenty;
    assert_int_equal(prlimit(agent, RLIMIT_NOFILE, NULL, &plenty), 0);
    const history *proc;
    for (rlim_t limit = 4;; limit++) {
        prlimit(agent, RLIMIT_NOFILE, &(struct rlimit){limit, plenty.rlim_max}, NULL);
        proc = run(test, (danaus_proc_options){.argv = SHELL(""), .forward_output = true});
        if (proc->starts)
            break;
        assert_contains(proc->cause, "oo many open files");
    }
    prlimit(agent, RLIMIT_NOFILE, &plenty, NULL);
    assert_int_equal(proc->exit_status, 0);
}

int main(int argc, char **argv) {
    (void)argv;
    if (argc > 1)
        return check_birth();
    const struct CMUnitTest tests[] = {
        RIG_TEST(an_exit_is_told_with_its_status),
        RIG_TEST(a_death_is_told_with_its_signal_and_last_lines),
        RIG_TEST(what_cannot_start_says_why),
        RIG_TEST(bad_options_are_refused_at_once),
        RIG_TEST(a_missing_agent_is_named),
        RIG_TEST(a_proc_gets_its_birth),
        RIG_TEST(a_proc_inherits_the_environment_but_no_signals_or_descriptors),
        RIG_TEST(a_stop_kills_even_a_frozen_proc),
        RIG_TEST(a_grace_is_kept_and_then_enforced),
        RIG_TEST(a_kill_is_a_fault_with_the_given_cause),
        RIG_TEST(what_is_stuck_or_frozen_is_killed_and_what_works_is_not),
        RIG_TEST(options_from_an_older_header_are_taken),
        RIG_TEST(output_is_appended_to_files),
        RIG_TEST(a_full_disk_does_not_stop_a_proc),
        RIG_TEST(lines_are_streamed_only_while_asked_for),
        RIG_TEST(a_flood_is_streamed_whole_and_in_order),
        RIG_TEST(an_unread_output_holds_up_only_its_proc),
        RIG_TEST(procs_leave_no_descriptors_behind),
        RIG_TEST(an_agent_out_of_descriptors_fails_procs_and_recovers),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

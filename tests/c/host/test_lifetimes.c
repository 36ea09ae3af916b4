/* Nothing outlives its owner (S2). */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/thread.h"
#include "rig.h"

/* A shell with one subprocess in its group, and one that has left it. */
static const char family_script[] =
    "sleep 600 & echo $! >member;"
    "setsid sh -c 'echo $$ >stray; exec sleep 600' & echo $$ >proc; wait";
static const char pair_script[] = "sleep 600 & echo $! >member; echo $$ >proc; wait";

/* Owns a proc until it is killed. Its forked child keeps the socket to the agent open. */
static int be_owner(const char *script) {
    danaus_host *host = danaus_host_open(NULL, NULL);
    danaus_proc_options options = {.size = sizeof options, .id = 1000, .argv = SHELL(script)};
    if (danaus_host_spawn(host, &options))
        return 1;
    write_number("agent", danaus_host_agent_pid(host));
    if (fork() == 0) {
        setpgid(0, 0);
        write_number("holder", getpid());
    }
    alarm(600);
    return pause();
}

static void await_death_of(rig *test, const char *name) {
    await_death((pid_t)await_number(test, name));
}

static void a_group_ends_with_its_proc(void **state) {
    rig *test = *state;
    spawn(test, (danaus_proc_options){.argv = SHELL(pair_script)});
    kill((pid_t)await_number(test, "proc"), SIGKILL);
    await_death_of(test, "member");
}

static void closing_waits_until_everything_is_gone(void **state) {
    rig *test = *state;
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL(family_script)});
    pid_t pids[] = {danaus_host_agent_pid(test->host), (pid_t)await_number(test, "proc"),
                    (pid_t)await_number(test, "member"), (pid_t)await_number(test, "stray")};
    kill(pids[0], SIGSTOP);
    danaus_host_close(test->host);
    test->host = NULL;
    for (size_t i = 0; i < DN_COUNT(pids); i++)
        assert_int_equal(kill(pids[i], 0), -1);
    assert_int_equal(test->procs[id].ends, 0);
}

static void everything_ends_with_a_killed_controller(void **state) {
    rig *test = *state;
    pid_t controller = fork();
    if (controller == 0) {
        if (chdir(test->folder) == 0)
            execv(own_path(), (char *const *)SELF(family_script));
        _exit(1);
    }
    pid_t holder = (pid_t)await_number(test, "holder");
    await_number(test, "proc");
    await_number(test, "stray");
    kill(controller, SIGKILL);
    waitpid(controller, NULL, 0);
    const char *const names[] = {"proc", "member", "stray", "agent"};
    for (size_t i = 0; i < DN_COUNT(names); i++)
        await_death_of(test, names[i]);
    kill(holder, SIGKILL);
}

static void a_procs_procs_share_its_agent_and_end_with_it(void **state) {
    rig *test = *state;
    uint64_t bystander = spawn(test, (danaus_proc_options){.argv = SHELL("exec sleep 600")});
    pid_t owner = await_start(test, spawn(test, (danaus_proc_options){.argv = SELF(pair_script)}));
    await_number(test, "holder");
    await_number(test, "proc");
    assert_int_equal(await_number(test, "agent"), danaus_host_agent_pid(test->host));
    kill(owner, SIGKILL);
    await_death_of(test, "proc");
    await_death_of(test, "member");
    assert_true(is_alive(await_start(test, bystander)));
}

static void lose_agent(rig *test, int signal, const char *cause) {
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL(pair_script)});
    await_start(test, id);
    await_number(test, "proc");
    kill(danaus_host_agent_pid(test->host), signal);
    assert_contains(await_end(test, id)->cause, "was lost with its host agent");
    assert_contains(await_end(test, id)->cause, cause);
    await_death_of(test, "proc");
    await_death_of(test, "member");
    assert_int_equal(danaus_host_agent_pid(test->host), 0);
    id = spawn(test, (danaus_proc_options){.argv = SHELL("exit 5")});
    assert_int_equal(await_end(test, id)->exit_status, 5);
}

static void procs_end_with_a_killed_agent_and_another_starts(void **state) {
    lose_agent(*state, SIGKILL, "which was killed by SIGKILL");
}

static void procs_end_with_a_terminated_agent(void **state) {
    lose_agent(*state, SIGTERM, "which was killed by SIGTERM");
}

static void the_procs_of_a_proc_take_their_groups_along_when_the_agent_is_killed(void **state) {
    rig *test = *state;
    spawn(test, (danaus_proc_options){.argv = SELF(pair_script)});
    pid_t holder = (pid_t)await_number(test, "holder");
    await_number(test, "proc");
    assert_int_equal(danaus_host_flush(test->host, PATIENCE_NS), DANAUS_OK);
    kill(danaus_host_agent_pid(test->host), SIGKILL);
    await_death_of(test, "member");
    kill(holder, SIGKILL);
}

static void every_request_ends_once_when_agents_keep_dying(void **state) {
    rig *test = *state;
    pid_t killed = 0;
    for (int i = 0; i < 60; i++) {
        spawn(test, (danaus_proc_options){.argv = SHELL("exit")});
        pid_t agent = danaus_host_agent_pid(test->host);
        if (i % 6 == 0 && agent && agent != killed)
            kill(killed = agent, SIGKILL);
    }
    for (uint64_t id = 1; id <= test->last_id; id++)
        await_end(test, id);
}

static void *spawn_sleeper(void *test) {
    await_start(test, spawn(test, (danaus_proc_options){.argv = SHELL("exec sleep 600")}));
    return NULL;
}

static void the_agent_outlives_the_thread_that_started_it(void **state) {
    rig *test = *state;
    pthread_t thread;
    assert_int_equal(dn_thread_start(&thread, "spawner", spawn_sleeper, test), DANAUS_OK);
    pthread_join(thread, NULL);
    uint64_t id = spawn(test, (danaus_proc_options){.argv = SHELL("exit 5")});
    assert_int_equal(await_end(test, id)->exit_status, 5);
    assert_true(is_alive(await_start(test, 1)));
}

static void a_forked_child_cannot_end_its_parents_procs(void **state) {
    rig *test = *state;
    spawn_sleeper(test);
    pid_t child = fork();
    if (child == 0) {
        danaus_host_stop(test->host, 1, 0);
        danaus_host_close(test->host);
        raise(SIGKILL);
    }
    waitpid(child, NULL, 0);
    await_end(test, spawn(test, (danaus_proc_options){.argv = SHELL("exit")}));
    assert_true(is_alive(await_start(test, 1)));
}

int main(int argc, char **argv) {
    if (argc > 1)
        return be_owner(argv[1]);
    const struct CMUnitTest tests[] = {
        RIG_TEST(a_group_ends_with_its_proc),
        RIG_TEST(closing_waits_until_everything_is_gone),
        RIG_TEST(everything_ends_with_a_killed_controller),
        RIG_TEST(a_procs_procs_share_its_agent_and_end_with_it),
        RIG_TEST(procs_end_with_a_killed_agent_and_another_starts),
        RIG_TEST(procs_end_with_a_terminated_agent),
        RIG_TEST(the_procs_of_a_proc_take_their_groups_along_when_the_agent_is_killed),
        RIG_TEST(every_request_ends_once_when_agents_keep_dying),
        RIG_TEST(the_agent_outlives_the_thread_that_started_it),
        RIG_TEST(a_forked_child_cannot_end_its_parents_procs),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

#include "fixture.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/error.h"

danaus_node *nodes[NODES];
uint64_t ids[NODES];
danaus_port *roots[NODES];

static size_t descriptors_before;

danaus_node_options patient_options(void) {
    return (danaus_node_options){.size = sizeof(danaus_node_options),
                                 .controller = ids[0],
                                 .delivery_timeout_ns = DANAUS_FOREVER,
                                 .stop_timeout_ns = DANAUS_FOREVER,
                                 .account_timeout_ns = DANAUS_FOREVER};
}

size_t count_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    DN_ASSERT(folder);
    size_t count = 0;
    while (readdir(folder))
        count++;
    closedir(folder);
    return count;
}

size_t count_mappings(const char *label) {
    FILE *maps = fopen("/proc/self/maps", "r");
    DN_ASSERT(maps);
    size_t count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);)
        count += strstr(line, label) != NULL;
    fclose(maps);
    return count;
}

void pause_briefly(void) {
    usleep(1000);
}

int open_nodes(void **state) {
    (void)state;
    descriptors_before = count_descriptors();
    ids[0] = 0;
    for (int i = 0; i < NODES; i++) {
        danaus_node_options options = patient_options();
        assert_ok(danaus_node_open(&options, &nodes[i]));
        ids[i] = danaus_node_id(nodes[i]);
        roots[i] = danaus_node_root(nodes[i]);
    }
    return 0;
}

int close_nodes(void **state) {
    (void)state;
    for (int i = 0; i < NODES; i++)
        danaus_node_free(nodes[i]);
    assert_int_equal(count_descriptors(), descriptors_before);
    assert_int_equal(count_mappings("memfd:danaus"), 0);
    return 0;
}

danaus_envelope envelope_to(const danaus_address *to, uint64_t tag) {
    return (danaus_envelope){
        .nodes = &to->node, .count = 1, .port = to->port, .tag = tag, .timeout_ns = PATIENCE_NS};
}

void send_tag(danaus_node *from, danaus_address to, uint64_t tag) {
    danaus_envelope envelope = envelope_to(&to, tag);
    envelope.from = danaus_node_root(from);
    assert_ok(danaus_send(from, &envelope));
}

danaus_call *call_tag(int node, danaus_port *from, danaus_address to, uint64_t tag) {
    danaus_envelope envelope = envelope_to(&to, tag);
    envelope.from = from;
    danaus_call *call = NULL;
    assert_ok(danaus_call_start(nodes[node], &envelope, &call));
    return call;
}

static danaus_status reply(danaus_node *from, const danaus_message *request, uint64_t tag) {
    danaus_envelope envelope = envelope_to(&request->reply_to, tag);
    envelope.first_rank = request->rank;
    envelope.parts = request->parts;
    envelope.part_count = request->part_count;
    return danaus_send(from, &envelope);
}

void reply_tag(danaus_node *from, danaus_message *request, uint64_t tag) {
    assert_ok(reply(from, request, tag));
    danaus_message_free(request);
}

danaus_message *expect(danaus_port *port, danaus_message_kind kind) {
    danaus_message *message = NULL;
    assert_ok(danaus_receive(port, kind <= DANAUS_STOP ? DANAUS_MAIL : DANAUS_SIGNALS, PATIENCE_NS,
                             &message));
    DN_ASSERT(message);
    assert_int_equal(message->kind, kind);
    return message;
}

void expect_tag(danaus_port *port, uint64_t tag) {
    danaus_message *message = expect(port, DANAUS_MESSAGE);
    assert_int_equal(message->tag, tag);
    danaus_message_free(message);
}

static void assert_says(const danaus_cause *cause, const char *text) {
    if (!strstr(cause->text, text))
        fail_msg("\"%s\" does not say \"%s\"", cause->text, text);
}

void expect_cause(danaus_port *port, danaus_message_kind kind, const char *text) {
    danaus_message *message = expect(port, kind);
    assert_says(&message->cause, text);
    danaus_message_free(message);
}

void expect_nothing(danaus_port *port) {
    assert_int_equal(danaus_receive(port, DANAUS_ANY, 0, NULL), DANAUS_ETIMEDOUT);
}

void expect_success(danaus_call *call) {
    assert_ok(danaus_call_wait(call, SIZE_MAX, PATIENCE_NS));
    danaus_call_free(call);
}

void expect_failure(danaus_call *call, danaus_cause_kind kind, const char *text) {
    assert_int_equal(danaus_call_wait(call, SIZE_MAX, PATIENCE_NS), DANAUS_EPEER);
    assert_int_equal(danaus_call_failure(call)->cause.kind, kind);
    assert_says(&danaus_call_failure(call)->cause, text);
    danaus_call_free(call);
}

void synchronise(int from, int to) {
    /* Twice, since what is put off may be handled after the first answer. */
    for (int round = 0; round < 2; round++) {
        danaus_call *call = NULL;
        assert_ok(danaus_inspect(nodes[from], ids[to], &call));
        expect_success(call);
        danaus_message_free(danaus_fate(nodes[to], (danaus_address){0}));
    }
}

danaus_port *spawn_actor(int by, danaus_port *owner, int on) {
    danaus_address address = {ids[on], danaus_mesh_id(nodes[by])};
    danaus_envelope envelope = envelope_to(&address, 0);
    envelope.from = owner;
    assert_ok(danaus_spawn(nodes[by], &envelope, "actor", NULL));
    danaus_message *spawn = expect(roots[on], DANAUS_SPAWN);
    danaus_port *actor = spawn->actor;
    danaus_message_free(spawn);
    return actor;
}

void end_actor(danaus_port *actor, const danaus_cause *failure) {
    expect_success(danaus_actor_wind_down(actor, failure));
    danaus_actor_finish(actor, NULL);
}

/* ---- Processes ---- */

enum { LISTENER_FD = 200, GATE_FD };

static danaus_node *own_node;

proc start_proc(void) {
    proc child;
    int listener, gate[2];
    assert_ok(danaus_node_reserve(&child.id, &listener));
    assert_int_equal(pipe2(gate, O_CLOEXEC), 0);
    char id[24], controller[24];
    snprintf(id, sizeof id, "%" PRIx64, child.id);
    snprintf(controller, sizeof controller, "%" PRIx64, ids[0]);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, listener, LISTENER_FD);
    posix_spawn_file_actions_adddup2(&files, gate[0], GATE_FD);
    char *argv[] = {"proc", id, controller, NULL};
    assert_int_equal(posix_spawn(&child.pid, "/proc/self/exe", &files, NULL, argv, environ), 0);
    posix_spawn_file_actions_destroy(&files);
    close(listener);
    close(gate[0]);
    child.gate = gate[1];
    return child;
}

void release_proc(proc *child) {
    close(child->gate);
    child->gate = -1;
}

void reap_proc(proc *child) {
    assert_int_equal(waitpid(child->pid, NULL, 0), child->pid);
    if (child->gate >= 0)
        release_proc(child);
}

void kill_proc(proc *child) {
    kill(child->pid, SIGKILL);
    reap_proc(child);
}

static void *serve(void *port) {
    for (danaus_message *message; !danaus_receive(port, DANAUS_MAIL, DANAUS_FOREVER, &message);) {
        pthread_t thread;
        if (message->kind == DANAUS_SPAWN) {
            DN_ASSERT(pthread_create(&thread, NULL, serve, message->actor) == 0);
            pthread_detach(thread);
        }
        if (message->reply_to.node && message->tag != TAG_IGNORE)
            DN_ASSERT(reply(own_node, message, message->tag) == DANAUS_OK);
        if (message->tag == TAG_REPLY_AND_DIE)
            raise(SIGKILL);
        if (message->kind == DANAUS_STOP)
            end_actor(port, NULL);
        danaus_message_free(message);
    }
    return NULL;
}

void serve_if_proc(int argc, char **argv) {
    if (argc != 3 || strcmp(argv[0], "proc") != 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    char byte;
    DN_ASSERT(read(GATE_FD, &byte, 1) == 0);
    danaus_node_options options = patient_options();
    options.id = strtoull(argv[1], NULL, 16);
    options.controller = strtoull(argv[2], NULL, 16);
    options.listener = &(int){LISTENER_FD};
    DN_ASSERT(danaus_node_open(&options, &own_node) == DANAUS_OK);
    serve(danaus_node_root(own_node));
    danaus_node_close(own_node, PATIENCE_NS);
    _exit(0);
}

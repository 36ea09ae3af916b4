/* What the machine allows, beside what the runtime does with no Python.
 *
 * Usage: floor [MEASURE...]. Prints each measure's name and its median, in seconds an operation. */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/thread.h"
#include "danaus/actor.h"

enum { BATCHES = 15, MAX_PROCS = 160, IN_FLIGHT = 1000, LARGE = 64 << 20 };
#define BATCH_NS (20 * DN_MILLISECOND)

static struct {
    pid_t pids[MAX_PROCS];
    uint64_t ids[MAX_PROCS];
    size_t count;
    danaus_node *node;
    danaus_bytes payload;
    void *copy;
    int socket;
    struct {
        _Atomic uint64_t rounds;
        _Atomic uint64_t answers;
    } *counters;
} rig;

static void require(bool condition) {
    if (condition)
        return;
    fprintf(stderr, "floor: a step failed: %s\n", danaus_last_error());
    exit(1);
}

/* True in the child, which the parent kills when the measure is over. */
static bool fork_proc(void) {
    pid_t pid = fork();
    require(pid >= 0);
    if (pid)
        rig.pids[rig.count++] = pid;
    else
        prctl(PR_SET_PDEATHSIG, SIGKILL);
    return !pid;
}

static void start_socket(size_t procs) {
    (void)procs;
    int ends[2];
    require(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    if (fork_proc())
        for (char byte;;)
            require(read(ends[1], &byte, 1) == 1 && write(ends[1], &byte, 1) == 1);
    close(ends[1]);
    rig.socket = ends[0];
}

static void trip_by_socket(void) {
    char byte = 0;
    require(write(rig.socket, &byte, 1) == 1 && read(rig.socket, &byte, 1) == 1);
}

static void await_count(const _Atomic uint64_t *counter, uint64_t count, size_t procs) {
    /* Even two may share a core. */
    for (unsigned spins = 1; *counter < count; spins++)
        if (procs == 1 && spins % 1000)
            dn_cpu_relax();
        else
            sched_yield();
}

static void start_polling(size_t procs) {
    rig.counters =
        mmap(NULL, sizeof *rig.counters, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(rig.counters != MAP_FAILED);
    for (size_t i = 0; i < procs; i++)
        if (fork_proc())
            for (uint64_t round = 1;; round++, rig.counters->answers++)
                await_count(&rig.counters->rounds, round, procs);
}

static void trip_by_polling(void) {
    await_count(&rig.counters->answers, ++rig.counters->rounds * rig.count, rig.count);
}

static void copy_payload(void) {
    void *volatile to = rig.copy;
    memcpy(to, rig.payload.data, rig.payload.size);
}

static _Noreturn void serve(uint64_t id, int listener) {
    danaus_node *node;
    danaus_node_options options = {.size = sizeof options, .id = id, .listener = &listener};
    require(!danaus_node_open(&options, &node));
    for (danaus_message *request;; danaus_message_free(request)) {
        require(!danaus_receive(danaus_node_root(node), DANAUS_MAIL, DANAUS_FOREVER, &request));
        require(!danaus_send(node, &(danaus_envelope){.nodes = &request->reply_to.node,
                                                      .count = 1,
                                                      .port = request->reply_to.port,
                                                      .first_rank = request->rank}));
    }
}

static void start_nodes(size_t procs) {
    for (size_t i = 0; i < procs; i++) {
        int listener;
        require(!danaus_node_reserve(&rig.ids[i], &listener));
        if (fork_proc())
            serve(rig.ids[i], listener);
        close(listener);
    }
    require(!danaus_node_open(NULL, &rig.node));
}

static danaus_call *start_call(void) {
    danaus_call *call;
    danaus_envelope envelope = {.nodes = rig.ids,
                                .count = rig.count,
                                .port = DANAUS_ROOT_PORT,
                                .parts = &rig.payload,
                                .part_count = 1,
                                .timeout_ns = DANAUS_FOREVER};
    require(!danaus_call_start(rig.node, &envelope, &call));
    return call;
}

static void finish_call(danaus_call *call) {
    require(!danaus_call_wait(call, SIZE_MAX, DANAUS_FOREVER));
    danaus_call_free(call);
}

static void call_all(void) {
    finish_call(start_call());
}

static void call_many(void) {
    danaus_call *calls[IN_FLIGHT];
    for (int i = 0; i < IN_FLIGHT; i++)
        calls[i] = start_call();
    for (int i = 0; i < IN_FLIGHT; i++)
        finish_call(calls[i]);
}

typedef struct measure {
    const char *name;
    void (*start)(size_t procs);
    void (*run)(void);
    size_t procs;
    size_t bytes;
    int operations; /* in one run */
} measure;

static const measure measures[] = {
    {"socket_round_trip", start_socket, trip_by_socket, 1, 0, 1},
    {"polling_round_trip", start_polling, trip_by_polling, 1, 0, 1},
    {"polling_16_procs", start_polling, trip_by_polling, 16, 0, 1},
    {"polling_160_procs", start_polling, trip_by_polling, MAX_PROCS, 0, 1},
    {"memcpy_64_mib", NULL, copy_payload, 0, LARGE, 1},
    {"call", start_nodes, call_all, 1, 32, 1},
    {"call_in_flight", start_nodes, call_many, 1, 32, IN_FLIGHT},
    {"call_16_procs", start_nodes, call_all, 16, 32, 1},
    {"call_160_procs", start_nodes, call_all, MAX_PROCS, 32, 1},
    {"call_64_mib", start_nodes, call_all, 1, LARGE, 1},
};

static int compare(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double median_seconds(const measure *what) {
    double samples[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        uint64_t start_ns = dn_now_ns(), elapsed_ns = 0, runs = 0;
        for (uint64_t goal = 1; elapsed_ns < BATCH_NS; goal += goal / 4 + 1) {
            for (; runs < goal; runs++)
                what->run();
            elapsed_ns = dn_now_ns() - start_ns;
        }
        samples[batch] = (double)elapsed_ns / 1e9 / (double)runs / what->operations;
    }
    qsort(samples, BATCHES, sizeof *samples, compare);
    return samples[BATCHES / 2];
}

static void take(const measure *what) {
    memset(&rig, 0, sizeof rig);
    if (what->start)
        what->start(what->procs);
    rig.payload = (danaus_bytes){memset(dn_alloc(what->bytes, 1), 1, what->bytes), what->bytes};
    rig.copy = dn_alloc(what->bytes, 1);
    printf("%s %.3e\n", what->name, median_seconds(what));
    fflush(stdout);
    for (size_t i = 0; i < rig.count; i++) {
        kill(rig.pids[i], SIGKILL);
        waitpid(rig.pids[i], NULL, 0);
    }
    danaus_node_free(rig.node);
    free(rig.payload.data);
    free(rig.copy);
}

int main(int argc, char **argv) {
    for (size_t i = 0; argc == 1 && i < DN_COUNT(measures); i++)
        take(&measures[i]);
    for (int at = 1; at < argc; at++) {
        size_t i = 0;
        while (i < DN_COUNT(measures) && strcmp(argv[at], measures[i].name) != 0)
            i++;
        if (i == DN_COUNT(measures)) {
            fprintf(stderr, "floor: there is no measure called %s\n", argv[at]);
            return 2;
        }
        take(&measures[i]);
    }
    return 0;
}

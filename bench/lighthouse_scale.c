/* Usage: lighthouse_scale MEMBERS STEPS STEPS_A_DEATH STATE_FILE
 *
 * Drives the Lighthouse's state machine and state file with simulated members, and prints, for each
 * member and step: nanoseconds of CPU, bytes to and from members, and bytes saved. Each step has a
 * vote and a heartbeat from every member, and a tick. There are no sockets. */
#include <stdio.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "quorum/journal.h"
#include "quorum/lighthouse.h"

/* As many messages as the server reads between flushes. */
enum { MESSAGES_A_FLUSH = 1024, DATA_BYTES = 64 };

typedef struct bench {
    dn_lighthouse *lighthouse;
    dn_journal journal;
    dn_caller *callers;
    uint32_t members;
    dn_buffer message;
    dn_plan plan; /* member 0's */
    uint64_t messages;
    uint64_t votes;
    uint64_t wire_bytes;
    uint64_t saved_bytes;
} bench;

static void save(void *context, const dn_buffer *snapshot, const dn_buffer *events) {
    bench *b = context;
    DN_ASSERT(!dn_journal_save(&b->journal, snapshot, events));
    b->saved_bytes += b->journal.record.size;
}

static void send_to(void *context, dn_caller *caller, const dn_buffer *head,
                    const dn_buffer *tail) {
    bench *b = context;
    b->wire_bytes += head->size + tail->size;
    if (caller != b->callers)
        return;
    dn_codec codec = dn_decoder(head->data, head->size);
    uint32_t size = dn_get_u32(&codec.in);
    /* A welcome comes before the first plan: skip the rest of it, and the plan's own header. */
    if (dn_get_u8(&codec.in) == DN_SAY_WELCOME)
        dn_get_view(&codec.in, size + sizeof size);
    dn_code_plan(&codec, &b->plan);
}

static void flush(bench *b) {
    dn_lighthouse_flush(b->lighthouse, &(dn_outlet){save, send_to, b});
}

static dn_codec compose(bench *b, uint8_t type) {
    b->message.size = 0;
    dn_put_u8(&b->message, type);
    return dn_encoder(&b->message);
}

static void deliver(bench *b, uint32_t member) {
    dn_lighthouse_receive(b->lighthouse, &b->callers[member],
                          dn_reader_of(b->message.data, b->message.size));
    b->wire_bytes += sizeof(uint32_t) + b->message.size;
    if (++b->messages % MESSAGES_A_FLUSH == 0)
        flush(b);
}

static void deliver_from_all(bench *b, uint32_t count) {
    for (uint32_t member = 0; member < count; member++) {
        deliver(b, member);
        b->votes += b->message.data[0] == DN_SAY_VOTE;
    }
    flush(b);
}

static void join(bench *b, uint32_t member, uint64_t incarnation) {
    uint8_t data[DATA_BYTES] = {0};
    dn_codec codec = compose(b, DN_SAY_HELLO);
    dn_code_version(&codec);
    dn_code_hello(&codec, &(dn_hello){.slot = member,
                                      .incarnation = incarnation,
                                      .ranks = 1,
                                      .nonce = 1,
                                      .data = {.data = data, .size = sizeof data}});
    deliver(b, member);
    dn_entry entry = {.terms = {.microbatches = 1, .steps_per_commit = 1}, .contribute = true};
    dn_position_write(&(dn_position){0}, &entry.position);
    codec = compose(b, DN_SAY_ENTER);
    dn_code_entry(&codec, &entry);
    deliver(b, member);
    dn_buffer_free(&entry.position);
}

static void step(bench *b, bool with_death) {
    uint64_t commits = b->plan.commits;
    uint32_t voters = b->members - with_death;
    dn_lighthouse_set_time(b->lighthouse, commits * DN_SECOND / 2, 0);
    dn_codec codec = compose(b, DN_SAY_HEARTBEAT);
    dn_code_heartbeat(&codec, &(dn_heartbeat){.progress = commits, .epoch = b->plan.epoch});
    deliver_from_all(b, b->members);
    dn_lighthouse_tick(b->lighthouse);
    if (with_death) {
        dn_lighthouse_disconnect(b->lighthouse, &b->callers[voters]);
        flush(b);
        join(b, voters, commits + 2);
        flush(b);
    }
    codec = compose(b, DN_SAY_VOTE);
    dn_code_vote(&codec, &(dn_vote){.epoch = b->plan.epoch,
                                    .commits = commits,
                                    .ok = true,
                                    .has_loss = true,
                                    .tokens = 2048,
                                    .used = DN_DEFAULT_COUNT,
                                    .want = DN_DEFAULT_COUNT});
    deliver_from_all(b, voters);
    DN_ASSERT(b->plan.commits == commits + 1);
    dn_journal_forget(&b->journal, UINT64_MAX);
}

static double cpu_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return (double)used.tv_sec * 1e9 + (double)used.tv_nsec;
}

int main(int count, char **arguments) {
    bench b = {.members = count == 5 ? (uint32_t)strtoul(arguments[1], NULL, 10) : 0};
    dn_buffer snapshot = {0};
    if (b.members < 2 || dn_journal_open(&b.journal, arguments[4], true, &snapshot)) {
        fprintf(stderr, "usage: lighthouse_scale MEMBERS STEPS STEPS_A_DEATH STATE_FILE\n");
        return 2;
    }
    uint64_t steps = strtoull(arguments[2], NULL, 10);
    uint64_t steps_a_death = strtoull(arguments[3], NULL, 10);
    b.callers = dn_alloc(b.members, sizeof *b.callers);
    b.lighthouse =
        dn_lighthouse_new(&(dn_lighthouse_options){.replicas = b.members,
                                                   .total_steps = UINT64_MAX,
                                                   .join_timeout_ns = DANAUS_FOREVER,
                                                   .heartbeat_timeout_ns = 5 * DN_SECOND},
                          1);
    for (uint32_t member = 0; member < b.members; member++)
        join(&b, member, 1);
    flush(&b);
    step(&b, false);

    b.votes = b.wire_bytes = b.saved_bytes = 0;
    double start_ns = cpu_ns();
    for (uint64_t i = 1, next_death = steps_a_death; i <= steps; i++) {
        step(&b, i == next_death);
        next_death += i == next_death ? steps_a_death : 0;
    }
    double shares = (double)b.votes;
    printf("%f %f %f\n", (cpu_ns() - start_ns) / shares, (double)b.wire_bytes / shares,
           (double)b.saved_bytes / shares);

    dn_journal_close(&b.journal);
    dn_lighthouse_free(b.lighthouse);
    dn_plan_free(&b.plan);
    dn_buffer_free(&b.message);
    dn_buffer_free(&snapshot);
    free(b.callers);
    return 0;
}

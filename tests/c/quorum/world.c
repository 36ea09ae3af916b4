/* The network, the supervisor and the faults. A round is 10 ms, in which things happen in a random
 * order, and some do not happen at all. */
#include <inttypes.h>
#include <stdarg.h>

#include "base/clock.h"
#include "base/memory.h"
#include "simulator.h"

#define ROUND_NS (10 * DN_MILLISECOND)
#define SILENCE_NS (400 * DN_MILLISECOND)

enum { MAX_FAULTS = 16, CALM_ROUNDS = 20000, MAX_STORMY_ROUNDS = 3000 };

void note(world *w, const char *format, ...) {
    if (!w->trace)
        return;
    va_list arguments;
    va_start(arguments, format);
    fprintf(w->trace, "%8.2f  ", (double)w->now_ns / 1e9);
    vfprintf(w->trace, format, arguments);
    fputc('\n', w->trace);
    va_end(arguments);
}

bool require(world *w, bool holds, const char *invariant, const char *what) {
    if (!holds && !w->violation)
        w->violation = dn_format("%s: %s", invariant, what);
    return holds;
}

/* A crash may come before any one of the Lighthouse's outputs. */
static bool survives_output(world *w) {
    if (w->outputs_left > 0)
        w->outputs_left--;
    return w->outputs_left != 0;
}

static void save(void *context, const dn_buffer *snapshot, const dn_buffer *events) {
    world *w = context;
    if (!survives_output(w))
        return;
    dn_blob_set(&w->state_file, snapshot->data, snapshot->size);
    oracle_hear(w, events);
}

static void send_to(void *context, dn_caller *caller, const dn_buffer *head,
                    const dn_buffer *tail) {
    process *p = DN_CONTAINER(caller, process, caller);
    if (!survives_output(context) || p->down.ended)
        return;
    dn_put_bytes(&p->down.bytes, head->data, head->size);
    dn_put_bytes(&p->down.bytes, tail->data, tail->size);
}

static void hang_up_on(world *w, process *p) {
    if (p->dialled && p->up.severed)
        dn_lighthouse_lose_touch(w->lighthouse, &p->caller);
    else if (p->dialled)
        dn_lighthouse_disconnect(w->lighthouse, &p->caller);
    p->dialled = false;
    p->down.ended = true;
}

static void crash_lighthouse(world *w) {
    note(w, "the Lighthouse crashes");
    for (size_t i = 0; i < w->life_count; i++)
        for (uint32_t rank = 0; rank < w->ranks; rank++)
            hang_up_on(w, &w->lives[i]->ranks[rank]);
    dn_lighthouse_free(w->lighthouse);
    w->lighthouse = NULL;
    w->outputs_left = -1;
}

static void flush(world *w) {
    if (!w->lighthouse)
        return;
    w->epoch = w->lighthouse->epoch;
    dn_lighthouse_flush(w->lighthouse, &(dn_outlet){save, send_to, w});
    if (!w->outputs_left)
        crash_lighthouse(w);
    oracle_check(w);
}

static void start_lighthouse(world *w) {
    w->counts->takeovers += w->state_file.size > 0;
    w->lighthouse = w->state_file.size
                        ? dn_lighthouse_restore(&w->options, w->state_file.data, w->state_file.size)
                        : dn_lighthouse_new(&w->options, 1);
    DN_ASSERT(w->lighthouse);
    w->term_start_ns = w->now_ns;
    flush(w);
}

static void run_lighthouse(world *w) {
    if (!w->lighthouse && one_in(w, 8))
        start_lighthouse(w);
    if (!w->lighthouse)
        return;
    dn_lighthouse_set_time(w->lighthouse, w->now_ns - w->term_start_ns, 0);
    if (w->now_ns >= w->tick_ns) {
        w->tick_ns = w->now_ns + dn_lighthouse_period_ns(w->lighthouse);
        dn_lighthouse_tick(w->lighthouse);
    }
    flush(w);
}

static void carry_up(world *w, process *p) {
    if (!p->dialled || w->now_ns < p->up.blocked_until_ns)
        return;
    dn_reader rest = dn_reader_of(p->up.bytes.data, p->up.bytes.size), frame;
    while (!one_in(w, 6) && dn_frame_next(&rest, &frame)) {
        dn_lighthouse_receive(w->lighthouse, &p->caller, frame);
        oracle_check(w);
    }
    dn_buffer_consume(&p->up.bytes, p->up.bytes.size - rest.left);
    if (p->up.ended && !rest.left) {
        hang_up_on(w, p);
        oracle_check(w);
    }
}

static void carry_down(world *w, process *p) {
    if (w->now_ns < p->down.blocked_until_ns)
        return;
    dn_reader rest = dn_reader_of(p->down.bytes.data, p->down.bytes.size), frame;
    while (!one_in(w, 6) && dn_frame_next(&rest, &frame))
        dn_member_receive(&p->member, frame);
    dn_buffer_consume(&p->down.bytes, p->down.bytes.size - rest.left);
    if (p->down.ended && !rest.left) {
        dn_member_disconnect(&p->member);
        p->up.ended = true;
    }
}

static void dial(world *w, process *p) {
    if (!w->lighthouse || p->dialled || w->now_ns < p->up.blocked_until_ns)
        return;
    p->dialled = true;
    p->up.ended = p->down.ended = p->up.severed = false;
    p->up.bytes.size = p->down.bytes.size = 0;
    dn_member_connect(&p->member);
}

static void end_process(process *p) {
    p->dead = true;
    p->up.ended = p->down.ended = true;
}

static void run_process(world *w, process *p) {
    dn_member *member = &p->member;
    if (member->connected)
        carry_down(w, p);
    else
        dial(w, p);
    if (member->welcomed && w->now_ns >= p->beat_ns) {
        p->beat_ns = w->now_ns + member->welcome.heartbeat_ns;
        dn_member_beat(member);
    }
    for (int turn = 0; turn < 4 && !one_in(w, 4); turn++) {
        enum stage before = p->stage;
        trainer_act(w, p);
        if (p->stage != before)
            oracle_check(w);
    }
    if (!p->up.ended)
        dn_put_bytes(&p->up.bytes, member->outbox.data, member->outbox.size);
    member->outbox.size = 0;
    require(w, !member->failure || member->failure == DANAUS_EFENCED, "Q3", member->cause);
    if (member->failure && one_in(w, 4))
        end_process(p);
}

static void start_life(world *w, uint32_t seat) {
    DN_ASSERT(w->life_count < MAX_LIVES);
    life *born = dn_alloc(1, sizeof *born);
    w->seated[seat] = w->lives[w->life_count++] = born;
    born->seat = seat;
    born->incarnation = w->life_count;
    born->named_batch = DN_NO_BATCH;
    note(w, "seat %u starts life %" PRIu64, seat, born->incarnation);
    for (uint32_t rank = 0; rank < w->ranks; rank++) {
        born->ranks[rank] = (process){.life = born, .rank = rank};
        dn_member_init(&born->ranks[rank].member,
                       &(dn_hello){.slot = w->options.replicas ? seat : DN_ANY_SLOT,
                                   .incarnation = born->incarnation,
                                   .rank = rank,
                                   .ranks = w->ranks,
                                   .nonce = 1});
    }
}

/* Some evicted replicas escape the kill, and run on beside their successors until fenced. */
static void supervise(world *w, uint32_t seat) {
    life *old = w->seated[seat];
    bool failed = old->evicted || (old->stalled && one_in(w, 16));
    for (uint32_t rank = 0; rank < w->ranks; rank++)
        failed |= old->ranks[rank].dead;
    if (!failed || !one_in(w, 6))
        return;
    if (!old->evicted || !one_in(w, 3))
        for (uint32_t rank = 0; rank < w->ranks; rank++)
            end_process(&old->ranks[rank]);
    if (w->lighthouse && w->options.replicas && one_in(w, 2))
        dn_lighthouse_confirm_dead(w->lighthouse, seat, old->incarnation);
    start_life(w, seat);
}

enum fault {
    CRASH,
    PAUSE,
    PARTITION,
    RESET,
    DEADLOCK,
    NOT_FINITE,
    FLIP,
    LEAVE,
    SPLIT,
    LIGHTHOUSE,
    KINDS
};

static void inject(world *w) {
    static const char *const names[KINDS] = {"crash", "pause", "partition", "reset", "deadlock",
                                             "nan",   "flip",  "leave",     "split", "lighthouse"};
    process *p = &w->seated[pick(w, w->seats)]->ranks[pick(w, w->ranks)];
    uint64_t until_ns = w->now_ns + pick(w, 3 * SILENCE_NS), kind = pick(w, KINDS + 2);
    kind = DN_MIN(kind, LIGHTHOUSE);
    note(w, "%s: life %" PRIu64 ", rank %u", names[kind], p->life->incarnation, p->rank);
    switch (kind) {
    case LEAVE:
        dn_member_leave(&p->member);
        dn_member_fail(&p->member, DANAUS_EFENCED, "it left");
        break;
    case CRASH:
        end_process(p);
        break;
    case PAUSE:
        p->paused_until_ns = until_ns;
        break;
    case PARTITION:
        p->up.blocked_until_ns = one_in(w, 3) ? 0 : until_ns;
        p->down.blocked_until_ns = one_in(w, 3) ? 0 : until_ns;
        break;
    case RESET:
        p->up.bytes.size = p->down.bytes.size = 0;
        p->up.ended = p->down.ended = true;
        p->up.severed = one_in(w, 2);
        break;
    case SPLIT:
        w->island = pick(w, 1u << w->seats);
        w->island_until_ns = until_ns;
        break;
    case DEADLOCK:
        if (p->has_contributed)
            p->stage = DEADLOCKED;
        break;
    case NOT_FINITE:
        p->struck = true;
        break;
    case FLIP:
        if (p->stage == COMPUTING && !p->own.sum) {
            p->weights ^= 1u << pick(w, 32);
            p->flipped = true;
        }
        break;
    default:
        w->outputs_left = w->lighthouse ? 1 + (int)pick(w, 2 * w->seats * w->ranks) : -1;
    }
}

static void run_round(world *w) {
    w->now_ns += ROUND_NS;
    run_lighthouse(w);
    size_t count = w->life_count * w->ranks, start = pick(w, count);
    for (size_t i = 0; i < count; i++) {
        size_t index = (start + i) % count;
        process *p = &w->lives[index / w->ranks]->ranks[index % w->ranks];
        if (p->dead && !p->dialled)
            continue;
        if (!p->dead && w->now_ns >= p->paused_until_ns && !one_in(w, 4))
            run_process(w, p);
        carry_up(w, p);
        if (one_in(w, 3))
            flush(w);
    }
    for (uint32_t seat = 0; seat < w->seats; seat++)
        supervise(w, seat);
}

static void choose_run(world *w) {
    w->seats = 1 + (uint32_t)pick(w, MAX_SLOTS);
    w->ranks = 1 + (uint32_t)pick(w, MAX_RANKS);
    const dn_terms choices[] = {
        {.microbatches = 0, .steps_per_commit = 1},
        {.microbatches = 1 + (uint32_t)pick(w, 2), .steps_per_commit = 1},
        {.microbatches = 1, .steps_per_commit = 3},
        {.microbatches = 1 + (uint32_t)pick(w, 8), .steps_per_commit = 1, .exact = true},
    };
    w->terms = choices[pick(w, DN_COUNT(choices))];
    w->carries = w->terms.steps_per_commit > 1 && one_in(w, 2);
    w->init_sync = one_in(w, 3);
    w->poison = one_in(w, 10) ? pick(w, 40) : DN_NO_BATCH;
    w->options = (dn_lighthouse_options){
        .replicas = one_in(w, 4) ? 0 : w->seats,
        .min_replicas = w->seats > 1 && one_in(w, 4) ? 2 : 1,
        .total_steps = 1 + pick(w, MAX_COMMITS * w->terms.steps_per_commit),
        .join_timeout_ns = pick(w, SILENCE_NS),
        .heartbeat_timeout_ns = SILENCE_NS,
        .hang_timeout_ns = 2 * SILENCE_NS,
    };
}

static bool is_over(const world *w) {
    if (w->truth.ending != DN_DONE)
        return w->truth.ending;
    for (uint32_t seat = 0; seat < w->seats; seat++)
        for (uint32_t rank = 0; rank < w->ranks; rank++) {
            enum stage stage = w->seated[seat]->ranks[rank].stage;
            if (stage != FINISHED && stage != DEADLOCKED)
                return false;
        }
    return true;
}

static void free_world(world *w) {
    if (w->lighthouse)
        crash_lighthouse(w);
    for (size_t i = 0; i < w->life_count; i++) {
        for (process *p = w->lives[i]->ranks; p < w->lives[i]->ranks + w->ranks; p++) {
            dn_member_fini(&p->member);
            dn_plan_free(&p->plan);
            dn_batches_free(&p->computed);
            dn_buffer_free(&p->up.bytes);
            dn_buffer_free(&p->down.bytes);
            dn_buffer_free(&p->draft);
        }
        free(w->lives[i]);
    }
    for (size_t i = 0; i < MAX_CHECKPOINTS; i++)
        dn_buffer_free(&w->truth.checkpoints[i]);
    dn_batches_free(&w->truth.quorum);
    dn_map_free(&w->truth.lives);
    dn_buffer_free(&w->state_file);
    free(w);
}

char *simulate(uint64_t seed, tally *counts, FILE *trace) {
    world *w = dn_alloc(1, sizeof *w);
    w->random = dn_mix(seed);
    w->counts = counts;
    w->trace = trace;
    w->outputs_left = -1;
    choose_run(w);
    oracle_start(w);
    start_lighthouse(w);
    for (uint32_t seat = 0; seat < w->seats; seat++)
        start_life(w, seat);

    uint64_t faults = pick(w, MAX_FAULTS + 1), rounds_a_fault = 2 + pick(w, 30);
    uint64_t stop_round = one_in(w, 10) ? pick(w, 200) : UINT64_MAX;
    for (uint64_t round = 0; !w->violation && !is_over(w); round++) {
        w->calm = !faults || round > MAX_STORMY_ROUNDS;
        if (!w->calm && one_in(w, rounds_a_fault)) {
            faults--;
            inject(w);
        }
        if (round >= stop_round && w->lighthouse)
            dn_lighthouse_request_stop(w->lighthouse);
        run_round(w);
        require(w, round < MAX_STORMY_ROUNDS + CALM_ROUNDS, "M2", "the run never ends");
    }
    counts->endings[w->truth.ending]++;
    char *violation = w->violation;
    free_world(w);
    return violation;
}

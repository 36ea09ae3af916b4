/* A seeded world around the real Lighthouse and member state machines.
 *
 * world.c plays the network, the supervisor and the faults; trainer.c, the program in each process;
 * oracle.c knows the truth, and checks Q1 to Q6 after every event. */
#ifndef DN_TEST_SIMULATOR_H
#define DN_TEST_SIMULATOR_H

#include <stdio.h>

#include "base/random.h"
#include "quorum/member.h"
#include "quorum/run.h"

enum {
    MAX_SLOTS = 5,
    MAX_RANKS = 3,
    MAX_LIVES = 256,
    MAX_COMMITS = 32,
    MAX_BATCHES = 2048,
    MAX_CHECKPOINTS = 8,
};

/* What seeds have exercised, so that a test can tell that the world is not too kind. */
typedef struct tally {
    uint64_t events[DN_EVENT_KINDS];
    uint64_t evictions[DN_REASONS];
    uint64_t endings[DN_ENDINGS];
    uint64_t heals;
    uint64_t takeovers;
    uint64_t checks;
} tally;

/* Runs one seed. Returns NULL, or the first violation, which the caller frees. */
char *simulate(uint64_t seed, tally *counts, FILE *trace);

/* One direction of a connection. */
typedef struct stream {
    dn_buffer bytes;
    bool ended;
    bool severed; /* by the network, so that the end says nothing of the process */
    uint64_t blocked_until_ns;
} stream;

enum stage { JOINING, AWAITING, HEALING, COMPUTING, REDUCING, DEADLOCKED, FINISHED };

/* What a process puts into a reduction, or gets out. */
typedef struct gradient {
    uint64_t epoch;
    uint64_t commits;
    uint64_t sum;
    bool nonfinite;
} gradient;

typedef struct process {
    struct life *life;
    uint32_t rank;
    bool dead;
    uint64_t paused_until_ns;
    uint64_t beat_ns;
    dn_member member;
    bool dialled; /* the Lighthouse has `caller` */
    dn_caller caller;
    stream up;
    stream down;

    enum stage stage;
    dn_plan plan; /* the one that it works on */
    bool contributing;
    bool has_state;
    bool flipped;
    bool has_contributed;
    uint64_t commits;
    uint64_t weights;
    dn_batches computed;
    bool struck; /* its next gradient is not finite */
    uint64_t bad_batch;
    gradient own;
    gradient given;
    gradient result;
    dn_vote vote; /* the last that it cast */
    uint64_t vote_quorum_id;

    uint64_t ticket; /* of the confirmation that `draft` waits for, or 0 */
    bool asked_when_evicted;
    dn_buffer draft;
} process;

/* One incarnation of a replica. */
typedef struct life {
    uint32_t seat;
    uint64_t incarnation; /* or token */
    uint64_t key;         /* in the oracle's `lives` */
    bool evicted;
    bool stalled;
    bool killed;
    bool was_nonfinite;
    bool was_cut_off;
    uint64_t named_batch;
    const dn_buffer *checkpoint;
    process ranks[MAX_RANKS];
} life;

typedef struct oracle {
    uint64_t event_count;
    bool founded;
    uint8_t ending;
    uint64_t commits;
    uint64_t quorum_id;
    dn_batches quorum;
    uint64_t weights[MAX_COMMITS + 1][MAX_RANKS];
    uint64_t committed_by[MAX_BATCHES]; /* the commit, from 1; 0 if none */
    uint64_t committed_count;
    uint32_t failures[MAX_BATCHES];
    bool named[MAX_BATCHES];
    uint64_t seen_in[MAX_BATCHES];
    life *occupants[MAX_LIVES];
    dn_map lives; /* by slot and incarnation */
    dn_buffer checkpoints[MAX_CHECKPOINTS];
    size_t checkpoint_count;
} oracle;

typedef struct world {
    uint64_t random;
    uint64_t now_ns;
    bool calm; /* no more faults */
    char *violation;
    tally *counts;
    FILE *trace;

    uint32_t seats;
    uint32_t ranks;
    dn_terms terms;
    bool carries; /* a sync leaves the last microbatch of a round to the next */
    bool init_sync;
    uint64_t poison;
    dn_lighthouse_options options;

    dn_lighthouse *lighthouse; /* NULL while it is down */
    uint64_t term_start_ns;
    uint64_t tick_ns;
    uint64_t epoch;   /* before the flush in progress */
    int outputs_left; /* before it crashes, or -1 */
    dn_buffer state_file;
    uint64_t island; /* a bit for each seat that cannot reach the others */
    uint64_t island_until_ns;

    life *lives[MAX_LIVES];
    size_t life_count;
    life *seated[MAX_SLOTS];
    oracle truth;
} world;

static inline uint64_t pick(world *w, uint64_t bound) {
    return dn_random_below(&w->random, bound);
}

static inline bool one_in(world *w, uint64_t odds) {
    return !pick(w, odds);
}

void note(world *w, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Records a violation unless `holds`, which it returns. */
bool require(world *w, bool holds, const char *invariant, const char *what);

void trainer_act(world *w, process *p);
uint64_t gradient_of(uint64_t weights, uint64_t source);
uint64_t updated(uint64_t weights, uint64_t sum);

/* NULL until the Lighthouse has saved that incarnation. */
life *life_of(const world *w, uint32_t slot, uint64_t incarnation);
void oracle_start(world *w);
void oracle_hear(world *w, const dn_buffer *events);
void oracle_check(world *w);
void oracle_check_applied(world *w, const process *p);
void oracle_publish(world *w, const process *p);

#endif /* DN_TEST_SIMULATOR_H */

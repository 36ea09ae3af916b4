/* A simulated program: nodes that run the real supervision state machine, the links between them,
 * and a host agent. world.c makes things happen, and checks.c says what must hold. */
#ifndef TESTS_SUPERVISION_WORLD_H
#define TESTS_SUPERVISION_WORLD_H

#include "actor/supervision.h"

enum { MAX_NODES = 12, MAX_ACTORS = 64, MAX_STOPS = 64, TIMEOUT = 1000, NOBODY = -1 };

typedef struct sim_actor {
    int node;
    int owner; /* of a root: the actor that started its proc */
    uint64_t port;
    dn_actor *machine; /* NULL until its node hears of it */
    bool hung;
    bool spawned_on_known_dead;
    uint64_t winding_since;
    char failure[24]; /* the first that it gave before it ended */
    int reports;
} sim_actor;

typedef struct sim_packet {
    struct sim_packet *next;
    int spawn; /* an actor, or NOBODY for a notice */
    dn_notice_kind kind;
    uint64_t subject;
    danaus_cause *cause;
} sim_packet;

/* What one node sends to another, and what the other knows of the first. */
typedef struct sim_link {
    sim_packet *first;
    sim_packet *last;
    bool open;
    bool loss_seen;
    bool buried;
} sim_link;

typedef struct sim_node {
    dn_supervisor machine;
    int root;
    int keeper;
    bool dead;
    bool accounted;
    bool asked_to_stop;
    uint64_t paused_until;
    uint64_t kill_at;
    int death_reports; /* to its owner, through any actor */
} sim_node;

typedef struct sim_stop {
    int by;
    int actor;
    bool answered;
} sim_stop;

typedef struct sim_totals {
    uint64_t failures, deaths, abandoned, borrowed, unborn;
} sim_totals;

typedef struct sim_world {
    uint64_t seed;
    uint64_t random;
    uint64_t now;
    int node_count;
    int actor_count;
    int stop_count;
    sim_node nodes[MAX_NODES];
    sim_actor actors[MAX_ACTORS];
    sim_link links[MAX_NODES][MAX_NODES];
    sim_stop stops[MAX_STOPS];
    sim_totals *totals;
} sim_world;

extern sim_world world;

static inline uint64_t id_of(int node) {
    return (uint64_t)node + 1;
}

static inline bool is_root(int actor) {
    return world.actors[actor].port == DANAUS_ROOT_PORT;
}

/* The agent kills the procs of a dead proc, in its own time. */
static inline bool is_doomed(int node) {
    const sim_node *self = &world.nodes[node];
    return self->dead || (self->keeper != NOBODY && is_doomed(self->keeper));
}

static inline bool has_ended(int actor) {
    const sim_actor *self = &world.actors[actor];
    return self->machine && self->machine->state == DN_ENDED;
}

/* Exits with the seed if a check fails. */
void simulate(uint64_t seed, sim_totals *totals);

void check_report(int owner, int child, const danaus_cause *cause);
void check_cleaning(int actor);
void check_proc_stopping(int node);
void check_burial(int node);
/* When nothing more can happen. */
void check_rest(void);

#endif /* TESTS_SUPERVISION_WORLD_H */

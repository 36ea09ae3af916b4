#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "world.h"

static void require(bool condition, const char *promise) {
    if (condition)
        return;
    fprintf(stderr, "Broken: %s. Replay it with the arguments %" PRIu64 " 1.\n", promise,
            world.seed);
    exit(1);
}

static bool is_gone(int actor) {
    return has_ended(actor) || is_doomed(world.actors[actor].node);
}

static bool names_a_death_above(int node, const char *text) {
    for (; node != NOBODY; node = world.nodes[node].keeper) {
        char account[24];
        snprintf(account, sizeof account, "node %d died", node);
        if (world.nodes[node].dead && strstr(text, account))
            return true;
    }
    return false;
}

static void check_death_report(int owner, int child, const danaus_cause *cause) {
    int node = world.actors[child].node;
    sim_node *proc = &world.nodes[node];
    require(is_doomed(node), "only the dead are reported dead");
    if (cause->kind == DANAUS_CAUSE_DIED)
        require(names_a_death_above(node, cause->text), "a death has the agent's account");
    if (owner != world.actors[proc->root].owner)
        return;
    require(cause->kind == DANAUS_CAUSE_DIED, "a proc's owner always gets the account");
    require(!proc->asked_to_stop, "the end of a proc that was asked to stop is no fault");
    require(!is_root(child) || !proc->death_reports, "S1: a death is not told twice");
    proc->death_reports++;
}

void check_report(int owner, int child, const danaus_cause *cause) {
    sim_actor *self = &world.actors[child];
    require(self->owner == owner && !has_ended(owner), "S1: a failure goes to its owner alone");
    require(!self->reports++, "S1: a failure is told once");
    require(cause->kind != DANAUS_CAUSE_STOPPED, "a stop is no fault");
    if (cause->kind == DANAUS_CAUSE_FAILED)
        require(has_ended(child) && !strcmp(cause->text, self->failure),
                "S1: a failure is told after the end, with its first cause");
    else
        check_death_report(owner, child, cause);
    world.totals->failures += cause->kind == DANAUS_CAUSE_FAILED;
    world.totals->deaths += cause->kind == DANAUS_CAUSE_DIED;
}

static bool has_waited_too_long(int actor) {
    return world.now >= world.actors[actor].winding_since + 3 * (uint64_t)TIMEOUT;
}

void check_cleaning(int actor) {
    for (int i = 0; i < world.actor_count && !has_waited_too_long(actor); i++) {
        const sim_actor *other = &world.actors[i];
        if (other->owner == actor)
            require(is_root(i) ? world.nodes[other->node].dead : is_gone(i),
                    "children end before their owner cleans up");
        else if (is_root(actor) && i != actor && other->node == world.actors[actor].node)
            require(!other->machine || other->machine->state == DN_UNBORN || has_ended(i),
                    "actors end before their proc's root cleans up");
    }
}

void check_proc_stopping(int node) {
    int owner = world.actors[world.nodes[node].root].owner;
    const dn_actor *machine = world.actors[owner].machine;
    if (machine->state != DN_WINDING_DOWN || has_waited_too_long(owner))
        return;
    for (int i = 0; i < world.actor_count; i++)
        if (world.actors[i].owner == owner && !is_root(i))
            require(is_gone(i), "an owner stops its actors before its procs");
}

void check_burial(int node) {
    require(is_doomed(node), "no live node is taken for dead");
}

/* Whether those who did not start it hear of its death as a stop. */
static bool was_stopped(int node) {
    const sim_node *self = &world.nodes[node];
    return self->asked_to_stop || (self->keeper != NOBODY && was_stopped(self->keeper));
}

static void check_told(int actor) {
    const sim_actor *self = &world.actors[actor];
    const sim_node *node = &world.nodes[self->node];
    if (is_root(actor))
        require(!node->dead || node->asked_to_stop || node->death_reports,
                "S1: a proc's death reaches its owner");
    else if (has_ended(actor) && !node->dead)
        require(self->reports == (self->failure[0] != 0), "S1: a failure reaches its owner");
    else if (node->dead && !has_ended(actor) && !was_stopped(self->node))
        require(self->reports || self->spawned_on_known_dead, "S1: a death reaches each owner");
}

void check_rest(void) {
    for (int i = 0; i < world.actor_count; i++) {
        const sim_actor *self = &world.actors[i];
        bool never_born = !self->machine && is_doomed(world.actors[self->owner].node);
        if (!is_gone(i) && !never_born) {
            require(self->machine && self->machine->state == DN_RUNNING, "M2: every stop ends");
            require(self->owner == NOBODY || !is_gone(self->owner),
                    "S2: nothing outlives its owner");
            require(!has_ended(world.nodes[self->node].root), "S2: no actor outlives its root");
        }
        if (self->owner != NOBODY && !is_gone(self->owner))
            check_told(i);
    }
    for (int i = 0; i < world.stop_count; i++)
        require(world.stops[i].answered || world.nodes[world.stops[i].by].dead,
                "M2: whoever asks for a stop hears of the end");
    for (int i = 0; i < world.node_count; i++) {
        if (world.nodes[i].dead)
            continue;
        for (int other = 0; other < world.node_count; other++)
            require(!world.links[other][i].loss_seen || world.links[other][i].buried,
                    "M2: every lost node gets an account");
    }
}

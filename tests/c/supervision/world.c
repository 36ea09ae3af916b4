#include "world.h"

#include <stdio.h>

#include "base/random.h"

enum { FIRST_PORT = 100, USER_EVENTS = 120 };

sim_world world;

static int draw(int bound) {
    return (int)dn_random_below(&world.random, (uint64_t)bound);
}

static int node_of(const void *context) {
    return (int)((const sim_node *)context - world.nodes);
}

static int actor_at(int node, uint64_t port) {
    return port == DANAUS_ROOT_PORT ? world.nodes[node].root : (int)(port - FIRST_PORT);
}

static danaus_address address_of(int actor) {
    return (danaus_address){id_of(world.actors[actor].node), world.actors[actor].port};
}

static dn_supervisor *machine_of(int actor) {
    return &world.nodes[world.actors[actor].node].machine;
}

static void post(int from, int to, sim_packet packet) {
    sim_link *link = &world.links[from][to];
    sim_packet *copy = dn_alloc(1, sizeof *copy);
    *copy = packet;
    *(link->first ? &link->last->next : &link->first) = copy;
    link->last = copy;
    link->open = world.links[to][from].open = true;
}

/* ---- The machines' actions ---- */

static dn_actor *create(void *context, uint64_t port) {
    sim_actor *actor = &world.actors[actor_at(node_of(context), port)];
    if (actor->machine) /* it was given up before its spawn arrived */
        dn_actor_release(actor->machine);
    free(actor->machine);
    return actor->machine = dn_alloc(1, sizeof(dn_actor));
}

static void send_notice(void *context, uint64_t node, const dn_notice *notice) {
    post(node_of(context), (int)node - 1,
         (sim_packet){NULL, NOBODY, notice->kind, notice->subject, dn_cause_copy(&notice->cause)});
}

static void entered(void *context, dn_actor *machine) {
    int actor = actor_at(node_of(context), machine->port);
    if (machine->state == DN_WINDING_DOWN)
        world.actors[actor].winding_since = world.now;
    if (machine->state == DN_CLEANING)
        check_cleaning(actor);
    world.totals->abandoned += machine->state == DN_ENDED && machine->abandoned;
}

static void report(void *context, dn_actor *owner, const dn_child *child,
                   const danaus_cause *cause) {
    check_report(actor_at(node_of(context), owner->port),
                 actor_at((int)child->address.node - 1, child->address.port), cause);
}

static void gone(void *context, danaus_address who, const danaus_cause *cause) {
    (void)cause;
    int observer = node_of(context), node = (int)who.node - 1;
    if (!who.port) {
        check_burial(node);
        world.links[node][observer].buried = true;
    }
    for (int i = 0; i < world.stop_count; i++) {
        sim_stop *stop = &world.stops[i];
        stop->answered |= stop->by == observer && world.actors[stop->actor].node == node &&
                          (!who.port || who.port == world.actors[stop->actor].port);
    }
}

/* Set while a test's own request runs, which need not follow the order of a wind-down. */
static bool by_request;

static void proc_stopping(void *context, uint64_t proc) {
    const dn_remote *remote = dn_map_get(&((sim_node *)context)->machine.remotes_by_node, proc);
    sim_node *node = &world.nodes[proc - 1];
    if (remote->proc && !remote->proc->stop) { /* its account is long overdue */
        check_burial((int)proc - 1);
        return;
    }
    if (!by_request)
        check_proc_stopping((int)proc - 1);
    node->asked_to_stop = !node->accounted;
    node->kill_at = world.now + 5 * (uint64_t)TIMEOUT;
}

static const dn_supervision_actions actions = {create, send_notice, entered,
                                               report, gone,        proc_stopping};

/* ---- What the program does ---- */

static int add_actor(int node, int owner, bool root) {
    int actor = world.actor_count++;
    world.actors[actor] =
        (sim_actor){.node = node,
                    .owner = owner,
                    .port = root ? DANAUS_ROOT_PORT : FIRST_PORT + (uint64_t)actor,
                    .hung = draw(12) == 0};
    return actor;
}

static int add_node(int owner) {
    int index = world.node_count++;
    sim_node *node = &world.nodes[index];
    node->keeper = owner == NOBODY ? NOBODY : world.actors[owner].node;
    node->root = add_actor(index, owner, true);
    node->kill_at = DANAUS_FOREVER;
    node->machine = (dn_supervisor){.node = id_of(index),
                                    .controller = id_of(0),
                                    .delivery_timeout_ns = 3 * TIMEOUT,
                                    .stop_timeout_ns = TIMEOUT,
                                    .account_timeout_ns = TIMEOUT,
                                    .actions = &actions,
                                    .context = node};
    dn_supervision_start(&node->machine);
    return index;
}

static bool is_awake(int node) {
    return !world.nodes[node].dead && world.nodes[node].paused_until <= world.now;
}

static bool can_act(int actor) {
    const sim_actor *self = &world.actors[actor];
    return is_awake(self->node) && self->machine && self->machine->state != DN_UNBORN &&
           self->machine->state != DN_ENDED;
}

static void spawn_actor(int owner) {
    int node = draw(world.node_count), by = world.actors[owner].node;
    int actor = add_actor(node, owner, false);
    bool known_dead = world.links[node][by].buried;
    world.actors[actor].spawned_on_known_dead = known_dead;
    world.totals->borrowed += node != by && world.nodes[node].keeper != by;
    dn_supervision_spawn(machine_of(owner), world.actors[owner].machine, address_of(actor), 0);
    if (!known_dead)
        post(by, node, (sim_packet){.spawn = actor});
}

static void spawn_proc(int owner) {
    int node = add_node(owner);
    dn_supervision_adopt(machine_of(owner), world.actors[owner].machine, id_of(node), 0, 0);
}

static void request_stop(int by, int actor) {
    if (world.stop_count == MAX_STOPS || (actor == 0 && draw(8)))
        return;
    world.totals->unborn += !world.actors[actor].machine;
    by_request = true;
    bool pending = dn_supervision_stop(&world.nodes[by].machine, address_of(actor), "asked");
    by_request = false;
    world.stops[world.stop_count++] = (sim_stop){by, actor, !pending};
}

static void fail(int actor, bool at_once) {
    sim_actor *self = &world.actors[actor];
    char text[sizeof self->failure];
    snprintf(text, sizeof text, "failure %d", draw(1000000));
    if (!self->failure[0])
        snprintf(self->failure, sizeof self->failure, "%s", text);
    danaus_cause cause = {.kind = DANAUS_CAUSE_FAILED, .text = text};
    by_request = at_once;
    (at_once ? dn_supervision_finish : dn_supervision_wind_down)(machine_of(actor), self->machine,
                                                                 &cause, world.now);
    by_request = false;
}

static void act(void) {
    int actor = draw(world.actor_count), choice = draw(100);
    if (!can_act(actor))
        return;
    int node = world.actors[actor].node;
    bool may_spawn =
        dn_actor_may_own(world.actors[actor].machine) && world.actor_count < MAX_ACTORS;
    if (choice < 55 && may_spawn)
        spawn_actor(actor);
    else if (choice < 75 && may_spawn && world.node_count < MAX_NODES)
        spawn_proc(actor);
    else if (choice >= 75 && choice < 84)
        request_stop(node, draw(world.actor_count));
    else if (choice >= 84 && choice < 93 && (actor || !draw(20)))
        fail(actor, draw(5) == 0);
    else if (choice >= 93 && choice < 97 && (node || !draw(20)))
        world.nodes[node].dead = true;
    else if (choice >= 97)
        world.nodes[node].paused_until = world.now + (uint64_t)draw(4 * TIMEOUT);
}

/* ---- What follows by itself. Each returns whether anything happened. ---- */

static bool run_actor(int actor) {
    sim_actor *self = &world.actors[actor];
    if (!can_act(actor) || self->hung)
        return false;
    if (self->machine->state == DN_STOPPING)
        dn_supervision_wind_down(machine_of(actor), self->machine, NULL, world.now);
    else if (self->machine->state != DN_CLEANING)
        return false;
    else if (draw(8) == 0)
        fail(actor, true);
    else
        dn_supervision_finish(machine_of(actor), self->machine, NULL, world.now);
    return true;
}

static bool deliver(int from, int to) {
    sim_link *link = &world.links[from][to];
    sim_packet *packet = link->first;
    if (!packet)
        return false;
    link->first = packet->next;
    dn_supervisor *machine = &world.nodes[to].machine;
    if (packet->spawn == NOBODY && packet->kind == DN_NOTICE_ACCOUNT)
        while (deliver((int)packet->subject - 1, to)) /* as the real driver settles first */
            continue;
    if (packet->spawn == NOBODY)
        dn_supervision_notice(machine, id_of(from),
                              &(dn_notice){packet->kind, packet->subject, *packet->cause},
                              world.now);
    else
        dn_supervision_birth(machine, world.actors[packet->spawn].port,
                             address_of(world.actors[packet->spawn].owner), 0, world.now);
    free(packet->cause);
    free(packet);
    return true;
}

static bool run_link(int from, int to) {
    sim_link *link = &world.links[from][to];
    sim_node *sender = &world.nodes[from];
    if (!is_awake(to))
        return false;
    if (deliver(from, to))
        return true;
    bool loss = sender->dead && link->open && !link->loss_seen;
    bool account = sender->dead && sender->keeper == to && !sender->accounted;
    if (loss && (!account || draw(2))) {
        link->loss_seen = true;
        dn_supervision_link_lost(&world.nodes[to].machine, id_of(from), world.now);
    } else if (account) {
        char text[24];
        snprintf(text, sizeof text, "node %d died", from);
        sender->accounted = true;
        dn_supervision_proc_ended(&world.nodes[to].machine, id_of(from),
                                  &(danaus_cause){.kind = DANAUS_CAUSE_DIED, .text = text},
                                  world.now);
    }
    return loss || account;
}

static bool run_node(int index) {
    sim_node *node = &world.nodes[index];
    if (node->dead)
        return false;
    if (is_doomed(index) || node->kill_at <= world.now || has_ended(node->root))
        return node->dead = true;
    if (!is_awake(index) || node->machine.deadline_ns > world.now)
        return false;
    dn_supervision_tick(&node->machine, world.now);
    return true;
}

static int step_count(void) {
    return world.actor_count + world.node_count * (1 + world.node_count);
}

static bool step(int index) {
    if (index < world.actor_count)
        return run_actor(index);
    index -= world.actor_count;
    if (index < world.node_count)
        return run_node(index);
    index -= world.node_count;
    return run_link(index / world.node_count, index % world.node_count);
}

static bool step_at_random(void) {
    int count = step_count(), first = draw(count);
    for (int i = 0; i < count; i++)
        if (step((first + i) % count))
            return true;
    return false;
}

static bool skip_to_next_deadline(void) {
    uint64_t next = DANAUS_FOREVER;
    for (int i = 0; i < world.node_count; i++) {
        const sim_node *node = &world.nodes[i];
        if (!node->dead)
            next = DN_MIN(next, DN_MIN(node->kill_at, is_awake(i) ? node->machine.deadline_ns
                                                                  : node->paused_until));
    }
    world.now = next;
    return next != DANAUS_FOREVER;
}

static void free_world(void) {
    for (int from = 0; from < world.node_count; from++) {
        dn_supervision_free(&world.nodes[from].machine);
        for (int to = 0; to < world.node_count; to++)
            for (sim_packet *packet = world.links[from][to].first, *next; packet; packet = next) {
                next = packet->next;
                free(packet->cause);
                free(packet);
            }
    }
    for (int i = 0; i < world.actor_count; i++) {
        if (world.actors[i].machine)
            dn_actor_release(world.actors[i].machine);
        free(world.actors[i].machine);
    }
}

void simulate(uint64_t seed, sim_totals *totals) {
    world = (sim_world){.seed = seed, .random = dn_mix(seed), .totals = totals};
    add_node(NOBODY);
    int haste = 1 + draw(6), pace = 1 + draw(TIMEOUT / 4);
    for (int event = 0; event < USER_EVENTS; event++) {
        act();
        for (int steps = draw(haste + 1); steps > 0; steps--)
            step_at_random();
        world.now += (uint64_t)draw(pace);
    }
    while (step_at_random() || skip_to_next_deadline())
        continue;
    check_rest();
    free_world();
}

/* Usage: exchange_simulation [FIRST_SEED COUNT] */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/random.h"
#include "world.h"

enum { SEEDS = 150, STEPS = 1500, MAX_HOSTS = 90, CALLERS = 2 };

static uint64_t first_seed = 1, seed_count = SEEDS;

/* How many runs came to each of these. */
typedef struct totals {
    uint64_t out_of_order;
    uint64_t late;
    uint64_t deaths;
} totals;

typedef struct run {
    world *world;
    uint64_t random;
    totals seen;
} run;

static size_t below(run *self, size_t bound) {
    return dn_random_below(&self->random, bound);
}

static size_t any_size(run *self) {
    size_t kind = below(self, 400);
    return 2 + below(self, 64) +
           (!kind       ? DN_MAX_INLINE_BODY * 2
            : kind < 12 ? DN_MAX_EXPRESS_BODY
                        : 0);
}

/* The whole mesh, a strided slice of it, or one member. */
static void send_any(run *self) {
    size_t node_count = self->world->host_count * NODES, receivers[MAX_HOSTS * NODES], count = 0;
    size_t sender = below(self, below(self, 4) ? CALLERS * NODES : node_count);
    size_t first = 0, end = node_count, stride = 1;
    if (sender >= (size_t)CALLERS * NODES || below(self, 2)) {
        first = below(self, sender >= (size_t)CALLERS * NODES ? CALLERS * NODES : node_count);
        end = first + 1;
    } else if (below(self, 2)) {
        first = below(self, node_count / 3);
        stride += below(self, NODES + 1);
    }
    for (size_t node = first; node < end; node += stride)
        if (node / NODES != sender / NODES)
            receivers[count++] = node;
    if (count)
        world_send(self->world, sender, receivers, count,
                   below(self, 3) ? DN_CARGO_PLAIN : DN_CARGO_CALL, any_size(self));
}

static void do_harm(run *self) {
    world *all = self->world;
    size_t victim = below(self, all->host_count), kind = below(self, 12);
    size_t other = below(self, below(self, 2) ? CALLERS : all->host_count);
    host *own = &all->hosts[victim];
    if (kind < 4) {
        world_break(all, victim, other);
    } else if (kind < 7 && own->sides[other]) {
        own->sides[other]->cut_off ^= true;
    } else if (kind < 9) {
        own->frozen ^= true;
    } else if (kind == 9 && !own->frozen) {
        world_end_node(all, victim * NODES + 1);
    } else if (own->dead) {
        world_bury(all, victim);
    } else if (kind == 10) {
        world_kill(all, victim);
        self->seen.deaths = 1;
    }
}

static void carry_any(run *self) {
    world *all = self->world;
    side *from = all->busy[below(self, all->busy_count)];
    world_carry(from, below(self, 3) ? SIZE_MAX : 1 + below(self, 400));
    const dn_session *to = &all->hosts[from->peer].sides[from->host]->session;
    self->seen.out_of_order |= to->lanes[DN_EXPRESS].early.count != 0;
    self->seen.late |= to->direct_until_ns != 0;
}

static void step(run *self) {
    world *all = self->world;
    size_t kind = below(self, 100);
    if (kind < 6)
        send_any(self);
    else if (kind < 8)
        do_harm(self);
    else if (kind < 10)
        world_dial(all);
    else if (kind < 13)
        world_pass_time(all, below(self, below(self, 4) ? 20 * DN_MILLISECOND : DN_PULSE_NS));
    for (size_t turn = 0; turn < 1 + all->host_count / 8; turn++) {
        if (all->duty_count && !below(self, 2))
            world_reply(all, below(self, all->duty_count), any_size(self));
        if (all->busy_count)
            carry_any(self);
    }
}

/* Connections between callers and the rest come back. Those that only detours need may stay cut,
 * and nobody hears of the dead. */
static void recover(world *all) {
    for (host *each = all->hosts; each < all->hosts + all->host_count; each++) {
        each->frozen = false;
        for (size_t peer = 0; peer < all->host_count; peer++)
            if (each->sides[peer] && (each->index < CALLERS || peer < CALLERS))
                each->sides[peer]->cut_off = false;
    }
    for (int seconds = 0; world_run(all), !world_is_complete(all); seconds++) {
        world_check(all, seconds < 20, "all that is sent between live hosts arrives");
        world_pass_time(all, DN_SECOND);
    }
}

static totals simulate(uint64_t seed) {
    run self = {.random = seed};
    size_t host_count = 2 + below(&self, below(&self, 8) ? 24 : MAX_HOSTS - 1);
    self.world = world_open(seed, host_count);
    for (size_t i = 1; i < host_count; i++)
        world_connect(self.world, 0, i);
    for (int i = 0; i < STEPS; i++)
        step(&self);
    recover(self.world);
    world_close(self.world);
    return self.seen;
}

static void messages_arrive_once_and_in_order_under_random_faults(void **state) {
    (void)state;
    totals sum = {0};
    for (uint64_t i = 0; i < seed_count; i++) {
        totals seen = simulate(first_seed + i);
        sum.out_of_order += seen.out_of_order;
        sum.late += seen.late;
        sum.deaths += seen.deaths;
    }
    if (seed_count < SEEDS)
        return;
    /* The checks mean little unless the runs reach these. */
    const uint64_t reached[] = {sum.out_of_order, sum.late, sum.deaths};
    for (size_t i = 0; i < DN_COUNT(reached); i++)
        assert_in_range(reached[i], seed_count / 10, UINT32_MAX);
}

int main(int argc, char **argv) {
    if (argc == 3) {
        first_seed = strtoull(argv[1], NULL, 10);
        seed_count = strtoull(argv[2], NULL, 10);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(messages_arrive_once_and_in_order_under_random_faults),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}

/* Spawns procs, casts to a mesh of actors, gathers their replies, and replaces one that crashes.
 *
 *     cc counters.c $(pkg-config --cflags --libs danaus) -o counters && ./counters
 */
#include <stdio.h>
#include <stdlib.h>

#include <danaus/danaus.h>

static danaus_status add(danaus_context *self, danaus_bytes amount) {
    if (amount.size != sizeof(int))
        return danaus_error(DANAUS_EINVAL, "expected an int, but got %zu bytes", amount.size);
    int *total = danaus_state(self);
    *total += *(int *)amount.data;
    return DANAUS_OK;
}

static danaus_status total(danaus_context *self, danaus_bytes nothing) {
    (void)nothing;
    return danaus_reply(self, danaus_state(self), sizeof(int));
}

static danaus_status crash(danaus_context *self, danaus_bytes nothing) {
    (void)nothing;
    fprintf(stderr, "counter %zu is about to crash\n", danaus_rank(self));
    abort();
}

static const danaus_endpoint endpoints[] = {{"add", add}, {"total", total}, {"crash", crash}, {0}};

static const danaus_actor_type counter = {
    .size = sizeof counter,
    .name = "Counter",
    .state_size = sizeof(int),
    .endpoints = endpoints,
};

static void check(danaus_status status) {
    if (status != DANAUS_OK) {
        fprintf(stderr, "%s\n", danaus_last_error());
        exit(1);
    }
}

static danaus_mesh spawn_counters(danaus_context *self, const danaus_shape *shape) {
    danaus_mesh procs, counters;
    check(danaus_spawn_procs(self, "workers", shape, &procs));
    check(danaus_spawn_actors(self, &procs, "counters", &counter, NULL, 0, &counters));
    return counters;
}

static void print_totals(danaus_context *self, const char *label, const danaus_mesh *counters) {
    const danaus_bytes *replies;
    check(danaus_gather(self, counters, "total", NULL, 0, DANAUS_FOREVER, &replies));
    printf("%s:", label);
    for (size_t i = 0; i < danaus_shape_count(&counters->shape); i++)
        printf(" %d", *(int *)replies[i].data);
    printf("\n");
}

int main(int argc, char **argv) {
    (void)argc;
    static const danaus_actor_type *const types[] = {&counter, NULL};
    danaus_context *self;
    check(danaus_program_start(argv, types, &self));

    danaus_shape grid;
    check(danaus_shape_init((const char *[]){"rows", "columns"}, (size_t[]){2, 3}, 2, &grid));
    danaus_mesh all = spawn_counters(self, &grid);
    danaus_mesh top = all, bottom = all, victim = all;
    check(danaus_shape_at(&all.shape, "rows", 0, &top.shape));
    check(danaus_shape_at(&all.shape, "rows", 1, &bottom.shape));
    check(danaus_shape_at(&bottom.shape, "columns", 1, &victim.shape));

    check(danaus_cast(self, &all, "add", &(int){1}, sizeof(int)));
    check(danaus_cast(self, &bottom, "add", &(int){10}, sizeof(int)));
    print_totals(self, "all", &all);

    check(danaus_cast(self, &victim, "crash", NULL, 0));
    danaus_failure failure;
    check(danaus_await_failure(self, DANAUS_FOREVER, &failure));
    printf("rank %zu failed: %s\n", failure.rank, failure.cause);

    danaus_mesh replacement = spawn_counters(self, &victim.shape);
    check(danaus_cast(self, &replacement, "add", &(int){11}, sizeof(int)));
    print_totals(self, "top row", &top);
    print_totals(self, "replacement", &replacement);
    return danaus_program_end(self);
}

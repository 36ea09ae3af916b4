/* Collectives on device memory must give what the host's own give, by either way.
 *
 * Members are groups of this one process, each on a GPU of its own while there are enough. */
#include <math.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "collective/group.h"
#include "device/communicator.h"
#include "suite.h"

enum { MEMBERS = 3, MOST_ARRAYS = 2 * MEMBERS, SHORT = 1000, LONG = 9 * MIB / 4 + 3 };

typedef struct crew {
    size_t size;
    dn_group *groups[MEMBERS];
    int devices[MEMBERS];
    uint64_t epoch;
} crew;

typedef struct call {
    dn_collective kind;
    dn_dtype dtype;
    dn_reduction reduction;
    size_t length;
    bool direct;
    bool uneven;   /* the arrays for the members differ in size */
    bool weighted; /* members have weights, and the first gives nothing */
    bool in_place;
    bool spoiled; /* the last member's input ends in a NaN */
    bool by_host; /* although `direct` */
} call;

/* One member's operation. Its arrays are all in one piece of memory. */
typedef struct part {
    dn_operation operation;
    dn_span spans[MOST_ARRAYS];
    size_t size;
    uint8_t *memory;
} part;

static void regroup(crew *team) {
    const char *addresses[MEMBERS];
    for (size_t i = 0; i < team->size; i++)
        addresses[i] = dn_group_address(team->groups[i]);
    team->epoch++;
    for (size_t i = 0; i < team->size; i++)
        OK(dn_group_configure(team->groups[i], team->epoch, addresses, team->size));
}

static void recruit(crew *team, int device) {
    OK(dn_group_open(&team->groups[team->size]));
    team->devices[team->size++] = device % gpu->count;
    regroup(team);
}

static crew gather(size_t size, bool on_one_gpu) {
    crew team = {0};
    while (team.size < size)
        recruit(&team, on_one_gpu ? 0 : (int)team.size);
    return team;
}

static void dismiss(const crew *team) {
    for (size_t i = 0; i < team->size; i++)
        dn_group_free(team->groups[i]);
}

static bool library_serves(const crew *team) {
    const dn_collective_library *library;
    for (size_t i = 0; i < team->size; i++)
        for (size_t j = 0; j < i; j++)
            if (team->devices[i] == team->devices[j])
                return false;
    return !dn_collective_library_open(gpu->platform, &library);
}

static size_t length_between(const call *made, size_t from, size_t to) {
    if (!made->uneven || made->kind == DN_ALLREDUCE)
        return made->length;
    size_t varied = made->kind == DN_ALLTOALL    ? from + 2 * to
                    : made->kind == DN_ALLGATHER ? from
                                                 : to;
    return made->length * varied / 4;
}

static void add_span(part *own, size_t *count, size_t size) {
    own->spans[(*count)++] = (dn_span){own->memory ? own->memory + own->size : NULL, size};
    own->size += size;
}

/* With no memory, it only finds the size. */
static void lay_out(part *own, const call *made, size_t members, size_t rank, uint8_t *memory) {
    static const dn_subtree leaves[MEMBERS] = {{0, 1}, {1, 2}, {2, 3}};
    dn_collective kind = made->kind;
    bool many_inputs = kind == DN_REDUCE_SCATTER || kind == DN_ALLTOALL;
    bool many_outputs = kind == DN_ALLGATHER || kind == DN_ALLTOALL;
    bool gives = kind != DN_BROADCAST && !(made->weighted && !rank && members > 1);
    size_t inputs = many_inputs ? members : gives, outputs = many_outputs ? members : 1;
    size_t element = dn_dtype_size(made->dtype), count = 0;
    *own = (part){.memory = memory};
    for (size_t i = 0; i < inputs; i++)
        add_span(own, &count, length_between(made, rank, i) * element);
    own->size = made->in_place ? 0 : own->size;
    for (size_t i = 0; i < outputs; i++)
        add_span(own, &count, length_between(made, i, rank) * element);
    own->operation = (dn_operation){
        .kind = kind,
        .inputs = own->spans,
        .input_count = inputs,
        .outputs = own->spans + inputs,
        .output_count = outputs,
        .timeout_ns = 240 * DN_SECOND,
        .dtype = made->dtype,
        .reduction = made->reduction,
        .scale = made->weighted ? (double)rank + 2 : 1,
        .weight = made->weighted ? 4 : 1,
        .leaves = (uint32_t)members,
        .subtrees = &leaves[rank],
        .peer = members - 1,
    };
    if (kind == DN_ALLREDUCE_QUANTIZED) {
        add_span(own, &count, made->length * sizeof(float));
        own->operation.next_residual = own->spans[count - 1].data;
        add_span(own, &count, made->length * sizeof(float));
        own->operation.residual = own->spans[count - 1].data;
    }
}

/* Multiples of three up to six, so that sums and means are exact in any type and order. */
static uint8_t *numbers(const call *made, size_t size, uint64_t seed) {
    static const uint16_t halves[2][3] = {{0, 0x4040, 0x40c0}, {0, 0x4200, 0x4600}};
    uint8_t *data = dn_alloc(size + 1, 1);
    for (size_t i = 0; i < size / dn_dtype_size(made->dtype); i++) {
        size_t drawn = dn_random_next(&seed) % 3;
        if (made->dtype == DN_FLOAT32)
            ((float *)data)[i] = 3 * (float)drawn;
        else if (made->dtype == DN_FLOAT64)
            ((double *)data)[i] = 3 * (double)drawn;
        else if (dn_dtype_is_float(made->dtype))
            ((uint16_t *)data)[i] = halves[made->dtype == DN_FLOAT16][drawn];
        else
            data[i * dn_dtype_size(made->dtype)] = (uint8_t)drawn;
    }
    return data;
}

static void await_all(part *parts, size_t count) {
    for (size_t i = 0; i < count; i++) {
        while (dn_operation_wait(&parts[i].operation, DANAUS_FOREVER))
            continue;
        if (parts[i].operation.outcome.status)
            fail_at(__FILE__, __LINE__, parts[i].operation.outcome.message);
    }
}

/* The input is still on its way, behind other work, when the operation is submitted. */
typedef struct feed {
    dn_device_stream *stream;
    void *source;
} feed;

static feed start_on_device(const crew *team, const call *made, size_t rank, const part *on_host,
                            part *own) {
    int device = team->devices[rank];
    feed supply = {.source = to_device(device, on_host->memory, on_host->size)};
    void *memory;
    OK(gpu->allocate(device, on_host->size + 1, &memory));
    lay_out(own, made, team->size, rank, memory);
    OK(gpu->stream_create(device, &supply.stream));
    if (made->in_place)
        keep_busy(device, supply.stream, memory, own->size);
    OK(gpu->copy(device, memory, supply.source, own->size, supply.stream));
    OK(gpu->event_create(device, &own->operation.ready));
    OK(gpu->event_record(device, own->operation.ready, supply.stream));
    own->operation.device = device;
    own->operation.direct = made->direct;
    OK(dn_group_submit(team->groups[rank], &own->operation));
    return supply;
}

static void release(int device, const part *own, feed supply) {
    OK(gpu->stream_synchronize(device, supply.stream));
    gpu->event_destroy(device, own->operation.ready);
    gpu->stream_destroy(device, supply.stream);
    gpu->free(device, supply.source);
    gpu->free(device, own->memory);
}

static void prepare_on_host(const crew *team, const call *made, size_t rank, part *own) {
    lay_out(own, made, team->size, rank, NULL);
    lay_out(own, made, team->size, rank, numbers(made, own->size, rank + 1));
    if (made->spoiled && rank == team->size - 1)
        ((float *)own->memory)[made->length - 1] = NAN;
}

static void compare(const crew *team, call made) {
    part on_host[MEMBERS], on_device[MEMBERS];
    feed supplies[MEMBERS];
    for (size_t i = 0; i < team->size; i++) {
        prepare_on_host(team, &made, i, &on_host[i]);
        supplies[i] = start_on_device(team, &made, i, &on_host[i], &on_device[i]);
        OK(dn_group_submit(team->groups[i], &on_host[i].operation));
    }
    await_all(on_device, team->size);
    await_all(on_host, team->size);
    for (size_t i = 0; i < team->size; i++) {
        const dn_outcome *got = &on_device[i].operation.outcome;
        const dn_outcome *expected = &on_host[i].operation.outcome;
        CHECK(device_holds(on_device[i].memory, on_host[i].memory, on_host[i].size));
        CHECK(got->weight == expected->weight && got->contributors == expected->contributors);
        CHECK(got->finite == !made.spoiled && got->nonfinite == expected->nonfinite);
        if (team->size > 1 || made.weighted)
            CHECK(got->direct == (made.direct && !made.by_host && library_serves(team)));
        CHECK(!*got->message == (got->direct == made.direct));
    }
    for (size_t i = 0; i < team->size; i++) {
        release(team->devices[i], &on_device[i], supplies[i]);
        free(on_host[i].memory);
    }
}

static void compare_each_kind(const crew *team, bool direct, size_t length) {
    static const dn_collective kinds[] = {DN_REDUCE_SCATTER, DN_ALLGATHER, DN_ALLTOALL};
    call made = {DN_ALLREDUCE, DN_FLOAT32, DN_SUM, length, direct, .in_place = true};
    compare(team, made);
    compare(team, (call){DN_ALLREDUCE, DN_FLOAT32, DN_AVERAGE, length, direct, .weighted = true});
    compare(team, (call){DN_BROADCAST, DN_FLOAT32, DN_SUM, length, .direct = direct});
    for (size_t i = 0; i < DN_COUNT(kinds); i++) {
        compare(team, (call){kinds[i], DN_FLOAT32, DN_SUM, length / 3, .direct = direct});
        compare(team, (call){kinds[i], DN_FLOAT32, DN_SUM, length / 3, direct, .uneven = true});
    }
}

static void pinned_buffers_give_the_bits_of_the_host(void) {
    crew team = gather(MEMBERS, false);
    compare_each_kind(&team, false, 0);
#ifdef __SANITIZE_THREAD__
    /* Each kind would take it seconds, and all share one pipeline. */
    compare_each_kind(&team, false, SHORT);
#else
    compare_each_kind(&team, false, LONG);
#endif
    compare(&team, (call){DN_ALLREDUCE_TREE, DN_FLOAT32, DN_AVERAGE, .length = LONG});
    compare(&team, (call){DN_ALLREDUCE_QUANTIZED, DN_FLOAT32, DN_AVERAGE, .length = SHORT});
    compare(&team, (call){DN_ALLREDUCE_QUANTIZED, DN_BFLOAT16, DN_SUM, SHORT, .weighted = true});
    dismiss(&team);
}

static void pinned_buffers_name_a_nonfinite_input(void) {
    crew team = gather(2, false);
    compare(&team, (call){DN_ALLREDUCE, DN_FLOAT32, DN_SUM, LONG, .spoiled = true});
    dismiss(&team);
}

static void the_library_gives_the_same(void) {
    for (size_t size = 1; size <= MEMBERS; size += MEMBERS - 1) {
        crew team = gather(size, false);
        if (!library_serves(&team))
            leave_out(size > 1 ? "several GPUs" : danaus_last_error());
        compare_each_kind(&team, true, 0);
        compare_each_kind(&team, true, SHORT);
        dismiss(&team);
    }
}

static void the_library_takes_its_types_and_leaves_the_rest(void) {
    crew team = gather(2, false);
    for (dn_dtype dtype = 0; dtype < DN_BOOL; dtype++) {
        for (dn_reduction reduction = 0; reduction <= DN_BIT_AND; reduction++) {
            if (reduction == (dn_dtype_is_float(dtype) ? DN_BIT_AND : DN_AVERAGE))
                continue;
            bool by_host = dtype == DN_INT16 || reduction == DN_BIT_AND;
            compare(&team, (call){DN_ALLREDUCE, dtype, reduction, SHORT, true, .by_host = by_host});
        }
    }
    call weighted = {DN_ALLREDUCE, DN_BFLOAT16, DN_AVERAGE, SHORT, true, .weighted = true};
    compare(&team, weighted);
    weighted.dtype = DN_FLOAT16;
    weighted.by_host = true;
    compare(&team, weighted);
    compare(&team, (call){DN_ALLREDUCE_TREE, DN_FLOAT32, DN_SUM, SHORT, true, .by_host = true});
    dismiss(&team);
}

static void members_that_share_a_gpu_go_through_the_host(void) {
    crew team = gather(2, true);
    compare_each_kind(&team, true, SHORT);
    dismiss(&team);
}

static void members_come_and_go(void) {
    call sum = {DN_ALLREDUCE, DN_FLOAT32, DN_SUM, SHORT, .direct = true};
    crew team = gather(MEMBERS, false);
    compare(&team, sum);
    regroup(&team);
    compare(&team, sum);

    dn_group_free(team.groups[0]);
    team =
        (crew){2, {team.groups[1], team.groups[2]}, {team.devices[1], team.devices[2]}, team.epoch};
    regroup(&team);
    compare(&team, sum);
    recruit(&team, 0);
    compare(&team, sum);
    dismiss(&team);
}

/* Wherever the abort lands, each operation ends, and the next epoch works. */
static void an_abort_ends_any_operation(void) {
    crew team = gather(2, false);
    for (unsigned turn = 0; turn < 16; turn++) {
        call sum = {DN_ALLREDUCE, DN_FLOAT32, DN_SUM, MIB / 8, .direct = turn % 2};
        part on_host[2], on_device[2];
        feed supplies[2];
        for (size_t i = 0; i < 2; i++) {
            prepare_on_host(&team, &sum, i, &on_host[i]);
            supplies[i] = start_on_device(&team, &sum, i, &on_host[i], &on_device[i]);
        }
        nanosleep(&(struct timespec){.tv_nsec = turn * turn * 10000L}, NULL);
        dn_group_abort(team.groups[turn / 2 % 2]);
        for (size_t i = 0; i < 2; i++)
            while (dn_operation_wait(&on_device[i].operation, DANAUS_FOREVER))
                continue;
        for (size_t i = 0; i < 2; i++) {
            danaus_status status = on_device[i].operation.outcome.status;
            CHECK(!status || status == DANAUS_EABORTED);
            OK(gpu->stream_synchronize(team.devices[i], supplies[i].stream));
            CHECK(device_holds(on_device[i].memory, on_host[i].memory, on_host[i].spans->size));
            release(team.devices[i], &on_device[i], supplies[i]);
            free(on_host[i].memory);
        }
        regroup(&team);
        if (turn % 8 > 5)
            compare(&team, sum);
    }
    dismiss(&team);
}

const test collective_tests[] = {
    TEST(pinned_buffers_give_the_bits_of_the_host),
    TEST(pinned_buffers_name_a_nonfinite_input),
    TEST(the_library_gives_the_same),
    TEST(the_library_takes_its_types_and_leaves_the_rest),
    TEST(members_that_share_a_gpu_go_through_the_host),
    TEST(members_come_and_go),
    TEST(an_abort_ends_any_operation),
    {0},
};

/* A collective on a GPU's memory, through the vendor's library.
 *
 * A communicator outlives its epoch. The next operation uses it again if the members are the same,
 * shrinks it if some have gone, and otherwise makes another. One that fails with a call under way
 * is aborted at once, since only that gets its kernels off the device. */
#include <stdio.h>
#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"
#include "collective/route.h"

/* A member's death can look like the library's own failure, so one proves nothing. */
enum { FAILURES_TO_GIVE_UP = 3 };
/* All members are there when it starts, so set-up that takes longer is cut off by a firewall. */
#define SET_UP_NS (120 * DN_SECOND)

static const dn_library_type types[DN_DTYPES] = {
    [DN_FLOAT32] = DN_LIBRARY_FLOAT32, [DN_BFLOAT16] = DN_LIBRARY_BFLOAT16,
    [DN_FLOAT16] = DN_LIBRARY_FLOAT16, [DN_FLOAT64] = DN_LIBRARY_FLOAT64,
    [DN_INT8] = DN_LIBRARY_INT8,       [DN_UINT8] = DN_LIBRARY_BYTE,
    [DN_INT32] = DN_LIBRARY_INT32,     [DN_INT64] = DN_LIBRARY_INT64,
};

static void give_up(dn_route *route) {
    route->library = NULL;
    snprintf(route->no_library, sizeof route->no_library, "%s", danaus_last_error());
}

void dn_direct_offer(dn_route *route, dn_card *card) {
    if (!route->library && !*route->no_library &&
        dn_collective_library_open(route->ops->platform, &route->library))
        give_up(route);
    if (!route->library)
        return;
    card->library = (uint64_t)route->library->version << 8 | (uint8_t)*route->library->name;
    card->seat = route->seat;
    /* One that is to shrink and cannot is as good as none. */
    bool shrinks = route->library->shrinks && !route->shrink_failed;
    if (!shrinks && route->seat.size != route->channel->roster.size)
        card->seat = (dn_seat){0};
}

static bool is_exact_in_bfloat16(double factor) {
    float single = (float)factor;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    return single == factor && !(bits & UINT16_MAX);
}

static dn_library_reduction addition(const dn_route *route) {
    size_t size = route->channel->roster.size;
    bool plain = true, mean = true, exact = true;
    for (size_t member = 0; member < size; member++) {
        if (!route->cards[member].contributes)
            continue;
        double factor = dn_route_factor(route, member);
        plain &= factor == 1;
        mean &= factor == 1.0 / (double)size;
        exact &= is_exact_in_bfloat16(factor);
    }
    if (plain || mean)
        return plain ? DN_LIBRARY_SUM : DN_LIBRARY_AVERAGE;
    /* The library rounds a factor to the type of the data, which would bias a 16-bit average. */
    dn_dtype dtype = route->operation->dtype;
    bool scales = dtype == DN_FLOAT32 || dtype == DN_FLOAT64 || (dtype == DN_BFLOAT16 && exact);
    return scales ? DN_LIBRARY_SCALED_SUM : DN_LIBRARY_NO_REDUCTION;
}

static dn_library_reduction reduction_of(const dn_route *route) {
    static const dn_library_reduction others[DN_REDUCTIONS] = {[DN_PRODUCT] = DN_LIBRARY_PRODUCT,
                                                               [DN_MINIMUM] = DN_LIBRARY_MINIMUM,
                                                               [DN_MAXIMUM] = DN_LIBRARY_MAXIMUM};
    const dn_operation *operation = route->operation;
    if (dn_reduction_adds(operation->reduction))
        return addition(route);
    /* Zeros stand in for a missing input, which is right only in a sum. */
    size_t contributors = (size_t)__builtin_popcountll(operation->outcome.contributors);
    return contributors == route->channel->roster.size ? others[operation->reduction]
                                                       : DN_LIBRARY_NO_REDUCTION;
}

static bool members_can(const dn_route *route, char *reason, size_t size) {
    const dn_card *cards = route->cards;
    if (!route->library)
        return !snprintf(reason, size, "%s", route->no_library);
    for (size_t member = 0; member < route->channel->roster.size; member++) {
        if (cards[member].library != cards[route->channel->roster.rank].library)
            return !snprintf(reason, size, "member %zu %s %s", member,
                             cards[member].library ? "has another version of" : "cannot use",
                             route->library->name);
        for (size_t other = 0; other < member; other++)
            if (!memcmp(cards[member].uuid, cards[other].uuid, sizeof cards->uuid))
                return !snprintf(reason, size, "members %zu and %zu share a GPU", other, member);
    }
    return true;
}

bool dn_direct_serves(const dn_route *route, char *reason, size_t size) {
    const dn_operation *operation = route->operation;
    if (!members_can(route, reason, size))
        return false;
    bool own_arithmetic =
        operation->kind == DN_ALLREDUCE_TREE || operation->kind == DN_ALLREDUCE_QUANTIZED;
    if (!own_arithmetic && (!dn_collective_reduces(operation->kind) ||
                            (types[operation->dtype] && reduction_of(route))))
        return true;
    snprintf(reason, size, "%s has no such %s of %s", route->library->name,
             dn_reduction_name(operation->reduction), dn_dtype_name(operation->dtype));
    return false;
}

typedef struct attempt {
    dn_communicator *communicator;
    uint64_t deadline_ns;
} attempt;

static danaus_status is_over(void *context, bool *over) {
    const attempt *awaited = context;
    danaus_status status = dn_communicator_poll(awaited->communicator, over);
    if (!status && !*over && dn_now_ns() > awaited->deadline_ns)
        return dn_fail(DANAUS_ESYSTEM, "the collective library has not connected in %d s",
                       (int)(SET_UP_NS / DN_SECOND));
    return status;
}

static danaus_status await_library(dn_route *route, uint64_t timeout_ns) {
    return dn_route_await(route, is_over,
                          &(attempt){route->communicator, dn_deadline_ns(timeout_ns)});
}

static void leave(dn_route *route) {
    dn_communicator_discard(route->communicator, true);
    route->communicator = NULL;
    route->seat = (dn_seat){0};
}

/* The members' ranks in the one communicator that they all hold, in order; else none. */
static uint64_t ranks_held(const dn_route *route) {
    uint64_t held = 0;
    for (size_t member = 0; member < route->channel->roster.size; member++) {
        dn_seat seat = route->cards[member].seat;
        if (!seat.token || seat.token != route->seat.token || seat.rank >= DN_MAX_MEMBERS ||
            held >> seat.rank)
            return 0;
        held |= dn_member_bit(seat.rank);
    }
    return held;
}

static danaus_status join(dn_route *route, uint64_t *token) {
    const dn_roster *roster = &route->channel->roster;
    leave(route);
    dn_invitation invitation = {0};
    danaus_status status = roster->rank ? DANAUS_OK : dn_communicator_invite(&invitation);
    dn_operation hand_out = {.kind = DN_BROADCAST,
                             .outputs = &(dn_span){&invitation, sizeof invitation},
                             .output_count = 1};
    if (status || (status = dn_route_on_host(route, &hand_out)))
        return status;
    for (size_t i = 0; i < sizeof invitation; i++)
        *token = dn_mix(*token + invitation.bytes[i]);
    return dn_communicator_join(route->ops, route->device, &invitation, roster->rank, roster->size,
                                &route->communicator);
}

static danaus_status take_seat(dn_route *route) {
    const dn_roster *roster = &route->channel->roster;
    uint64_t held = ranks_held(route);
    if (held && route->seat.size == roster->size)
        return DANAUS_OK;
    uint64_t token = held ? dn_mix(route->seat.token + held) : 0;
    danaus_status status = held
                               ? dn_communicator_shrink(route->communicator, held, route->seat.size)
                               : join(route, &token);
    status = status ? status : await_library(route, SET_UP_NS);
    route->shrink_failed |= held && status == DANAUS_ESYSTEM;
    route->seat = (dn_seat){token | 1, (uint32_t)roster->rank, (uint32_t)roster->size};
    return status;
}

static bool all_are_packed(const dn_route *route) {
    for (size_t member = 0; member < route->channel->roster.size; member++)
        if (!route->cards[member].packed)
            return false;
    return true;
}

/* Gives their number. Arrays that do not lie end to end take a call for each member. */
static size_t list_calls(const dn_route *route, size_t element, dn_library_call *calls) {
    const dn_operation *operation = route->operation;
    const dn_span *inputs = operation->inputs, *outputs = operation->outputs;
    dn_collective kind = operation->kind;
    if (kind == DN_ALLREDUCE || kind == DN_BROADCAST ||
        (kind != DN_ALLTOALL && all_are_packed(route))) {
        static const dn_library_verb verbs[DN_COLLECTIVES] = {
            [DN_ALLREDUCE] = DN_LIBRARY_ALLREDUCE,
            [DN_BROADCAST] = DN_LIBRARY_BROADCAST,
            [DN_REDUCE_SCATTER] = DN_LIBRARY_REDUCE_SCATTER,
            [DN_ALLGATHER] = DN_LIBRARY_ALLGATHER};
        *calls = (dn_library_call){verbs[kind], (operation->input_count ? inputs : outputs)->data,
                                   outputs->data, outputs->size / element, operation->peer};
        return 1;
    }
    size_t count = 0;
    for (size_t i = 0; i < route->channel->roster.size; i++) {
        if (kind == DN_REDUCE_SCATTER) {
            calls[count++] = (dn_library_call){DN_LIBRARY_REDUCE, inputs[i].data, outputs->data,
                                               inputs[i].size / element, i};
        } else if (kind == DN_ALLGATHER) {
            const dn_span *from = i == route->channel->roster.rank ? inputs : &outputs[i];
            calls[count++] = (dn_library_call){DN_LIBRARY_BROADCAST, from->data, outputs[i].data,
                                               outputs[i].size, i};
        } else {
            calls[count++] =
                (dn_library_call){DN_LIBRARY_SEND, inputs[i].data, NULL, inputs[i].size, i};
            calls[count++] =
                (dn_library_call){DN_LIBRARY_RECEIVE, NULL, outputs[i].data, outputs[i].size, i};
        }
    }
    return count;
}

static danaus_status launch(dn_route *route) {
    const dn_operation *operation = route->operation;
    bool reduces = dn_collective_reduces(operation->kind);
    dn_library_call calls[2 * DN_MAX_MEMBERS];
    dn_library_batch batch = {
        .calls = calls,
        .count = list_calls(route, reduces ? dn_dtype_size(operation->dtype) : 1, calls),
        .type = reduces ? types[operation->dtype] : DN_LIBRARY_BYTE,
        .reduction = reduces ? reduction_of(route) : DN_LIBRARY_SUM,
        .factor = operation->input_count ? dn_route_factor(route, route->channel->roster.rank) : 1,
    };
    danaus_status status = DANAUS_OK;
    if (reduces && !operation->input_count)
        status = route->ops->zero(route->device, operation->outputs->data, operation->outputs->size,
                                  dn_communicator_stream(route->communicator));
    return status ? status : dn_communicator_start(route->communicator, &batch);
}

danaus_status dn_run_direct(dn_route *route) {
    danaus_status status = take_seat(route);
    status = status ? status : launch(route);
    status = status ? status : await_library(route, DANAUS_FOREVER);
    if (!status) {
        route->failures = 0;
        /* Or a member could leave while the others' kernels still read from it. */
        return dn_route_on_host(route, &(dn_operation){.kind = DN_BARRIER});
    }
    if (status == DANAUS_ESYSTEM && ++route->failures == FAILURES_TO_GIVE_UP)
        give_up(route);
    /* The others are told first, so that all abort side by side. */
    dn_transport *transport = route->channel->transport;
    char cause[sizeof route->operation->outcome.message];
    snprintf(cause, sizeof cause, "%s", danaus_last_error());
    transport->ops->abort_before(transport, route->channel->roster.epoch + 1);
    leave(route);
    /* The library's failures are worth another epoch, as a lost member is. */
    return dn_fail(status == DANAUS_ESYSTEM ? DANAUS_EABORTED : status, "%s", cause);
}

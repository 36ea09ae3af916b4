#include "collective/route.h"

#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"
#include "device/ferry.h"

/* A device can only be polled. That is done often at first, and then between the transport's own
 * waits, which are coarser and find a member's death. */
#define NAP_NS (20 * DN_MICROSECOND)
#define NAPPING_NS (20 * DN_MILLISECOND)

typedef struct condition {
    danaus_status (*poll)(void *context, bool *over);
    void *context;
    danaus_status status;
    bool over;
} condition;

static bool is_settled(void *context) {
    condition *awaited = context;
    if (!awaited->status && !awaited->over)
        awaited->status = awaited->poll(awaited->context, &awaited->over);
    return awaited->status || awaited->over;
}

static danaus_status nap(const dn_route *route, condition *awaited, bool briefly) {
    dn_transport *transport = route->channel->transport;
    const dn_roster *roster = &route->channel->roster;
    if (briefly) {
        nanosleep(&(struct timespec){.tv_nsec = NAP_NS}, NULL);
        return transport->ops->check(transport);
    }
    uint64_t others = UINT64_MAX >> (DN_MAX_MEMBERS - roster->size) & ~dn_member_bit(roster->rank);
    dn_endurance endurance = {.deadline_ns = dn_deadline_ns(DN_MILLISECOND)};
    danaus_status status =
        transport->ops->await(transport, others, is_settled, awaited, &endurance);
    return status == DANAUS_ETIMEDOUT ? DANAUS_OK : status;
}

danaus_status dn_route_await(dn_route *route, danaus_status (*poll)(void *context, bool *over),
                             void *context) {
    condition awaited = {poll, context, DANAUS_OK, false};
    uint64_t napping_ends_ns = dn_deadline_ns(NAPPING_NS);
    while (!is_settled(&awaited)) {
        uint64_t now_ns = dn_now_ns();
        if (now_ns >= route->operation->deadline_ns)
            return dn_fail(DANAUS_ETIMEDOUT, "timed out, waiting for GPU %d", route->device);
        danaus_status status = nap(route, &awaited, now_ns < napping_ends_ns);
        if (status)
            return status;
    }
    return awaited.status;
}

danaus_status dn_route_on_host(dn_route *route, dn_operation *part) {
    dn_operation_reset(part);
    part->deadline_ns = route->operation->deadline_ns;
    return route->on_host(route->channel, part);
}

static danaus_status use_device(dn_route *route, int device) {
    if (route->ops && route->device == device)
        return DANAUS_OK;
    dn_communicator_discard(route->communicator, true);
    route->communicator = NULL;
    route->seat = (dn_seat){0};
    route->ops = NULL;
    const dn_device_ops *ops;
    danaus_status status = dn_device_open(&ops);
    if (status || (status = ops->bind(device)) || (status = ops->describe(device, &route->info)))
        return status;
    route->ops = ops;
    route->device = device;
    return DANAUS_OK;
}

static danaus_status inputs_are_ready(void *context, bool *ready) {
    const dn_route *route = context;
    return route->ops->event_query(route->device, route->operation->ready, ready);
}

static uint64_t pair_digest(size_t from, size_t to, size_t size) {
    return dn_mix(dn_mix(from * DN_MAX_MEMBERS + to) + size);
}

static bool lie_end_to_end(const dn_span *spans, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (spans[i].size != spans[0].size ||
            (uintptr_t)spans[i].data != (uintptr_t)spans[0].data + i * spans[0].size)
            return false;
    return true;
}

static dn_card card_of(const dn_operation *operation, size_t rank) {
    dn_collective kind = operation->kind;
    bool by_inputs = kind == DN_REDUCE_SCATTER;
    const dn_span *spans = by_inputs ? operation->inputs : operation->outputs;
    size_t count = by_inputs ? operation->input_count : operation->output_count;
    dn_card card = {
        .kind = kind,
        .call = operation->direct + 2 * (kind == DN_BROADCAST ? operation->peer : 0),
        .arrays = operation->input_count + operation->output_count + !!operation->residual +
                  !!operation->next_residual,
        .scale = operation->scale,
        .weight = operation->weight,
        .contributes = operation->input_count > 0,
        .packed = lie_end_to_end(spans, count),
    };
    if (dn_collective_reduces(kind))
        card.call = dn_mix(dn_mix(card.call + operation->dtype) + operation->reduction);
    for (size_t i = 0; i < count; i++) {
        card.longest = DN_MAX(card.longest, spans[i].size);
        if (kind == DN_ALLTOALL)
            card.balance += pair_digest(rank, i, operation->inputs[i].size) -
                            pair_digest(i, rank, spans[i].size);
        else
            card.call = dn_mix(card.call + spans[i].size);
    }
    return card;
}

static danaus_status swap_cards(dn_route *route) {
    const dn_roster *roster = &route->channel->roster;
    dn_card own = card_of(route->operation, roster->rank);
    memcpy(own.uuid, route->info.uuid, sizeof own.uuid);
    if (route->operation->direct)
        dn_direct_offer(route, &own);
    dn_span cards[DN_MAX_MEMBERS];
    for (size_t member = 0; member < roster->size; member++)
        cards[member] = (dn_span){&route->cards[member], sizeof own};
    dn_operation swap = {.kind = DN_ALLGATHER,
                         .inputs = &(dn_span){&own, sizeof own},
                         .input_count = 1,
                         .outputs = cards,
                         .output_count = roster->size};
    danaus_status status = dn_route_on_host(route, &swap);
    if (status == DANAUS_EPROTOCOL)
        return dn_fail(status, "the arrays are on a GPU here, and must be on all members (%s)",
                       danaus_last_error());
    return status;
}

static danaus_status agree(dn_route *route) {
    const dn_roster *roster = &route->channel->roster;
    const dn_card *own = &route->cards[roster->rank];
    dn_outcome *outcome = &route->operation->outcome;
    uint64_t balance = 0;
    for (size_t member = 0; member < roster->size; member++) {
        const dn_card *card = &route->cards[member];
        if (card->kind != own->kind || card->call != own->call)
            return dn_fail(DANAUS_EPROTOCOL, "members %zu and %zu differ on %s", roster->rank,
                           member, card->kind == own->kind ? "its arguments" : "the collective");
        balance += card->balance;
        if (card->contributes) {
            outcome->contributors |= dn_member_bit(member);
            outcome->weight += card->weight;
        }
    }
    if (balance)
        return dn_fail(DANAUS_EPROTOCOL, "a member sends more or less than another expects");
    return DANAUS_OK;
}

double dn_route_factor(const dn_route *route, size_t member) {
    const dn_operation *operation = route->operation;
    bool averages = operation->reduction == DN_AVERAGE && operation->outcome.weight > 0;
    return route->cards[member].scale / (averages ? operation->outcome.weight : 1);
}

/* A group of one needs no library, unless it is to multiply. */
static bool is_a_copy(const dn_route *route) {
    const dn_operation *operation = route->operation;
    return operation->direct && route->channel->roster.size == 1 && operation->input_count == 1 &&
           operation->kind != DN_ALLREDUCE_TREE && operation->kind != DN_ALLREDUCE_QUANTIZED &&
           dn_route_factor(route, 0) == 1;
}

static danaus_status copy_on_device(const dn_route *route) {
    dn_span input = route->operation->inputs[0], output = route->operation->outputs[0];
    route->operation->outcome.direct = true;
    if (input.data == output.data)
        return DANAUS_OK;
    dn_ferry *ferry;
    danaus_status status = dn_ferry_borrow(route->ops, route->device, &ferry);
    if (status)
        return status;
    return dn_ferry_return(ferry,
                           dn_ferry_copy(ferry, &ferry->up, output.data, input.data, input.size));
}

danaus_status dn_route_run(dn_route *route, dn_operation *operation) {
    route->operation = operation;
    dn_transport *transport = route->channel->transport;
    dn_endurance endurance = {.deadline_ns = operation->deadline_ns};
    danaus_status status = use_device(route, operation->device);
    status = status ? status : transport->ops->reach(transport, UINT64_MAX, &endurance);
    status = status ? status : dn_route_await(route, inputs_are_ready, route);
    status = status ? status : swap_cards(route);
    if (status || (status = agree(route)))
        return status;
    if (is_a_copy(route))
        return copy_on_device(route);
    dn_outcome *outcome = &operation->outcome;
    outcome->direct =
        operation->direct && dn_direct_serves(route, outcome->message, sizeof outcome->message);
    return outcome->direct ? dn_run_direct(route) : dn_run_staged(route);
}

void dn_route_close(dn_route *route) {
    dn_communicator_discard(route->communicator, false);
    route->communicator = NULL;
}

#include "collective/session.h"

#include <assert.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"

static_assert(sizeof(dn_note) <= DN_NOTE_SIZE, "a note must fit before the payload");

static void add_sizes(dn_call *call, const dn_span *spans, size_t count) {
    for (size_t i = 0; i < count; i++) {
        call->size += spans[i].size;
        call->detail = dn_mix(call->detail + spans[i].size);
    }
}

static dn_call call_of(const dn_channel *channel, const dn_operation *operation) {
    dn_collective kind = operation->kind;
    dn_call call = {.roster_digest = channel->roster_digest, .kind = kind};
    if (dn_collective_reduces(kind)) {
        call.dtype = operation->dtype;
        call.reduction = operation->reduction;
    }
    if (kind == DN_BROADCAST)
        call.detail = operation->peer;
    if (kind == DN_ALLREDUCE_TREE)
        call.detail = operation->leaves;
    if (kind == DN_REDUCE_SCATTER)
        add_sizes(&call, operation->inputs, operation->input_count);
    else if (kind != DN_ALLTOALL)
        add_sizes(&call, operation->outputs, operation->output_count);
    return call;
}

danaus_status dn_session_begin(dn_session *session, dn_channel *channel, dn_operation *operation) {
    dn_transport *transport = channel->transport;
    *session = (dn_session){
        .channel = channel,
        .operation = operation,
        .rank = channel->roster.rank,
        .size = channel->roster.size,
        .endurance = {operation->deadline_ns, operation->interrupted, operation->context},
        .layout.note_size = sizeof(dn_note),
        .outbox = transport->ops->outbox(transport),
    };
    dn_note *note = dn_session_note(session);
    note->call = call_of(channel, operation);
    note->scale = operation->scale;
    note->weight = operation->weight;
    note->inputs = (uint32_t)operation->input_count;
    return transport->ops->reach(transport, UINT64_MAX, &session->endurance);
}

static void describe(dn_call call, char *text, size_t size) {
    if (call.kind >= DN_COLLECTIVES || call.dtype >= DN_DTYPES || call.reduction >= DN_REDUCTIONS)
        snprintf(text, size, "something unknown");
    else if (dn_collective_reduces(call.kind))
        snprintf(text, size, "%s (%s of %" PRIu64 " bytes of %s)", dn_collective_name(call.kind),
                 dn_reduction_name(call.reduction), call.size, dn_dtype_name(call.dtype));
    else
        snprintf(text, size, "%s (%" PRIu64 " bytes)", dn_collective_name(call.kind), call.size);
}

static danaus_status disagree(const dn_session *session, size_t member, dn_call mine,
                              dn_call theirs) {
    if (mine.roster_digest != theirs.roster_digest)
        return dn_fail(DANAUS_EPROTOCOL, "member %zu has other members for this epoch", member);
    char here[96], there[96];
    describe(mine, here, sizeof here);
    describe(theirs, there, sizeof there);
    if (!strcmp(here, there))
        return dn_fail(DANAUS_EPROTOCOL, "members %zu and %zu differ on %s", session->rank, member,
                       mine.kind == DN_BROADCAST        ? "the root"
                       : mine.kind == DN_ALLREDUCE_TREE ? "the number of leaves"
                                                        : "the sizes of the arrays");
    return dn_fail(DANAUS_EPROTOCOL, "member %zu called %s, but member %zu called %s",
                   session->rank, here, member, there);
}

static danaus_status agree(dn_session *session) {
    dn_outcome *outcome = &session->operation->outcome;
    dn_call mine = dn_session_note_of(session, session->rank)->call;
    for (size_t member = 0; member < session->size; member++) {
        const dn_note *note = dn_session_note_of(session, member);
        if (memcmp(&note->call, &mine, sizeof mine) != 0)
            return disagree(session, member, mine, note->call);
        session->scales[member] = note->scale;
        if (note->inputs) {
            outcome->contributors |= dn_member_bit(member);
            outcome->weight += note->weight;
        }
    }
    bool averages = mine.reduction == DN_AVERAGE && outcome->weight > 0;
    session->divisor = averages ? outcome->weight : 1;
    session->agreed = true;
    return DANAUS_OK;
}

static void read_notes(const dn_session *session) {
    dn_outcome *outcome = &session->operation->outcome;
    size_t rank = session->rank;
    uint64_t sent = 0, received = 0;
    for (size_t member = 0; member < session->size; member++) {
        if (member == rank)
            continue;
        const dn_note *note = dn_session_note_of(session, member);
        outcome->nonfinite |= note->nonfinite;
        outcome->finite &= note->finite != 0;
        sent += session->layout.used[member] + session->layout.used[rank];
        received += note->used[member] + note->used[rank];
    }
    atomic_fetch_add_explicit(&session->channel->sent, sent, memory_order_relaxed);
    atomic_fetch_add_explicit(&session->channel->received, received, memory_order_relaxed);
}

void dn_session_send(dn_session *session, size_t member, const void *data, size_t size) {
    const dn_roster *roster = &session->channel->roster;
    uint64_t readers = member == session->rank ? UINT64_MAX : dn_member_bit(member);
    uint8_t *region = dn_session_fill(session, member, size);
    if (readers & roster->near)
        memcpy(region, data, size);
    else
        session->layout.lent[member] = data;
}

danaus_status dn_session_exchange(dn_session *session) {
    dn_transport *transport = session->channel->transport;
    dn_note *note = dn_session_note(session);
    note->nonfinite = session->operation->outcome.nonfinite;
    note->finite = session->operation->outcome.finite;
    memcpy(note->used, session->layout.used, session->size * sizeof note->used[0]);
    session->layout.landed = 0;

    danaus_status status = transport->ops->exchange(transport, &session->layout, session->inboxes,
                                                    &session->endurance);
    if (!status && !session->agreed)
        status = agree(session);
    if (status)
        return status;
    read_notes(session);
    for (size_t member = 0; member < session->size; member++) {
        session->layout.used[member] = 0;
        session->layout.lent[member] = NULL;
        session->layout.landings[member].size = 0;
    }
    session->outbox = transport->ops->outbox(transport);
    return DANAUS_OK;
}

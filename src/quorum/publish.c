/* Sending plans and replies. */
#include "base/memory.h"
#include "quorum/run.h"

/* Changes to the roster, encoded once for all the callers of one rank that need the same. */
typedef struct roster_changes {
    bool made;
    uint64_t since;
    dn_buffer bytes;
} roster_changes;

void dn_owe(dn_lighthouse *lighthouse, dn_caller *caller) {
    if (caller->owed_place)
        return;
    lighthouse->owed = dn_grow(lighthouse->owed, &lighthouse->owed_capacity,
                               lighthouse->owed_count + 1, sizeof(dn_caller *));
    lighthouse->owed[lighthouse->owed_count++] = caller;
    caller->owed_place = lighthouse->owed_count;
}

void dn_forget_caller(dn_lighthouse *lighthouse, dn_caller *caller) {
    if (caller->owed_place)
        lighthouse->owed[caller->owed_place - 1] = NULL;
    dn_buffer_free(&caller->replies);
    *caller = (dn_caller){0};
}

size_t dn_reply_begin(dn_lighthouse *lighthouse, dn_caller *caller, uint8_t type) {
    dn_owe(lighthouse, caller);
    return dn_frame_begin(&caller->replies, type);
}

void dn_refuse(dn_lighthouse *lighthouse, dn_caller *caller, danaus_status status, char *text) {
    /* A confirmation that has not gone out is no longer true. */
    caller->replies.size = 0;
    size_t begin = dn_reply_begin(lighthouse, caller, DN_SAY_REFUSAL);
    dn_put_u8(&caller->replies, (uint8_t)status);
    dn_put_text(&caller->replies, text);
    dn_frame_end(&caller->replies, begin, 0);
    free(text);
    if (caller->replica)
        caller->replica->ranks[caller->rank].caller = NULL;
    caller->replica = NULL;
    caller->refused = true;
}

static void write_welcome(const dn_lighthouse *lighthouse, dn_replica *replica, dn_buffer *out) {
    dn_codec codec = dn_encoder(out);
    dn_welcome welcome = {
        .run_id = lighthouse->run_id,
        .term = lighthouse->term,
        .slot = replica->slot,
        .incarnation = lighthouse->slots[replica->slot].incarnation,
        .heartbeat_ns = dn_lighthouse_period_ns(lighthouse),
        .founding = replica->founding,
    };
    size_t begin = dn_frame_begin(out, DN_SAY_WELCOME);
    dn_code_welcome(&codec, &welcome);
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        dn_code_blob(&codec, &replica->ranks[rank].data, DN_MAX_RANK_DATA);
    dn_frame_end(out, begin, 0);
}

static void write_changes(const dn_lighthouse *lighthouse, uint32_t rank, roster_changes *changes) {
    dn_codec codec = dn_encoder(&changes->bytes);
    changes->bytes.size = 0;
    for (uint32_t number = 0; number < lighthouse->slot_count; number++) {
        const dn_slot *slot = &lighthouse->slots[number];
        const dn_replica *replica = slot->replica;
        if (slot->revision <= changes->since)
            continue;
        dn_peer peer = {0};
        if (replica && replica->phase != DN_CONNECTING)
            peer = (dn_peer){
                .incarnation = slot->incarnation,
                .since = replica->since,
                .inside = replica->phase == DN_INSIDE,
                .holder = replica->holder,
                .contributing = replica->contributing,
                .name = replica->name,
                .data = replica->ranks[rank].data,
            };
        dn_code_u32(&codec, &number);
        dn_code_peer(&codec, &peer);
    }
}

static dn_plan common_plan(const dn_lighthouse *lighthouse) {
    uint32_t steps = dn_coming_steps(lighthouse);
    dn_plan plan = {
        .quorum_id = lighthouse->quorum_id,
        .epoch = lighthouse->epoch,
        .ending = lighthouse->ending,
        .poison = lighthouse->poison,
    };
    if (!lighthouse->founded)
        return plan;
    plan.commits = lighthouse->commits;
    plan.step = lighthouse->step;
    plan.first_batch = lighthouse->first_batch;
    plan.steps = steps;
    plan.failures = lighthouse->failures;
    plan.commit_ns = lighthouse->step_ns * lighthouse->terms.steps_per_commit;
    plan.aborted = lighthouse->aborted;
    plan.paused = dn_paused(lighthouse);
    plan.last = lighthouse->stopping || lighthouse->step + steps >= lighthouse->options.total_steps;
    plan.position = lighthouse->position;
    return plan;
}

static void send_plan(dn_lighthouse *lighthouse, const dn_outlet *outlet, dn_caller *caller,
                      roster_changes *by_rank) {
    dn_replica *replica = caller->replica;
    roster_changes *changes = &by_rank[caller->rank];
    if (!changes->made || changes->since != caller->revision) {
        changes->made = true;
        changes->since = caller->revision;
        write_changes(lighthouse, caller->rank, changes);
    }
    dn_buffer *out = &lighthouse->scratch;
    dn_codec codec = dn_encoder(out);
    out->size = 0;
    if (!caller->welcomed)
        write_welcome(lighthouse, replica, out);
    dn_plan plan = common_plan(lighthouse);
    plan.deal = replica->deal;
    plan.batches = replica->lease;
    size_t begin = dn_frame_begin(out, DN_SAY_PLAN);
    dn_code_plan(&codec, &plan);
    dn_frame_end(out, begin, changes->bytes.size);
    caller->welcomed = true;
    caller->revision = lighthouse->revision;
    outlet->send(outlet->context, caller, out, &changes->bytes);
}

static bool has_seat(const dn_caller *caller) {
    return caller && caller->replica && caller->replica->phase != DN_CONNECTING;
}

/* Newcomers come in a pass of their own, as they need the whole roster. */
void dn_publish(dn_lighthouse *lighthouse, const dn_outlet *outlet) {
    if (!lighthouse->needs_plans && !lighthouse->owed_count)
        return;
    roster_changes *by_rank = dn_alloc(DN_MAX(lighthouse->ranks, 1), sizeof *by_rank);
    if (lighthouse->needs_plans) {
        DN_EACH_REPLICA(lighthouse, replica) {
            for (uint32_t rank = 0; rank < lighthouse->ranks; rank++) {
                dn_caller *caller = replica->ranks[rank].caller;
                if (has_seat(caller) && caller->welcomed)
                    send_plan(lighthouse, outlet, caller, by_rank);
                else if (has_seat(caller))
                    dn_owe(lighthouse, caller);
            }
        }
    }
    for (size_t i = 0; i < lighthouse->owed_count; i++) {
        dn_caller *caller = lighthouse->owed[i];
        if (!caller)
            continue;
        if (has_seat(caller) && !caller->welcomed)
            send_plan(lighthouse, outlet, caller, by_rank);
        if (caller->replies.size)
            outlet->send(outlet->context, caller, &caller->replies, &(dn_buffer){0});
        dn_buffer_free(&caller->replies);
        caller->owed_place = 0;
    }
    lighthouse->owed_count = 0;
    lighthouse->needs_plans = false;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        dn_buffer_free(&by_rank[rank].bytes);
    free(by_rank);
}

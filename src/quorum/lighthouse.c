/* The Lighthouse's inputs. Each costs the same whatever the size of the quorum. */
#include "quorum/lighthouse.h"

#include <inttypes.h>

#include "base/memory.h"
#include "quorum/run.h"

dn_lighthouse *dn_lighthouse_new(const dn_lighthouse_options *options, uint64_t run_id) {
    dn_lighthouse *lighthouse = dn_alloc(1, sizeof *lighthouse);
    lighthouse->options = *options;
    lighthouse->options.min_replicas = DN_MAX(options->min_replicas, 1);
    lighthouse->run_id = run_id;
    lighthouse->term = 1;
    lighthouse->needs_save = true;
    return lighthouse;
}

dn_lighthouse *dn_lighthouse_restore(const dn_lighthouse_options *options, const void *snapshot,
                                     size_t size) {
    dn_lighthouse *lighthouse = dn_lighthouse_new(options, 0);
    dn_codec codec = dn_decoder(snapshot, size);
    dn_code_run(&codec, lighthouse);
    if (!dn_codec_done(&codec)) {
        dn_lighthouse_free(lighthouse);
        return NULL;
    }
    lighthouse->term++;
    lighthouse->round_disturbed = true;
    return lighthouse;
}

void dn_lighthouse_free(dn_lighthouse *lighthouse) {
    if (!lighthouse)
        return;
    DN_EACH_REPLICA(lighthouse, replica) {
        dn_replica_free(lighthouse, replica);
    }
    dn_roll_call_free(&lighthouse->roll_call);
    dn_batches_free(&lighthouse->ledger.queue);
    dn_batches_free(&lighthouse->suspects);
    dn_buffer_free(&lighthouse->position);
    dn_buffer_free(&lighthouse->events);
    dn_buffer_free(&lighthouse->scratch);
    dn_map_free(&lighthouse->tokens);
    free(lighthouse->owed);
    free(lighthouse->slots);
    free(lighthouse);
}

void dn_lighthouse_set_time(dn_lighthouse *lighthouse, uint64_t now_ns, double unix_time) {
    lighthouse->now_ns = now_ns;
    lighthouse->unix_time = unix_time;
}

void dn_lighthouse_tick(dn_lighthouse *lighthouse) {
    lighthouse->may_admit |= !lighthouse->founded;
    dn_watch(lighthouse);
    dn_roll_call_review(lighthouse);
}

bool dn_lighthouse_idle(const dn_lighthouse *lighthouse) {
    return !lighthouse->replica_count && !lighthouse->roll_call.count;
}

static void assign_slot(dn_lighthouse *lighthouse, uint32_t number, uint64_t incarnation,
                        uint64_t token) {
    dn_slot *slot = dn_slot_at(lighthouse, number);
    if (slot->token)
        dn_map_remove(&lighthouse->tokens, slot->token);
    if (token)
        dn_map_put(&lighthouse->tokens, token, (void *)(uintptr_t)(number + 1));
    slot->incarnation = incarnation;
    slot->token = token;
    lighthouse->needs_save = true;
}

static uint32_t free_slot(dn_lighthouse *lighthouse) {
    while (lighthouse->first_free_slot < lighthouse->slot_count &&
           lighthouse->slots[lighthouse->first_free_slot].replica)
        lighthouse->first_free_slot++;
    return lighthouse->first_free_slot;
}

/* Every replica must be sharded alike, but a run may resume with another number of ranks. */
static bool check_ranks(dn_lighthouse *lighthouse, dn_caller *caller, const dn_hello *hello) {
    if (!lighthouse->replica_count)
        lighthouse->ranks = hello->ranks;
    if (hello->ranks != lighthouse->ranks)
        dn_refuse(lighthouse, caller, DANAUS_EINVAL,
                  dn_format("this replica has %" PRIu32 " ranks, and the others have %" PRIu32,
                            hello->ranks, lighthouse->ranks));
    return !caller->refused;
}

static dn_replica *start_replica(dn_lighthouse *lighthouse, dn_caller *caller,
                                 const dn_hello *hello, uint32_t number) {
    if (number >= DN_MAX_REPLICAS) {
        dn_refuse(lighthouse, caller, DANAUS_EFULL,
                  dn_format("a run has at most %d replicas", DN_MAX_REPLICAS));
        return NULL;
    }
    dn_slot *slot = dn_slot_at(lighthouse, number);
    if (slot->replica)
        dn_evict(lighthouse, slot->replica, DN_REPLACED);
    /* A loss of the state must be acted on first, or it would take this replica with it. */
    if (lighthouse->founded && !lighthouse->holder_count)
        dn_settle(lighthouse);
    if (!check_ranks(lighthouse, caller, hello))
        return NULL;
    if (hello->slot == DN_ANY_SLOT)
        assign_slot(lighthouse, number, slot->incarnation + 1, hello->incarnation);
    else
        assign_slot(lighthouse, number, hello->incarnation, 0);
    slot->given_up = false;
    dn_replica *replica = dn_replica_add(lighthouse, number);
    dn_blob_set(&replica->name, hello->name.data, hello->name.size);
    return replica;
}

/* Finds or starts the caller's replica, or refuses the caller (Q3). */
static dn_replica *seat(dn_lighthouse *lighthouse, dn_caller *caller, const dn_hello *hello) {
    uint32_t number = hello->slot;
    uint64_t incarnation = hello->incarnation;
    if (number == DN_ANY_SLOT) {
        uintptr_t found = (uintptr_t)dn_map_get(&lighthouse->tokens, hello->incarnation);
        if (!found && !hello->run_id)
            return start_replica(lighthouse, caller, hello, free_slot(lighthouse));
        if (!found) {
            dn_refuse(lighthouse, caller, DANAUS_EFENCED,
                      dn_strdup("this replica was evicted, and another has its slot"));
            return NULL;
        }
        number = (uint32_t)found - 1;
        incarnation = lighthouse->slots[number].incarnation;
        /* A sibling that was never welcomed may have taken the token to a new seat. */
        if (hello->run_id &&
            (number != hello->given_slot || incarnation != hello->given_incarnation)) {
            dn_refuse(
                lighthouse, caller, DANAUS_EFENCED,
                dn_strdup("this replica was evicted, and another of its ranks has started afresh"));
            return NULL;
        }
    }
    const dn_slot *slot = dn_slot_at(lighthouse, number);
    if (incarnation > slot->incarnation)
        return start_replica(lighthouse, caller, hello, number);
    if (incarnation == slot->incarnation && slot->replica)
        return check_ranks(lighthouse, caller, hello) ? slot->replica : NULL;
    dn_refuse_evicted(lighthouse, caller, number, incarnation,
                      incarnation < slot->incarnation ? DN_REPLACED : slot->reason);
    return NULL;
}

static bool knows_more(const dn_lighthouse *lighthouse, const dn_hello *hello) {
    return hello->run_id != lighthouse->run_id || hello->term > lighthouse->term ||
           hello->epoch > lighthouse->epoch ||
           (lighthouse->founded && hello->epoch == lighthouse->epoch &&
            hello->commits > lighthouse->commits);
}

static void complete(dn_lighthouse *lighthouse, dn_replica *replica) {
    replica->phase = DN_OUTSIDE;
    replica->founding = !lighthouse->founded;
    replica->since = lighthouse->founded ? lighthouse->commits : 0;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        replica->ranks[rank].heard_ns = lighthouse->now_ns;
    lighthouse->may_admit = true;
    dn_replica_touch(lighthouse, replica);
}

static void greet(dn_lighthouse *lighthouse, dn_caller *caller, const dn_hello *hello) {
    if (hello->run_id && knows_more(lighthouse, hello)) {
        dn_refuse(lighthouse, caller, DANAUS_EFENCED,
                  dn_strdup("the Lighthouse was restarted without its latest state file"));
        return;
    }
    dn_replica *replica = seat(lighthouse, caller, hello);
    if (!replica)
        return;
    dn_rank *rank = &replica->ranks[hello->rank];
    if (rank->nonce && rank->nonce != hello->nonce) {
        dn_refuse(lighthouse, caller, DANAUS_EINVAL,
                  dn_format("another process is already rank %" PRIu32 " of replica %" PRIu32,
                            hello->rank, replica->slot));
        return;
    }
    if (rank->caller)
        dn_refuse(lighthouse, rank->caller, DANAUS_ECLOSED, dn_strdup("it has connected again"));
    rank->caller = caller;
    replica->progress_ns = lighthouse->now_ns;
    rank->heard_ns = lighthouse->now_ns;
    caller->replica = replica;
    caller->rank = hello->rank;
    dn_owe(lighthouse, caller);
    if (rank->nonce)
        return;
    rank->nonce = hello->nonce;
    dn_blob_set(&rank->data, hello->data.data, hello->data.size);
    lighthouse->needs_save = true;
    if (++replica->known_ranks == lighthouse->ranks)
        complete(lighthouse, replica);
}

static void on_hello(dn_lighthouse *lighthouse, dn_caller *caller, dn_codec *codec) {
    dn_hello hello = {0};
    dn_code_hello(codec, &hello);
    if (dn_codec_require(codec, hello.nonce) && dn_codec_done(codec))
        greet(lighthouse, caller, &hello);
    dn_hello_free(&hello);
}

static void on_enter(dn_lighthouse *lighthouse, dn_replica *replica, dn_rank *rank,
                     dn_codec *codec) {
    dn_entry entry = {0};
    dn_position offer = {0};
    dn_code_entry(codec, &entry);
    dn_codec_require(codec, dn_position_read(&offer, entry.position.data, entry.position.size));
    /* Exact mode gives each step a fixed range, so it cannot take up numbers that were left. */
    bool fits = !entry.terms.exact || !offer.ledger.queue.count;
    dn_batches_free(&offer.ledger.queue);
    if (!dn_codec_done(codec) || rank->entered) {
        dn_buffer_free(&entry.position);
        return;
    }
    if (rank == replica->ranks)
        replica->entry = entry;
    else
        dn_buffer_free(&entry.position);
    rank->entered = true;
    lighthouse->may_admit |= ++replica->entered_ranks == lighthouse->ranks;
    if (!fits)
        dn_evict(lighthouse, replica, DN_REFUSED);
}

/* Q4: a replica holds the state only when all its ranks do. */
static void on_healed(dn_lighthouse *lighthouse, dn_replica *replica, dn_rank *rank) {
    if (replica->phase != DN_INSIDE || rank->healed)
        return;
    rank->healed = true;
    if (++replica->healed_ranks == lighthouse->ranks)
        dn_replica_hold(lighthouse, replica);
}

static void on_vote(dn_lighthouse *lighthouse, dn_replica *replica, dn_rank *rank,
                    dn_codec *codec) {
    dn_vote vote = {0};
    dn_code_vote(codec, &vote);
    if (!dn_codec_done(codec) || replica->phase != DN_INSIDE || rank->voted)
        return;
    if (vote.epoch != lighthouse->epoch || vote.commits != lighthouse->commits)
        return;
    rank->voted = true;
    rank->vote = vote;
    rank->heartbeat.activity = DN_WORKING;
    replica->progress_ns = lighthouse->now_ns;
    lighthouse->voter_count += ++replica->voted_ranks == lighthouse->ranks;
    if (vote.ok)
        on_healed(lighthouse, replica, rank);
    if (!vote.ok || vote.nonfinite)
        dn_abort_epoch(lighthouse);
}

static void on_heartbeat(dn_lighthouse *lighthouse, dn_replica *replica, dn_rank *rank,
                         dn_codec *codec) {
    uint64_t progress = rank->heartbeat.progress;
    dn_code_heartbeat(codec, &rank->heartbeat);
    if (rank->heartbeat.progress == progress)
        return;
    replica->progress_ns = lighthouse->now_ns;
    if (replica->phase == DN_INSIDE)
        lighthouse->moved_ns = lighthouse->now_ns;
}

static void on_confirm(dn_lighthouse *lighthouse, dn_caller *caller, dn_codec *codec) {
    uint64_t ticket = dn_get_u64(&codec->in);
    size_t begin = dn_reply_begin(lighthouse, caller, DN_SAY_CONFIRMED);
    dn_put_u64(&caller->replies, ticket);
    dn_frame_end(&caller->replies, begin, 0);
}

static void from_member(dn_lighthouse *lighthouse, dn_caller *caller, uint8_t type,
                        dn_codec *codec) {
    dn_replica *replica = caller->replica;
    dn_rank *rank = &replica->ranks[caller->rank];
    rank->heard_ns = lighthouse->now_ns;
    switch (type) {
    case DN_SAY_ENTER:
        on_enter(lighthouse, replica, rank, codec);
        break;
    case DN_SAY_VOTE:
        on_vote(lighthouse, replica, rank, codec);
        break;
    case DN_SAY_HEALED:
        on_healed(lighthouse, replica, rank);
        break;
    case DN_SAY_HEARTBEAT:
        on_heartbeat(lighthouse, replica, rank, codec);
        break;
    case DN_SAY_CONFIRM:
        on_confirm(lighthouse, caller, codec);
        break;
    case DN_SAY_LEAVE:
        dn_evict(lighthouse, replica, DN_LEFT);
        break;
    default:
        dn_codec_require(codec, false);
    }
}

static void from_stranger(dn_lighthouse *lighthouse, dn_caller *caller, uint8_t type,
                          dn_codec *codec) {
    if (!dn_code_version(codec))
        dn_refuse(lighthouse, caller, DANAUS_EPROTOCOL,
                  dn_format("the Lighthouse speaks another version of the protocol: Danaus %s",
                            danaus_version()));
    else if (type == DN_SAY_HELLO)
        on_hello(lighthouse, caller, codec);
    else if (dn_codec_require(codec, type == DN_SAY_PRESENT || type == DN_SAY_ROLL_CALL))
        dn_roll_call_receive(lighthouse, caller, type, codec);
}

void dn_lighthouse_receive(dn_lighthouse *lighthouse, dn_caller *caller, dn_reader frame) {
    if (caller->refused)
        return;
    dn_codec codec = {.in = frame};
    uint8_t type = dn_get_u8(&codec.in);
    if (caller->replica)
        from_member(lighthouse, caller, type, &codec);
    else
        from_stranger(lighthouse, caller, type, &codec);
    if (caller->refused || dn_codec_done(&codec))
        return;
    dn_replica *replica = caller->replica;
    dn_refuse(lighthouse, caller, DANAUS_EPROTOCOL,
              dn_format("the Lighthouse got a malformed message of type %d", type));
    if (replica)
        dn_evict(lighthouse, replica, DN_DIED);
}

void dn_lighthouse_disconnect(dn_lighthouse *lighthouse, dn_caller *caller) {
    if (caller->replica)
        dn_evict(lighthouse, caller->replica, DN_DIED);
    else
        dn_roll_call_forget(&lighthouse->roll_call, caller);
    dn_forget_caller(lighthouse, caller);
}

void dn_lighthouse_lose_touch(dn_lighthouse *lighthouse, dn_caller *caller) {
    dn_replica *replica = caller->replica;
    if (replica && replica->phase != DN_CONNECTING) {
        replica->ranks[caller->rank].caller = NULL;
        /* A long outage ends with a reset of the old connection, just before the new one comes. */
        for (uint32_t rank = 0; replica->stalled && rank < lighthouse->ranks; rank++)
            replica->ranks[rank].heard_ns = lighthouse->now_ns;
        caller->replica = NULL;
    }
    dn_lighthouse_disconnect(lighthouse, caller);
}

void dn_lighthouse_confirm_dead(dn_lighthouse *lighthouse, uint32_t number, uint64_t incarnation) {
    dn_slot *slot = dn_slot_at(lighthouse, number);
    if (slot->replica && incarnation >= slot->incarnation)
        dn_evict(lighthouse, slot->replica, DN_DIED);
    if (incarnation > slot->incarnation) {
        assign_slot(lighthouse, number, incarnation, 0);
        slot->reason = DN_DIED;
    }
}

void dn_lighthouse_give_up(dn_lighthouse *lighthouse, uint32_t number) {
    dn_slot *slot = dn_slot_at(lighthouse, number);
    if (slot->replica)
        dn_evict(lighthouse, slot->replica, DN_GIVEN_UP);
    slot->given_up = true;
    lighthouse->may_admit = true;
    lighthouse->needs_save = true;
}

/* The run ends at a decision, when every rank is waiting: ranks of one replica that learnt of it
 * at other times could not agree on whether to start another step. */
void dn_lighthouse_request_stop(dn_lighthouse *lighthouse) {
    if (lighthouse->stopping)
        return;
    lighthouse->stopping = true;
    lighthouse->needs_save = true;
    lighthouse->needs_epoch = lighthouse->founded && !lighthouse->ending;
}

void dn_lighthouse_report_unsaved(dn_lighthouse *lighthouse, int error_number) {
    dn_emit(lighthouse,
            (dn_event){.kind = DN_EVENT_UNSAVED, .error_number = (uint32_t)error_number});
}

void dn_lighthouse_flush(dn_lighthouse *lighthouse, const dn_outlet *outlet) {
    dn_settle(lighthouse);
    if (lighthouse->needs_save) {
        dn_codec codec = dn_encoder(&lighthouse->scratch);
        lighthouse->scratch.size = 0;
        dn_code_run(&codec, lighthouse);
        outlet->save(outlet->context, &lighthouse->scratch, &lighthouse->events);
        lighthouse->events.size = 0;
        lighthouse->needs_save = false;
    }
    dn_publish(lighthouse, outlet);
}

dn_lighthouse_status dn_lighthouse_describe(const dn_lighthouse *lighthouse) {
    dn_lighthouse_status status = {
        .term = lighthouse->term,
        .quorum_id = lighthouse->quorum_id,
        .commits = lighthouse->commits,
        .step = lighthouse->step,
        .ending = lighthouse->ending,
    };
    DN_EACH_REPLICA(lighthouse, replica) {
        if (replica->phase != DN_CONNECTING)
            dn_batches_add(replica->phase == DN_INSIDE ? &status.members : &status.joiners,
                           replica->slot);
        if (replica->holder)
            dn_batches_add(&status.holders, replica->slot);
    }
    return status;
}

void dn_lighthouse_status_free(dn_lighthouse_status *status) {
    dn_batches_free(&status->members);
    dn_batches_free(&status->holders);
    dn_batches_free(&status->joiners);
}

/* The run as it truly is, built from saved events and from the processes' own state. */
#include <inttypes.h>
#include <string.h>

#include "base/memory.h"
#include "simulator.h"

static uint64_t key_of(uint32_t slot, uint64_t incarnation) {
    return (uint64_t)slot << 32 | incarnation;
}

life *life_of(const world *w, uint32_t slot, uint64_t incarnation) {
    return dn_map_get(&w->truth.lives, key_of(slot, incarnation));
}

static life *occupant(const world *w, const dn_slot *slot, uint32_t number) {
    for (size_t i = w->life_count; i-- > 0;) {
        life *candidate = w->lives[i];
        if (slot->token ? candidate->incarnation == slot->token
                        : candidate->seat == number && candidate->incarnation == slot->incarnation)
            return candidate;
    }
    return NULL;
}

static void learn_slots(world *w) {
    DN_ASSERT(w->lighthouse->slot_count <= MAX_LIVES);
    for (uint32_t number = 0; number < w->lighthouse->slot_count; number++) {
        const dn_slot *slot = &w->lighthouse->slots[number];
        life *found = life_of(w, number, slot->incarnation) ? NULL : occupant(w, slot, number);
        if (!found)
            continue;
        dn_map_put(&w->truth.lives, key_of(number, slot->incarnation), found);
        w->truth.occupants[number] = found;
        /* A replica that lost a slot before it had heard of it starts afresh in another. */
        found->key = key_of(number, slot->incarnation);
        found->evicted = false;
    }
}

void oracle_start(world *w) {
    for (uint32_t rank = 0; rank < w->ranks; rank++)
        w->truth.weights[0][rank] = dn_random_next(&w->random);
    dn_position_write(&(dn_position){0}, &w->truth.checkpoints[w->truth.checkpoint_count++]);
}

static uint64_t commits_in(const dn_buffer *checkpoint) {
    dn_position position;
    DN_ASSERT(dn_position_read(&position, checkpoint->data, checkpoint->size));
    dn_batches_free(&position.ledger.queue);
    return position.commits;
}

void oracle_publish(world *w, const process *p) {
    oracle *truth = &w->truth;
    require(w, !p->asked_when_evicted, "Q3", "an evicted incarnation was let publish");
    if (p->life->evicted || truth->checkpoint_count == MAX_CHECKPOINTS ||
        commits_in(&p->draft) <= commits_in(&truth->checkpoints[truth->checkpoint_count - 1]))
        return;
    dn_blob_set(&truth->checkpoints[truth->checkpoint_count++], p->draft.data, p->draft.size);
}

static void hear_founded(world *w, const dn_event *event) {
    oracle *truth = &w->truth;
    require(w, !truth->founded, "Q2",
            "the run started again without saying that it lost its state");
    truth->founded = true;
    truth->commits = (event->step + w->terms.steps_per_commit - 1) / w->terms.steps_per_commit;
    while (commits_in(&truth->checkpoints[truth->checkpoint_count - 1]) > truth->commits)
        truth->checkpoint_count--;
    truth->committed_count = 0;
    for (size_t batch = 0; batch < MAX_BATCHES; batch++) {
        if (truth->committed_by[batch] > truth->commits)
            truth->committed_by[batch] = 0;
        truth->committed_count += truth->committed_by[batch] != 0;
    }
    memset(truth->named, 0, sizeof truth->named);
}

static void check_voter(world *w, const dn_event *event, const process *p, const process *first) {
    const dn_vote *vote = &p->vote;
    require(w, !p->life->evicted, "Q3", "an evicted incarnation took part in a commit");
    require(w, vote->epoch && vote->commits == w->truth.commits, "Q1",
            "a step committed before a rank had voted");
    require(w, p->vote_quorum_id == event->quorum_id && vote->epoch == w->epoch, "Q3",
            "a vote of an old quorum was counted");
    require(w, vote->ok, "Q1", "a step committed over a vote against it");
    require(w, !vote->nonfinite, "Q6", "a non-finite gradient committed");
    require(w, p->weights == first->weights, "Q1", "replicas of different states committed");
}

/* If only replicas with a flipped bit are left, nobody can know, and theirs is the state. */
static void commit_shard(world *w, const dn_event *event, uint32_t rank) {
    oracle *truth = &w->truth;
    const process *first = &truth->occupants[truth->quorum.numbers[0]]->ranks[rank];
    for (size_t i = 0; i < truth->quorum.count; i++)
        check_voter(w, event, &truth->occupants[truth->quorum.numbers[i]]->ranks[rank], first);
    require(w, first->flipped || first->weights == truth->weights[truth->commits][rank], "Q2",
            "a quorum went on from something other than the last committed state");
    const dn_batches *sources = w->terms.microbatches ? &event->batches : &event->slots;
    uint64_t sum = 0;
    for (size_t i = 0; i < sources->count; i++)
        sum += gradient_of(first->weights, sources->numbers[i]);
    truth->weights[truth->commits + 1][rank] = updated(first->weights, sum);
}

static void hear_commit(world *w, const dn_event *event) {
    oracle *truth = &w->truth;
    if (!require(w, truth->founded && truth->quorum.count && !truth->ending, "Q2",
                 "a step committed with no run to belong to"))
        return;
    DN_ASSERT(truth->commits < MAX_COMMITS);
    require(w, event->quorum_id == truth->quorum_id, "Q1", "a commit is of no announced quorum");
    require(w, event->slots.count, "Q1", "a step committed with no contributor");
    for (uint32_t rank = 0; rank < w->ranks; rank++)
        commit_shard(w, event, rank);
    uint64_t share = w->terms.microbatches;
    require(w, !w->terms.exact || event->batches.count == share, "Q5", "an exact step is short");
    for (size_t i = 0; i < event->batches.count; i++) {
        uint64_t batch = event->batches.numbers[i];
        require(w, !truth->committed_by[batch], "Q5", "a microbatch committed twice");
        require(w, !w->terms.exact || batch / share == truth->commits, "Q5",
                "an exact step holds another's microbatch");
        require(w, batch != w->poison, "Q6", "the poisoned microbatch committed");
        truth->committed_by[batch] = truth->commits + 1;
        truth->committed_count++;
    }
    truth->commits++;
}

static void hear_evicted(world *w, const dn_event *event, life *evicted) {
    w->counts->evictions[event->reason]++;
    if (!evicted || evicted->key != key_of(event->slot, event->incarnation))
        return;
    evicted->evicted = true;
    require(w, event->reason != DN_UNREACHABLE || evicted->was_cut_off, "Q1",
            "a replica that all could reach was evicted as unreachable");
    if (event->reason != DN_NAN)
        return;
    require(w, evicted->was_nonfinite, "Q6", "a sound replica was evicted for a NaN");
    require(w, evicted->named_batch == DN_NO_BATCH || w->truth.committed_by[evicted->named_batch],
            "Q6", "a replica was blamed before its microbatch had passed elsewhere");
}

static void hear_nonfinite(world *w, const dn_event *event, life *named) {
    DN_ASSERT(named);
    require(w, named->was_nonfinite, "Q6", "a sound replica was named for a NaN");
    named->named_batch = event->microbatch;
    if (event->microbatch == DN_NO_BATCH)
        return;
    require(w, !w->truth.named[event->microbatch], "Q6", "a microbatch got a third try");
    w->truth.named[event->microbatch] = true;
}

static void hear_state_lost(world *w, const dn_event *event) {
    bool by_silence = event->reason == DN_SILENT || event->reason == DN_HANG;
    require(w, !by_silence || !w->options.replicas, "Q2", "silence was taken for death");
    require(w, event->reason != DN_NAN, "Q2", "a NaN cost the last holder");
    require(w, event->reason != DN_UNREACHABLE, "Q2", "a partition cost the last holder");
    w->truth.founded = false;
    if (w->truth.ending == DN_DONE)
        w->truth.ending = DN_RUNNING;
}

static void hear(world *w, const dn_event *event) {
    oracle *truth = &w->truth;
    life *subject = event->incarnation ? life_of(w, event->slot, event->incarnation) : NULL;
    note(w, "%s: step %" PRIu64 ", quorum %" PRIu64 ", slot %u, reason %s",
         dn_event_name(event->kind), event->step, event->quorum_id, event->slot,
         dn_reason_name(event->reason));
    w->counts->events[event->kind]++;
    require(w, event->number == ++truth->event_count, "Q1", "an event was lost or repeated");
    switch (event->kind) {
    case DN_EVENT_FOUNDED:
        hear_founded(w, event);
        break;
    case DN_EVENT_QUORUM:
        require(w, event->quorum_id == ++truth->quorum_id, "Q3", "a quorum id was used again");
        truth->quorum.count = 0;
        dn_batches_add_all(&truth->quorum, &event->slots);
        break;
    case DN_EVENT_COMMIT:
        hear_commit(w, event);
        break;
    case DN_EVENT_EVICTED:
        hear_evicted(w, event, subject);
        break;
    case DN_EVENT_STALLED:
        if (subject)
            subject->stalled = true;
        break;
    case DN_EVENT_NONFINITE:
        hear_nonfinite(w, event, subject);
        break;
    case DN_EVENT_POISONED:
        require(w, truth->failures[event->microbatch] >= 2, "Q6", "a microbatch had no second try");
        break;
    case DN_EVENT_STATE_LOST:
        hear_state_lost(w, event);
        break;
    default:
        truth->ending = event->ending;
    }
}

void oracle_hear(world *w, const dn_buffer *events) {
    dn_reader rest = dn_reader_of(events->data, events->size), frame;
    dn_event event = {0};
    learn_slots(w);
    while (!w->violation && dn_frame_next(&rest, &frame)) {
        DN_ASSERT(dn_event_read(&event, frame));
        hear(w, &event);
    }
    dn_event_free(&event);
}

void oracle_check_applied(world *w, const process *p) {
    if (p->life->evicted && !w->truth.founded)
        return;
    bool abandoned = p->life->evicted && p->vote_quorum_id < w->truth.quorum_id;
    require(w, abandoned || p->commits <= w->truth.commits, "Q1",
            "a rank applied a step that is not on record");
    require(w, abandoned || p->weights == w->truth.weights[p->commits][p->rank], "Q1",
            "a rank applied another result than the one that committed");
}

/* A holder has the last committed state, or the one before and the result that it voted for. */
static bool is_level(const process *p, uint64_t commits) {
    return p->has_state &&
           (p->commits == commits || (p->commits + 1 == commits && p->vote.commits == p->commits));
}

static void check_replica(world *w, const dn_replica *replica) {
    const life *subject =
        life_of(w, replica->slot, w->lighthouse->slots[replica->slot].incarnation);
    if (!subject)
        return;
    require(w, !subject->evicted, "Q3", "an evicted incarnation is back");
    uint32_t level = 0;
    for (uint32_t rank = 0; rank < w->ranks; rank++)
        level += is_level(&subject->ranks[rank], w->truth.commits);
    require(w, !replica->holder || level, "Q2", "a replica without the state counts as a holder");
    require(w, !replica->holder || level == w->ranks, "Q4",
            "a half-healed replica counts as whole");
}

static uint64_t count_outstanding(world *w, const dn_batches *batches) {
    for (size_t i = 0; i < batches->count; i++) {
        uint64_t batch = batches->numbers[i];
        require(w, !w->truth.committed_by[batch] && w->truth.seen_in[batch] != w->counts->checks,
                "Q5", "a microbatch is in two places");
        w->truth.seen_in[batch] = w->counts->checks;
    }
    return batches->count;
}

void oracle_check(world *w) {
    const dn_lighthouse *lighthouse = w->lighthouse;
    w->counts->checks++;
    if (!lighthouse || !lighthouse->founded || w->violation)
        return;
    DN_ASSERT(lighthouse->ledger.next <= MAX_BATCHES);
    uint64_t outstanding = count_outstanding(w, &lighthouse->ledger.queue);
    bool held = false;
    DN_EACH_REPLICA(lighthouse, replica) {
        check_replica(w, replica);
        outstanding += count_outstanding(w, &replica->lease);
        held |= replica->holder;
    }
    require(w, lighthouse->commits == w->truth.commits, "Q1", "a commit was forgotten");
    require(w, held || lighthouse->needs_save || lighthouse->delivered, "Q2",
            "a quorum does not hold the state");
    require(w, w->truth.committed_count + outstanding == lighthouse->ledger.next, "Q5",
            "a microbatch is lost");
}

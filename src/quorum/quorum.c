/* Founding a run, admitting joiners, starting epochs, and losing the state (Q2). */
#include <string.h>

#include "base/error.h"
#include "quorum/run.h"

static bool has_entered(const dn_lighthouse *lighthouse, const dn_replica *replica) {
    return replica->phase == DN_OUTSIDE && replica->entered_ranks == lighthouse->ranks;
}

static bool same_terms(const dn_terms *a, const dn_terms *b) {
    return a->microbatches == b->microbatches && a->steps_per_commit == b->steps_per_commit &&
           a->exact == b->exact;
}

bool dn_paused(const dn_lighthouse *lighthouse) {
    return lighthouse->founded && !lighthouse->ending &&
           lighthouse->member_count < lighthouse->options.min_replicas;
}

void dn_abort_epoch(dn_lighthouse *lighthouse) {
    lighthouse->needs_plans |= !lighthouse->aborted;
    lighthouse->aborted = true;
}

void dn_clear_votes(dn_lighthouse *lighthouse) {
    DN_EACH_MEMBER(lighthouse, replica) {
        replica->voted_ranks = 0;
        replica->progress_ns = lighthouse->now_ns;
        for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
            replica->ranks[rank].voted = false;
    }
    lighthouse->voter_count = 0;
    lighthouse->moved_ns = lighthouse->now_ns;
    lighthouse->aborted = false;
    lighthouse->needs_save = true;
    lighthouse->needs_plans = true;
}

void dn_finish(dn_lighthouse *lighthouse, uint8_t ending) {
    lighthouse->ending = ending;
    lighthouse->needs_plans = true;
    lighthouse->may_admit = true;
    dn_emit(lighthouse, (dn_event){.kind = DN_EVENT_FINISHED, .ending = ending});
}

void dn_admit(dn_lighthouse *lighthouse, bool all) {
    if (lighthouse->member_count == lighthouse->replica_count)
        return;
    DN_EACH_REPLICA(lighthouse, replica) {
        if (!has_entered(lighthouse, replica) || !(all || replica->entry.at_once))
            continue;
        if (!same_terms(&replica->entry.terms, &lighthouse->terms)) {
            dn_evict(lighthouse, replica, DN_REFUSED);
            continue;
        }
        replica->phase = DN_INSIDE;
        replica->contributing = replica->holder || replica->entry.contribute;
        lighthouse->member_count++;
        lighthouse->members_changed = true;
        dn_replica_touch(lighthouse, replica);
    }
}

static dn_position offer_of(const dn_replica *replica) {
    dn_position position;
    DN_ASSERT(
        dn_position_read(&position, replica->entry.position.data, replica->entry.position.size));
    return position;
}

static bool same_offer(const dn_replica *a, const dn_replica *b) {
    const dn_buffer *left = &a->entry.position, *right = &b->entry.position;
    return left->size == right->size && !memcmp(left->data, right->data, left->size) &&
           same_terms(&a->entry.terms, &b->entry.terms);
}

static bool founders_are_ready(dn_lighthouse *lighthouse) {
    uint32_t offers = 0;
    DN_EACH_REPLICA(lighthouse, replica) {
        offers += has_entered(lighthouse, replica);
    }
    if (!lighthouse->offered)
        lighthouse->first_offer_ns = lighthouse->now_ns;
    lighthouse->offered = offers > 0;
    if (offers < lighthouse->options.min_replicas)
        return false;
    if (lighthouse->now_ns - lighthouse->first_offer_ns >= lighthouse->options.join_timeout_ns)
        return true;
    uint32_t given_up = 0;
    for (uint32_t slot = 0; slot < lighthouse->slot_count; slot++)
        given_up += lighthouse->slots[slot].given_up;
    return offers == lighthouse->replica_count && offers + given_up >= lighthouse->options.replicas;
}

static dn_replica *furthest_founder(const dn_lighthouse *lighthouse) {
    dn_replica *furthest = NULL;
    uint64_t furthest_step = 0;
    DN_EACH_REPLICA(lighthouse, replica) {
        if (!has_entered(lighthouse, replica))
            continue;
        dn_position offer = offer_of(replica);
        dn_batches_free(&offer.ledger.queue);
        if (!furthest || offer.step > furthest_step) {
            furthest = replica;
            furthest_step = offer.step;
        }
    }
    DN_ASSERT(furthest);
    return furthest;
}

static void found(dn_lighthouse *lighthouse) {
    dn_replica *first = furthest_founder(lighthouse);
    dn_position offer = offer_of(first);
    dn_batches_free(&lighthouse->ledger.queue);
    lighthouse->ledger = offer.ledger;
    lighthouse->commits = offer.commits;
    lighthouse->step = offer.step;
    lighthouse->terms = first->entry.terms;
    lighthouse->founded = true;
    lighthouse->offered = false;
    lighthouse->failures = 0;
    lighthouse->round_start_ns = lighthouse->now_ns;
    dn_emit(lighthouse, (dn_event){.kind = DN_EVENT_FOUNDED});

    bool alone = first->entry.init_sync && offer.commits == 0;
    DN_EACH_REPLICA(lighthouse, replica) {
        if (has_entered(lighthouse, replica) &&
            (alone ? replica == first : same_offer(replica, first)))
            dn_replica_hold(lighthouse, replica);
    }
    dn_admit(lighthouse, true);
    dn_open_round(lighthouse);
}

/* Joiners go too: they may hold part of the lost state, and their checkpoint may be out of date. */
static void lose_state(dn_lighthouse *lighthouse) {
    dn_emit(lighthouse,
            (dn_event){.kind = DN_EVENT_STATE_LOST, .reason = lighthouse->holder_reason});
    DN_EACH_REPLICA(lighthouse, replica) {
        dn_evict(lighthouse, replica, DN_STATE_LOST);
    }
    lighthouse->founded = false;
    lighthouse->members_changed = false;
    lighthouse->needs_epoch = false;
    lighthouse->suspects.count = 0;
    dn_clear_votes(lighthouse);
    if (lighthouse->ending == DN_DONE)
        lighthouse->ending = DN_RUNNING;
}

static void start_epoch(dn_lighthouse *lighthouse) {
    if (lighthouse->members_changed && !lighthouse->ending) {
        dn_event event = {.kind = DN_EVENT_QUORUM};
        DN_EACH_MEMBER(lighthouse, replica) {
            dn_batches_add(&event.slots, replica->slot);
        }
        lighthouse->quorum_id++;
        dn_emit(lighthouse, event);
    }
    lighthouse->epoch++;
    lighthouse->members_changed = false;
    lighthouse->needs_epoch = false;
    lighthouse->round_disturbed = true;
    dn_clear_votes(lighthouse);
}

static void regroup(dn_lighthouse *lighthouse) {
    if (lighthouse->founded && !lighthouse->holder_count && !lighthouse->delivered)
        lose_state(lighthouse);
    if (!lighthouse->ending && lighthouse->stopping &&
        (!lighthouse->founded || dn_paused(lighthouse)))
        dn_finish(lighthouse, DN_STOPPED);
    if (lighthouse->may_admit) {
        if (lighthouse->founded)
            dn_admit(lighthouse, dn_paused(lighthouse) || lighthouse->ending);
        else if (!lighthouse->ending && founders_are_ready(lighthouse))
            found(lighthouse);
        lighthouse->may_admit = false;
    }
    if (lighthouse->founded && (lighthouse->members_changed || lighthouse->needs_epoch)) {
        start_epoch(lighthouse);
        dn_deal(lighthouse);
    }
}

void dn_settle(dn_lighthouse *lighthouse) {
    regroup(lighthouse);
    if (!lighthouse->founded || lighthouse->ending || dn_paused(lighthouse) ||
        lighthouse->voter_count < lighthouse->member_count)
        return;
    dn_decide(lighthouse);
    regroup(lighthouse);
    dn_deal(lighthouse);
}

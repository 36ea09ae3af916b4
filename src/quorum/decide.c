/* The one outcome of an attempt, from the votes of every rank of every member (Q1). */
#include "base/memory.h"
#include "quorum/run.h"

/* A run that is asked to stop does not wait for ever for a commit that keeps failing. */
#define FAILURES_BEFORE_STOP 3
/* Beyond this, a lease is too long to suspect whole, and its first microbatches stand for it. */
#define MAX_BLAMED 1024

static const dn_vote *digest_vote(const dn_replica *replica, uint32_t rank) {
    const dn_vote *vote = &replica->ranks[rank].vote;
    return replica->holder && vote->has_digest ? vote : NULL;
}

static bool digests_agree(const dn_lighthouse *lighthouse, uint32_t rank) {
    const dn_vote *first = NULL;
    DN_EACH_MEMBER(lighthouse, replica) {
        const dn_vote *vote = digest_vote(replica, rank);
        if (vote && first && vote->digest != first->digest)
            return false;
        first = first ? first : vote;
    }
    return true;
}

/* The most common digest; in a tie, that of the replica that has served longest. */
static uint64_t leading_digest(const dn_lighthouse *lighthouse, uint32_t rank) {
    dn_map counts = {0};
    DN_EACH_MEMBER(lighthouse, replica) {
        const dn_vote *vote = digest_vote(replica, rank);
        if (vote)
            dn_map_put(&counts, vote->digest,
                       (void *)((uintptr_t)dn_map_get(&counts, vote->digest) + 1));
    }
    uint64_t digest = 0, since = 0;
    uintptr_t most = 0;
    DN_EACH_MEMBER(lighthouse, replica) {
        const dn_vote *vote = digest_vote(replica, rank);
        uintptr_t count = vote ? (uintptr_t)dn_map_get(&counts, vote->digest) : 0;
        if (vote && (count > most || (count == most && replica->since < since))) {
            most = count;
            digest = vote->digest;
            since = replica->since;
        }
    }
    dn_map_free(&counts);
    return digest;
}

static bool evict_diverged(dn_lighthouse *lighthouse) {
    bool any = false;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++) {
        if (digests_agree(lighthouse, rank))
            continue;
        any = true;
        uint64_t digest = leading_digest(lighthouse, rank);
        DN_EACH_MEMBER(lighthouse, replica) {
            const dn_vote *vote = digest_vote(replica, rank);
            replica->diverged |= vote && vote->digest != digest;
        }
    }
    if (!any)
        return false;
    DN_EACH_MEMBER(lighthouse, replica) {
        if (replica->diverged)
            dn_evict(lighthouse, replica, DN_DIVERGED);
    }
    return true;
}

static bool voted_nonfinite(const dn_lighthouse *lighthouse, const dn_replica *replica) {
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        if (replica->ranks[rank].vote.nonfinite)
            return true;
    return false;
}

/* The microbatches that its ranks name, or else its lease. */
static void assign_blame(const dn_lighthouse *lighthouse, dn_replica *replica) {
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++) {
        const dn_vote *vote = &replica->ranks[rank].vote;
        if (vote->nonfinite && dn_batches_has(&replica->lease, vote->microbatch) &&
            !dn_batches_has(&replica->blame, vote->microbatch))
            dn_batches_add(&replica->blame, vote->microbatch);
    }
    if (!replica->blame.count)
        for (size_t i = 0; i < DN_MIN(replica->lease.count, MAX_BLAMED); i++)
            dn_batches_add(&replica->blame, replica->lease.numbers[i]);
}

static uint64_t first_suspect(const dn_lighthouse *lighthouse, const dn_replica *replica) {
    for (size_t i = 0; i < replica->blame.count; i++)
        if (dn_batches_has(&lighthouse->suspects, replica->blame.numbers[i]))
            return replica->blame.numbers[i];
    return DN_NO_BATCH;
}

static void name_nonfinite(dn_lighthouse *lighthouse, const dn_replica *replica) {
    dn_event event = dn_event_about(lighthouse, replica, DN_EVENT_NONFINITE);
    event.microbatch = replica->blame.count == 1 ? replica->blame.numbers[0] : DN_NO_BATCH;
    dn_emit(lighthouse, event);
}

/* Q6. The replica keeps its place but computes nothing until its microbatch is tried elsewhere. */
static void bench(dn_lighthouse *lighthouse, dn_replica *replica) {
    assign_blame(lighthouse, replica);
    uint64_t twice = first_suspect(lighthouse, replica);
    if (twice != DN_NO_BATCH) {
        dn_emit(lighthouse, (dn_event){.kind = DN_EVENT_POISONED, .microbatch = twice});
        lighthouse->poison = twice;
        dn_finish(lighthouse, DN_POISONED);
        return;
    }
    name_nonfinite(lighthouse, replica);
    dn_batches_add_all(&lighthouse->suspects, &replica->blame);
    dn_ledger_take_back(&lighthouse->ledger, &replica->lease);
    replica->benched = true;
    replica->dealt = false;
    replica->deal++;
    dn_set_contributing(lighthouse, replica, false);
}

static void judge_nonfinite(dn_lighthouse *lighthouse) {
    bool sound_holder = false;
    DN_EACH_MEMBER(lighthouse, replica) {
        sound_holder |= replica->holder && !voted_nonfinite(lighthouse, replica);
    }
    DN_EACH_MEMBER(lighthouse, replica) {
        bool again = replica->spoiled;
        replica->spoiled = voted_nonfinite(lighthouse, replica);
        if (!replica->spoiled || lighthouse->ending)
            continue;
        if (replica->lease.count) {
            bench(lighthouse, replica);
            continue;
        }
        /* With no ledger there is nothing to try elsewhere, and a scaled loss overflows now and
         * then by design: only a second time in a row tells against the replica. */
        name_nonfinite(lighthouse, replica);
        replica->deal++;
        if (again && sound_holder)
            dn_evict(lighthouse, replica, DN_NAN);
    }
}

static void reject(dn_lighthouse *lighthouse) {
    lighthouse->failures++;
    lighthouse->needs_epoch = true;
    if (!evict_diverged(lighthouse))
        judge_nonfinite(lighthouse);
    if (lighthouse->stopping && !lighthouse->ending && lighthouse->failures >= FAILURES_BEFORE_STOP)
        dn_finish(lighthouse, DN_STOPPED);
}

static void take_contribution(dn_lighthouse *lighthouse, dn_replica *replica, dn_event *event,
                              double *loss_weight) {
    const dn_vote *lead = &replica->ranks[0].vote;
    size_t used = lighthouse->terms.exact ? replica->lease.count : lead->used;
    dn_batches_move(&replica->lease, DN_MIN(used, replica->lease.count), &event->batches);
    dn_batches_add(&event->slots, replica->slot);
    replica->want = lead->want;
    replica->proven = true;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++) {
        const dn_vote *vote = &replica->ranks[rank].vote;
        double weight = (double)DN_MAX(vote->tokens, 1);
        event->tokens += vote->tokens;
        if (vote->has_loss) {
            event->loss += weight * vote->loss;
            *loss_weight += weight;
        }
    }
}

static void clear_suspects(dn_lighthouse *lighthouse, const dn_batches *committed) {
    for (size_t i = 0; i < committed->count && lighthouse->suspects.count; i++)
        dn_batches_remove(&lighthouse->suspects, committed->numbers[i]);
}

static void commit(dn_lighthouse *lighthouse) {
    dn_event event = {.kind = DN_EVENT_COMMIT};
    double loss_weight = 0;
    dn_time_round(lighthouse);
    DN_EACH_MEMBER(lighthouse, replica) {
        replica->spoiled = false;
        if (replica->contributing)
            take_contribution(lighthouse, replica, &event, &loss_weight);
        dn_set_contributing(lighthouse, replica, !replica->benched);
    }
    event.has_loss = loss_weight > 0;
    event.loss = event.has_loss ? event.loss / loss_weight : 0;
    clear_suspects(lighthouse, &event.batches);
    lighthouse->step += dn_coming_steps(lighthouse);
    lighthouse->commits++;
    lighthouse->failures = 0;
    dn_emit(lighthouse, event);
    dn_clear_votes(lighthouse);
    dn_open_round(lighthouse);

    DN_EACH_MEMBER(lighthouse, replica) {
        if (replica->benched && !lighthouse->ending &&
            first_suspect(lighthouse, replica) == DN_NO_BATCH)
            dn_evict(lighthouse, replica, DN_NAN);
    }
}

void dn_decide(dn_lighthouse *lighthouse) {
    bool ok = true, shrink_only = false;
    DN_EACH_MEMBER(lighthouse, replica) {
        for (uint32_t rank = 0; rank < lighthouse->ranks; rank++) {
            const dn_vote *vote = &replica->ranks[rank].vote;
            ok &= vote->ok && !vote->nonfinite;
            shrink_only |= vote->shrink_only;
        }
    }
    if (!ok && dn_mend_partition(lighthouse))
        return;
    lighthouse->mend_by_ns = 0;
    for (uint32_t rank = 0; rank < lighthouse->ranks && ok; rank++)
        ok = digests_agree(lighthouse, rank);
    if (ok)
        commit(lighthouse);
    else
        reject(lighthouse);
    if (!shrink_only && lighthouse->holder_count)
        dn_admit(lighthouse, true);
}

/* A training program whose weights and gradients are hashes, so that any mix-up shows. */
#include "simulator.h"

uint64_t gradient_of(uint64_t weights, uint64_t source) {
    return dn_mix(weights ^ dn_mix(source + 1));
}

uint64_t updated(uint64_t weights, uint64_t sum) {
    return dn_mix(weights + sum);
}

static void join(world *w, process *p) {
    if (!p->member.serial)
        return;
    const dn_buffer *checkpoints = w->truth.checkpoints;
    bool founding = p->member.welcome.founding;
    if (founding && !p->life->checkpoint)
        p->life->checkpoint = &checkpoints[pick(w, w->truth.checkpoint_count)];
    dn_entry entry = {
        .terms = w->terms,
        .position = founding ? *p->life->checkpoint : checkpoints[0],
        .init_sync = w->init_sync,
        .contribute = one_in(w, 2),
        .at_once = one_in(w, 4),
    };
    if (founding) {
        dn_position position;
        DN_ASSERT(dn_position_read(&position, entry.position.data, entry.position.size));
        dn_batches_free(&position.ledger.queue);
        p->has_state = true;
        p->commits = position.commits;
        p->weights = w->truth.weights[position.commits][p->rank];
    }
    dn_member_enter(&p->member, &entry);
    p->stage = AWAITING;
}

static void forget_work(process *p) {
    p->computed.count = 0;
    p->own = (gradient){0};
}

static void apply(world *w, process *p) {
    p->weights = updated(p->weights, p->result.sum);
    p->commits++;
    p->has_contributed |= p->contributing;
    oracle_check_applied(w, p);
    forget_work(p);
    if (p->rank || p->ticket || !one_in(w, 4))
        return;
    dn_blob_set(&p->draft, p->member.plan.position.data, p->member.plan.position.size);
    p->ticket = dn_member_confirm(&p->member);
    p->asked_when_evicted = p->life->evicted;
}

static void adopt_plan(world *w, process *p) {
    const dn_plan *plan = &p->member.plan;
    if (plan->deal != p->plan.deal)
        forget_work(p);
    bool grew = p->computed.count <= plan->batches.count;
    for (size_t i = 0; grew && i < p->computed.count; i++)
        grew = p->computed.numbers[i] == plan->batches.numbers[i];
    require(w, grew, "Q5", "a computed microbatch was taken away unannounced");
    dn_batches batches = p->plan.batches;
    batches.count = 0;
    dn_batches_add_all(&batches, &plan->batches);
    p->plan = *plan;
    p->plan.position = (dn_buffer){0};
    p->plan.batches = batches;
    p->contributing = dn_member_self(&p->member)->contributing;
}

static void await_plan(world *w, process *p) {
    if (!dn_member_take_plan(&p->member))
        return;
    const dn_plan *plan = &p->member.plan;
    if (!p->plan.epoch && !dn_member_self(&p->member)->holder)
        p->has_state = false;
    if (p->has_state && plan->commits > p->commits)
        apply(w, p);
    if (plan->ending) {
        p->stage = FINISHED;
        return;
    }
    adopt_plan(w, p);
    p->stage = p->has_state ? COMPUTING : HEALING;
    dn_member_progress(&p->member, p->has_state ? DN_WORKING : DN_BUSY);
}

static const process *peer_in(const world *w, const process *p, uint32_t slot) {
    const life *peer = life_of(w, slot, p->member.roster.peers[slot].incarnation);
    return peer ? &peer->ranks[p->rank] : NULL;
}

/* Each rank heals by itself, and takes its time, so a replica is often half healed. */
static void heal(world *w, process *p) {
    uint32_t slot = (uint32_t)pick(w, p->member.roster.count);
    const process *donor = p->member.roster.peers[slot].holder ? peer_in(w, p, slot) : NULL;
    if (p->member.plan.ending)
        p->stage = AWAITING;
    if (!donor || donor->dead || !donor->has_state || donor->commits != p->plan.commits)
        return;
    p->has_state = true;
    p->commits = donor->commits;
    p->weights = donor->weights;
    p->flipped = donor->flipped;
    w->counts->heals++;
    if (one_in(w, 2))
        dn_member_healed(&p->member);
    p->stage = AWAITING;
}

static size_t used_batches(const world *w, const process *p) {
    size_t count = p->plan.batches.count;
    return count - (w->carries && !p->plan.last && count > 1);
}

static void add_gradient(world *w, process *p, uint64_t source, uint64_t batch) {
    p->own.sum += gradient_of(p->weights, source);
    if (p->own.nonfinite || !(p->struck || (batch != DN_NO_BATCH && batch == w->poison)))
        return;
    p->struck = false;
    p->own.nonfinite = true;
    p->life->was_nonfinite = true;
    p->bad_batch = one_in(w, 3) ? DN_NO_BATCH : batch;
}

static void compute(world *w, process *p) {
    dn_member_progress(&p->member, DN_WORKING);
    if (p->computed.count < used_batches(w, p)) {
        uint64_t batch = p->plan.batches.numbers[p->computed.count];
        add_gradient(w, p, batch, batch);
        dn_batches_add(&p->computed, batch);
        return;
    }
    if (!w->terms.microbatches && p->contributing && !p->own.sum)
        add_gradient(w, p, p->member.welcome.slot, DN_NO_BATCH);
    p->given = p->own;
    p->given.epoch = p->plan.epoch;
    p->given.commits = p->plan.commits;
    p->stage = REDUCING;
    dn_member_progress(&p->member, DN_WAITING);
}

static uint64_t find_cut_off(const world *w, const process *p) {
    uint64_t members = 0, bit = 1;
    for (uint32_t slot = 0; w->now_ns < w->island_until_ns && slot < p->member.roster.count;
         slot++) {
        const dn_peer *line = &p->member.roster.peers[slot];
        if (!line->incarnation || !line->inside)
            continue;
        life *peer = life_of(w, slot, line->incarnation);
        if (peer && (w->island >> peer->seat ^ w->island >> p->life->seat) & 1) {
            members |= bit;
            peer->was_cut_off = p->life->was_cut_off = true;
        }
        bit <<= 1;
    }
    return members;
}

static void vote(world *w, process *p, bool ok) {
    dn_vote vote = {
        .epoch = p->plan.epoch,
        .commits = p->plan.commits,
        .ok = ok,
        .nonfinite = p->own.nonfinite,
        .microbatch = p->bad_batch,
        .cut_off = ok || one_in(w, 4) ? 0 : find_cut_off(w, p),
        .shrink_only = one_in(w, 8),
        .has_digest = true,
        .digest = p->weights,
        .used = (uint32_t)p->computed.count,
        .want =
            w->carries ? w->terms.microbatches * w->terms.steps_per_commit + 1 : DN_DEFAULT_COUNT,
    };
    for (size_t i = 0; vote.nonfinite && i < p->plan.batches.count; i++)
        if (vote.microbatch == DN_NO_BATCH || vote.microbatch == p->plan.batches.numbers[i])
            w->truth.failures[p->plan.batches.numbers[i]]++;
    p->vote = vote;
    p->vote_quorum_id = p->plan.quorum_id;
    dn_member_vote(&p->member, &vote);
    p->stage = AWAITING;
}

/* A peer's death is not always noticed here, and neither is a sum that is not finite. */
static void reduce(world *w, process *p) {
    if (p->member.live_epoch > p->plan.epoch || find_cut_off(w, p) ||
        (!w->calm && one_in(w, 300))) {
        vote(w, p, false);
        return;
    }
    gradient result = {0};
    for (uint32_t slot = 0; slot < p->member.roster.count; slot++) {
        const dn_peer *line = &p->member.roster.peers[slot];
        if (!line->incarnation || !line->inside)
            continue;
        const process *peer = peer_in(w, p, slot);
        if (peer && peer->dead && one_in(w, 8)) {
            vote(w, p, false);
            return;
        }
        if (!peer || peer->given.epoch != p->plan.epoch || peer->given.commits != p->plan.commits)
            return;
        result.sum += peer->given.sum;
        result.nonfinite |= peer->given.nonfinite;
    }
    p->result = result;
    vote(w, p, !result.nonfinite || !one_in(w, 4));
}

void trainer_act(world *w, process *p) {
    if (p->stage != DEADLOCKED && p->ticket && p->member.confirmations >= p->ticket) {
        oracle_publish(w, p);
        p->ticket = 0;
    }
    switch (p->stage) {
    case JOINING:
        join(w, p);
        break;
    case AWAITING:
        await_plan(w, p);
        break;
    case HEALING:
        heal(w, p);
        break;
    case COMPUTING:
        compute(w, p);
        break;
    case REDUCING:
        reduce(w, p);
        break;
    default:
        break;
    }
}

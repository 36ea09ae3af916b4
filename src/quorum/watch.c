/* Finds replicas that are silent, or whose heartbeats show no progress. */
#include "base/clock.h"
#include "base/memory.h"
#include "quorum/run.h"

/* For what has no usual length: connecting, healing, saving, and a run's first step. */
#define PATIENCE_NS (30 * 60 * DN_SECOND)
/* With no supervisor an eviction costs more, and scripts pause without saying so. */
#define SUPERVISED_FLOOR_NS (10 * DN_SECOND)
#define STANDALONE_FLOOR_NS (60 * DN_SECOND)
#define STEPS_IN_HANG 10
#define FIRST_STEPS_IN_HANG 4
#define HANGS_IN_WAIT 3
#define MAX_DOUBLINGS 16u

enum health { RESPONSIVE, DOUBTFUL, SILENT, HUNG };

uint64_t dn_lighthouse_period_ns(const dn_lighthouse *lighthouse) {
    const dn_lighthouse_options *options = &lighthouse->options;
    uint64_t period_ns = DN_MIN(options->heartbeat_timeout_ns / 8, DN_SECOND / 2);
    if (options->hang_timeout_ns)
        period_ns = DN_MIN(period_ns, options->hang_timeout_ns / 8);
    if (!lighthouse->founded)
        period_ns = DN_MIN(period_ns, DN_MAX(options->join_timeout_ns / 4, 10 * DN_MILLISECOND));
    return DN_MAX(period_ns, DN_MILLISECOND);
}

void dn_time_round(dn_lighthouse *lighthouse) {
    uint64_t round_ns = DN_MAX(lighthouse->now_ns - lighthouse->round_start_ns, 1);
    uint64_t step_ns = round_ns / DN_MAX(dn_coming_steps(lighthouse), 1);
    if (!lighthouse->first_step_ns)
        lighthouse->first_step_ns = round_ns;
    /* A round that met a fault holds the time that it took to find it. */
    if (!lighthouse->round_disturbed || !lighthouse->step_ns)
        lighthouse->step_ns = DN_MAX(step_ns, lighthouse->step_ns - lighthouse->step_ns / 8);
    lighthouse->round_start_ns = lighthouse->now_ns;
    lighthouse->round_disturbed = false;
}

static uint64_t hang_limit_ns(const dn_lighthouse *lighthouse, const dn_replica *replica) {
    const dn_lighthouse_options *options = &lighthouse->options;
    uint64_t limit_ns = options->hang_timeout_ns;
    if (!limit_ns)
        limit_ns = DN_MAX(options->replicas ? SUPERVISED_FLOOR_NS : STANDALONE_FLOOR_NS,
                          STEPS_IN_HANG * lighthouse->step_ns);
    bool patient = replica->phase != DN_INSIDE || !lighthouse->first_step_ns;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        patient |= replica->ranks[rank].heartbeat.activity == DN_BUSY;
    if (patient)
        return DN_MAX(limit_ns, PATIENCE_NS);
    if (!replica->proven)
        return DN_MAX(limit_ns, FIRST_STEPS_IN_HANG * lighthouse->first_step_ns);
    return limit_ns;
}

/* Once the collective is aborted, or has ended for a whole replica, nobody can be waiting in it. */
static bool waits_for_peers(const dn_lighthouse *lighthouse, const dn_rank *rank) {
    return !rank->voted && rank->heartbeat.activity == DN_WAITING &&
           rank->heartbeat.epoch == lighthouse->epoch && !lighthouse->aborted &&
           !lighthouse->voter_count;
}

static uint32_t count_waiting(const dn_lighthouse *lighthouse, const dn_replica *replica) {
    uint32_t waiting = 0;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        waiting += waits_for_peers(lighthouse, &replica->ranks[rank]);
    return waiting;
}

/* When all wait for each other, an abort shows who is stuck: the others vote. In case the
 * collective is only slow, each further attempt gets twice as long. */
static void break_standstill(dn_lighthouse *lighthouse) {
    uint64_t limit_ns = 0;
    bool standstill = !lighthouse->voter_count && !lighthouse->ending && !dn_paused(lighthouse);
    DN_EACH_MEMBER(lighthouse, replica) {
        standstill &=
            count_waiting(lighthouse, replica) + replica->voted_ranks == lighthouse->ranks;
        limit_ns = DN_MAX(limit_ns, hang_limit_ns(lighthouse, replica));
    }
    uint64_t still_ns = lighthouse->now_ns - lighthouse->moved_ns;
    if (!standstill || !lighthouse->member_count)
        lighthouse->moved_ns = lighthouse->now_ns;
    else if (still_ns / HANGS_IN_WAIT / lighthouse->terms.steps_per_commit >>
             DN_MIN(lighthouse->failures, MAX_DOUBLINGS) > limit_ns)
        dn_abort_epoch(lighthouse);
}

static enum health grade(uint64_t idle_ns, uint64_t limit_ns, enum health beyond) {
    if (idle_ns > limit_ns)
        return beyond;
    return idle_ns > limit_ns / 2 ? DOUBTFUL : RESPONSIVE;
}

/* It has not yet come back to this term, so nothing is known of its progress. */
static bool is_absent(const dn_lighthouse *lighthouse, const dn_replica *replica) {
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        if (!replica->ranks[rank].caller)
            return replica->phase != DN_CONNECTING;
    return false;
}

static enum health check_progress(const dn_lighthouse *lighthouse, dn_replica *replica) {
    uint32_t waiting = count_waiting(lighthouse, replica);
    bool excused = replica->phase == DN_INSIDE ? waiting + replica->voted_ranks == lighthouse->ranks
                                               : replica->entered_ranks == lighthouse->ranks;
    if (excused || lighthouse->ending || dn_paused(lighthouse))
        replica->progress_ns = lighthouse->now_ns;
    /* Its other ranks may be held up by one that waits for the real culprit, who must go first. */
    uint64_t idle_ns = (lighthouse->now_ns - replica->progress_ns) / (waiting ? HANGS_IN_WAIT : 1);
    return grade(idle_ns, hang_limit_ns(lighthouse, replica), HUNG);
}

static enum health check(const dn_lighthouse *lighthouse, dn_replica *replica) {
    uint64_t quiet_ns = 0;
    if (replica->phase != DN_CONNECTING)
        for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
            quiet_ns = DN_MAX(quiet_ns, lighthouse->now_ns - replica->ranks[rank].heard_ns);
    enum health heartbeats = grade(quiet_ns, lighthouse->options.heartbeat_timeout_ns, SILENT);
    enum health progress =
        is_absent(lighthouse, replica) ? DOUBTFUL : check_progress(lighthouse, replica);
    return heartbeats == SILENT ? SILENT : DN_MAX(heartbeats, progress);
}

/* Replicas that were stalled together rarely wake at the same instant. */
static void give_stalled_more_time(dn_lighthouse *lighthouse) {
    DN_EACH_REPLICA(lighthouse, replica) {
        if (!replica->stalled)
            continue;
        replica->stalled = false;
        replica->progress_ns = lighthouse->now_ns;
        for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
            replica->ranks[rank].heard_ns = lighthouse->now_ns;
    }
}

void dn_watch(dn_lighthouse *lighthouse) {
    break_standstill(lighthouse);
    bool responsive_holder = false;
    DN_EACH_REPLICA(lighthouse, replica) {
        responsive_holder |= check(lighthouse, replica) == RESPONSIVE && replica->holder;
    }
    if (responsive_holder)
        give_stalled_more_time(lighthouse);
    DN_EACH_REPLICA(lighthouse, replica) {
        enum health health = check(lighthouse, replica);
        uint8_t reason = health == SILENT ? DN_SILENT : DN_HANG;
        /* With no supervisor to confirm a death, one that stays away is taken for dead. */
        bool abandoned = !lighthouse->options.replicas && is_absent(lighthouse, replica);
        if (health < SILENT) {
            replica->stalled = false;
        } else if (!replica->holder || responsive_holder || abandoned) {
            dn_evict(lighthouse, replica, reason);
        } else if (!replica->stalled) {
            /* Silence is not death, so it never costs the state (Q2). */
            dn_event event = dn_event_about(lighthouse, replica, DN_EVENT_STALLED);
            event.reason = reason;
            dn_emit(lighthouse, event);
            replica->stalled = true;
        }
    }
}

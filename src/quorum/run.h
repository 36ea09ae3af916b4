/* The Lighthouse's state, shared by the files that make up its state machine. */
#ifndef DN_QUORUM_RUN_H
#define DN_QUORUM_RUN_H

#include "base/map.h"
#include "quorum/lighthouse.h"
#include "quorum/roll_call.h"

/* Fields below a line "Not saved" are said again by members when they reconnect, or are rebuilt. */

typedef struct dn_rank {
    uint64_t nonce; /* 0 until it first connects */
    dn_buffer data;
    /* Not saved. */
    dn_caller *caller;
    bool entered;
    bool healed;
    bool voted;
    dn_vote vote;
    dn_heartbeat heartbeat;
    uint64_t heard_ns;
} dn_rank;

enum dn_phase { DN_CONNECTING, DN_OUTSIDE, DN_INSIDE, DN_PHASES };

typedef struct dn_replica {
    uint32_t slot;
    dn_buffer name;
    uint64_t since;
    uint8_t phase;
    bool founding;
    bool holder;
    bool contributing;
    bool dealt;   /* has its microbatches for the coming commit */
    bool proven;  /* has contributed to a commit */
    bool benched; /* until the microbatches in `blame` are tried elsewhere */
    bool spoiled; /* its last vote was non-finite */
    uint32_t want;
    uint64_t deal;
    dn_batches lease;
    dn_batches blame;
    /* Not saved, but for parts of `ranks`. */
    uint32_t known_ranks;
    uint32_t entered_ranks;
    uint32_t healed_ranks;
    uint32_t voted_ranks;
    dn_entry entry; /* rank 0's */
    uint64_t progress_ns;
    bool stalled;
    bool diverged;
    dn_rank ranks[];
} dn_replica;

typedef struct dn_slot {
    uint64_t incarnation; /* the present or last one: none up to it may connect anew (Q3) */
    uint64_t token;
    uint8_t reason; /* for the last eviction */
    bool given_up;
    dn_replica *replica;
    /* Not saved. */
    uint64_t revision;
} dn_slot;

struct dn_lighthouse {
    uint64_t run_id;
    uint64_t term;
    uint64_t event_count;
    uint64_t quorum_id;
    uint64_t epoch;
    uint64_t commits;
    uint64_t step;
    uint64_t first_batch;
    uint32_t failures;
    uint32_t ranks; /* of each replica */
    uint8_t ending;
    uint64_t poison;
    bool founded;
    bool stopping;
    bool delivered; /* a holder left in good order after the end */
    dn_terms terms;
    dn_ledger ledger;
    dn_batches suspects; /* gave a non-finite gradient once */
    dn_buffer position;
    uint64_t step_ns;
    uint64_t first_step_ns;
    dn_slot *slots;
    uint32_t slot_count;

    /* Not saved. */
    dn_lighthouse_options options;
    size_t slot_capacity;
    uint32_t first_free_slot; /* none below it is free */
    dn_map tokens;            /* to the slot's number plus one */
    uint32_t replica_count;
    uint32_t member_count;
    uint32_t holder_count;
    uint32_t voter_count; /* members whose ranks have all voted */
    uint8_t holder_reason;
    bool aborted;

    uint64_t now_ns;
    double unix_time;
    uint64_t moved_ns; /* when a member last did anything but wait */
    uint64_t round_start_ns;
    bool round_disturbed;
    uint64_t mend_by_ns; /* 0 unless the last attempt failed for a cut between members */
    bool offered;
    uint64_t first_offer_ns;

    /* What the next flush has to do. */
    bool may_admit;
    bool members_changed;
    bool needs_epoch;
    bool needs_save;
    bool needs_plans;
    uint64_t revision;
    dn_buffer events;
    dn_caller **owed;
    size_t owed_count;
    size_t owed_capacity;

    dn_buffer scratch;
    dn_roll_call roll_call;
};

/* Visits replicas by slot. The body may evict the one that it has.
 * NOLINTBEGIN(bugprone-macro-parentheses): `replica` is a name to declare. */
#define DN_EACH_REPLICA(lighthouse, replica)                                                       \
    for (dn_replica *replica = dn_replica_from(lighthouse, 0), *following;                         \
         replica && (following = dn_replica_from(lighthouse, replica->slot + 1), true);            \
         replica = following)

#define DN_EACH_MEMBER(lighthouse, replica)                                                        \
    DN_EACH_REPLICA(lighthouse, replica) if (replica->phase == DN_INSIDE)
/* NOLINTEND(bugprone-macro-parentheses) */

static inline dn_replica *dn_replica_from(const dn_lighthouse *lighthouse, uint32_t slot) {
    for (; slot < lighthouse->slot_count; slot++)
        if (lighthouse->slots[slot].replica)
            return lighthouse->slots[slot].replica;
    return NULL;
}

/* roster.c: who is there. */
dn_slot *dn_slot_at(dn_lighthouse *lighthouse, uint32_t slot);
dn_replica *dn_replica_add(dn_lighthouse *lighthouse, uint32_t slot);
void dn_replica_free(const dn_lighthouse *lighthouse, dn_replica *replica);
/* Its line in the roster has changed. */
void dn_replica_touch(dn_lighthouse *lighthouse, const dn_replica *replica);
void dn_replica_hold(dn_lighthouse *lighthouse, dn_replica *replica);
void dn_evict(dn_lighthouse *lighthouse, dn_replica *replica, uint8_t reason);
void dn_refuse_evicted(dn_lighthouse *lighthouse, dn_caller *caller, uint32_t slot,
                       uint64_t incarnation, uint8_t reason);
/* Numbers and dates the event, and frees its lists. */
void dn_emit(dn_lighthouse *lighthouse, dn_event event);
dn_event dn_event_about(const dn_lighthouse *lighthouse, const dn_replica *replica, uint8_t kind);

/* quorum.c: forming quorums. */
void dn_settle(dn_lighthouse *lighthouse);
void dn_admit(dn_lighthouse *lighthouse, bool all);
void dn_finish(dn_lighthouse *lighthouse, uint8_t ending);
void dn_abort_epoch(dn_lighthouse *lighthouse);
void dn_clear_votes(dn_lighthouse *lighthouse);
bool dn_paused(const dn_lighthouse *lighthouse);

/* decide.c: the outcome of an attempt on which all have voted. */
void dn_decide(dn_lighthouse *lighthouse);

/* partition.c: returns whether members of a failed attempt could not reach each other. Then it is
 * tried again, and no vote counts; if the cut lasts, without those on the worse side of it. */
bool dn_mend_partition(dn_lighthouse *lighthouse);

/* deal.c: who computes what. */
uint32_t dn_coming_steps(const dn_lighthouse *lighthouse);
/* Records the position, and opens the commit after it. */
void dn_open_round(dn_lighthouse *lighthouse);
void dn_deal(dn_lighthouse *lighthouse);
void dn_set_contributing(dn_lighthouse *lighthouse, dn_replica *replica, bool contributing);

/* watch.c: silence and hangs. */
void dn_watch(dn_lighthouse *lighthouse);
void dn_time_round(dn_lighthouse *lighthouse);

/* publish.c: what goes out. */
/* Starts a frame among the caller's replies; end it with dn_frame_end. */
size_t dn_reply_begin(dn_lighthouse *lighthouse, dn_caller *caller, uint8_t type);
void dn_owe(dn_lighthouse *lighthouse, dn_caller *caller);
void dn_forget_caller(dn_lighthouse *lighthouse, dn_caller *caller);
/* The caller's last message. Frees `text`. */
void dn_refuse(dn_lighthouse *lighthouse, dn_caller *caller, danaus_status status, char *text);
void dn_publish(dn_lighthouse *lighthouse, const dn_outlet *outlet);

/* snapshot.c */
void dn_code_run(dn_codec *codec, dn_lighthouse *lighthouse);

#endif /* DN_QUORUM_RUN_H */

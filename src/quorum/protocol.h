/* What members and the Lighthouse say to each other.
 *
 * Each message states facts rather than changes, so after a reconnection both sides just say their
 * latest again. The one exception is the roster in a plan, which is whole only the first time. */
#ifndef DN_QUORUM_PROTOCOL_H
#define DN_QUORUM_PROTOCOL_H

#include "quorum/ledger.h"

#define DN_QUORUM_PURPOSE "Lighthouse"
#define DN_QUORUM_VERSION 2
#define DN_MAX_REPLICAS 65536
#define DN_MAX_RANKS 65536
#define DN_MAX_NAME 1024
#define DN_MAX_RANK_DATA 1024
#define DN_MAX_FRAME (64u << 20)
#define DN_ANY_SLOT UINT32_MAX
#define DN_DEFAULT_COUNT UINT32_MAX

enum dn_quorum_message {
    /* To the Lighthouse. */
    DN_SAY_HELLO,
    DN_SAY_ENTER,
    DN_SAY_VOTE,
    DN_SAY_HEALED,
    DN_SAY_HEARTBEAT,
    DN_SAY_CONFIRM,
    DN_SAY_LEAVE,
    DN_SAY_PRESENT,
    DN_SAY_ROLL_CALL,
    /* From it. */
    DN_SAY_REFUSAL = 64,
    DN_SAY_WELCOME,
    DN_SAY_PLAN,
    DN_SAY_CONFIRMED,
    DN_SAY_ROLL,
};

typedef struct dn_hello {
    uint32_t slot;
    uint64_t incarnation; /* with DN_ANY_SLOT, a token that the replica's ranks share */
    uint32_t rank;
    uint32_t ranks;
    uint64_t nonce; /* tells a reconnection from a second process that claims the rank */
    dn_buffer name;
    dn_buffer data;
    /* What the member has heard so far, or zeros: a Lighthouse that knows less must not decide. */
    uint64_t run_id;
    uint64_t term;
    uint64_t epoch;
    uint64_t commits;
    uint32_t given_slot;
    uint64_t given_incarnation;
} dn_hello;

/* How microbatches are dealt. */
typedef struct dn_terms {
    uint32_t microbatches;
    uint32_t steps_per_commit;
    bool exact;
} dn_terms;

typedef struct dn_entry {
    dn_terms terms;
    dn_buffer position;
    bool init_sync;
    bool contribute;
    bool at_once;
} dn_entry;

typedef struct dn_vote {
    uint64_t epoch;
    uint64_t commits;
    bool ok;
    bool nonfinite;
    bool shrink_only;
    bool has_loss;
    bool has_digest;
    uint32_t used; /* or DN_DEFAULT_COUNT */
    uint32_t want; /* or DN_DEFAULT_COUNT */
    uint64_t tokens;
    uint64_t microbatch; /* or DN_NO_BATCH */
    uint64_t digest;
    uint64_t cut_off; /* a bit for each member that it could not reach, in the order of slots */
    double loss;
} dn_vote;

enum dn_activity { DN_WORKING, DN_WAITING, DN_BUSY, DN_ACTIVITIES };

typedef struct dn_heartbeat {
    uint64_t progress;
    uint64_t epoch; /* in which the activity began */
    uint8_t activity;
} dn_heartbeat;

/* Followed by a blob of data for each of the replica's ranks. */
typedef struct dn_welcome {
    uint64_t run_id;
    uint64_t term;
    uint32_t slot;
    uint64_t incarnation;
    uint64_t heartbeat_ns;
    bool founding;
} dn_welcome;

enum dn_ending { DN_RUNNING, DN_DONE, DN_STOPPED, DN_POISONED, DN_ENDINGS };

/* Followed by changes to the roster: for each, a slot and a dn_peer. */
typedef struct dn_plan {
    uint64_t quorum_id;
    uint64_t epoch;
    uint64_t commits;
    uint64_t step;
    uint64_t first_batch;
    uint64_t commit_ns; /* the usual time between commits, or 0 */
    uint32_t steps;
    uint32_t failures;
    bool aborted;
    bool paused;
    bool last;
    uint8_t ending;
    uint64_t poison; /* the microbatch, with DN_POISONED */
    dn_buffer position;
    uint64_t deal;
    dn_batches batches;
} dn_plan;

typedef struct dn_peer {
    uint64_t incarnation; /* 0 in a slot that is free */
    uint64_t since;
    bool inside;
    bool holder;
    bool contributing;
    dn_buffer name;
    dn_buffer data;
} dn_peer;

/* Returns false, having read no further, if the sender speaks another version. */
bool dn_code_version(dn_codec *codec);
void dn_code_hello(dn_codec *codec, dn_hello *hello);
void dn_code_terms(dn_codec *codec, dn_terms *terms);
void dn_code_entry(dn_codec *codec, dn_entry *entry);
void dn_code_vote(dn_codec *codec, dn_vote *vote);
void dn_code_heartbeat(dn_codec *codec, dn_heartbeat *heartbeat);
void dn_code_welcome(dn_codec *codec, dn_welcome *welcome);
void dn_code_plan(dn_codec *codec, dn_plan *plan);
void dn_code_peer(dn_codec *codec, dn_peer *peer);

bool dn_terms_valid(const dn_terms *terms);
const char *dn_ending_name(uint8_t ending);

void dn_hello_free(dn_hello *hello);
void dn_plan_free(dn_plan *plan);
void dn_peer_free(dn_peer *peer);

#endif /* DN_QUORUM_PROTOCOL_H */

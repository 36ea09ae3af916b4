#include "quorum/protocol.h"

bool dn_code_version(dn_codec *codec) {
    uint32_t version = DN_QUORUM_VERSION;
    dn_code_u32(codec, &version);
    return version == DN_QUORUM_VERSION;
}

void dn_code_hello(dn_codec *codec, dn_hello *hello) {
    dn_code_u32(codec, &hello->slot);
    dn_code_u64(codec, &hello->incarnation);
    dn_code_u32(codec, &hello->rank);
    dn_code_u32(codec, &hello->ranks);
    dn_code_u64(codec, &hello->nonce);
    dn_code_blob(codec, &hello->name, DN_MAX_NAME);
    dn_code_blob(codec, &hello->data, DN_MAX_RANK_DATA);
    dn_code_u64(codec, &hello->run_id);
    dn_code_u64(codec, &hello->term);
    dn_code_u64(codec, &hello->epoch);
    dn_code_u64(codec, &hello->commits);
    dn_code_u32(codec, &hello->given_slot);
    dn_code_u64(codec, &hello->given_incarnation);
    dn_codec_require(codec, hello->slot < DN_MAX_REPLICAS || hello->slot == DN_ANY_SLOT);
    dn_codec_require(codec, hello->rank < hello->ranks && hello->ranks <= DN_MAX_RANKS);
    dn_codec_require(codec, hello->incarnation > 0);
}

bool dn_terms_valid(const dn_terms *terms) {
    if (terms->exact && (!terms->microbatches || terms->steps_per_commit != 1))
        return false;
    return terms->steps_per_commit > 0 &&
           (uint64_t)terms->microbatches * terms->steps_per_commit <= DN_MAX_LEASE;
}

void dn_code_terms(dn_codec *codec, dn_terms *terms) {
    dn_code_u32(codec, &terms->microbatches);
    dn_code_u32(codec, &terms->steps_per_commit);
    dn_code_bool(codec, &terms->exact);
}

void dn_code_entry(dn_codec *codec, dn_entry *entry) {
    dn_code_terms(codec, &entry->terms);
    dn_code_blob(codec, &entry->position, DN_MAX_FRAME);
    dn_code_bool(codec, &entry->init_sync);
    dn_code_bool(codec, &entry->contribute);
    dn_code_bool(codec, &entry->at_once);
    dn_codec_require(codec, dn_terms_valid(&entry->terms));
}

/* Shifted by one, so that the usual value, all ones, takes one byte. */
static void code_count(dn_codec *codec, uint32_t *count) {
    uint32_t shifted = *count + 1;
    dn_code_u32(codec, &shifted);
    dn_codec_require(codec, shifted <= DN_MAX_LEASE + 1);
    *count = shifted - 1;
}

void dn_code_vote(dn_codec *codec, dn_vote *vote) {
    dn_code_u64(codec, &vote->epoch);
    dn_code_u64(codec, &vote->commits);
    dn_code_bool(codec, &vote->ok);
    dn_code_bool(codec, &vote->shrink_only);
    code_count(codec, &vote->used);
    code_count(codec, &vote->want);
    dn_code_u64(codec, &vote->tokens);
    if (!vote->ok)
        dn_code_u64(codec, &vote->cut_off);
    dn_code_bool(codec, &vote->nonfinite);
    if (vote->nonfinite)
        dn_code_u64(codec, &vote->microbatch);
    dn_code_bool(codec, &vote->has_loss);
    if (vote->has_loss)
        dn_code_f64(codec, &vote->loss);
    dn_code_bool(codec, &vote->has_digest);
    if (vote->has_digest)
        dn_code_u64(codec, &vote->digest);
}

void dn_code_heartbeat(dn_codec *codec, dn_heartbeat *heartbeat) {
    dn_code_u64(codec, &heartbeat->progress);
    dn_code_u64(codec, &heartbeat->epoch);
    dn_code_choice(codec, &heartbeat->activity, DN_ACTIVITIES);
}

void dn_code_welcome(dn_codec *codec, dn_welcome *welcome) {
    dn_code_u64(codec, &welcome->run_id);
    dn_code_u64(codec, &welcome->term);
    dn_code_u32(codec, &welcome->slot);
    dn_code_u64(codec, &welcome->incarnation);
    dn_code_u64(codec, &welcome->heartbeat_ns);
    dn_code_bool(codec, &welcome->founding);
    dn_codec_require(codec, welcome->slot < DN_MAX_REPLICAS && welcome->heartbeat_ns > 0);
}

void dn_code_plan(dn_codec *codec, dn_plan *plan) {
    dn_code_u64(codec, &plan->quorum_id);
    dn_code_u64(codec, &plan->epoch);
    dn_code_u64(codec, &plan->commits);
    dn_code_u64(codec, &plan->step);
    dn_code_u64(codec, &plan->first_batch);
    dn_code_u64(codec, &plan->commit_ns);
    dn_code_u32(codec, &plan->steps);
    dn_code_u32(codec, &plan->failures);
    dn_code_bool(codec, &plan->aborted);
    dn_code_bool(codec, &plan->paused);
    dn_code_bool(codec, &plan->last);
    dn_code_choice(codec, &plan->ending, DN_ENDINGS);
    dn_code_u64(codec, &plan->poison);
    dn_code_blob(codec, &plan->position, DN_MAX_FRAME);
    dn_code_u64(codec, &plan->deal);
    dn_code_batches(codec, &plan->batches);
}

void dn_code_peer(dn_codec *codec, dn_peer *peer) {
    dn_code_u64(codec, &peer->incarnation);
    if (!peer->incarnation)
        return;
    dn_code_u64(codec, &peer->since);
    dn_code_bool(codec, &peer->inside);
    dn_code_bool(codec, &peer->holder);
    dn_code_bool(codec, &peer->contributing);
    dn_code_blob(codec, &peer->name, DN_MAX_NAME);
    dn_code_blob(codec, &peer->data, DN_MAX_RANK_DATA);
}

const char *dn_ending_name(uint8_t ending) {
    static const char *const names[DN_ENDINGS] = {NULL, "done", "stopped", "poisoned"};
    return names[ending];
}

void dn_hello_free(dn_hello *hello) {
    dn_buffer_free(&hello->name);
    dn_buffer_free(&hello->data);
}

void dn_plan_free(dn_plan *plan) {
    dn_buffer_free(&plan->position);
    dn_batches_free(&plan->batches);
}

void dn_peer_free(dn_peer *peer) {
    dn_buffer_free(&peer->name);
    dn_buffer_free(&peer->data);
}

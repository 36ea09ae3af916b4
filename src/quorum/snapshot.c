/* The part of the Lighthouse's state that outlives it. A change here is a new state file format. */
#include "quorum/run.h"

static void code_replica(dn_codec *codec, dn_lighthouse *lighthouse, dn_replica *replica) {
    dn_code_blob(codec, &replica->name, DN_MAX_NAME);
    dn_code_u64(codec, &replica->since);
    dn_code_choice(codec, &replica->phase, DN_PHASES);
    dn_code_bool(codec, &replica->founding);
    dn_code_bool(codec, &replica->holder);
    dn_code_bool(codec, &replica->contributing);
    dn_code_bool(codec, &replica->dealt);
    dn_code_bool(codec, &replica->proven);
    dn_code_bool(codec, &replica->benched);
    dn_code_bool(codec, &replica->spoiled);
    dn_code_u32(codec, &replica->want);
    dn_code_u64(codec, &replica->deal);
    dn_code_batches(codec, &replica->lease);
    dn_code_batches(codec, &replica->blame);
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++) {
        dn_code_u64(codec, &replica->ranks[rank].nonce);
        dn_code_blob(codec, &replica->ranks[rank].data, DN_MAX_RANK_DATA);
    }
}

static void count_replica(dn_lighthouse *lighthouse, dn_replica *replica) {
    lighthouse->member_count += replica->phase == DN_INSIDE;
    lighthouse->holder_count += replica->holder;
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        replica->known_ranks += replica->ranks[rank].nonce != 0;
    dn_replica_touch(lighthouse, replica);
}

static void code_slot(dn_codec *codec, dn_lighthouse *lighthouse, uint32_t number) {
    dn_slot *slot = codec->out ? &lighthouse->slots[number] : dn_slot_at(lighthouse, number);
    bool taken = slot->replica;
    dn_code_u64(codec, &slot->incarnation);
    dn_code_u64(codec, &slot->token);
    dn_code_choice(codec, &slot->reason, DN_REASONS);
    dn_code_bool(codec, &slot->given_up);
    dn_code_bool(codec, &taken);
    if (taken)
        code_replica(codec, lighthouse,
                     codec->out ? slot->replica : dn_replica_add(lighthouse, number));
    if (codec->out)
        return;
    if (taken)
        count_replica(lighthouse, slot->replica);
    if (slot->token)
        dn_map_put(&lighthouse->tokens, slot->token, (void *)(uintptr_t)(number + 1));
}

void dn_code_run(dn_codec *codec, dn_lighthouse *lighthouse) {
    dn_code_u64(codec, &lighthouse->run_id);
    dn_code_u64(codec, &lighthouse->term);
    dn_code_u64(codec, &lighthouse->event_count);
    dn_code_u64(codec, &lighthouse->quorum_id);
    dn_code_u64(codec, &lighthouse->epoch);
    dn_code_u64(codec, &lighthouse->commits);
    dn_code_u64(codec, &lighthouse->step);
    dn_code_u64(codec, &lighthouse->first_batch);
    dn_code_u32(codec, &lighthouse->failures);
    dn_code_u32(codec, &lighthouse->ranks);
    dn_code_choice(codec, &lighthouse->ending, DN_ENDINGS);
    dn_code_u64(codec, &lighthouse->poison);
    dn_code_bool(codec, &lighthouse->founded);
    dn_code_bool(codec, &lighthouse->stopping);
    dn_code_bool(codec, &lighthouse->delivered);
    dn_code_terms(codec, &lighthouse->terms);
    dn_code_u64(codec, &lighthouse->ledger.next);
    dn_code_batches(codec, &lighthouse->ledger.queue);
    dn_code_batches(codec, &lighthouse->suspects);
    dn_code_blob(codec, &lighthouse->position, DN_MAX_FRAME);
    dn_code_u64(codec, &lighthouse->step_ns);
    dn_code_u64(codec, &lighthouse->first_step_ns);

    uint32_t slot_count = lighthouse->slot_count;
    dn_code_u32(codec, &slot_count);
    dn_codec_require(codec, slot_count <= DN_MAX_REPLICAS && lighthouse->ranks <= DN_MAX_RANKS);
    for (uint32_t number = 0; number < slot_count && !codec->in.failed; number++)
        code_slot(codec, lighthouse, number);
}

/* Slots, the replicas in them, and eviction. */
#include <inttypes.h>

#include "base/memory.h"
#include "quorum/run.h"

dn_slot *dn_slot_at(dn_lighthouse *lighthouse, uint32_t slot) {
    lighthouse->slots =
        dn_grow(lighthouse->slots, &lighthouse->slot_capacity, slot + 1, sizeof(dn_slot));
    while (lighthouse->slot_count <= slot)
        lighthouse->slots[lighthouse->slot_count++] = (dn_slot){0};
    return &lighthouse->slots[slot];
}

dn_replica *dn_replica_add(dn_lighthouse *lighthouse, uint32_t slot) {
    dn_replica *replica = dn_alloc(1, sizeof *replica + lighthouse->ranks * sizeof(dn_rank));
    replica->slot = slot;
    replica->want = DN_DEFAULT_COUNT;
    replica->progress_ns = lighthouse->now_ns;
    dn_slot_at(lighthouse, slot)->replica = replica;
    lighthouse->replica_count++;
    return replica;
}

void dn_replica_free(const dn_lighthouse *lighthouse, dn_replica *replica) {
    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        dn_buffer_free(&replica->ranks[rank].data);
    dn_buffer_free(&replica->name);
    dn_buffer_free(&replica->entry.position);
    dn_batches_free(&replica->lease);
    dn_batches_free(&replica->blame);
    free(replica);
}

void dn_replica_touch(dn_lighthouse *lighthouse, const dn_replica *replica) {
    lighthouse->slots[replica->slot].revision = ++lighthouse->revision;
    lighthouse->needs_save = true;
    lighthouse->needs_plans = true;
}

void dn_replica_hold(dn_lighthouse *lighthouse, dn_replica *replica) {
    if (replica->holder)
        return;
    replica->holder = true;
    lighthouse->holder_count++;
    dn_replica_touch(lighthouse, replica);
}

void dn_emit(dn_lighthouse *lighthouse, dn_event event) {
    event.number = ++lighthouse->event_count;
    event.unix_time = lighthouse->unix_time;
    event.step = lighthouse->step + (event.kind == DN_EVENT_POISONED);
    event.quorum_id = lighthouse->quorum_id;
    dn_event_write(&event, &lighthouse->events);
    dn_event_free(&event);
    lighthouse->needs_save = true;
}

dn_event dn_event_about(const dn_lighthouse *lighthouse, const dn_replica *replica, uint8_t kind) {
    return (dn_event){
        .kind = kind,
        .slot = replica->slot,
        .incarnation = lighthouse->slots[replica->slot].incarnation,
    };
}

void dn_refuse_evicted(dn_lighthouse *lighthouse, dn_caller *caller, uint32_t slot,
                       uint64_t incarnation, uint8_t reason) {
    dn_refuse(lighthouse, caller, reason == DN_REFUSED ? DANAUS_EINVAL : DANAUS_EFENCED,
              dn_format("replica %" PRIu32 " (incarnation %" PRIu64 ") was evicted: %s (%s)", slot,
                        incarnation, dn_reason_name(reason), dn_reason_text(reason)));
}

void dn_evict(dn_lighthouse *lighthouse, dn_replica *replica, uint8_t reason) {
    dn_slot *slot = &lighthouse->slots[replica->slot];
    dn_event event = dn_event_about(lighthouse, replica, DN_EVENT_EVICTED);
    event.reason = reason;
    dn_emit(lighthouse, event);

    for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
        if (replica->ranks[rank].caller)
            dn_refuse_evicted(lighthouse, replica->ranks[rank].caller, replica->slot,
                              slot->incarnation, reason);
    dn_ledger_take_back(&lighthouse->ledger, &replica->lease);
    if (replica->phase == DN_INSIDE) {
        lighthouse->member_count--;
        lighthouse->members_changed = true;
    }
    if (replica->holder) {
        lighthouse->holder_count--;
        lighthouse->holder_reason = reason;
        lighthouse->delivered |= lighthouse->ending && reason == DN_LEFT;
    }
    dn_replica_touch(lighthouse, replica);
    lighthouse->may_admit = true;
    lighthouse->first_free_slot = DN_MIN(lighthouse->first_free_slot, replica->slot);
    lighthouse->replica_count--;
    slot->reason = reason;
    slot->replica = NULL;
    dn_replica_free(lighthouse, replica);
}

/* Dealing microbatches to the quorum. A lease only grows at its end, so ranks of one replica that
 * see different epochs still compute the same microbatches in the same order. */
#include "base/memory.h"
#include "quorum/run.h"

uint32_t dn_coming_steps(const dn_lighthouse *lighthouse) {
    uint64_t total = lighthouse->options.total_steps;
    uint64_t left = total > lighthouse->step ? total - lighthouse->step : 0;
    return (uint32_t)DN_MIN(left, lighthouse->terms.steps_per_commit);
}

void dn_open_round(dn_lighthouse *lighthouse) {
    dn_ledger *ledger = &lighthouse->ledger;
    dn_position position = {lighthouse->commits, lighthouse->step, {.next = ledger->next}};
    dn_batches_add_all(&position.ledger.queue, &ledger->queue);
    DN_EACH_MEMBER(lighthouse, replica) {
        dn_batches_add_all(&position.ledger.queue, &replica->lease);
        replica->dealt = false;
    }
    dn_batches_sort(&position.ledger.queue);
    dn_position_write(&position, &lighthouse->position);
    dn_batches_free(&position.ledger.queue);

    lighthouse->first_batch = ledger->next;
    if (!dn_coming_steps(lighthouse))
        dn_finish(lighthouse, DN_DONE);
    else if (lighthouse->stopping)
        dn_finish(lighthouse, DN_STOPPED);
    else if (lighthouse->terms.exact)
        for (uint32_t i = 0; i < lighthouse->terms.microbatches; i++)
            dn_batches_add(&ledger->queue, ledger->next++);
}

void dn_set_contributing(dn_lighthouse *lighthouse, dn_replica *replica, bool contributing) {
    if (replica->contributing == contributing)
        return;
    replica->contributing = contributing;
    dn_replica_touch(lighthouse, replica);
}

/* When nobody else is left to compute, those on the bench try their own microbatches again. */
static size_t count_contributors(dn_lighthouse *lighthouse) {
    size_t count = 0;
    DN_EACH_MEMBER(lighthouse, replica) {
        count += replica->contributing;
    }
    if (count)
        return count;
    DN_EACH_MEMBER(lighthouse, replica) {
        replica->benched = false;
        replica->blame.count = 0;
        dn_set_contributing(lighthouse, replica, true);
    }
    return lighthouse->member_count;
}

/* In runs of neighbours, which are whole subtrees when the counts are powers of two. */
static void share_out(dn_lighthouse *lighthouse, dn_batches *batches, size_t takers) {
    DN_EACH_MEMBER(lighthouse, replica) {
        if (!batches->count || !takers)
            return;
        if (replica->contributing)
            dn_batches_move(batches, batches->count / takers--, &replica->lease);
    }
}

/* A step that is redone anyway settles at once whether the data or the replica is at fault. */
static void retry_suspects(dn_lighthouse *lighthouse, size_t takers) {
    dn_batches retried = {0};
    for (size_t i = 0; i < lighthouse->suspects.count; i++)
        if (dn_batches_remove(&lighthouse->ledger.queue, lighthouse->suspects.numbers[i]))
            dn_batches_add(&retried, lighthouse->suspects.numbers[i]);
    share_out(lighthouse, &retried, takers);
    dn_batches_free(&retried);
}

void dn_deal(dn_lighthouse *lighthouse) {
    if (!lighthouse->founded || lighthouse->ending)
        return;
    size_t takers = count_contributors(lighthouse);
    if (lighthouse->terms.exact) {
        share_out(lighthouse, &lighthouse->ledger.queue, takers);
        return;
    }
    uint32_t usual = lighthouse->terms.microbatches * dn_coming_steps(lighthouse);
    DN_EACH_MEMBER(lighthouse, replica) {
        if (!replica->contributing || replica->dealt)
            continue;
        dn_ledger_lease(&lighthouse->ledger, &replica->lease,
                        replica->want == DN_DEFAULT_COUNT ? usual : replica->want);
        replica->dealt = true;
    }
    if (lighthouse->terms.steps_per_commit == 1)
        retry_suspects(lighthouse, takers);
}

/* Members that reach the Lighthouse, but not each other. */
#include "base/clock.h"
#include "base/memory.h"
#include "quorum/run.h"

/* Connections that broke are made again well within this. */
#define MAX_MENDING_NS (2 * DN_SECOND)

/* A vote names members by the bits of one word. */
enum { MAX_NAMED = 64 };

typedef struct graph {
    dn_replica *members[MAX_NAMED];
    uint64_t cuts[MAX_NAMED]; /* between two members, whichever of them found it */
    size_t count;
} graph;

static uint64_t bit(size_t index) {
    return UINT64_C(1) << index;
}

/* Returns whether there is a cut. */
static bool gather(const dn_lighthouse *lighthouse, graph *into) {
    DN_EACH_MEMBER(lighthouse, replica) {
        if (into->count < MAX_NAMED)
            into->members[into->count++] = replica;
    }
    bool any = false;
    for (size_t from = 0; from < into->count; from++) {
        uint64_t named = 0;
        for (uint32_t rank = 0; rank < lighthouse->ranks; rank++)
            named |= into->members[from]->ranks[rank].vote.cut_off;
        for (size_t to = 0; to < into->count; to++) {
            if (to == from || !(named & bit(to)))
                continue;
            into->cuts[from] |= bit(to);
            into->cuts[to] |= bit(from);
            any = true;
        }
    }
    return any;
}

/* In a tie, a joiner goes before a holder, and a newcomer before one that has served long. */
static bool goes_before(const graph *net, size_t a, size_t b) {
    const dn_replica *left = net->members[a], *right = net->members[b];
    int more_cuts = __builtin_popcountll(net->cuts[a]) - __builtin_popcountll(net->cuts[b]);
    if (more_cuts)
        return more_cuts > 0;
    return left->holder != right->holder ? right->holder : left->since >= right->since;
}

/* The member with the most cuts, but never the last holder (Q2). */
static bool find_worst(const dn_lighthouse *lighthouse, const graph *net, size_t *worst) {
    bool found = false;
    for (size_t i = 0; i < net->count; i++) {
        if (!net->cuts[i] || (net->members[i]->holder && lighthouse->holder_count == 1))
            continue;
        if (!found || goes_before(net, i, *worst))
            *worst = i;
        found = true;
    }
    return found;
}

static void evict_until_whole(dn_lighthouse *lighthouse, graph *net) {
    for (size_t worst = 0; find_worst(lighthouse, net, &worst);) {
        dn_evict(lighthouse, net->members[worst], DN_UNREACHABLE);
        net->cuts[worst] = 0;
        for (size_t i = 0; i < net->count; i++)
            net->cuts[i] &= ~bit(worst);
    }
}

bool dn_mend_partition(dn_lighthouse *lighthouse) {
    graph net = {0};
    if (!gather(lighthouse, &net))
        return false;
    lighthouse->needs_epoch = true;
    if (!lighthouse->mend_by_ns) {
        lighthouse->mend_by_ns =
            lighthouse->now_ns +
            DN_MIN(lighthouse->options.heartbeat_timeout_ns / 2, MAX_MENDING_NS);
    } else if (lighthouse->now_ns >= lighthouse->mend_by_ns) {
        lighthouse->mend_by_ns = 0;
        evict_until_whole(lighthouse, &net);
    }
    return true;
}

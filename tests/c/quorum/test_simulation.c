/* Usage: quorum_simulation [SEEDS [FIRST]]. A single seed prints its history. */
#include <inttypes.h>
#include <stdlib.h>

#include "simulator.h"

enum { DEFAULT_SEEDS = 1000 };

static bool saw(const char *what, uint64_t count) {
    printf(" %s %" PRIu64 ",", what, count);
    return count > 0;
}

/* A supervisor that gives up, a replica that does not fit and a full disk are not simulated. */
static bool report(const tally *counts) {
    bool all = true;
    printf("events:");
    for (int kind = 0; kind < DN_EVENT_KINDS; kind++)
        if (kind != DN_EVENT_UNSAVED)
            all &= saw(dn_event_name((uint8_t)kind), counts->events[kind]);
    printf("\nevictions:");
    for (int reason = 0; reason < DN_REASONS; reason++)
        if (reason != DN_GIVEN_UP && reason != DN_REFUSED)
            all &= saw(dn_reason_name((uint8_t)reason), counts->evictions[reason]);
    printf("\nendings:");
    for (int ending = DN_DONE; ending < DN_ENDINGS; ending++)
        all &= saw(dn_ending_name((uint8_t)ending), counts->endings[ending]);
    printf("\nothers:");
    all &= saw("heals", counts->heals);
    all &= saw("takeovers", counts->takeovers);
    printf(" checks %" PRIu64 "\n", counts->checks);
    return all;
}

int main(int count, char **arguments) {
    uint64_t seeds = count > 1 ? strtoull(arguments[1], NULL, 10) : DEFAULT_SEEDS;
    uint64_t first = count > 2 ? strtoull(arguments[2], NULL, 10) : 0;
    tally counts = {0};
    for (uint64_t seed = first; seed < first + seeds; seed++) {
        char *violation = simulate(seed, &counts, seeds == 1 ? stdout : NULL);
        if (violation) {
            printf("seed %" PRIu64 " breaks %s\n", seed, violation);
            free(violation);
            return 1;
        }
    }
    if (!report(&counts) && seeds >= DEFAULT_SEEDS) {
        puts("something was never exercised");
        return 1;
    }
    printf("%" PRIu64 " seeds keep Q1 to Q6\n", seeds);
    return 0;
}

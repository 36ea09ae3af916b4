/* Causes that own their bytes, and the record of who ended of what. */
#ifndef DN_ACTOR_CAUSE_H
#define DN_ACTOR_CAUSE_H

#include "base/map.h"
#include "danaus/actor.h"

enum { DN_FATES_KEPT = 1024 };

/* One block, to release with free. A NULL text becomes "". */
danaus_cause *dn_cause_copy(const danaus_cause *cause) __attribute__((returns_nonnull));

static inline bool dn_cause_is_fault(const danaus_cause *cause) {
    return cause->kind != DANAUS_CAUSE_STOPPED;
}

typedef struct dn_fate {
    struct dn_fate *next;
    danaus_address who; /* port 0 stands for the whole node */
    uint64_t owner;     /* of a proc that was ours: the port of its owner */
    danaus_cause *cause;
} dn_fate;

/* The latest DN_FATES_KEPT. Starts zeroed. */
typedef struct dn_fates {
    dn_map by_address;
    dn_fate *oldest;
    dn_fate *newest;
} dn_fates;

void dn_fates_free(dn_fates *fates);
/* The first cause stands. */
void dn_fates_add(dn_fates *fates, danaus_address who, uint64_t owner, const danaus_cause *cause);
void dn_fates_remove(dn_fates *fates, danaus_address who);
/* Valid until the next addition. */
const dn_fate *dn_fates_find(const dn_fates *fates, danaus_address who);

#endif /* DN_ACTOR_CAUSE_H */

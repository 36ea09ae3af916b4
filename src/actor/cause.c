#include "actor/cause.h"

#include <string.h>

#include "base/memory.h"
#include "base/random.h"

danaus_cause *dn_cause_copy(const danaus_cause *cause) {
    const char *text = cause->text ? cause->text : "";
    size_t text_size = strlen(text) + 1;
    danaus_cause *copy = dn_alloc(1, sizeof *copy + cause->detail.size + text_size);
    char *bytes = (char *)(copy + 1);
    if (cause->detail.size)
        memcpy(bytes, cause->detail.data, cause->detail.size);
    copy->kind = cause->kind;
    copy->detail = (danaus_bytes){bytes, cause->detail.size};
    copy->text = memcpy(bytes + cause->detail.size, text, text_size);
    return copy;
}

static uint64_t key_of(danaus_address who) {
    return dn_mix(who.node) + who.port;
}

/* Forgets the one after `previous`, or with NULL the oldest. */
static void forget(dn_fates *fates, dn_fate *previous) {
    dn_fate **place = previous ? &previous->next : &fates->oldest;
    dn_fate *fate = *place;
    *place = fate->next;
    if (fates->newest == fate)
        fates->newest = previous;
    dn_map_remove(&fates->by_address, key_of(fate->who));
    free(fate->cause);
    free(fate);
}

void dn_fates_free(dn_fates *fates) {
    while (fates->oldest)
        forget(fates, NULL);
    dn_map_free(&fates->by_address);
}

void dn_fates_add(dn_fates *fates, danaus_address who, uint64_t owner, const danaus_cause *cause) {
    if (dn_map_get(&fates->by_address, key_of(who)))
        return;
    dn_fate *fate = dn_alloc(1, sizeof *fate);
    *fate = (dn_fate){.who = who, .owner = owner, .cause = dn_cause_copy(cause)};
    *(fates->oldest ? &fates->newest->next : &fates->oldest) = fate;
    fates->newest = fate;
    dn_map_put(&fates->by_address, key_of(who), fate);
    if (fates->by_address.count > DN_FATES_KEPT)
        forget(fates, NULL);
}

void dn_fates_remove(dn_fates *fates, danaus_address who) {
    const dn_fate *unwanted = dn_fates_find(fates, who);
    if (!unwanted)
        return;
    dn_fate *previous = NULL;
    for (dn_fate *fate = fates->oldest; fate != unwanted; fate = fate->next)
        previous = fate;
    forget(fates, previous);
}

const dn_fate *dn_fates_find(const dn_fates *fates, danaus_address who) {
    const dn_fate *fate = dn_map_get(&fates->by_address, key_of(who));
    return fate && fate->who.node == who.node && fate->who.port == who.port ? fate : NULL;
}

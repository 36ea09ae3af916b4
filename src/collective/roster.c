#include "collective/roster.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/random.h"
#include "link/address.h"

void dn_group_address_make(char address[DN_ADDRESS_SIZE]) {
    snprintf(address, DN_ADDRESS_SIZE, "group-%d-%016" PRIx64 "@%016" PRIx64, getpid(),
             dn_random_id(), dn_host_id());
}

void dn_group_address_name(const char *address, char name[DN_ADDRESS_SIZE]) {
    snprintf(name, DN_ADDRESS_SIZE, "%.*s", (int)strcspn(address, "@"), address);
}

bool dn_group_address_is_named(const char *address, dn_reader name) {
    return name.left == strcspn(address, "@") && !memcmp(name.data, address, name.left);
}

static const char *next_field(const char *text) {
    const char *mark = text ? strchr(text, '@') : NULL;
    return mark ? mark + 1 : NULL;
}

const char *dn_group_address_port(const char *address) {
    return next_field(next_field(address));
}

static bool share_a_host(const char *own, const char *other) {
    const char *here = next_field(own), *there = next_field(other);
    return !there || !strncmp(here, there, strcspn(here, "@"));
}

danaus_status dn_roster_fill(dn_roster *roster, const char *own, const char *const *addresses,
                             size_t count) {
    if (count > DN_MAX_MEMBERS)
        return dn_fail(DANAUS_EINVAL, "a group has at most %d members, not %zu", DN_MAX_MEMBERS,
                       count);
    roster->size = roster->rank = count;
    roster->near = roster->far = 0;
    for (size_t member = 0; member < count; member++) {
        const char *address = addresses[member];
        if (!*address ||
            snprintf(roster->addresses[member], DN_ADDRESS_SIZE, "%s", address) >= DN_ADDRESS_SIZE)
            return dn_fail(DANAUS_EINVAL, "\"%.100s\" is not the address of a group", address);
        for (size_t earlier = 0; earlier < member; earlier++)
            if (!strcmp(addresses[earlier], address))
                return dn_fail(DANAUS_EINVAL, "%s is among the members twice", address);
        if (!strcmp(address, own))
            roster->rank = member;
        else
            *(share_a_host(own, address) ? &roster->near : &roster->far) |= dn_member_bit(member);
    }
    if (roster->rank == count)
        return dn_fail(DANAUS_EINVAL, "this group, %s, is not among the members", own);
    if (roster->far && !dn_group_address_port(own))
        return dn_fail(DANAUS_EINVAL,
                       "member %d is on another host, and this process does not listen for other "
                       "hosts: set DANAUS_INTERFACE",
                       __builtin_ctzll(roster->far));
    return DANAUS_OK;
}

uint64_t dn_roster_digest(const dn_roster *roster) {
    uint64_t digest = 0;
    for (size_t member = 0; member < roster->size; member++)
        for (const char *letter = roster->addresses[member]; *letter; letter++)
            digest = dn_mix(digest + (uint8_t)*letter);
    return digest;
}

danaus_status dn_roster_time_out(const dn_roster *roster, uint64_t missing) {
    char list[DN_MAX_MEMBERS * 4] = "";
    size_t length = 0;
    DN_EACH_OF(member, missing) {
        length += (size_t)snprintf(list + length, sizeof list - length, "%s%" PRIu64,
                                   length ? ", " : "", member);
    }
    return dn_fail(DANAUS_ETIMEDOUT, "timed out in epoch %" PRIu64 ", waiting for member %s",
                   roster->epoch, list);
}

danaus_status dn_roster_abandoned_by(const dn_roster *roster, size_t member) {
    return dn_fail(DANAUS_EABORTED, "member %zu abandoned epoch %" PRIu64, member, roster->epoch);
}

danaus_status dn_roster_lose(const dn_roster *roster, size_t member, const char *how) {
    char name[DN_ADDRESS_SIZE];
    dn_group_address_name(roster->addresses[member], name);
    return dn_fail(DANAUS_EPEER, "member %zu of epoch %" PRIu64 " (%s) %s", member, roster->epoch,
                   name, how);
}

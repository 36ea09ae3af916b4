/* The members of an epoch, and which of them are on other hosts.
 *
 * A group's address is `NAME@HOST`, followed by `@IP:PORT` if it listens for other hosts. */
#ifndef DN_COLLECTIVE_ROSTER_H
#define DN_COLLECTIVE_ROSTER_H

#include "base/wire.h"
#include "collective/operation.h"

enum { DN_ADDRESS_SIZE = 160 };

typedef struct dn_roster {
    uint64_t epoch;
    size_t rank;
    size_t size;
    uint64_t near; /* the other members on this host */
    uint64_t far;
    char addresses[DN_MAX_MEMBERS][DN_ADDRESS_SIZE];
} dn_roster;

/* NOLINTBEGIN(bugprone-macro-parentheses): `member` is a name to declare. */
#define DN_EACH_OF(member, set)                                                                    \
    for (uint64_t left = (set), member; left && ((member) = __builtin_ctzll(left), true);          \
         left &= left - 1)
/* NOLINTEND(bugprone-macro-parentheses) */

/* Sets all but the epoch. */
danaus_status dn_roster_fill(dn_roster *roster, const char *own, const char *const *addresses,
                             size_t count);
uint64_t dn_roster_digest(const dn_roster *roster);

/* The ways in which a wait for members fails. */
danaus_status dn_roster_time_out(const dn_roster *roster, uint64_t missing);
danaus_status dn_roster_abandoned_by(const dn_roster *roster, size_t member);
danaus_status dn_roster_lose(const dn_roster *roster, size_t member, const char *how);

/* One that no other group has had, with no `@IP:PORT`. */
void dn_group_address_make(char address[DN_ADDRESS_SIZE]);
void dn_group_address_name(const char *address, char name[DN_ADDRESS_SIZE]);
bool dn_group_address_is_named(const char *address, dn_reader name);
/* Its `IP:PORT`, or NULL. */
const char *dn_group_address_port(const char *address);

#endif /* DN_COLLECTIVE_ROSTER_H */

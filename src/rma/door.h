/* Where an owner of memory is reached: a local socket, and a TCP port if its program spans hosts.
 */
#ifndef DN_RMA_DOOR_H
#define DN_RMA_DOOR_H

#include "base/clock.h"
#include "link/listener.h"

/* How long an owner keeps the connection of a host that has fallen silent. */
#define DN_DOOR_SILENCE_NS (60 * DN_SECOND)

typedef struct dn_locator {
    uint64_t id;
    uint64_t host;
    dn_address tcp; /* with no text if there is no port */
} dn_locator;

typedef struct dn_locator_text {
    char text[sizeof "rma1/0123456789abcdef/0123456789abcdef/" + sizeof((dn_address){0}.text)];
} dn_locator_text;

dn_locator_text dn_locator_format(const dn_locator *locator);
danaus_status dn_locator_parse(dn_locator *locator, const char *text);

static inline bool dn_locator_is_local(const dn_locator *locator) {
    return locator->host == dn_host_id();
}

typedef struct dn_door {
    dn_locator locator;
    int local;
    dn_listener *remote; /* or NULL */
} dn_door;

/* Opens the local socket, of the given `type`. */
danaus_status dn_door_open(dn_door *door, int type);
/* Opens the port too, unless it is open or this process does not listen for other hosts. */
danaus_status dn_door_widen(dn_door *door, const char *purpose);
void dn_door_close(dn_door *door);
/* The next local connection, for dn_guard_close, or -1 with errno set. */
int dn_door_accept(const dn_door *door);

/* Gives a socket for dn_guard_close. DANAUS_EFULL while the owner's backlog is full. */
danaus_status dn_door_knock(const dn_locator *owner, int type, int *fd);
/* DANAUS_EPEER also if another process has the owner's port by now. */
danaus_status dn_door_dial(const dn_locator *owner, const char *purpose, uint64_t silence_ns,
                           dn_patience patience, dn_stream **stream);

#endif /* DN_RMA_DOOR_H */

#include "rma/door.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/random.h"
#include "link/guard.h"
#include "link/local.h"

/* Of everything that is said behind a door. Addresses carry it, since local sockets do not. */
#define VERSION 1
#define PREFIX "rma1/"

enum { DIGITS = 16 };

dn_locator_text dn_locator_format(const dn_locator *locator) {
    dn_locator_text made;
    snprintf(made.text, sizeof made.text, PREFIX "%016" PRIx64 "/%016" PRIx64 "/%s", locator->id,
             locator->host, locator->tcp.text);
    return made;
}

static bool take_number(const char **text, uint64_t *number) {
    const char *end = strchr(*text, '/');
    if (!end || end - *text != DIGITS || strspn(*text, "0123456789abcdef") != DIGITS)
        return false;
    *number = strtoull(*text, NULL, 16);
    *text = end + 1;
    return true;
}

danaus_status dn_locator_parse(dn_locator *locator, const char *text) {
    *locator = (dn_locator){0};
    const char *rest = strncmp(text, PREFIX, strlen(PREFIX)) ? "" : text + strlen(PREFIX);
    if (!take_number(&rest, &locator->id) || !take_number(&rest, &locator->host))
        return dn_fail(DANAUS_EINVAL, "'%s' is not an address of memory that Danaus %s can reach",
                       text, danaus_version());
    return *rest ? dn_address_parse(&locator->tcp, rest) : DANAUS_OK;
}

static dn_locator_text socket_name(const dn_locator *owner) {
    dn_locator_text name;
    snprintf(name.text, sizeof name.text, "rma/%016" PRIx64, owner->id);
    return name;
}

danaus_status dn_door_open(dn_door *door, int type) {
    *door = (dn_door){.locator = {.id = dn_random_id(), .host = dn_host_id()}, .local = -1};
    dn_guard_enter();
    danaus_status status = dn_local_listen(socket_name(&door->locator).text, type, &door->local);
    dn_guard_keep(door->local);
    dn_guard_leave();
    return status;
}

danaus_status dn_door_widen(dn_door *door, const char *purpose) {
    if (door->remote)
        return DANAUS_OK;
    dn_address own;
    danaus_status status = dn_interface_get(&own);
    if (status)
        return status == DANAUS_ENOTFOUND ? DANAUS_OK : status;
    dn_stream_options options = {.purpose = purpose,
                                 .version = VERSION,
                                 .bulk = true,
                                 .greeting = &door->locator.id,
                                 .greeting_size = sizeof door->locator.id,
                                 .silence_ns = DN_DOOR_SILENCE_NS};
    if (!(status = dn_listener_open(&own, &options, &door->remote)))
        door->locator.tcp = *dn_listener_address(door->remote);
    return status;
}

void dn_door_close(dn_door *door) {
    dn_guard_close(door->local);
    dn_listener_close(door->remote);
    door->local = -1;
    door->remote = NULL;
}

int dn_door_accept(const dn_door *door) {
    dn_guard_enter();
    int fd = dn_guard_keep(dn_local_accept(door->local, NULL));
    dn_guard_leave();
    return fd;
}

danaus_status dn_door_knock(const dn_locator *owner, int type, int *fd) {
    *fd = -1;
    dn_guard_enter();
    danaus_status status = dn_local_connect(socket_name(owner).text, type, fd);
    dn_guard_keep(*fd);
    dn_guard_leave();
    return status == DANAUS_EPEER ? dn_fail(status, "the owner of the memory has ended") : status;
}

danaus_status dn_door_dial(const dn_locator *owner, const char *purpose, uint64_t silence_ns,
                           dn_patience patience, dn_stream **connected) {
    if (!*owner->tcp.text)
        return dn_fail(DANAUS_EPEER, "the owner of the memory is on another host, and does not "
                                     "listen for other hosts: set DANAUS_INTERFACE there");
    dn_stream_options options = {
        .purpose = purpose, .version = VERSION, .bulk = true, .silence_ns = silence_ns};
    dn_stream *stream;
    danaus_status status = dn_stream_connect(&owner->tcp, &options, patience, &stream);
    if (status)
        return status;
    dn_reader greeting = dn_stream_about(stream)->greeting;
    if (dn_get_u64(&greeting) != owner->id) {
        dn_stream_close(stream);
        return dn_fail(DANAUS_EPEER, "the owner of the memory at %s has ended", owner->tcp.text);
    }
    *connected = stream;
    return DANAUS_OK;
}

/* From a ready stream to a trunk of a line.
 *
 * Each end gives a session a rising number, its epoch, and the hellos carry both. So a gateway
 * finds out when the other has given their session up, and none goes on with a gap in it (M1). */
#include <string.h>

#include "base/error.h"
#include "link/line.h"
#include "link/site.h"

static const char *const gave_us_up = "has given up on this host, after a silence";

dn_packed_address dn_address_pack(const dn_address *address) {
    dn_packed_address packed = {0};
    if (address->any.sa_family == AF_INET)
        memcpy(packed.ip, &address->v4.sin_addr, sizeof address->v4.sin_addr);
    else if (address->any.sa_family == AF_INET6)
        memcpy(packed.ip, &address->v6.sin6_addr, sizeof packed.ip);
    else
        return packed;
    packed.version = address->any.sa_family == AF_INET ? 4 : 6;
    packed.port = dn_address_port(address);
    return packed;
}

bool dn_address_unpack(dn_address *address, const dn_packed_address *packed) {
    dn_address raw = {0};
    if (packed->version != 4 && packed->version != 6)
        return false;
    raw.any.sa_family = packed->version == 4 ? AF_INET : AF_INET6;
    if (packed->version == 4)
        memcpy(&raw.v4.sin_addr, packed->ip, sizeof raw.v4.sin_addr);
    else
        memcpy(&raw.v6.sin6_addr, packed->ip, sizeof packed->ip);
    dn_address_set(address, &raw.any);
    dn_address_set_port(address, (uint16_t)packed->port);
    return true;
}

static void end_search(dn_trunk *trunk, danaus_status status) {
    dn_switchboard *board = trunk->board;
    if (!status)
        dn_directory_bind(board, trunk->search->alias, trunk->peer);
    board->events->searched(board->context, trunk->search->caller, status, trunk->peer);
}

void dn_trunk_fail(dn_trunk *trunk, danaus_status status, bool refused) {
    if (trunk->line) {
        dn_line_detach(trunk);
        return;
    }
    dn_line *line = dn_line_find(trunk->board, trunk->peer);
    if (trunk->search)
        end_search(trunk, status);
    dn_trunk_close(trunk);
    if (line && line->attempt == trunk)
        dn_line_attempt_failed(trunk->board, line, refused);
}

/* With no line, it says that the peer's session is over. */
static void say_hello(dn_trunk *trunk, const dn_line *line) {
    dn_address address = trunk->door->address;
    const dn_address *own = &dn_stream_about(trunk->stream)->own;
    if (trunk->door->everywhere && !dn_address_is_loopback(own)) {
        address = *own;
        dn_address_set_port(&address, dn_address_port(&trunk->door->address));
    }
    trunk->epoch = line ? line->session.epoch : 0;
    dn_hello hello = {.gateway = trunk->board->station.node,
                      .epoch = trunk->epoch,
                      .your_epoch = line ? line->session.peer_epoch : 0,
                      .address = dn_address_pack(&address)};
    dn_trunk_put(trunk, &(dn_record){DN_RECORD_HELLO, .hello = hello});
}

static void greet_the_found(dn_trunk *trunk) {
    dn_switchboard *board = trunk->board;
    dn_directory_note(board, trunk->peer, trunk->door, &trunk->search->address, NULL);
    dn_line *line = dn_line_find(board, trunk->peer);
    if (!line) {
        line = dn_line_open(board, trunk->peer, DN_SEARCHED);
        line->attempt = trunk;
    }
    free(line->name);
    line->name = dn_strdup(trunk->search->name);
    line->standing = DN_SEARCHED;
    line->own_timeout_ns = board->timeout_ns;
    dn_line_settle_timeout(board, line);
    say_hello(trunk, line);
}

void dn_handshake_begin(dn_trunk *trunk) {
    dn_switchboard *board = trunk->board;
    const dn_stream_facts *facts = dn_stream_about(trunk->stream);
    dn_reader greeting = facts->greeting;
    uint64_t peer = dn_get_u64(&greeting);
    if (!dn_is_gateway(peer) || (!trunk->search && peer != trunk->peer)) {
        dn_trunk_fail(trunk,
                      dn_fail(DANAUS_EPROTOCOL, "another program listens at %s", facts->peer.text),
                      true);
        return;
    }
    if (!trunk->search) {
        say_hello(trunk, dn_line_find(board, peer));
        return;
    }
    trunk->peer = peer;
    danaus_status status = dn_door_for(board, &trunk->search->key, trunk->stream, &trunk->door);
    if (status || peer == board->station.node)
        dn_trunk_fail(trunk, status, false); /* a search for ourselves has succeeded */
    else
        greet_the_found(trunk);
}

static void establish(dn_trunk *trunk, dn_line *line, const dn_hello *hello) {
    dn_address own;
    line->session.peer_epoch = hello->epoch;
    dn_directory_note(trunk->board, hello->gateway, trunk->door, NULL,
                      dn_address_unpack(&own, &hello->address) ? &own : NULL);
    dn_line_attach(line, trunk);
    if (trunk->search)
        end_search(trunk, DANAUS_OK);
}

static void fail_as_stale(dn_trunk *trunk) {
    dn_trunk_fail(trunk,
                  dn_fail(DANAUS_EPEER, "the connection to %s belongs to a session that is over",
                          dn_stream_about(trunk->stream)->peer.text),
                  false);
}

static void hear_reply(dn_trunk *trunk, dn_line *line, const dn_hello *hello) {
    if (!line || line->session.epoch != trunk->epoch || hello->gateway != trunk->peer ||
        (hello->epoch && hello->epoch < line->session.peer_epoch)) {
        fail_as_stale(trunk);
        return;
    }
    if (hello->epoch && (!line->session.peer_epoch || line->session.peer_epoch == hello->epoch)) {
        establish(trunk, line, hello);
        return;
    }
    dn_line_lose(trunk->board, line, false, gave_us_up);
    if (trunk->search && !hello->epoch)
        greet_the_found(trunk);
    else if (trunk->stream)
        fail_as_stale(trunk);
}

static void hear_caller(dn_trunk *trunk, dn_line *line, const dn_hello *hello) {
    dn_switchboard *board = trunk->board;
    if (!dn_is_gateway(hello->gateway) || hello->gateway == board->station.node || !hello->epoch ||
        (line && hello->epoch < line->session.peer_epoch)) {
        fail_as_stale(trunk);
        return;
    }
    if (hello->your_epoch && (!line || line->session.epoch != hello->your_epoch)) {
        say_hello(trunk, NULL);
        return;
    }
    if (line && line->session.peer_epoch && line->session.peer_epoch != hello->epoch) {
        dn_line_lose(board, line, false, gave_us_up);
        line = NULL;
    }
    line = line ? line : dn_line_open(board, hello->gateway, DN_WAS_DIALLED);
    say_hello(trunk, line);
    establish(trunk, line, hello);
}

void dn_handshake_hear(dn_trunk *trunk, const dn_hello *hello) {
    if (trunk->dialled)
        hear_reply(trunk, dn_line_find(trunk->board, trunk->peer), hello);
    else
        hear_caller(trunk, dn_line_find(trunk->board, hello->gateway), hello);
}

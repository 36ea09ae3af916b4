#include <string.h>

#include "base/error.h"
#include "link/line.h"
#include "link/socket.h"

/* For a caller that has shown the key to say hello. */
#define HELLO_NS (30 * DN_SECOND)

dn_switchboard *dn_switchboard_open(const dn_station *station, uint64_t timeout_ns,
                                    const dn_switchboard_events *events, void *context) {
    dn_switchboard *board = dn_alloc(1, sizeof *board);
    *board = (dn_switchboard){
        .station = *station,
        .events = events,
        .context = context,
        .timeout_ns = timeout_ns,
        .due_ns = DANAUS_FOREVER,
        .exchange = {.gateway = station->node, .actions = &dn_line_actions, .context = board}};
    dn_exchange_start(&board->exchange);
    dn_list *lists[] = {&board->doors,  &board->strangers, &board->closed, &board->unwritten,
                        &board->unread, &board->places,    &board->sought};
    for (size_t i = 0; i < DN_COUNT(lists); i++)
        dn_list_init(lists[i]);
    return board;
}

static dn_line *line_at(dn_list *entry) {
    return dn_line_of(DN_CONTAINER(entry, dn_session, entry));
}

void dn_switchboard_set_timeout(dn_switchboard *board, uint64_t timeout_ns) {
    board->timeout_ns = timeout_ns;
}

void dn_switchboard_alarm(dn_switchboard *board, uint64_t due_ns) {
    board->due_ns = DN_MIN(board->due_ns, due_ns);
    dn_loop_alarm(board->station.loop, due_ns);
}

dn_stream_options dn_switchboard_options(const dn_switchboard *board, const dn_key *key) {
    return (dn_stream_options){.purpose = "worker",
                               .version = DN_RECORD_VERSION,
                               .key = key,
                               .greeting = &board->station.node,
                               .greeting_size = sizeof board->station.node};
}

const danaus_traffic *dn_switchboard_traffic(const dn_switchboard *board) {
    return &board->traffic;
}

/* ---- Doors ---- */

static void on_door(void *context) {
    dn_door *door = context;
    for (dn_stream *stream; (stream = dn_listener_take(door->listener));) {
        dn_trunk *trunk = dn_trunk_open(door->board, stream, dn_deadline_ns(HELLO_NS));
        if (!trunk)
            continue;
        trunk->door = door;
        dn_trunk_read(trunk);
    }
}

static void close_door(dn_door *door) {
    dn_loop_remove(door->board->station.loop, &door->watch);
    dn_listener_close(door->listener);
    dn_list_remove(&door->entry);
    explicit_bzero(&door->key, sizeof door->key);
    free(door);
}

static danaus_status open_door(dn_switchboard *board, const dn_listening *request,
                               dn_door **opened) {
    dn_stream_options options = dn_switchboard_options(board, &request->key);
    dn_address bound = request->address;
    if (request->socket >= 0)
        dn_socket_own_address(request->socket, &bound);
    dn_listener *listener;
    danaus_status status = request->socket >= 0
                               ? dn_listener_adopt(request->socket, &options, &listener)
                               : dn_listener_open(&bound, &options, &listener);
    if (status)
        return status;
    dn_door *door = dn_alloc(1, sizeof *door);
    *door = (dn_door){.board = board,
                      .key = request->key,
                      .listener = listener,
                      .watch = {dn_listener_fd(listener), on_door, door, .output = false},
                      .address = *dn_listener_address(listener),
                      .everywhere = dn_address_is_wildcard(&bound)};
    dn_list_append(&board->doors, &door->entry);
    status = dn_loop_add(board->station.loop, &door->watch);
    if (status)
        close_door(door);
    else
        *opened = door;
    return status;
}

danaus_status dn_switchboard_listen(dn_switchboard *board, const dn_listening *request,
                                    dn_address *bound) {
    dn_door *door;
    danaus_status status = open_door(board, request, &door);
    if (status)
        return status;
    door->requested = true;
    *bound = door->address;
    if (!request->advertised.any.sa_family)
        return DANAUS_OK;
    door->everywhere = false;
    door->address = request->advertised;
    if (!dn_address_port(&door->address))
        dn_address_set_port(&door->address, dn_address_port(bound));
    return DANAUS_OK;
}

static bool suits(const dn_door *door, const dn_listening *wanted) {
    dn_address address = door->address;
    dn_address_set_port(&address, 0);
    return !memcmp(&door->key, &wanted->key, sizeof door->key) &&
           (door->requested || !strcmp(address.text, wanted->address.text));
}

danaus_status dn_door_for(dn_switchboard *board, const dn_key *key, dn_stream *stream,
                          dn_door **door) {
    dn_listening wanted = {.socket = -1, .key = *key};
    danaus_status status = dn_interface_get(&wanted.address);
    if (status == DANAUS_ENOTFOUND)
        wanted.address = dn_stream_about(stream)->own;
    else if (status)
        return status;
    dn_address_set_port(&wanted.address, 0);
    DN_EACH (entry, &board->doors) {
        *door = DN_CONTAINER(entry, dn_door, entry);
        if (suits(*door, &wanted))
            return DANAUS_OK;
    }
    return open_door(board, &wanted, door);
}

void dn_switchboard_search(dn_switchboard *board, const dn_search *search) {
    if (search->trust_all)
        dn_trust_everyone();
    dn_stream *stream;
    dn_stream_options options = dn_switchboard_options(board, &search->key);
    danaus_status status = dn_stream_dial(&search->address, &options, &stream);
    dn_trunk *trunk =
        status ? NULL : dn_trunk_open(board, stream, dn_deadline_ns(search->timeout_ns));
    if (!trunk) {
        board->events->searched(board->context, search->caller, status ? status : DANAUS_ESYSTEM,
                                0);
        return;
    }
    trunk->search = dn_alloc(1, sizeof *search);
    *trunk->search = *search;
}

/* ---- Traffic ---- */

dn_session *dn_switchboard_session(dn_switchboard *board, uint64_t gateway, bool open) {
    dn_line *line = dn_line_find(board, gateway);
    if (!line && open)
        line = dn_line_open(board, gateway, DN_OPENED);
    return line ? &line->session : NULL;
}

void dn_switchboard_send(dn_switchboard *board, dn_cargo *cargo, const dn_leg *legs, size_t count) {
    dn_exchange_send(&board->exchange, cargo, legs, count, dn_now_ns());
}

void dn_switchboard_flush(dn_switchboard *board) {
    DN_EACH (entry, &board->unwritten)
        dn_trunk_write(DN_CONTAINER(entry, dn_trunk, unwritten));
    dn_loop_alarm(board->station.loop, board->exchange.deadline_ns);
}

bool dn_switchboard_is_flushed(dn_switchboard *board) {
    return dn_exchange_hurry(&board->exchange);
}

/* ---- Time ---- */

/* One that is read may close any other, and may join the list again. */
static void read_on(dn_switchboard *board) {
    dn_list end;
    dn_list_append(&board->unread, &end);
    while (board->unread.next != &end)
        dn_trunk_read(DN_CONTAINER(board->unread.next, dn_trunk, unread));
    dn_list_remove(&end);
}

static void expire_strangers(dn_switchboard *board, uint64_t now_ns) {
    DN_EACH (entry, &board->strangers) {
        dn_trunk *trunk = DN_CONTAINER(entry, dn_trunk, entry);
        if (trunk->deadline_ns > now_ns)
            dn_switchboard_alarm(board, trunk->deadline_ns);
        else
            dn_trunk_fail(trunk,
                          dn_fail(DANAUS_ETIMEDOUT, "%s did not answer in time",
                                  dn_stream_about(trunk->stream)->peer.text),
                          false);
    }
}

static void do_what_is_due(dn_switchboard *board, uint64_t now_ns) {
    board->due_ns = DANAUS_FOREVER;
    expire_strangers(board, now_ns);
    DN_EACH (entry, &board->exchange.sessions) {
        dn_line *line = line_at(entry);
        /* Time for which this process was paused is not the others' silence. */
        uint64_t missed_ns = line->pulse_ns ? now_ns - DN_MIN(now_ns, line->pulse_ns) : 0;
        line->session.heard_ns = DN_MIN(line->session.heard_ns + missed_ns, now_ns);
        dn_line_tick(board, line, now_ns);
    }
    dn_directory_tick(board, now_ns);
}

static void free_closed(dn_switchboard *board) {
    DN_EACH (entry, &board->closed)
        dn_trunk_free(DN_CONTAINER(entry, dn_trunk, entry));
}

void dn_switchboard_tick(dn_switchboard *board, uint64_t now_ns) {
    read_on(board);
    if (board->due_ns <= now_ns)
        do_what_is_due(board, now_ns);
    dn_exchange_tick(&board->exchange, now_ns);
    free_closed(board);
    dn_loop_alarm(board->station.loop, board->due_ns);
}

void dn_switchboard_close(dn_switchboard *board) {
    DN_EACH (entry, &board->doors)
        close_door(DN_CONTAINER(entry, dn_door, entry));
    DN_EACH (entry, &board->exchange.sessions)
        dn_line_put(line_at(entry), &(dn_record){.kind = DN_RECORD_GOODBYE});
    dn_switchboard_flush(board);
    DN_EACH (entry, &board->exchange.sessions)
        dn_line_free(board, line_at(entry));
    DN_EACH (entry, &board->strangers)
        dn_trunk_close(DN_CONTAINER(entry, dn_trunk, entry));
    free_closed(board);
    dn_exchange_free(&board->exchange);
    dn_directory_free(board);
    free(board);
}

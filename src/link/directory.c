/* Where sites are.
 *
 * A gateway that meets a site that it does not know asks those with which it has lines. Whoever
 * passed the id on is among them or not far behind them, so each repeat reaches one line further.
 */
#include <inttypes.h>
#include <stdio.h>

#include "link/line.h"
#include "link/site.h"

#define FIRST_QUERY_NS (50 * DN_MILLISECOND)
#define MAX_QUERY_NS DN_SECOND
/* How long to remember who asked about a site that this gateway does not need. */
#define FAVOUR_NS (5 * DN_SECOND)

enum { MAX_HOPS = 6, MAX_PLACES = 8192 };

dn_place *dn_directory_find(const dn_switchboard *board, uint64_t site) {
    return dn_map_get(&board->places_by_site, site);
}

static void forget_askers(dn_place *place) {
    uint64_t *asker;
    for (size_t cursor = 0; (asker = dn_map_next(&place->askers, &cursor));)
        free(asker);
    dn_map_free(&place->askers);
    dn_list_remove(&place->sought);
}

static void forget(dn_switchboard *board, dn_place *place) {
    forget_askers(place);
    dn_map_remove(&board->places_by_site, place->site);
    dn_list_remove(&place->entry);
    free(place->failure);
    free(place);
}

static void make_room(dn_switchboard *board) {
    DN_EACH (entry, &board->places) {
        dn_place *old = DN_CONTAINER(entry, dn_place, entry);
        if (board->places_by_site.count < MAX_PLACES)
            return;
        if (old->state >= DN_KNOWN && !dn_line_find(board, old->gateway))
            forget(board, old);
    }
}

static dn_place *place_of(dn_switchboard *board, uint64_t site) {
    dn_place *place = dn_directory_find(board, site);
    if (place)
        return place;
    make_room(board);
    place = dn_alloc(1, sizeof *place);
    *place = (dn_place){.site = site, .gateway = dn_is_alias(site) ? 0 : site};
    dn_list_append(&board->places, &place->entry);
    dn_list_append(&board->sought, &place->sought);
    dn_map_put(&board->places_by_site, site, place);
    return place;
}

void dn_directory_free(dn_switchboard *board) {
    DN_EACH (entry, &board->places)
        forget(board, DN_CONTAINER(entry, dn_place, entry));
    dn_map_free(&board->places_by_site);
}

/* ---- Answering ---- */

/* Of a gateway we give only the address: that it refused us may be our own trouble. */
static void answer(dn_switchboard *board, const dn_place *place, uint64_t asker) {
    dn_line *line = dn_line_find(board, asker);
    const dn_place *host = dn_directory_find(board, place->gateway);
    dn_record record = {DN_RECORD_ANSWER, .answer = {.site = place->site}};
    if (place->failure && dn_is_alias(place->site))
        snprintf(record.answer.failure, sizeof record.answer.failure, "%s", place->failure);
    else if (place->state >= DN_KNOWN)
        record.answer.gateway = place->gateway;
    if (host && host->door)
        record.answer.address = dn_address_pack(&host->told);
    if (line)
        dn_line_put(line, &record);
}

static void answer_all(dn_switchboard *board, const dn_place *place) {
    const uint64_t *asker;
    for (size_t cursor = 0; (asker = dn_map_next(&place->askers, &cursor));)
        answer(board, place, *asker);
}

/* With no failure, it is known. */
static void settle(dn_switchboard *board, dn_place *place, const char *failure) {
    free(place->failure);
    place->failure = failure ? dn_strdup(failure) : NULL;
    place->state = failure ? DN_FAILED : DN_KNOWN;
    answer_all(board, place);
    forget_askers(place);
}

static dn_way way_to(const dn_switchboard *board, const dn_place *place) {
    const dn_place *host = place->failure ? place : dn_directory_find(board, place->gateway);
    if (host && host->failure)
        return (dn_way){.failure = host->failure, .certain = true};
    return (dn_way){.gateway = place->gateway};
}

static void settle_alias(dn_switchboard *board, dn_place *place, uint64_t gateway,
                         const char *failure) {
    place->gateway = gateway;
    settle(board, place, failure);
    board->events->settled(board->context, place->site, way_to(board, place));
}

/* ---- Asking ---- */

static void ask(dn_switchboard *board, dn_place *place, uint64_t hops, uint64_t now_ns) {
    dn_record record = {DN_RECORD_QUERY, .query = {place->site, DN_MIN(hops, MAX_HOPS)}};
    DN_EACH (entry, &board->exchange.sessions)
        dn_line_put(dn_line_of(DN_CONTAINER(entry, dn_session, entry)), &record);
    uint64_t pause_ns = FIRST_QUERY_NS << (place->wanted ? DN_MIN(place->queries, MAX_HOPS) : 0);
    place->query_ns = now_ns + DN_MIN(pause_ns, MAX_QUERY_NS);
    place->queries++;
    place->reassured = false;
    dn_switchboard_alarm(board, place->query_ns);
}

dn_place *dn_directory_seek(dn_switchboard *board, uint64_t site) {
    dn_place *place = place_of(board, site);
    if (place->state == DN_SOUGHT && !place->wanted) {
        place->wanted = true;
        place->queries = 0;
        place->deadline_ns = dn_deadline_ns(board->timeout_ns);
        ask(board, place, 0, dn_now_ns());
    }
    return place;
}

dn_way dn_directory_way(dn_switchboard *board, uint64_t site) {
    const dn_place *place =
        dn_is_alias(site) ? dn_directory_seek(board, site) : dn_directory_find(board, site);
    return place ? way_to(board, place) : (dn_way){.gateway = site};
}

static void give_up(dn_switchboard *board, dn_place *place) {
    uint64_t site = place->site;
    bool awaited = place->wanted && dn_is_alias(site);
    forget(board, place);
    char *text = dn_format("no host knows where site %016" PRIx64 " is", site);
    if (awaited)
        board->events->settled(board->context, site, (dn_way){.failure = text});
    free(text);
}

void dn_directory_tick(dn_switchboard *board, uint64_t now_ns) {
    DN_EACH (entry, &board->sought) {
        dn_place *place = DN_CONTAINER(entry, dn_place, sought);
        if (place->deadline_ns <= now_ns) {
            give_up(board, place);
            continue;
        }
        if (place->wanted && place->query_ns <= now_ns)
            ask(board, place, place->queries, now_ns);
        dn_switchboard_alarm(board, place->wanted ? DN_MIN(place->query_ns, place->deadline_ns)
                                                  : place->deadline_ns);
    }
}

/* ---- What this gateway finds out ---- */

void dn_directory_expect(dn_switchboard *board, uint64_t alias, uint64_t owner) {
    dn_place *place = place_of(board, alias);
    place->owner = owner;
    if (place->state != DN_SOUGHT)
        return;
    place->state = DN_EXPECTED;
    dn_list_remove(&place->sought);
}

void dn_directory_abandon(dn_switchboard *board, uint64_t alias, uint64_t owner,
                          const char *reason) {
    DN_EACH (entry, &board->places) {
        dn_place *place = DN_CONTAINER(entry, dn_place, entry);
        if (place->state == DN_EXPECTED && (alias ? place->site == alias : place->owner == owner))
            settle_alias(board, place, 0, reason);
    }
}

void dn_directory_bind(dn_switchboard *board, uint64_t alias, uint64_t gateway) {
    dn_place *place = dn_is_alias(alias) ? place_of(board, alias) : NULL;
    if (place && place->state < DN_KNOWN)
        settle_alias(board, place, gateway, NULL);
}

void dn_directory_note(dn_switchboard *board, uint64_t gateway, dn_door *door,
                       const dn_address *dialled, const dn_address *own) {
    if (!dialled && !own)
        return;
    dn_place *place = place_of(board, gateway);
    if (dialled || !place->door) {
        place->address = place->told = dialled ? *dialled : *own;
        place->door = door;
    }
    /* We may have come through a tunnel, which is of no use to others. */
    if (own && dn_address_is_loopback(&place->told))
        place->told = *own;
    settle(board, place, NULL);
}

void dn_directory_lose(dn_switchboard *board, uint64_t gateway, bool certain, const char *text) {
    dn_way way = {.failure = text, .certain = certain};
    if (certain)
        settle(board, place_of(board, gateway), text);
    DN_EACH (entry, &board->places) {
        dn_place *place = DN_CONTAINER(entry, dn_place, entry);
        if (place->gateway != gateway || place->site == gateway || place->failure)
            continue;
        /* The procs of our own alias were ours, and their host ends them when it loses us. */
        if (place->owner)
            settle(board, place, text);
        board->events->settled(board->context, place->site, way);
    }
    board->events->settled(board->context, gateway, way);
}

/* ---- What others say ---- */

static void hear_query(dn_switchboard *board, uint64_t asker, const dn_query *query) {
    uint64_t now_ns = dn_now_ns();
    dn_place *place =
        query->hops ? place_of(board, query->site) : dn_directory_find(board, query->site);
    if (!place)
        return;
    if (place->state != DN_SOUGHT)
        answer(board, place, asker);
    if (place->state >= DN_KNOWN)
        return;
    if (!dn_map_get(&place->askers, asker)) {
        uint64_t *boxed = dn_alloc(1, sizeof *boxed);
        *boxed = asker;
        dn_map_put(&place->askers, asker, boxed);
    }
    if (place->state == DN_SOUGHT && !place->wanted && query->hops && place->query_ns <= now_ns) {
        place->deadline_ns = now_ns + FAVOUR_NS;
        ask(board, place, query->hops - 1, now_ns);
    }
}

static void hear_address(dn_trunk *trunk, const dn_answer *heard) {
    dn_switchboard *board = trunk->board;
    const dn_place *known = dn_directory_find(board, heard->gateway);
    dn_address address;
    if (heard->gateway == board->station.node || (known && known->state != DN_SOUGHT) ||
        !dn_address_unpack(&address, &heard->address))
        return;
    place_of(board, heard->gateway)->timeout_ns = trunk->line->timeout_ns;
    dn_directory_note(board, heard->gateway, trunk->door, NULL, &address);
    dn_line *line = dn_line_find(board, heard->gateway);
    if (line) {
        line->own_timeout_ns = trunk->line->timeout_ns;
        dn_line_settle_timeout(board, line);
        line->dial_ns = 0;
        dn_switchboard_alarm(board, 0);
    }
}

static void hear_answer(dn_trunk *trunk, const dn_answer *heard) {
    dn_switchboard *board = trunk->board;
    dn_place *place = dn_directory_find(board, heard->site);
    if (!place || place->state != DN_SOUGHT)
        return;
    if (dn_is_gateway(heard->gateway))
        hear_address(trunk, heard);
    if (!dn_is_alias(heard->site))
        return;
    if (*heard->failure) {
        settle_alias(board, place, 0, heard->failure);
    } else if (dn_is_gateway(heard->gateway)) {
        settle_alias(board, place, heard->gateway, NULL);
    } else if (!place->reassured) {
        place->reassured = true;
        if (place->wanted)
            place->deadline_ns = dn_deadline_ns(board->timeout_ns);
        answer_all(board, place);
    }
}

void dn_directory_hear(dn_trunk *trunk, const dn_record *record) {
    if (record->kind == DN_RECORD_ANSWER)
        hear_answer(trunk, &record->answer);
    else if (dn_is_site(record->query.site) && record->query.site != trunk->board->station.node)
        hear_query(trunk->board, trunk->line->session.peer, &record->query);
}

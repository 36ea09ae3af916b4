/* A line's life: dialling, pulses, and deciding that its host is lost. */
#include <errno.h>
#include <inttypes.h>

#include "base/error.h"
#include "link/line.h"

#define FIRST_BACKOFF_NS (10 * DN_MILLISECOND)
#define MAX_BACKOFF_NS (500 * DN_MILLISECOND)
#define LEAST_ATTEMPT_NS (2 * DN_SECOND)
/* An address that never worked may refuse us although its host lives, and is about to dial. */
#define REFUSAL_GRACE_NS (500 * DN_MILLISECOND)

/* A line dials again after a quarter of its timeout: TCP's own retries may by then be minutes
 * apart, or a router may have forgotten the connection. */
enum { PULSES_PER_TIMEOUT = 8, ATTEMPTS_PER_TIMEOUT = 4, MAX_TRUNKS = 8 };

static dn_trunk *newest_trunk(const dn_line *line) {
    return line->trunk_count ? DN_CONTAINER(line->trunks.previous, dn_trunk, entry) : NULL;
}

void dn_line_settle_timeout(dn_switchboard *board, dn_line *line) {
    uint64_t ours = line->standing >= line->peer_standing ? line->own_timeout_ns : 0;
    uint64_t theirs = line->standing <= line->peer_standing ? line->peer_timeout_ns : 0;
    if (line->timeout_ns == DN_MAX(ours, theirs))
        return;
    /* The peer's pulses were timed for the old one. */
    line->timeout_ns = DN_MAX(ours, theirs);
    line->session.heard_ns = dn_now_ns();
    line->pulse_ns = 0;
    dn_switchboard_alarm(board, 0);
}

dn_line *dn_line_open(dn_switchboard *board, uint64_t gateway, dn_standing standing) {
    dn_line *line = dn_alloc(1, sizeof *line);
    *line =
        (dn_line){.backoff_ns = FIRST_BACKOFF_NS, .doom_ns = DANAUS_FOREVER, .standing = standing};
    const dn_place *place = dn_directory_find(board, gateway);
    line->own_timeout_ns = place && place->timeout_ns ? place->timeout_ns : board->timeout_ns;
    dn_list_init(&line->trunks);
    dn_exchange_open(&board->exchange, &line->session, gateway, dn_now_ns());
    dn_line_settle_timeout(board, line);
    return line;
}

void dn_line_free(dn_switchboard *board, dn_line *line) {
    DN_EACH (entry, &line->trunks)
        dn_trunk_close(DN_CONTAINER(entry, dn_trunk, entry));
    if (line->attempt && !line->attempt->search)
        dn_trunk_close(line->attempt);
    dn_exchange_close(&board->exchange, &line->session);
    free(line->name);
    free(line->trouble);
    free(line);
}

void dn_line_lose(dn_switchboard *board, dn_line *line, bool certain, const char *what) {
    uint64_t gateway = line->session.peer;
    const dn_place *place = dn_directory_find(board, gateway);
    const char *name = line->name ? line->name : place && place->door ? place->address.text : NULL;
    char *text = name ? dn_format("the host at %s %s", name, what)
                      : dn_format("the host of node %016" PRIx64 " %s", gateway, what);
    dn_line_free(board, line);
    dn_directory_lose(board, gateway, certain, text);
    free(text);
}

/* ---- Trunks ---- */

void dn_line_put(dn_line *line, const dn_record *record) {
    if (line->trunk_count)
        dn_trunk_put(newest_trunk(line), record);
}

static void resume(dn_switchboard *board, dn_line *line) {
    dn_exchange_connected(&board->exchange, &line->session);
    dn_exchange_pulse(&board->exchange, &line->session, dn_now_ns());
}

/* Only its dialler closes a trunk that works, so the two ends never close each other's choice. */
void dn_line_attach(dn_line *line, dn_trunk *trunk) {
    dn_switchboard *board = trunk->board;
    DN_EACH (entry, &line->trunks) {
        dn_trunk *old = DN_CONTAINER(entry, dn_trunk, entry);
        if (line->trunk_count == MAX_TRUNKS || (old->dialled && trunk->dialled)) {
            dn_trunk_close(old);
            line->trunk_count--;
        }
    }
    dn_list_remove(&trunk->entry);
    dn_list_append(&line->trunks, &trunk->entry);
    line->trunk_count++;
    trunk->line = line;
    if (line->attempt == trunk)
        line->attempt = NULL;
    line->proven |= trunk->dialled;
    line->backoff_ns = FIRST_BACKOFF_NS;
    line->doom_ns = DANAUS_FOREVER;
    line->session.heard_ns = dn_now_ns();
    board->traffic.connections++;
    resume(board, line);
}

void dn_line_detach(dn_trunk *trunk) {
    dn_switchboard *board = trunk->board;
    dn_line *line = trunk->line;
    bool in_use = trunk == newest_trunk(line);
    dn_trunk_close(trunk);
    line->trunk_count--;
    if (!line->trunk_count) {
        dn_exchange_disconnected(&board->exchange, &line->session);
        dn_switchboard_alarm(board, 0);
    } else if (in_use) {
        resume(board, line);
    }
}

void dn_line_attempt_failed(dn_switchboard *board, dn_line *line, bool refused) {
    uint64_t now_ns = dn_now_ns();
    free(line->trouble);
    line->trouble = dn_strdup(danaus_last_error());
    line->attempt = NULL;
    line->dial_ns = now_ns + line->backoff_ns;
    line->backoff_ns = DN_MIN(2 * line->backoff_ns, MAX_BACKOFF_NS);
    /* A trunk that is still open may have the host's last words in it. */
    if (refused && !line->trunk_count)
        line->doom_ns = DN_MIN(line->doom_ns, now_ns + (line->proven ? 0 : REFUSAL_GRACE_NS));
    dn_switchboard_alarm(board, 0);
}

static void dial(dn_switchboard *board, dn_line *line, uint64_t now_ns) {
    const dn_place *place = dn_directory_seek(board, line->session.peer);
    if (!place->door) {
        line->dial_ns = now_ns + MAX_BACKOFF_NS;
        return;
    }
    dn_stream *stream;
    dn_stream_options options = dn_switchboard_options(board, &place->door->key);
    danaus_status status = dn_stream_dial(&place->address, &options, &stream);
    bool refused = status == DANAUS_EPEER && errno == ECONNREFUSED;
    uint64_t patience_ns = DN_MAX(line->timeout_ns / ATTEMPTS_PER_TIMEOUT, LEAST_ATTEMPT_NS);
    line->attempt = status ? NULL : dn_trunk_open(board, stream, now_ns + patience_ns);
    if (!line->attempt) {
        dn_line_attempt_failed(board, line, refused);
        return;
    }
    line->attempt->peer = line->session.peer;
    line->attempt->door = place->door;
    line->dial_ns = now_ns + line->backoff_ns;
}

/* ---- Time ---- */

static void lose_to_silence(dn_switchboard *board, dn_line *line) {
    double seconds = (double)line->timeout_ns / DN_SECOND;
    char *what = line->session.peer_epoch
                     ? dn_format("has been silent for %g s", seconds)
                     : dn_format("was not reached in %g s: %s", seconds,
                                 line->trouble ? line->trouble : "no other host knows its address");
    dn_line_lose(board, line, false, what);
    free(what);
}

static uint64_t dial_time(const dn_line *line) {
    if (line->attempt)
        return DANAUS_FOREVER;
    uint64_t stall_ns = line->session.heard_ns + line->timeout_ns / ATTEMPTS_PER_TIMEOUT;
    return DN_MAX(line->dial_ns, line->trunk_count ? stall_ns : 0);
}

void dn_line_tick(dn_switchboard *board, dn_line *line, uint64_t now_ns) {
    uint64_t silence_ns = dn_later_ns(line->session.heard_ns, line->timeout_ns);
    if (line->doom_ns <= now_ns) {
        /* One that we never met may live, behind a firewall. */
        bool met = line->session.peer_epoch;
        char *what = dn_format("%s (%s)", met ? "is gone" : "refuses this host", line->trouble);
        dn_line_lose(board, line, met, what);
        free(what);
        return;
    }
    if (silence_ns <= now_ns) {
        lose_to_silence(board, line);
        return;
    }
    if (line->pulse_ns <= now_ns) {
        uint64_t interval_ns =
            DN_MAX(DN_MIN(line->timeout_ns / PULSES_PER_TIMEOUT, DN_PULSE_NS), DN_MILLISECOND);
        /* On the same beat, all lines cost one wake-up. */
        line->pulse_ns = (now_ns / interval_ns + 1) * interval_ns;
        dn_exchange_pulse(&board->exchange, &line->session, now_ns);
    }
    if (dial_time(line) <= now_ns)
        dial(board, line, now_ns);
    dn_switchboard_alarm(
        board, DN_MIN(DN_MIN(silence_ns, line->doom_ns), DN_MIN(line->pulse_ns, dial_time(line))));
}

/* ---- Records ---- */

void dn_line_hear(dn_trunk *trunk, const dn_record *record) {
    dn_switchboard *board = trunk->board;
    dn_line *line = trunk->line;
    if (record->kind == DN_RECORD_GOODBYE) {
        dn_line_lose(board, line, true, "has closed its node");
        return;
    }
    if (record->kind == DN_RECORD_QUERY || record->kind == DN_RECORD_ANSWER) {
        dn_directory_hear(trunk, record);
        return;
    }
    if (record->kind == DN_RECORD_SHIPMENT) {
        board->traffic.messages_received++;
    } else if (record->pulse.timeout_ns) {
        line->peer_timeout_ns = record->pulse.timeout_ns;
        line->peer_standing = record->pulse.standing;
        dn_line_settle_timeout(board, line);
    }
    dn_exchange_receive(&board->exchange, &line->session, record, line->session.heard_ns);
}

static dn_session *reach(void *context, uint64_t peer) {
    return dn_directory_way(context, peer).failure ? NULL
                                                   : dn_switchboard_session(context, peer, true);
}

static void transmit(void *context, dn_session *session, const dn_record *record) {
    dn_switchboard *board = context;
    dn_line *line = dn_line_of(session);
    if (record->kind == DN_RECORD_SHIPMENT) {
        board->traffic.messages_sent++;
        dn_line_put(line, record);
        return;
    }
    dn_record pulse = {DN_RECORD_PULSE, .pulse = record->pulse};
    pulse.pulse.timeout_ns = line->own_timeout_ns;
    pulse.pulse.standing = line->standing;
    dn_line_put(line, &pulse);
}

static void deliver(void *context, const dn_parcel *parcel) {
    dn_switchboard *board = context;
    board->events->delivered(board->context, parcel);
}

const dn_exchange_actions dn_line_actions = {reach, transmit, deliver};

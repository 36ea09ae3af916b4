/* The parts of the switchboard.
 *
 * A door is a port with a key. A trunk is one connection. A line is a session with one gateway,
 * which outlives its trunks: either end dials when it has none, or has heard nothing for a while,
 * and each sends on the newest. */
#ifndef DN_LINK_LINE_H
#define DN_LINK_LINE_H

#include "link/listener.h"
#include "link/switchboard.h"

typedef struct dn_door {
    dn_switchboard *board;
    dn_key key;
    dn_listener *listener;
    dn_watch watch;
    dn_address address; /* what others are told to dial */
    bool requested;     /* by dn_switchboard_listen */
    bool everywhere;    /* it is on every interface, so `address` is a guess */
    dn_list entry;
} dn_door;

typedef struct dn_line dn_line;

typedef struct dn_trunk {
    dn_switchboard *board;
    dn_stream *stream; /* NULL once it is closed */
    dn_watch watch;
    dn_encoder encoder;
    dn_decoder decoder;
    bool dialled;
    bool ready;
    dn_door *door;
    dn_search *search;
    uint64_t peer;        /* of one that we dialled, and */
    uint64_t epoch;       /* ours, when we said hello */
    dn_line *line;        /* once both have said hello */
    uint64_t deadline_ns; /* for that */
    dn_list entry;        /* among the line's, the strangers or the closed */
    dn_list unwritten;
    dn_list unread;
} dn_trunk;

/* Who decides how much silence a line bears. Between equals, the more patient does. */
typedef enum dn_standing { DN_WAS_DIALLED, DN_OPENED, DN_SEARCHED } dn_standing;

struct dn_line {
    dn_session session;
    dn_list trunks; /* oldest first */
    size_t trunk_count;
    dn_trunk *attempt;
    uint64_t dial_ns;
    uint64_t backoff_ns;
    uint64_t pulse_ns;
    uint64_t doom_ns; /* when a refusal counts, unless the peer has dialled us by then */
    bool proven;      /* we have reached it at its address */
    dn_standing standing;
    uint64_t own_timeout_ns;
    uint64_t peer_standing;
    uint64_t peer_timeout_ns;
    uint64_t timeout_ns;
    char *name;
    char *trouble; /* with the last attempt */
};

typedef enum dn_place_state { DN_SOUGHT, DN_EXPECTED, DN_KNOWN, DN_FAILED } dn_place_state;

/* What is known of a site. */
typedef struct dn_place {
    uint64_t site;
    dn_place_state state;
    char *failure;
    /* Of an alias. */
    uint64_t gateway;
    uint64_t owner; /* if it was named on this host */
    /* Of a gateway. */
    dn_address address;
    dn_address told;     /* to others */
    dn_door *door;       /* whose key it has; NULL while there is no address */
    uint64_t timeout_ns; /* that of the line on which we heard of it */
    /* While it is sought or expected. */
    dn_map askers;
    bool wanted; /* by this gateway itself */
    bool reassured;
    uint64_t queries;
    uint64_t query_ns;
    uint64_t deadline_ns;
    dn_list entry;
    dn_list sought;
} dn_place;

struct dn_switchboard {
    dn_station station;
    const dn_switchboard_events *events;
    void *context;
    uint64_t timeout_ns;
    uint64_t due_ns; /* of lines, strangers and places */
    dn_exchange exchange;
    dn_list doors;
    dn_list strangers; /* trunks with no line yet */
    dn_list closed;
    dn_list unwritten;
    dn_list unread;
    dn_map places_by_site;
    dn_list places; /* oldest first */
    dn_list sought;
    danaus_traffic traffic;
};

static inline dn_line *dn_line_of(dn_session *session) {
    return DN_CONTAINER(session, dn_line, session);
}

static inline dn_line *dn_line_find(const dn_switchboard *board, uint64_t gateway) {
    dn_session *session = dn_map_get(&board->exchange.sessions_by_peer, gateway);
    return session ? dn_line_of(session) : NULL;
}

static inline uint64_t dn_later_ns(uint64_t time_ns, uint64_t span_ns) {
    return time_ns + DN_MIN(span_ns, DANAUS_FOREVER - time_ns);
}

/* ---- switchboard.c ---- */

void dn_switchboard_alarm(dn_switchboard *board, uint64_t due_ns);
dn_stream_options dn_switchboard_options(const dn_switchboard *board, const dn_key *key);
/* Where the peer of a stream that we dialled can dial us. It opens one if need be. */
danaus_status dn_door_for(dn_switchboard *board, const dn_key *key, dn_stream *stream,
                          dn_door **door);

/* ---- trunk.c ---- */

/* Takes over the stream. NULL, with a message, on failure. */
dn_trunk *dn_trunk_open(dn_switchboard *board, dn_stream *stream, uint64_t deadline_ns);
void dn_trunk_put(dn_trunk *trunk, const dn_record *record);
void dn_trunk_read(dn_trunk *trunk);
void dn_trunk_write(dn_trunk *trunk);
/* Its memory lasts until dn_trunk_free. */
void dn_trunk_close(dn_trunk *trunk);
void dn_trunk_free(dn_trunk *trunk);

/* ---- handshake.c ---- */

dn_packed_address dn_address_pack(const dn_address *address);
bool dn_address_unpack(dn_address *address, const dn_packed_address *packed);
/* The stream of a trunk that we dialled is ready. */
void dn_handshake_begin(dn_trunk *trunk);
void dn_handshake_hear(dn_trunk *trunk, const dn_hello *hello);
/* Closes any trunk that has failed, with a message. `refused` if its gateway is not there. */
void dn_trunk_fail(dn_trunk *trunk, danaus_status status, bool refused);

/* ---- line.c ---- */

extern const dn_exchange_actions dn_line_actions;

dn_line *dn_line_open(dn_switchboard *board, uint64_t gateway, dn_standing standing);
void dn_line_free(dn_switchboard *board, dn_line *line);
/* `what` follows the host's name. */
void dn_line_lose(dn_switchboard *board, dn_line *line, bool certain, const char *what);
void dn_line_attach(dn_line *line, dn_trunk *trunk);
/* Closes the trunk. */
void dn_line_detach(dn_trunk *trunk);
/* With a message. */
void dn_line_attempt_failed(dn_switchboard *board, dn_line *line, bool refused);
/* Does nothing while there is no trunk. */
void dn_line_put(dn_line *line, const dn_record *record);
void dn_line_hear(dn_trunk *trunk, const dn_record *record);
void dn_line_settle_timeout(dn_switchboard *board, dn_line *line);
void dn_line_tick(dn_switchboard *board, dn_line *line, uint64_t now_ns);

/* ---- directory.c ---- */

dn_place *dn_directory_find(const dn_switchboard *board, uint64_t site);
/* Asks the other gateways, unless it is known. */
dn_place *dn_directory_seek(dn_switchboard *board, uint64_t site);
/* `dialled` is where we found that gateway, and `own` where it says it is. Either may be NULL. */
void dn_directory_note(dn_switchboard *board, uint64_t gateway, dn_door *door,
                       const dn_address *dialled, const dn_address *own);
void dn_directory_lose(dn_switchboard *board, uint64_t gateway, bool certain, const char *text);
void dn_directory_hear(dn_trunk *trunk, const dn_record *record);
void dn_directory_tick(dn_switchboard *board, uint64_t now_ns);
void dn_directory_free(dn_switchboard *board);

#endif /* DN_LINK_LINE_H */

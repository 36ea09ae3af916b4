/* Inside this file DANAUS_ENOTFOUND means that a path is closed, and the next is to be tried. */
#include "rma/conduit.h"

#include <poll.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "rma/line.h"
#include "rma/protocol.h"

/* Below this size, a direct read's second round trip costs more than the socket's second copy. */
enum { SMALLEST_DIRECT = 128 << 10 };
enum { REMEMBERED_GRANTS = 256, KNOCK_AGAIN_MS = 5 };

#define SUSPICIOUS_PAUSE_NS DN_SECOND

typedef struct remembered {
    uint64_t window;
    dn_grant grant;
} remembered;

struct dn_conduit {
    dn_locator owner;
    bool local;
    dn_line line;
    /* False from a request until all that belongs to it has been moved. */
    bool in_step;

    dn_queue *queue;
    const dn_nic *our_nic;
    uint32_t their_nic;
    char *no_fabric; /* why the owner's ports are out of reach, for as long as the line lasts */
    /* With these, a transfer needs nothing of the owner's processor. */
    remembered grants[REMEMBERED_GRANTS];
};

const char *dn_path_name(dn_path path) {
    static const char *const names[] = {"direct", "socket", "ibverbs", "tcp"};
    return names[__builtin_ctz(path)];
}

dn_conduit *dn_conduit_new(const dn_locator *owner) {
    dn_conduit *conduit = dn_alloc(1, sizeof *conduit);
    conduit->owner = *owner;
    conduit->local = dn_locator_is_local(owner);
    conduit->line = DN_NO_LINE;
    return conduit;
}

static void leave_fabric(dn_conduit *conduit) {
    dn_queue_free(conduit->queue);
    conduit->queue = NULL;
}

static void disconnect(dn_conduit *conduit) {
    leave_fabric(conduit);
    dn_line_close(&conduit->line);
    free(conduit->no_fabric);
    conduit->no_fabric = NULL;
    memset(conduit->grants, 0, sizeof conduit->grants);
}

void dn_conduit_free(dn_conduit *conduit) {
    if (conduit)
        disconnect(conduit);
    free(conduit);
}

static danaus_status knock(dn_conduit *conduit, dn_limits limits) {
    int fd;
    danaus_status status;
    while ((status = dn_door_knock(&conduit->owner, SOCK_STREAM, &fd)) == DANAUS_EFULL &&
           !(status = dn_limits_check(limits, -1)))
        poll(NULL, 0, KNOCK_AGAIN_MS);
    if (!status)
        conduit->line = dn_line_of_socket(fd);
    return status;
}

static danaus_status dial(dn_conduit *conduit, dn_limits limits) {
    dn_stream *stream;
    dn_patience patience = {dn_limits_deadline_ns(limits), limits.abort_fd};
    danaus_status status =
        dn_door_dial(&conduit->owner, DN_WINDOWS_PURPOSE, DN_DOOR_SILENCE_NS, patience, &stream);
    if (!status)
        conduit->line = dn_line_of_stream(stream);
    return status;
}

static danaus_status connect_if_needed(dn_conduit *conduit, dn_limits limits) {
    danaus_status status = dn_limits_check(limits, conduit->line.fd);
    if (status == DANAUS_EPEER)
        disconnect(conduit);
    else if (status || conduit->line.fd >= 0)
        return status;
    conduit->in_step = true;
    return conduit->local ? knock(conduit, limits) : dial(conduit, limits);
}

static dn_request request_for(dn_verb verb, const dn_move *move) {
    dn_request request;
    memset(&request, 0, sizeof request);
    request.verb = verb;
    request.writing = move->writing;
    request.window = move->window;
    request.offset = move->offset;
    request.size = move->size;
    request.end = move->end;
    return request;
}

static danaus_status tell(dn_conduit *conduit, dn_request request, dn_limits limits) {
    conduit->in_step = false;
    return dn_line_send(&conduit->line, &request, sizeof request, limits);
}

static danaus_status hear(dn_conduit *conduit, dn_reply *reply, dn_limits limits) {
    danaus_status status = dn_line_receive(&conduit->line, reply, sizeof *reply, limits);
    if (status)
        return status;
    if (reply->status > DANAUS_ERANGE)
        return dn_fail(DANAUS_EPROTOCOL, "the owner of the memory sent a malformed reply");
    conduit->in_step = true;
    if (reply->status)
        dn_set_error("%.*s", (int)sizeof reply->reason, reply->reason);
    return (danaus_status)reply->status;
}

static danaus_status ask(dn_conduit *conduit, dn_request request, dn_reply *reply,
                         dn_limits limits) {
    danaus_status status = tell(conduit, request, limits);
    return status ? status : hear(conduit, reply, limits);
}

static danaus_status check(dn_conduit *conduit, const dn_move *move, dn_limits limits) {
    dn_reply reply;
    return ask(conduit, request_for(DN_VERB_CHECK, move), &reply, limits);
}

/* The owner is not held up by a read, so the bytes count only if the window outlived it. */
static danaus_status read_directly(dn_conduit *conduit, const dn_move *move, const dn_place *place,
                                   dn_limits limits) {
    dn_peek peek;
    danaus_status status = dn_peek_open(&peek, conduit->line.pid, place, move->data);
    for (size_t done = 0; !status && done < move->size; done += DN_SLICE_BYTES)
        if (!(status = dn_limits_check(limits, conduit->line.fd)))
            status = dn_peek_read(&peek, done, (char *)move->data + done,
                                  DN_MIN(move->size - done, (size_t)DN_SLICE_BYTES));
    dn_peek_close(&peek);
    return status ? status : check(conduit, move, limits);
}

static danaus_status move_directly(dn_conduit *conduit, const dn_move *move, dn_limits limits) {
    if (!move->writing && move->size < SMALLEST_DIRECT && (move->paths & DN_PATH_SOCKET))
        return DANAUS_ENOTFOUND;
    dn_request request = request_for(DN_VERB_DIRECT, move);
    dn_reply reply;
    danaus_status status = move->writing ? dn_place_of(move->data, &request.place) : DANAUS_OK;
    if (status || (status = ask(conduit, request, &reply, limits)) || move->writing)
        return status;
    return read_directly(conduit, move, &reply.place, limits);
}

static danaus_status stream_slice(dn_line *line, bool writing, char *data, size_t size,
                                  void *staging, dn_limits limits) {
    danaus_status status = dn_limits_check(limits, -1);
    if (!status && writing && staging)
        status = dn_device_copy(staging, data, size);
    if (!status)
        status = writing ? dn_line_send(line, staging ? staging : data, size, limits)
                         : dn_line_receive(line, staging ? staging : data, size, limits);
    return !status && !writing && staging ? dn_device_copy(data, staging, size) : status;
}

static danaus_status move_by_stream(dn_conduit *conduit, const dn_move *move, dn_limits limits) {
    dn_reply reply;
    danaus_status status = tell(conduit, request_for(DN_VERB_STREAM, move), limits);
    if (status || (!move->writing && (status = hear(conduit, &reply, limits))))
        return status;
    conduit->in_step = false;
    bool on_device = dn_device_of(move->data) != DN_HOST_MEMORY;
    void *staging = on_device ? dn_alloc(1, DN_MIN(move->size, (size_t)DN_SLICE_BYTES)) : NULL;
    for (size_t done = 0; !status && done < move->size; done += DN_SLICE_BYTES)
        status = stream_slice(&conduit->line, move->writing, (char *)move->data + done,
                              DN_MIN(move->size - done, (size_t)DN_SLICE_BYTES), staging, limits);
    free(staging);
    if (!status && move->writing)
        return hear(conduit, &reply, limits);
    conduit->in_step = !status;
    return status;
}

static danaus_status find_grant(dn_conduit *conduit, const dn_move *move, dn_limits limits,
                                dn_grant *grant) {
    remembered *known = &conduit->grants[move->window % REMEMBERED_GRANTS];
    bool allowed = move->end <= known->grant.size && move->offset <= move->end &&
                   move->size <= move->end - move->offset &&
                   (known->grant.writable || !move->writing);
    if (known->window != move->window || !allowed) {
        dn_reply reply;
        danaus_status status = ask(conduit, request_for(DN_VERB_UNLOCK, move), &reply, limits);
        if (status)
            return status;
        *known = (remembered){move->window, reply.grant};
    }
    *grant = known->grant;
    return DANAUS_OK;
}

static danaus_status meet(dn_conduit *conduit, const dn_move *move, dn_limits limits) {
    if (dn_queue_open(&conduit->queue, conduit->our_nic))
        return DANAUS_ENOTFOUND;
    dn_request request = request_for(DN_VERB_MEET, move);
    request.card = *dn_queue_card(conduit->queue);
    dn_reply reply;
    danaus_status status = ask(conduit, request, &reply, limits);
    if (status)
        return status;
    if (!dn_queue_connect(conduit->queue, &reply.card) &&
        !dn_queue_probe(conduit->queue, limits, conduit->line.fd))
        return DANAUS_OK;
    status = dn_limits_check(limits, conduit->line.fd);
    return status ? status : DANAUS_ENOTFOUND;
}

static danaus_status join_fabric(dn_conduit *conduit, const dn_move *move, const dn_nic *ours,
                                 uint32_t theirs, dn_limits limits) {
    if (conduit->queue && conduit->our_nic == ours && conduit->their_nic == theirs)
        return DANAUS_OK;
    leave_fabric(conduit);
    conduit->our_nic = ours;
    conduit->their_nic = theirs;
    danaus_status status = meet(conduit, move, limits);
    if (status == DANAUS_ENOTFOUND)
        conduit->no_fabric = dn_strdup(danaus_last_error());
    if (status)
        leave_fabric(conduit);
    return status;
}

/* Soft-RoCE never completes a read whose window is dropped half-way, so a pause asks the owner. */
static danaus_status see_through(dn_conduit *conduit, const dn_move *move, dn_transfer *transfer,
                                 dn_limits limits) {
    dn_limits brief = limits;
    brief.stall_ns = DN_MIN(limits.stall_ns, SUSPICIOUS_PAUSE_NS);
    size_t progress = SIZE_MAX;
    for (uint64_t stalled_ns = 0;;) {
        danaus_status status = dn_queue_transfer(conduit->queue, transfer, brief, conduit->line.fd);
        if (status != DANAUS_ETIMEDOUT)
            return status;
        size_t mark = transfer->posted - transfer->pending;
        stalled_ns = (mark == progress ? stalled_ns : 0) + brief.stall_ns;
        progress = mark;
        if (stalled_ns >= limits.stall_ns)
            return dn_limits_stalled(limits);
        if ((status = dn_limits_check(limits, -1)) || (status = check(conduit, move, limits)))
            return status;
    }
}

static danaus_status move_by_verbs(dn_conduit *conduit, const dn_move *move, dn_limits limits) {
    if (conduit->no_fabric)
        return dn_fail(DANAUS_ENOTFOUND, "%s", conduit->no_fabric);
    const dn_nic *nic;
    dn_grant grant;
    danaus_status status;
    if ((status = dn_fabric_nearest(dn_fabric_get(), move->data, &nic)) ||
        (status = find_grant(conduit, move, limits, &grant)) ||
        (status = join_fabric(conduit, move, nic, grant.nic, limits)))
        return status;
    dn_registration ours;
    if (dn_register(&ours, nic, move->data, move->size,
                    move->writing ? 0 : DN_IBV_ACCESS_LOCAL_WRITE))
        return DANAUS_ENOTFOUND;
    grant.key.address += move->offset;
    dn_transfer transfer = {
        .writing = move->writing, .local = &ours, .remote = grant.key, .size = move->size};
    if ((status = see_through(conduit, move, &transfer, limits))) {
        leave_fabric(conduit);
        conduit->in_step = false;
    }
    dn_deregister(&ours);
    return status;
}

static danaus_status take_best_path(dn_conduit *conduit, const dn_move *move, dn_limits limits,
                                    dn_path *path) {
    danaus_status status = dn_fail(DANAUS_ENOTFOUND, "it is turned off");
    *path = conduit->local ? DN_PATH_DIRECT : DN_PATH_VERBS;
    bool tried = move->paths & *path;
    if (tried)
        status = (conduit->local ? move_directly : move_by_verbs)(conduit, move, limits);
    if (status != DANAUS_ENOTFOUND)
        return status;
    const char *closed = dn_path_name(*path);
    *path = conduit->local ? DN_PATH_SOCKET : DN_PATH_TCP;
    if (!(move->paths & *path))
        return dn_fail(DANAUS_EPEER, "the %s path is closed (%s), and no fallback is allowed",
                       closed, danaus_last_error());
    if (tried && !conduit->local)
        dn_fabric_explain_fallback(danaus_last_error());
    return move_by_stream(conduit, move, limits);
}

/* A transfer that is refused on its way shows only as a hang-up or a failed completion. */
static danaus_status find_cause(dn_conduit *conduit, const dn_move *move, dn_limits limits) {
    char *symptom = dn_strdup(danaus_last_error());
    danaus_status status = connect_if_needed(conduit, limits);
    if (!status)
        status = check(conduit, move, limits);
    bool refused = status == DANAUS_ECLOSED || status == DANAUS_ERANGE || status == DANAUS_EINVAL;
    if (!refused)
        status = dn_fail(DANAUS_EPEER, "%s", symptom);
    free(symptom);
    return status;
}

static danaus_status settle(dn_conduit *conduit, danaus_status status) {
    if (!conduit->in_step)
        disconnect(conduit);
    return status;
}

danaus_status dn_conduit_move(dn_conduit *conduit, const dn_move *move, dn_limits limits,
                              dn_path *path) {
    DN_ASSERT(move->size > 0);
    danaus_status status = connect_if_needed(conduit, limits);
    if (status)
        return status;
    status = settle(conduit, take_best_path(conduit, move, limits, path));
    if (status == DANAUS_EPEER && conduit->line.fd < 0)
        return settle(conduit, find_cause(conduit, move, limits));
    return status;
}

danaus_status dn_conduit_drop(dn_conduit *conduit, uint64_t window, dn_limits limits) {
    dn_reply reply;
    danaus_status status = connect_if_needed(conduit, limits);
    if (!status)
        status =
            ask(conduit, request_for(DN_VERB_DROP, &(dn_move){.window = window}), &reply, limits);
    return settle(conduit, status);
}

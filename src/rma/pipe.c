/* The ends take turns, each sending a card or the reason why it has none: the receiver, the sender,
 * and the receiver again once it has made its trial read. The first reason settles it on TCP. */
#include "rma/pipe.h"

#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "rma/conveyor.h"

#define LINGER_NS (200 * DN_MILLISECOND)

typedef struct turn {
    dn_card card;
    char reason[216];
} turn;

typedef enum stage { OFFERING, AWAITING_CARD, PROBING, AWAITING_VERDICT, SETTLED } stage;

struct dn_pipe {
    dn_stream *stream;
    bool sender;
    int epoll;
    void *tag;
    stage stage;
    turn heard;
    size_t heard_size;
    dn_buffer unsaid;
    char *failure; /* of the stream, while the path was being chosen */
    int timer;     /* ticks during the trial read; else -1 */
    dn_conveyor *conveyor;
};

void dn_pipe_prepare(void) {
    dn_fabric_get();
}

dn_pipe *dn_pipe_new(dn_stream *stream, bool sender, int epoll, void *tag) {
    dn_pipe *pipe = dn_alloc(1, sizeof *pipe);
    *pipe = (dn_pipe){.stream = stream,
                      .sender = sender,
                      .epoll = epoll,
                      .tag = tag,
                      .stage = sender ? AWAITING_CARD : OFFERING,
                      .timer = -1};
    return pipe;
}

static dn_queue *queue_of(const dn_pipe *pipe) {
    return dn_conveyor_queue(pipe->conveyor);
}

static danaus_status watch(const dn_pipe *pipe, int fd) {
    struct epoll_event event = {EPOLLIN | EPOLLET, {.ptr = pipe->tag}};
    return epoll_ctl(pipe->epoll, EPOLL_CTL_ADD, fd, &event) < 0
               ? dn_fail_errno("cannot watch a reliable connection")
               : DANAUS_OK;
}

static void stop_timer(dn_pipe *pipe) {
    if (pipe->timer < 0)
        return;
    epoll_ctl(pipe->epoll, EPOLL_CTL_DEL, pipe->timer, NULL);
    close(pipe->timer);
    pipe->timer = -1;
}

static void leave_fabric(dn_pipe *pipe) {
    stop_timer(pipe);
    if (pipe->conveyor)
        epoll_ctl(pipe->epoll, EPOLL_CTL_DEL, dn_queue_fd(queue_of(pipe)), NULL);
    dn_conveyor_free(pipe->conveyor);
    pipe->conveyor = NULL;
}

void dn_pipe_free(dn_pipe *pipe) {
    if (!pipe)
        return;
    dn_limits limits = {dn_deadline_ns(LINGER_NS), DANAUS_FOREVER, -1};
    while (pipe->conveyor && dn_conveyor_pending(pipe->conveyor) &&
           !dn_conveyor_advance(pipe->conveyor) && dn_conveyor_pending(pipe->conveyor) &&
           !dn_limits_wait(limits, dn_queue_fd(queue_of(pipe)), POLLIN, dn_stream_fd(pipe->stream)))
        continue;
    leave_fabric(pipe);
    dn_buffer_free(&pipe->unsaid);
    free(pipe->failure);
    free(pipe);
}

static void settle_on_tcp(dn_pipe *pipe, const char *reason) {
    dn_fabric_explain_fallback(reason);
    leave_fabric(pipe);
    pipe->stage = SETTLED;
}

/* Sends our card and goes on to `next`, or if `status` is a failure, sends that. */
static void take_turn(dn_pipe *pipe, danaus_status status, stage next) {
    turn ours = {0};
    pipe->stage = next;
    if (status) {
        snprintf(ours.reason, sizeof ours.reason, "%s", danaus_last_error());
        settle_on_tcp(pipe, ours.reason);
    } else {
        ours.card = *dn_queue_card(queue_of(pipe));
    }
    dn_put_bytes(&pipe->unsaid, &ours, sizeof ours);
}

static danaus_status join_fabric(dn_pipe *pipe) {
    danaus_status status = dn_conveyor_open(&pipe->conveyor, pipe->sender);
    return status ? status : watch(pipe, dn_queue_fd(queue_of(pipe)));
}

static danaus_status start_probe(dn_pipe *pipe) {
    struct itimerspec ticks = {dn_timespec(DN_PROBE_NAP_NS), dn_timespec(DN_PROBE_NAP_NS)};
    pipe->timer = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK);
    if (pipe->timer < 0 || timerfd_settime(pipe->timer, 0, &ticks, NULL) < 0)
        return dn_fail_errno("cannot start a timer");
    danaus_status status = watch(pipe, pipe->timer);
    return status ? status : dn_queue_start_probe(queue_of(pipe));
}

static void check_probe(dn_pipe *pipe) {
    uint64_t ticks;
    bool napped = read(pipe->timer, &ticks, sizeof ticks) > 0, done;
    danaus_status status = dn_queue_check_probe(queue_of(pipe), napped, &done);
    if (!status && !done)
        return;
    stop_timer(pipe);
    take_turn(pipe, status, SETTLED);
}

static void answer(dn_pipe *pipe) {
    turn *theirs = &pipe->heard;
    if (*theirs->reason) {
        dn_set_error("at a peer, %.*s", (int)sizeof theirs->reason, theirs->reason);
        settle_on_tcp(pipe, danaus_last_error());
        return;
    }
    if (pipe->stage == AWAITING_VERDICT) {
        pipe->stage = SETTLED;
        return;
    }
    danaus_status status = pipe->sender ? join_fabric(pipe) : DANAUS_OK;
    if (!status)
        status = dn_queue_connect(queue_of(pipe), &theirs->card);
    if (status || pipe->sender || (status = start_probe(pipe)))
        take_turn(pipe, status, AWAITING_VERDICT);
    else
        pipe->stage = PROBING;
}

static danaus_status hear_turns(dn_pipe *pipe) {
    danaus_status status = DANAUS_OK;
    for (size_t got = 1;
         got && (pipe->stage == AWAITING_CARD || pipe->stage == AWAITING_VERDICT);) {
        status = dn_stream_read(pipe->stream, (char *)&pipe->heard + pipe->heard_size,
                                sizeof pipe->heard - pipe->heard_size, &got);
        pipe->heard_size = (pipe->heard_size + got) % sizeof pipe->heard;
        if (got && !pipe->heard_size)
            answer(pipe);
    }
    return status;
}

static danaus_status say_turns(dn_pipe *pipe) {
    size_t taken = 0;
    struct iovec unsaid = {pipe->unsaid.data, pipe->unsaid.size};
    danaus_status status = dn_stream_write(pipe->stream, &unsaid, unsaid.iov_len > 0, &taken);
    if (taken)
        dn_buffer_consume(&pipe->unsaid, taken);
    return status;
}

static bool is_settled(const dn_pipe *pipe) {
    return pipe->stage == SETTLED && !pipe->unsaid.size;
}

static danaus_status choose_path(dn_pipe *pipe) {
    if (is_settled(pipe))
        return DANAUS_OK;
    if (!pipe->failure) {
        if (pipe->stage == OFFERING)
            take_turn(pipe, join_fabric(pipe), AWAITING_CARD);
        danaus_status status = hear_turns(pipe);
        if (pipe->stage == PROBING)
            check_probe(pipe);
        if (status || say_turns(pipe))
            pipe->failure = dn_strdup(danaus_last_error());
    }
    return pipe->failure ? dn_fail(DANAUS_EPEER, "%s", pipe->failure) : DANAUS_OK;
}

static danaus_status break_on(dn_pipe *pipe, danaus_status status) {
    if (status)
        shutdown(dn_stream_fd(pipe->stream), SHUT_RDWR);
    return status;
}

danaus_status dn_pipe_advance(dn_pipe *pipe) {
    danaus_status status = pipe->sender ? DANAUS_OK : choose_path(pipe);
    if (!status && pipe->sender && pipe->conveyor)
        status = break_on(pipe, dn_conveyor_advance(pipe->conveyor));
    return status ? status : dn_stream_advance(pipe->stream);
}

static danaus_status read_fabric(dn_pipe *pipe, void *into, size_t size, size_t *got) {
    danaus_status status = dn_conveyor_read(pipe->conveyor, into, size, got);
    if (status || *got)
        return break_on(pipe, status);
    size_t stray;
    if (!dn_stream_read(pipe->stream, &(char){0}, 1, &stray))
        return stray ? dn_fail(DANAUS_EPROTOCOL, "bytes came by the wrong path") : DANAUS_OK;
    /* The sender may have sent its last bytes, and left, since we looked. */
    dn_conveyor_read(pipe->conveyor, into, size, got);
    return *got ? DANAUS_OK : dn_stream_read(pipe->stream, &(char){0}, 1, &stray);
}

danaus_status dn_pipe_read(dn_pipe *pipe, void *into, size_t size, size_t *got) {
    *got = 0;
    danaus_status status = pipe->sender || pipe->failure ? choose_path(pipe) : DANAUS_OK;
    if (status || !is_settled(pipe))
        return status;
    return pipe->conveyor && !pipe->sender ? read_fabric(pipe, into, size, got)
                                           : dn_stream_read(pipe->stream, into, size, got);
}

danaus_status dn_pipe_write(dn_pipe *pipe, const struct iovec *parts, size_t count, size_t *taken) {
    *taken = 0;
    if (!is_settled(pipe))
        return DANAUS_OK;
    return pipe->conveyor && pipe->sender
               ? break_on(pipe, dn_conveyor_write(pipe->conveyor, parts, count, taken))
               : dn_stream_write(pipe->stream, parts, count, taken);
}

bool dn_pipe_pending(dn_pipe *pipe) {
    return !is_settled(pipe) || dn_stream_pending(pipe->stream) ||
           (pipe->conveyor && dn_conveyor_pending(pipe->conveyor));
}

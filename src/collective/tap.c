#include "collective/tap.h"

#include <stdio.h>
#include <sys/epoll.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"

#define REDIAL_NS (50 * DN_MILLISECOND)

dn_tap *dn_tap_new(const char *address, const dn_stream_options *options, int epoll) {
    dn_tap *tap = dn_alloc(1, sizeof *tap);
    snprintf(tap->address, sizeof tap->address, "%s", address);
    tap->options = options;
    tap->epoll = epoll;
    dn_intake_init(&tap->intake);
    return tap;
}

static void hang_up(dn_tap *tap) {
    if (tap->stream)
        epoll_ctl(tap->epoll, EPOLL_CTL_DEL, dn_stream_fd(tap->stream), NULL);
    dn_pipe_free(tap->pipe);
    dn_stream_close(tap->stream);
    tap->stream = NULL;
    tap->pipe = NULL;
    tap->redial_ns = dn_deadline_ns(REDIAL_NS);
    dn_intake_rewind(&tap->intake);
}

void dn_tap_free(dn_tap *tap) {
    if (!tap)
        return;
    hang_up(tap);
    dn_intake_free(&tap->intake);
    dn_buffer_free(&tap->requests);
    free(tap->loss);
    free(tap);
}

static void lose(dn_tap *tap, char *how) {
    hang_up(tap);
    tap->loss = how;
    tap->cut_off = true;
}

/* For a failure that danaus_last_error describes. */
static void fail(dn_tap *tap, danaus_status status) {
    bool broken = status == DANAUS_EPEER;
    bool gone = broken && tap->stream &&
                (tap->pipe ? !dn_stream_severed(tap->stream) : dn_stream_refused(tap->stream));
    if (gone)
        lose(tap, dn_format("is dead: %s", danaus_last_error()));
    else if (broken && !tap->pipe && dn_now_ns() < tap->give_up_ns)
        hang_up(tap);
    else
        lose(tap, dn_format("is out of reach: %s", danaus_last_error()));
}

static danaus_status dial(dn_tap *tap) {
    const char *port = dn_group_address_port(tap->address);
    if (!port)
        return dn_fail(DANAUS_EINVAL, "it does not listen for other hosts; see DANAUS_INTERFACE");
    dn_address address;
    danaus_status status = dn_address_parse(&address, port);
    if (!status)
        status = dn_stream_dial(&address, tap->options, &tap->stream);
    if (status)
        return status;
    struct epoll_event event = {EPOLLIN | EPOLLOUT | EPOLLET, {.ptr = tap}};
    if (epoll_ctl(tap->epoll, EPOLL_CTL_ADD, dn_stream_fd(tap->stream), &event) < 0)
        return dn_fail_errno("cannot watch a connection");
    return DANAUS_OK;
}

static danaus_status establish(dn_tap *tap) {
    danaus_status status = dn_stream_advance(tap->stream);
    if (status || !dn_stream_ready(tap->stream))
        return status;
    if (!dn_group_address_is_named(tap->address, dn_stream_about(tap->stream)->greeting))
        return dn_fail(DANAUS_EPROTOCOL, "another group has its port");
    tap->pipe = dn_pipe_new(tap->stream, false, tap->epoll, tap);
    tap->cut_off = false;
    return DANAUS_OK;
}

static bool has_said_all(dn_tap *tap) {
    return tap->pipe && !tap->requests.size && !dn_pipe_pending(tap->pipe);
}

static danaus_status say(dn_tap *tap) {
    danaus_status status = tap->pipe ? DANAUS_OK : establish(tap);
    if (!tap->pipe || has_said_all(tap) || (status = dn_pipe_advance(tap->pipe)))
        return status;
    size_t taken;
    status = dn_pipe_write(tap->pipe, &(struct iovec){tap->requests.data, tap->requests.size}, 1,
                           &taken);
    if (taken)
        dn_buffer_consume(&tap->requests, taken);
    return status;
}

static danaus_status hear(dn_tap *tap) {
    danaus_status status = DANAUS_OK;
    for (dn_span room; !status && tap->has_news && (room = dn_intake_room(&tap->intake)).size;) {
        size_t got;
        status = dn_pipe_read(tap->pipe, room.data, room.size, &got);
        tap->has_news = got;
        if (got)
            status = dn_intake_fill(&tap->intake, got);
    }
    return status;
}

void dn_tap_advance(dn_tap *tap) {
    if (!tap->stream || !tap->has_news)
        return;
    danaus_status status = say(tap);
    /* What the other said before it left is still to be read, and the end shows after that. */
    if (tap->pipe)
        status = hear(tap);
    else
        tap->has_news = false;
    if (status)
        fail(tap, status);
}

void dn_tap_enter(dn_tap *tap, uint64_t epoch) {
    dn_intake_enter(&tap->intake, epoch);
    tap->wanted = false;
    tap->has_news = true;
    dn_tap_advance(tap);
    free(tap->loss);
    tap->loss = NULL;
}

bool dn_tap_ask(dn_tap *tap) {
    if (!tap->wanted) {
        tap->wanted = tap->has_news = true;
        if (!tap->pipe)
            tap->requests.size = 0;
        if (!tap->stream)
            tap->give_up_ns = dn_deadline_ns(tap->options->silence_ns);
        dn_put_u64(&tap->requests, tap->intake.epoch);
    }
    if (!tap->stream && !tap->loss && dn_now_ns() >= tap->redial_ns) {
        danaus_status status = dial(tap);
        if (status)
            fail(tap, status);
    }
    dn_tap_advance(tap);
    return has_said_all(tap);
}

/* The calls of stream.h and listener.h that wait. */
#include <poll.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "link/listener.h"

static danaus_status await(int fd, short events, dn_patience patience, const char *whom) {
    struct pollfd watched[] = {{.fd = fd, .events = events},
                               {.fd = patience.abort_fd, .events = POLLIN}};
    int count = poll(watched, DN_COUNT(watched), dn_poll_timeout_ms(patience.deadline_ns));
    if (watched[1].revents)
        return dn_fail(DANAUS_EABORTED, "gave up waiting for %s", whom);
    if (count <= 0 && dn_now_ns() >= patience.deadline_ns)
        return dn_fail(DANAUS_ETIMEDOUT, "timed out waiting for %s", whom);
    return DANAUS_OK;
}

danaus_status dn_stream_wait(dn_stream *stream, short events, dn_patience patience) {
    bool pending = dn_stream_pending(stream);
    /* Until it is ready, there is nothing to write but the handshake. */
    if (!dn_stream_ready(stream))
        events = POLLIN;
    danaus_status status = await(dn_stream_fd(stream), (short)(events | (pending ? POLLOUT : 0)),
                                 patience, dn_stream_about(stream)->peer.text);
    if (!status && pending)
        dn_stream_advance(stream);
    return status;
}

danaus_status dn_stream_connect(const dn_address *address, const dn_stream_options *options,
                                dn_patience patience, dn_stream **connected) {
    dn_stream *stream = NULL;
    danaus_status status = dn_stream_dial(address, options, &stream);
    while (!status && !(status = dn_stream_advance(stream)) && !dn_stream_ready(stream))
        status = dn_stream_wait(stream, POLLIN, patience);
    if (status)
        dn_stream_close(stream);
    else
        *connected = stream;
    return status;
}

danaus_status dn_stream_send(dn_stream *stream, const struct iovec *parts, size_t count,
                             dn_patience patience) {
    for (size_t done = 0;;) {
        for (; count && done >= parts->iov_len; count--)
            done -= parts++->iov_len;
        size_t taken = 0;
        danaus_status status;
        if (!count) {
            status = dn_stream_advance(stream);
            if (!dn_stream_pending(stream))
                return status;
        } else if (done) {
            struct iovec rest = {(uint8_t *)parts->iov_base + done, parts->iov_len - done};
            status = dn_stream_write(stream, &rest, 1, &taken);
        } else {
            status = dn_stream_write(stream, parts, count, &taken);
        }
        done += taken;
        if (!status && !taken)
            status = dn_stream_wait(stream, POLLOUT, patience);
        if (status)
            return status;
    }
}

danaus_status dn_stream_receive(dn_stream *stream, void *into, size_t size, dn_patience patience) {
    danaus_status status = DANAUS_OK;
    for (size_t done = 0, got = 0; done < size && !status; done += got) {
        status = dn_stream_read(stream, (uint8_t *)into + done, size - done, &got);
        if (!status && !got)
            status = dn_stream_wait(stream, POLLIN, patience);
    }
    return status;
}

danaus_status dn_listener_accept(dn_listener *listener, dn_patience patience, dn_stream **stream) {
    danaus_status status = DANAUS_OK;
    while (!status && !(*stream = dn_listener_take(listener)))
        status = await(dn_listener_fd(listener), POLLIN, patience, "a connection");
    return status;
}

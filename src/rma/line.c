#include "rma/line.h"

#include <errno.h>
#include <poll.h>
#include <sys/socket.h>

#include "base/error.h"
#include "link/guard.h"

enum { LOCAL_BUFFER_BYTES = 1 << 20 };

dn_line dn_line_of_socket(int fd) {
    struct ucred peer = {0};
    getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer});
    setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &(int){LOCAL_BUFFER_BYTES}, sizeof(int));
    return (dn_line){.fd = fd, .pid = peer.pid};
}

dn_line dn_line_of_stream(dn_stream *stream) {
    return (dn_line){.fd = dn_stream_fd(stream), .stream = stream};
}

void dn_line_close(dn_line *line) {
    if (line->stream)
        dn_stream_close(line->stream);
    else
        dn_guard_close(line->fd);
    *line = DN_NO_LINE;
}

danaus_status dn_line_try(dn_line *line, bool sending, void *data, size_t size, size_t *moved) {
    if (line->stream)
        return sending ? dn_stream_write(line->stream, &(struct iovec){data, size}, 1, moved)
                       : dn_stream_read(line->stream, data, size, moved);
    ssize_t count =
        sending ? send(line->fd, data, size, MSG_NOSIGNAL) : recv(line->fd, data, size, 0);
    *moved = count > 0 ? (size_t)count : 0;
    if (count > 0 || (count < 0 && errno == EAGAIN))
        return DANAUS_OK;
    if (count < 0 && errno != EPIPE && errno != ECONNRESET)
        return dn_fail_errno("cannot move bytes through a local socket");
    return dn_fail(DANAUS_EPEER, "the other end of the transfer has hung up");
}

danaus_status dn_line_wait(dn_line *line, bool sending, dn_limits limits) {
    return dn_limits_wait(limits, line->fd, sending ? POLLOUT : POLLIN, -1);
}

static danaus_status move(dn_line *line, bool sending, char *data, size_t size, dn_limits limits) {
    danaus_status status = DANAUS_OK;
    for (size_t done = 0, moved = 0; done < size && !status; done += moved)
        if (!(status = dn_line_try(line, sending, data + done, size - done, &moved)) && !moved)
            status = dn_line_wait(line, sending, limits);
    return status;
}

danaus_status dn_line_send(dn_line *line, const void *data, size_t size, dn_limits limits) {
    danaus_status status = move(line, true, (char *)data, size, limits);
    while (!status && line->stream && dn_stream_pending(line->stream))
        if (!(status = dn_line_wait(line, true, limits)))
            status = dn_stream_advance(line->stream);
    return status;
}

danaus_status dn_line_receive(dn_line *line, void *into, size_t size, dn_limits limits) {
    return move(line, false, into, size, limits);
}

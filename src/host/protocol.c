#include "host/protocol.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/wire.h"

bool dn_packet_send(int fd, dn_header header, const void *body, size_t body_size, const int *fds,
                    size_t fd_count) {
    DN_ASSERT(body_size <= DN_BODY_MAX);
    header.magic = DN_HOST_MAGIC;
    dn_buffer bytes = {0};
    dn_put_bytes(&bytes, &header, sizeof header);
    dn_put_bytes(&bytes, body, body_size);
    bool sent = dn_local_send(fd, bytes.data, bytes.size, fds, fd_count) >= 0;
    int error = errno;
    dn_buffer_free(&bytes);
    errno = error;
    return sent;
}

bool dn_packet_send_waiting(int fd, dn_header header, const char *text, const int *fds,
                            size_t fd_count) {
    size_t size = text ? strnlen(text, DN_BODY_MAX) : 0;
    while (!dn_packet_send(fd, header, text, size, fds, fd_count)) {
        /* The limit on descriptors in flight lifts as they arrive, which poll cannot wait for. */
        if (errno == ETOOMANYREFS)
            poll(NULL, 0, 1);
        else if (errno == EAGAIN)
            poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, -1);
        else
            return false;
    }
    return true;
}

dn_arrival dn_packet_receive(int fd, dn_packet *packet) {
    _Static_assert(offsetof(dn_packet, body) == sizeof(dn_header), "one read fills both");
    ssize_t size;
    /* A peer that left something unread causes one reset, ahead of its own last packets. */
    do {
        size = dn_local_receive(fd, packet, sizeof(dn_header) + DN_BODY_MAX, packet->fds,
                                &packet->fd_count);
    } while (size < 0 && errno == ECONNRESET);
    if (size < 0 && errno == EAGAIN)
        return DN_NOTHING_YET;
    if (size < (ssize_t)sizeof(dn_header) || packet->header.magic != DN_HOST_MAGIC) {
        dn_close_fds(packet->fds, packet->fd_count);
        return DN_HUNG_UP;
    }
    packet->body_size = (size_t)size - sizeof(dn_header);
    packet->body[packet->body_size] = '\0';
    return DN_ARRIVED;
}

bool dn_packet_await(int fd, dn_packet *packet) {
    dn_arrival arrival;
    while ((arrival = dn_packet_receive(fd, packet)) == DN_NOTHING_YET)
        poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, -1);
    return arrival == DN_ARRIVED;
}

bool dn_packet_pair(int ends[2]) {
    return socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, ends) == 0;
}

bool dn_is_packet_socket(int fd) {
    int type;
    socklen_t size = sizeof type;
    return getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &size) == 0 && type == SOCK_SEQPACKET;
}

void dn_close_fds(int *fds, size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (fds[i] >= 0)
            close(fds[i]);
        fds[i] = -1;
    }
}

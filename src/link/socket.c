#include "link/socket.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <string.h>

#include "base/clock.h"
#include "base/memory.h"
#include "link/guard.h"

enum { FLAGS = SOCK_NONBLOCK | SOCK_CLOEXEC, DEFER_SECONDS = 10, MAX_PROBE_SECONDS = 3600 };

static void set(int fd, int level, int name, int value) {
    setsockopt(fd, level, name, &value, sizeof value);
}

/* With SO_REUSEADDR on every socket, none keeps a replacement listener from its port. */
static int tune(int fd) {
    if (fd >= 0) {
        set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
        set(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    }
    return fd;
}

static int open_socket(int family) {
    dn_guard_enter();
    int fd = dn_guard_keep(socket(family, SOCK_STREAM | FLAGS, 0));
    dn_guard_leave();
    return tune(fd);
}

static int give_up(int fd) {
    int number = errno;
    dn_guard_close(fd);
    errno = number;
    return -1;
}

int dn_socket_connect(const dn_address *address) {
    int fd = open_socket(address->any.sa_family);
    if (fd < 0 || !connect(fd, &address->any, dn_address_size(address)) || errno == EINPROGRESS)
        return fd;
    return give_up(fd);
}

int dn_socket_bind(const dn_address *address) {
    int fd = open_socket(address->any.sa_family);
    if (fd < 0 && errno == EAFNOSUPPORT && dn_address_is_wildcard(address)) {
        struct sockaddr_in any = {.sin_family = AF_INET, .sin_port = address->v6.sin6_port};
        fd = open_socket(AF_INET);
        return fd >= 0 && bind(fd, (struct sockaddr *)&any, sizeof any) ? give_up(fd) : fd;
    }
    if (fd >= 0 && address->any.sa_family == AF_INET6)
        set(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    return fd >= 0 && bind(fd, &address->any, dn_address_size(address)) ? give_up(fd) : fd;
}

/* Deferred, a connection that says nothing stays in the kernel, and takes no descriptor. */
int dn_socket_listen(int fd) {
    if (fd < 0)
        return fd;
    set(fd, IPPROTO_TCP, TCP_DEFER_ACCEPT, DEFER_SECONDS);
    if (fcntl(fd, F_SETFL, O_NONBLOCK) || fcntl(fd, F_SETFD, FD_CLOEXEC) || listen(fd, SOMAXCONN))
        return give_up(fd);
    return fd;
}

int dn_socket_accept(int listener) {
    dn_guard_enter();
    int fd = dn_guard_keep(accept4(listener, NULL, NULL, FLAGS));
    dn_guard_leave();
    return tune(fd);
}

void dn_socket_limit_silence(int fd, uint64_t silence_ns) {
    int probe_seconds = (int)DN_MIN(DN_MAX(silence_ns / DN_SECOND / 4, 1), MAX_PROBE_SECONDS);
    set(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set(fd, IPPROTO_TCP, TCP_KEEPIDLE, probe_seconds);
    set(fd, IPPROTO_TCP, TCP_KEEPINTVL, probe_seconds);
    set(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, (int)DN_MIN(silence_ns / DN_MILLISECOND + 1, INT_MAX));
}

void dn_socket_stop_pacing(int fd) {
    char name[16] = "";
    getsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, name, &(socklen_t){sizeof name - 1});
    /* Reno is the only one that every user may choose. */
    if (strstr(name, "bbr") &&
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", strlen("cubic")))
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

static void ask(int fd, bool peer, dn_address *address) {
    dn_address found = {0};
    socklen_t size = sizeof found.v6;
    int failed = peer ? getpeername(fd, &found.any, &size) : getsockname(fd, &found.any, &size);
    if (!failed && (found.any.sa_family == AF_INET || found.any.sa_family == AF_INET6))
        dn_address_set(address, &found.any);
}

void dn_socket_own_address(int fd, dn_address *address) {
    ask(fd, false, address);
}

void dn_socket_peer_address(int fd, dn_address *address) {
    ask(fd, true, address);
}

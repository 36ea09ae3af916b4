#include "quorum/address.h"

#include <arpa/inet.h>
#include <errno.h>
#include <limits.h>
#include <netinet/tcp.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "quorum/guard.h"

static const char SCHEME[] = "http://";

static void spell(dn_address *address) {
    char host[INET_ADDRSTRLEN];
    inet_ntop(AF_INET, &address->socket.sin_addr, host, sizeof host);
    snprintf(address->text, sizeof address->text, "%s:%hu", host, ntohs(address->socket.sin_port));
}

static bool names_this_machine(const char *host) {
    static const char *const names[] = {"", "localhost", "0.0.0.0", "[::]", "[::1]"};
    for (size_t i = 0; i < DN_COUNT(names); i++)
        if (!strcasecmp(host, names[i]))
            return true;
    char own[HOST_NAME_MAX + 1] = "";
    return !gethostname(own, HOST_NAME_MAX) && !strcasecmp(host, own);
}

danaus_status dn_address_parse(dn_address *address, const char *text) {
    const char *start = text + (strncmp(text, SCHEME, strlen(SCHEME)) ? 0 : strlen(SCHEME));
    const char *colon = strrchr(start, ':');
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    const char *rest = digits ? colon + 1 + digits : "";
    long port = digits ? strtol(colon + 1, NULL, 10) : -1;
    if (port < 0 || port > UINT16_MAX || (*rest && strcmp(rest, "/") != 0))
        return dn_fail(DANAUS_EINVAL, "'%s' is not an address of the form host:port", text);

    *address = (dn_address){.socket = {.sin_family = AF_INET, .sin_port = htons((uint16_t)port)}};
    char *host = dn_format("%.*s", (int)(colon - start), start);
    struct in_addr *number = &address->socket.sin_addr;
    bool local = inet_pton(AF_INET, names_this_machine(host) ? "127.0.0.1" : host, number) == 1 &&
                 ntohl(number->s_addr) >> 24 == IN_LOOPBACKNET;
    free(host);
    if (!local)
        return dn_fail(DANAUS_EINVAL, "'%s' is not on loopback, where the Lighthouse must be",
                       text);
    spell(address);
    return DANAUS_OK;
}

/* With SO_REUSEADDR on every socket, none keeps a replacement Lighthouse from its port. */
static int open_socket(int listener) {
    int flags = SOCK_NONBLOCK | SOCK_CLOEXEC, on = 1;
    dn_guard_enter();
    int fd = dn_guard_keep(listener < 0 ? socket(AF_INET, SOCK_STREAM | flags, 0)
                                        : accept4(listener, NULL, NULL, flags));
    dn_guard_leave();
    if (fd >= 0) {
        setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    }
    return fd;
}

danaus_status dn_address_listen(dn_address *address, int *listener) {
    struct sockaddr *place = (struct sockaddr *)&address->socket;
    socklen_t size = sizeof address->socket;
    int fd = open_socket(-1);
    if (fd < 0 || bind(fd, place, size) || listen(fd, SOMAXCONN) || getsockname(fd, place, &size)) {
        dn_set_system_error("the Lighthouse cannot listen on %s", address->text);
        dn_guard_close(fd);
        return DANAUS_ESYSTEM;
    }
    spell(address);
    *listener = fd;
    return DANAUS_OK;
}

int dn_address_accept(int listener) {
    return open_socket(listener);
}

int dn_address_connect(const dn_address *address) {
    int fd = open_socket(-1);
    if (fd < 0 || !connect(fd, (const struct sockaddr *)&address->socket, sizeof address->socket) ||
        errno == EINPROGRESS)
        return fd;
    int number = errno;
    dn_guard_close(fd);
    errno = number;
    return -1;
}

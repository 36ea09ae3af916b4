#include "link/address.h"

#include <arpa/inet.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

uint16_t dn_address_port(const dn_address *address) {
    return ntohs(address->any.sa_family == AF_INET6 ? address->v6.sin6_port : address->v4.sin_port);
}

socklen_t dn_address_size(const dn_address *address) {
    return address->any.sa_family == AF_INET6 ? sizeof address->v6 : sizeof address->v4;
}

void dn_address_set_port(dn_address *address, uint16_t port) {
    bool v6 = address->any.sa_family == AF_INET6;
    *(v6 ? &address->v6.sin6_port : &address->v4.sin_port) = htons(port);
    char host[INET6_ADDRSTRLEN + IF_NAMESIZE] = "";
    getnameinfo(&address->any, dn_address_size(address), host, sizeof host, NULL, 0,
                NI_NUMERICHOST);
    snprintf(address->text, sizeof address->text, v6 ? "[%s]:%hu" : "%s:%hu", host, port);
}

void dn_address_set(dn_address *address, const struct sockaddr *socket) {
    dn_address given = {0};
    memcpy(&given.any, socket, socket->sa_family == AF_INET6 ? sizeof given.v6 : sizeof given.v4);
    *address = given;
    if (socket->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(&given.v6.sin6_addr)) {
        *address = (dn_address){.v4.sin_family = AF_INET};
        memcpy(&address->v4.sin_addr, given.v6.sin6_addr.s6_addr + 12, sizeof(struct in_addr));
    }
    dn_address_set_port(address, dn_address_port(&given));
}

bool dn_address_is_loopback(const dn_address *address) {
    return address->any.sa_family == AF_INET6
               ? IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr)
               : ntohl(address->v4.sin_addr.s_addr) >> 24 == IN_LOOPBACKNET;
}

bool dn_address_is_wildcard(const dn_address *address) {
    return address->any.sa_family == AF_INET6 ? IN6_IS_ADDR_UNSPECIFIED(&address->v6.sin6_addr)
                                              : address->v4.sin_addr.s_addr == INADDR_ANY;
}

static bool is_own_name(const char *host) {
    char own[HOST_NAME_MAX + 1] = "";
    return !gethostname(own, HOST_NAME_MAX) && !strcasecmp(host, own);
}

/* Of several answers, every process must take the same, and IPv4 is the likelier to be served. */
static int look_up(dn_address *address, const char *host, int flags) {
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = flags}, *found;
    int error = getaddrinfo(host, NULL, &hints, &found);
    if (error)
        return error;
    const struct addrinfo *best = found;
    while (best->ai_family != AF_INET && best->ai_next)
        best = best->ai_next;
    dn_address_set(address, best->ai_family == AF_INET ? best->ai_addr : found->ai_addr);
    freeaddrinfo(found);
    return 0;
}

static bool could_be_a_name(const char *host) {
    static const char allowed[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                  "0123456789.-_";
    return !host[strspn(host, allowed)] && host[strspn(host, "0123456789.")];
}

danaus_status dn_address_of_host(dn_address *address, const char *host) {
    if (!*host || !strcasecmp(host, "localhost"))
        host = "127.0.0.1";
    if (!look_up(address, host, AI_NUMERICHOST))
        return DANAUS_OK;
    if (!could_be_a_name(host))
        return dn_fail(DANAUS_EINVAL, "'%s' is neither a host's name nor an IP address", host);
    int error = look_up(address, host, 0);
    if (error && is_own_name(host))
        error = look_up(address, "127.0.0.1", AI_NUMERICHOST);
    return error ? dn_fail(DANAUS_EPEER, "cannot find the host '%s': %s", host, gai_strerror(error))
                 : DANAUS_OK;
}

static const char *skip_scheme(const char *text) {
    static const char *const schemes[] = {"tcp://", "http://"};
    for (size_t i = 0; i < DN_COUNT(schemes); i++)
        if (!strncmp(text, schemes[i], strlen(schemes[i])))
            return text + strlen(schemes[i]);
    return text;
}

danaus_status dn_address_parse(dn_address *address, const char *text) {
    const char *start = skip_scheme(text);
    const char *colon = strrchr(start, ':');
    size_t digits = colon ? strspn(colon + 1, "0123456789") : 0;
    const char *rest = digits ? colon + 1 + digits : "";
    long port = digits ? strtol(colon + 1, NULL, 10) : -1;
    int size = digits ? (int)(colon - start) : 0;
    bool bracketed = size > 2 && *start == '[' && colon[-1] == ']';
    if (port < 0 || port > UINT16_MAX || (*rest && strcmp(rest, "/") != 0) ||
        (!bracketed && memchr(start, ':', (size_t)size)))
        return dn_fail(DANAUS_EINVAL, "'%s' is not an address of the form host:port or [IPv6]:port",
                       text);
    char *host = dn_format("%.*s", size - 2 * bracketed, start + bracketed);
    danaus_status status = dn_address_of_host(address, host);
    free(host);
    if (!status)
        dn_address_set_port(address, (uint16_t)port);
    return status;
}

/* The part of address.h that looks at this host. */
#include "link/address.h"

#include <fcntl.h>
#include <ifaddrs.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"

typedef struct choice {
    pid_t process;
    dn_address address;
} choice;

static _Atomic(choice *) faced;

/* Higher is better, and 0 is of no use. A link-local address means nothing to another host. */
static int merit(const struct ifaddrs *entry, const char *name, int family) {
    const struct sockaddr *socket = entry->ifa_addr;
    if (!socket || (socket->sa_family != AF_INET && socket->sa_family != AF_INET6) ||
        (family != AF_UNSPEC && socket->sa_family != family) || !(entry->ifa_flags & IFF_UP) ||
        (name && strcmp(name, entry->ifa_name) != 0))
        return 0;
    dn_address address;
    dn_address_set(&address, socket);
    if (socket->sa_family == AF_INET6 && IN6_IS_ADDR_LINKLOCAL(&address.v6.sin6_addr))
        return 0;
    return 1 + (socket->sa_family == AF_INET) + 2 * !!(entry->ifa_flags & IFF_RUNNING) +
           4 * !(entry->ifa_flags & IFF_LOOPBACK);
}

/* With no `name`, any interface will do. */
static bool find_interface(const char *name, int family, dn_address *own) {
    struct ifaddrs *entries;
    if (getifaddrs(&entries))
        return false;
    int best = 0;
    for (const struct ifaddrs *entry = entries; entry; entry = entry->ifa_next) {
        int score = merit(entry, name, family);
        if (score > best)
            dn_address_set(own, entry->ifa_addr);
        best = DN_MAX(best, score);
    }
    freeifaddrs(entries);
    return best;
}

static danaus_status read_setting(const char *setting, dn_address *own) {
    if (find_interface(setting, AF_UNSPEC, own))
        return DANAUS_OK;
    size_t size = strlen(setting);
    bool bracketed = size > 2 && *setting == '[' && setting[size - 1] == ']';
    char *host = dn_format("%.*s", (int)size - 2 * bracketed, setting + bracketed);
    bool numeric = strchr(host, ':') || !host[strspn(host, "0123456789.")];
    bool valid = numeric && !dn_address_of_host(own, host) && !dn_address_is_wildcard(own);
    free(host);
    return valid ? DANAUS_OK
                 : dn_fail(DANAUS_EINVAL,
                           "DANAUS_INTERFACE is '%s', which is neither one IP address nor an "
                           "interface that is up and has one",
                           setting);
}

danaus_status dn_interface_get(dn_address *own) {
    const char *setting = getenv("DANAUS_INTERFACE");
    if (setting && *setting)
        return read_setting(setting, own);
    const choice *chosen = atomic_load(&faced);
    if (!chosen || chosen->process != getpid())
        return dn_fail(DANAUS_ENOTFOUND,
                       "this process does not listen for other hosts: set DANAUS_INTERFACE");
    *own = chosen->address;
    return DANAUS_OK;
}

/* Connecting a datagram socket only asks the routing table. */
static danaus_status find_route(const dn_address *peer, dn_address *own) {
    dn_address found = {0};
    socklen_t size = sizeof found.v6;
    int fd = socket(peer->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    danaus_status status = DANAUS_OK;
    if (fd < 0 || connect(fd, &peer->any, dn_address_size(peer)) ||
        getsockname(fd, &found.any, &size)) {
        dn_set_system_error("no interface leads to %s", peer->text);
        status = DANAUS_EPEER;
    } else {
        dn_address_set(own, &found.any);
        dn_address_set_port(own, 0);
    }
    if (fd >= 0)
        close(fd);
    return status;
}

/* With no `peer`, it takes a guess. */
static danaus_status choose(const dn_address *peer) {
    choice *before = atomic_load(&faced);
    dn_address own;
    danaus_status status = dn_interface_get(&own);
    if (status != DANAUS_ENOTFOUND)
        return status;
    status = peer ? find_route(peer, &own) : dn_interface_guess(AF_UNSPEC, &own);
    if (status)
        return status;
    choice *chosen = dn_alloc(1, sizeof *chosen);
    *chosen = (choice){getpid(), own};
    if (!atomic_compare_exchange_strong(&faced, &before, chosen))
        free(chosen);
    return DANAUS_OK;
}

danaus_status dn_interface_face(const dn_address *peer) {
    return choose(peer);
}

danaus_status dn_interface_join(const char *lighthouse) {
    dn_address address;
    danaus_status status = dn_address_parse(&address, lighthouse);
    if (status || dn_address_is_wildcard(&address))
        return status;
    if (!dn_address_is_loopback(&address))
        return choose(&address);
    bool plain = strcasestr(lighthouse, "localhost") || strstr(lighthouse, "127.") ||
                 strchr(lighthouse, '[') || *lighthouse == ':';
    return plain ? DANAUS_OK : choose(NULL);
}

static bool belongs_to(const struct ifaddrs *entry, const dn_address *own) {
    if (!entry->ifa_addr || entry->ifa_addr->sa_family != own->any.sa_family)
        return false;
    dn_address address;
    dn_address_set(&address, entry->ifa_addr);
    dn_address_set_port(&address, dn_address_port(own));
    return !strcmp(address.text, own->text) ||
           (dn_address_is_loopback(own) && dn_address_is_loopback(&address));
}

danaus_status dn_interface_name(const dn_address *own, char name[IF_NAMESIZE]) {
    struct ifaddrs *entries;
    if (getifaddrs(&entries))
        return dn_fail_errno("cannot list this host's interfaces");
    const struct ifaddrs *entry = entries;
    while (entry && !belongs_to(entry, own))
        entry = entry->ifa_next;
    if (entry)
        snprintf(name, IF_NAMESIZE, "%s", entry->ifa_name);
    bool found = entry;
    freeifaddrs(entries);
    return found ? DANAUS_OK
                 : dn_fail(DANAUS_EINVAL, "no interface of this host has the address of %s",
                           own->text);
}

danaus_status dn_interface_guess(int family, dn_address *own) {
    danaus_status status = dn_interface_get(own);
    if (status == DANAUS_EINVAL ||
        (!status && (family == AF_UNSPEC || family == own->any.sa_family)))
        return status;
    return find_interface(NULL, family, own)
               ? DANAUS_OK
               : dn_address_of_host(own, family == AF_INET6 ? "::1" : "127.0.0.1");
}

static uint64_t mix_text(uint64_t id, const char *text) {
    for (; text && *text; text++)
        id = dn_mix(id + (unsigned char)*text);
    return id;
}

uint64_t dn_host_id(void) {
    char boot[256] = "";
    int fd = open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC);
    if (fd < 0 || read(fd, boot, sizeof boot - 1) <= 0)
        gethostname(boot, sizeof boot - 1);
    if (fd >= 0)
        close(fd);
    struct stat network = {0};
    stat("/proc/self/ns/net", &network);
    uint64_t id = dn_mix(dn_mix(mix_text(0, boot) + network.st_ino) + geteuid());
    return mix_text(id, getenv("DANAUS_HOST_ID")) | 1;
}

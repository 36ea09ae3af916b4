/* TCP addresses, IPv4 and IPv6, and where this process stands in the network. */
#ifndef DN_LINK_ADDRESS_H
#define DN_LINK_ADDRESS_H

#include <net/if.h>
#include <netinet/in.h>
#include <stdbool.h>

#include "danaus/base.h"

typedef struct dn_address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
    };
    char text[INET6_ADDRSTRLEN + IF_NAMESIZE + sizeof "[%]:65535"]; /* 10.0.0.1:80 or [::1]:80 */
} dn_address;

/* Takes `host:port` or `[host]:port`, perhaps after `tcp://` or `http://`. A name is looked up,
 * which may block. DANAUS_EINVAL is for bad syntax, DANAUS_EPEER for a name that is unknown now. */
danaus_status dn_address_parse(dn_address *address, const char *text);
/* The same for a host alone, with port 0. */
danaus_status dn_address_of_host(dn_address *address, const char *host);
/* From an AF_INET or AF_INET6 address. */
void dn_address_set(dn_address *address, const struct sockaddr *socket);
void dn_address_set_port(dn_address *address, uint16_t port);
uint16_t dn_address_port(const dn_address *address);
socklen_t dn_address_size(const dn_address *address);
bool dn_address_is_loopback(const dn_address *address);
bool dn_address_is_wildcard(const dn_address *address);

/* Where this process listens for other hosts, with port 0: what DANAUS_INTERFACE names (an
 * interface or an address), else what dn_interface_face chose. With neither, it is
 * DANAUS_ENOTFOUND: the program uses one host, and must open no TCP listener. */
danaus_status dn_interface_get(dn_address *own);
/* Says that the program spans hosts, of which `peer` is one. Unless the interface is chosen
 * already, it becomes the one that leads there. Sends nothing. Forked children do not keep it. */
danaus_status dn_interface_face(const dn_address *peer);
/* As dn_interface_face for the text of a Lighthouse's address, unless that is plainly loopback.
 * This machine's own name often resolves to loopback here alone, so it does not count as that. */
danaus_status dn_interface_join(const char *lighthouse);
/* The name of the interface that has this address, or whose network holds it if that is loopback.
 */
danaus_status dn_interface_name(const dn_address *own, char name[IF_NAMESIZE]);
/* The address to give out for a wildcard: as dn_interface_get, else that of the first interface
 * that is up, with loopback last. `family` may be AF_UNSPEC. */
danaus_status dn_interface_guess(int family, dn_address *own);

/* Equal, and never 0, for processes that can share memory and abstract sockets: those of one boot,
 * network namespace and user. Processes that differ in DANAUS_HOST_ID count as different hosts. */
uint64_t dn_host_id(void);

#endif /* DN_LINK_ADDRESS_H */

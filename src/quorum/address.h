/* TCP addresses of Lighthouses, and their sockets. Only loopback is served. */
#ifndef DN_QUORUM_ADDRESS_H
#define DN_QUORUM_ADDRESS_H

#include <netinet/in.h>

#include "danaus/base.h"

typedef struct dn_address {
    struct sockaddr_in socket;
    char text[sizeof "255.255.255.255:65535"];
} dn_address;

/* Takes `host:port`, perhaps after `http://`. Names of this machine, and wildcards, stand for
 * 127.0.0.1. Nothing is looked up. */
danaus_status dn_address_parse(dn_address *address, const char *text);

/* These sockets do not block, and are closed with dn_guard_close. */

/* Fills in the port if it was 0. */
danaus_status dn_address_listen(dn_address *address, int *listener);
/* Both return -1 and set errno on failure. Connecting goes on in the background. */
int dn_address_accept(int listener);
int dn_address_connect(const dn_address *address);

#endif /* DN_QUORUM_ADDRESS_H */

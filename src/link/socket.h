/* Plain TCP sockets, for streams and listeners. They do not block, and are closed with
 * dn_guard_close. On failure these return -1 and set errno. */
#ifndef DN_LINK_SOCKET_H
#define DN_LINK_SOCKET_H

#include "link/address.h"

/* Connecting goes on in the background. */
int dn_socket_connect(const dn_address *address);
int dn_socket_bind(const dn_address *address);
/* Returns `fd`, a bound socket, which it closes on failure. */
int dn_socket_listen(int fd);
int dn_socket_accept(int listener);

void dn_socket_limit_silence(int fd, uint64_t silence_ns);
/* Replaces BBR, if that is the kernel's default, by a congestion control that does not pace. */
void dn_socket_stop_pacing(int fd);
/* These leave the address alone if the socket has none. */
void dn_socket_own_address(int fd, dn_address *address);
void dn_socket_peer_address(int fd, dn_address *address);

#endif /* DN_LINK_SOCKET_H */

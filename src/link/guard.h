/* Keeps fork and exit safe while threads use TCP connections.
 *
 * A closed connection is the evidence of a death, so a forked child, such as a data loader, must
 * not keep one open. Nor may a fork or OpenSSL's exit handler catch a thread inside OpenSSL. */
#ifndef DN_LINK_GUARD_H
#define DN_LINK_GUARD_H

/* Around each use of OpenSSL, and from opening a descriptor until dn_guard_keep. */
void dn_guard_enter(void);
void dn_guard_leave(void);

/* Returns `fd`, which no child will inherit. Passes on a negative one, and errno. */
int dn_guard_keep(int fd);
/* Ignores a negative one. */
void dn_guard_close(int fd);

#endif /* DN_LINK_GUARD_H */

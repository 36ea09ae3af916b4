/* Sockets and shared memory between one user's processes on one host.
 *
 * Sockets have abstract names and memory is anonymous, so neither outlives its holders (S2).
 * Both ends check that the other is the same user (M4). Descriptors are close-on-exec, and
 * sockets are non-blocking. */
#ifndef DN_LINK_LOCAL_H
#define DN_LINK_LOCAL_H

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

#include "danaus/base.h"

enum { DN_LOCAL_MAX_FDS = 16 };

/* `type` is SOCK_STREAM or SOCK_SEQPACKET. */
danaus_status dn_local_listen(const char *name, int type, int *fd);
/* DANAUS_EPEER when nothing listens there, DANAUS_EFULL when its backlog is full. */
danaus_status dn_local_connect(const char *name, int type, int *fd);
/* The next connection of this user, or -1 with errno set. `pid` may be NULL. */
int dn_local_accept(int listener, pid_t *pid);

/* As send and recv, with descriptors attached. Neither raises SIGPIPE or fails with EINTR.
 * No packet is empty. `fds` of a receive has room for DN_LOCAL_MAX_FDS, and the caller owns those
 * that arrive. */
ssize_t dn_local_send(int fd, const void *data, size_t size, const int *fds, size_t fd_count);
ssize_t dn_local_receive(int fd, void *data, size_t size, int *fds, size_t *fd_count);

typedef struct dn_segment {
    void *data;
    size_t size;
} dn_segment;

/* Makes zeroed memory that cannot shrink, and a descriptor for the caller to share and close.
 * With `sole_writer`, nobody else can map it for writing (Q3). */
danaus_status dn_segment_create(dn_segment *segment, const char *label, size_t size,
                                bool sole_writer, int *fd);
/* Maps all of another process's segment. The descriptor stays the caller's. */
danaus_status dn_segment_map(dn_segment *segment, int fd, bool writable);
/* Harmless on a zeroed segment. */
void dn_segment_unmap(dn_segment *segment);

#endif /* DN_LINK_LOCAL_H */

/* A stream of bytes to an authenticated peer: a local socket, or a secure stream. One thread uses
 * it at a time. */
#ifndef DN_RMA_LINE_H
#define DN_RMA_LINE_H

#include "link/stream.h"
#include "rma/limits.h"

typedef struct dn_line {
    int fd;            /* -1 while closed */
    dn_stream *stream; /* NULL on one host */
    pid_t pid;         /* of a peer on this host; 0 if it cannot be seen */
} dn_line;

#define DN_NO_LINE ((dn_line){.fd = -1})

/* Both take over what they are given. The socket is one of dn_guard_keep. */
dn_line dn_line_of_socket(int fd);
dn_line dn_line_of_stream(dn_stream *stream);
/* Harmless on a closed line. */
void dn_line_close(dn_line *line);

/* Moves as many bytes as it can without waiting, perhaps none. */
danaus_status dn_line_try(dn_line *line, bool sending, void *data, size_t size, size_t *moved);
/* After a try that moved none. */
danaus_status dn_line_wait(dn_line *line, bool sending, dn_limits limits);

/* These move all the bytes. A send, even of none, also sends what earlier tries left pending. */
danaus_status dn_line_send(dn_line *line, const void *data, size_t size, dn_limits limits);
danaus_status dn_line_receive(dn_line *line, void *into, size_t size, dn_limits limits);

#endif /* DN_RMA_LINE_H */

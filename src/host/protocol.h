/* What the agent says to its clients and to the processes that it starts.
 *
 * Every socket is SOCK_SEQPACKET and every packet starts with a dn_header. */
#ifndef DN_HOST_PROTOCOL_H
#define DN_HOST_PROTOCOL_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

#include "link/local.h"

/* Holds the number of a started process's socket to the agent. */
#define DN_CONTROL_VARIABLE "DANAUS_CONTROL_FD"
/* Set below a worker, which alone acts on a scheduler's SIGTERM or SIGUSR1 to all processes. */
#define DN_SHELTERED_VARIABLE "DANAUS_SHELTERED"

enum {
    DN_HOST_MAGIC = 0x01484e44, /* "DNH", then the protocol's version */
    DN_CONTROL_FD = 3,          /* where the agent and its children find their first socket */
    DN_BODY_MAX = 32 << 10,
    DN_NAME_MAX = 1024,
};

typedef enum dn_packet_kind {
    /* With `danaus ps`, which knows these numbers. */
    DN_LIST = 0,
    DN_LISTING = 1, /* value: the owner's pid; body: name, remark */
    DN_LISTED = 2,
    /* From a client. */
    DN_SPAWN,     /* with dn_spawn_fds; value: how many, since some may be lost on the way */
    DN_STOP,      /* value: the grace */
    DN_STREAM_ON, /* value: the window */
    DN_STREAM_OFF,
    DN_FLUSH, /* value: a ticket */
    /* To a client. */
    DN_STARTED,
    DN_GROUP,  /* to the controller, of another's proc; pid: its group, or 0 once it has ended */
    DN_ENDED,  /* value: whether it was requested; body: signal, exit status, cause, tail */
    DN_STDOUT, /* value: the window; body: name, lines */
    DN_STDERR,
    DN_FLUSHED, /* value: the ticket */
    /* To a started process. */
    DN_BIRTH, /* pid: the agent; body: its address; with dn_spawn_fds */
    DN_BE_TEMPLATE,
    DN_FORK,
    /* From one. */
    DN_READY,   /* body: why it must not be forked, or nothing */
    DN_FORKED,  /* with a socket to the new process */
    DN_REFUSED, /* body: why it cannot go on */
    DN_ALIVE,   /* from a proc that was not forked: it has read DN_BIRTH */
} dn_packet_kind;

/* The listener is there only when the proc has one. */
enum dn_spawn_fds { DN_FD_SPEC, DN_FD_STDOUT, DN_FD_STDERR, DN_FD_LISTENER, DN_SPAWN_FDS };

typedef struct dn_header {
    uint32_t magic;
    uint32_t kind;
    uint64_t id;
    uint64_t value;
    int64_t pid;
} dn_header;

typedef struct dn_packet {
    dn_header header;
    char body[DN_BODY_MAX + 1]; /* with a terminator after its end */
    size_t body_size;
    int fds[DN_LOCAL_MAX_FDS];
    size_t fd_count;
} dn_packet;

/* Fails with errno set. A packet is sent whole or not at all. */
bool dn_packet_send(int fd, dn_header header, const void *body, size_t body_size, const int *fds,
                    size_t fd_count);
/* The same, but waits for room. */
bool dn_packet_send_waiting(int fd, dn_header header, const char *text, const int *fds,
                            size_t fd_count);

typedef enum dn_arrival { DN_ARRIVED, DN_NOTHING_YET, DN_HUNG_UP } dn_arrival;

/* A packet of another version counts as a hang-up. The caller owns the descriptors. */
dn_arrival dn_packet_receive(int fd, dn_packet *packet);
/* Waits for one; false when the other end has hung up. */
bool dn_packet_await(int fd, dn_packet *packet);

/* Makes connected sockets, non-blocking and close-on-exec. */
bool dn_packet_pair(int ends[2]);
/* Whether an inherited descriptor is still of that kind. */
bool dn_is_packet_socket(int fd);

/* Closes those that are not -1, and makes them -1. */
void dn_close_fds(int *fds, size_t count);

#endif /* DN_HOST_PROTOCOL_H */

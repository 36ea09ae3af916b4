#include "collective/board.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/thread.h"

/* Goes up when the board or the notes in it change. */
static const uint32_t version = 1;

enum { MEMORY, BELL, LIFELINE, HANDED_FDS };
enum { RETRY_MS = 10 };

static void close_fd(int *fd) {
    if (*fd >= 0)
        close(*fd);
    *fd = -1;
}

static void *usher(void *context) {
    const dn_own_board *own = context;
    const int handed[HANDED_FDS] = {own->memory, own->bell, own->lifeline[0]};
    /* Closing writes to the lifeline. */
    struct pollfd watched[] = {{own->lifeline[0], POLLIN, 0}, {own->listener, POLLIN, 0}};
    while (!watched[0].revents) {
        int guest = dn_local_accept(own->listener, NULL);
        if (guest >= 0) {
            dn_local_send(guest, &version, sizeof version, handed, HANDED_FDS);
            close(guest);
        } else if (errno == EAGAIN) {
            poll(watched, DN_COUNT(watched), -1);
        } else {
            poll(watched, 1, RETRY_MS);
        }
    }
    return NULL;
}

static danaus_status furnish(dn_own_board *own, const char *address) {
    danaus_status status =
        dn_segment_create(&own->segment, "danaus-collective", sizeof(dn_board), true, &own->memory);
    if (status)
        return status;
    /* A core dump would touch every page. */
    madvise(own->segment.data, own->segment.size, MADV_DONTDUMP);
    own->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (own->bell < 0 || pipe2(own->lifeline, O_CLOEXEC) < 0)
        return dn_fail_errno("cannot open a group's descriptors");
    char name[DN_ADDRESS_SIZE];
    dn_group_address_name(address, name);
    status = dn_local_listen(name, SOCK_SEQPACKET, &own->listener);
    if (!status)
        status = dn_thread_start(&own->usher, "danaus-board", usher, own);
    own->ushering = !status;
    return status;
}

danaus_status dn_board_open(dn_own_board *own, const char *address) {
    *own = (dn_own_board){.memory = -1, .bell = -1, .lifeline = {-1, -1}, .listener = -1};
    danaus_status status = furnish(own, address);
    if (status)
        dn_board_free(own);
    return status;
}

void dn_board_close(dn_own_board *own) {
    if (own->ushering) {
        dn_board *board = own->segment.data;
        atomic_store(&board->closed, true);
        DN_ASSERT(write(own->lifeline[1], "", 1) == 1);
        pthread_join(own->usher, NULL);
        own->ushering = false;
        /* Refuses newcomers even if a forked child has the listener. */
        shutdown(own->listener, SHUT_RDWR);
        for (int guest; (guest = dn_local_accept(own->listener, NULL)) >= 0;)
            close(guest);
    }
    close_fd(&own->listener);
    close_fd(&own->lifeline[0]);
    close_fd(&own->lifeline[1]);
    close_fd(&own->memory);
}

void dn_board_free(dn_own_board *own) {
    dn_board_close(own);
    close_fd(&own->bell);
    dn_segment_unmap(&own->segment);
}

/* Edge-triggered, since nobody reads a bell: one ring wakes all who watch it. */
static danaus_status watch(dn_board_link *link, int fd) {
    bool means_death = fd == link->lifeline || fd == link->process;
    struct epoll_event event = {.events = EPOLLIN | EPOLLET, .data.ptr = means_death ? link : NULL};
    if (epoll_ctl(link->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
        return dn_fail_errno("cannot watch %s", link->address);
    return DANAUS_OK;
}

/* Closing alone would leave in the epoll a file that another process has open. */
static void forget(dn_board_link *link, int *fd) {
    if (*fd >= 0)
        epoll_ctl(link->epoll, EPOLL_CTL_DEL, *fd, NULL);
    close_fd(fd);
}

static void disconnect(dn_board_link *link) {
    forget(link, &link->request);
    forget(link, &link->bell);
    forget(link, &link->lifeline);
    forget(link, &link->process);
    dn_segment_unmap(&link->segment);
}

dn_board_link *dn_board_link_new(const char *address, int epoll) {
    dn_board_link *link = dn_alloc(1, sizeof *link);
    *link =
        (dn_board_link){.epoll = epoll, .request = -1, .bell = -1, .lifeline = -1, .process = -1};
    snprintf(link->address, sizeof link->address, "%s", address);
    return link;
}

static danaus_status watch_process(dn_board_link *link) {
    struct ucred owner;
    socklen_t size = sizeof owner;
    if (getsockopt(link->request, SOL_SOCKET, SO_PEERCRED, &owner, &size) < 0)
        return dn_fail_errno("cannot tell who listens on %s", link->address);
    link->process = (int)syscall(SYS_pidfd_open, owner.pid, 0);
    if (link->process >= 0)
        return watch(link, link->process);
    /* Without pidfds, or from another pid namespace, the lifeline has to do. */
    link->dead = errno == ESRCH;
    return DANAUS_OK;
}

static danaus_status request(dn_board_link *link) {
    char name[DN_ADDRESS_SIZE];
    dn_group_address_name(link->address, name);
    danaus_status status = dn_local_connect(name, SOCK_SEQPACKET, &link->request);
    link->dead = status == DANAUS_EPEER;
    if (link->dead || status == DANAUS_EFULL)
        return DANAUS_OK;
    if (!status)
        status = watch(link, link->request);
    return status ? status : watch_process(link);
}

static danaus_status adopt(dn_board_link *link, int *fds) {
    link->bell = fds[BELL];
    link->lifeline = fds[LIFELINE];
    fds[BELL] = fds[LIFELINE] = -1;
    danaus_status status = dn_segment_map(&link->segment, fds[MEMORY], false);
    if (status)
        return status;
    if (link->segment.size != sizeof(dn_board))
        return dn_fail(DANAUS_EPROTOCOL, "%s has a board of another size", link->address);
    madvise(link->segment.data, link->segment.size, MADV_DONTDUMP);
    status = watch(link, link->bell);
    return status ? status : watch(link, link->lifeline);
}

static danaus_status take_answer(dn_board_link *link) {
    uint32_t theirs = 0;
    int fds[DN_LOCAL_MAX_FDS];
    size_t count;
    ssize_t size = dn_local_receive(link->request, &theirs, sizeof theirs, fds, &count);
    if (size < 0 && errno == EAGAIN)
        return DANAUS_OK;
    forget(link, &link->request);
    if (size <= 0) {
        /* The usher's send may have failed. An owner that is gone refuses the next request. */
        forget(link, &link->process);
        return request(link);
    }
    danaus_status status;
    if (theirs != version)
        status = dn_fail(DANAUS_EPROTOCOL, "%s has version %u of the collectives, and this is %u",
                         link->address, theirs, version);
    else if (count != HANDED_FDS)
        status = dn_fail(DANAUS_ESYSTEM, "too many open files to link to %s", link->address);
    else
        status = adopt(link, fds);
    for (size_t i = 0; i < count; i++)
        close_fd(&fds[i]);
    return status;
}

danaus_status dn_board_link_advance(dn_board_link *link) {
    if (link->dead || link->segment.data)
        return DANAUS_OK;
    danaus_status status = link->request < 0 ? request(link) : take_answer(link);
    if (status)
        disconnect(link);
    return status;
}

void dn_board_link_free(dn_board_link *link) {
    if (link)
        disconnect(link);
    free(link);
}

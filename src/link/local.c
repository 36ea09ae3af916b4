#include "link/local.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include "base/error.h"

typedef struct address {
    struct sockaddr_un un;
    socklen_t size;
} address;

typedef union control {
    struct cmsghdr header;
    char space[CMSG_SPACE(DN_LOCAL_MAX_FDS * sizeof(int))];
} control;

static danaus_status open_socket(const char *name, int type, address *to, int *fd) {
    *to = (address){.un.sun_family = AF_UNIX};
    size_t room = sizeof to->un.sun_path - 1;
    size_t length = (size_t)snprintf(to->un.sun_path + 1, room, "danaus/%s", name);
    if (length >= room)
        return dn_fail(DANAUS_EINVAL, "the socket name %s is too long", name);
    to->size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    *fd = socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return *fd < 0 ? dn_fail_errno("cannot open a socket") : DANAUS_OK;
}

static danaus_status abandon(int *fd, danaus_status status) {
    close(*fd);
    *fd = -1;
    return status;
}

static bool is_same_user(int fd, pid_t *pid) {
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) < 0)
        return false;
    if (pid)
        *pid = peer.pid;
    return peer.uid == geteuid();
}

danaus_status dn_local_listen(const char *name, int type, int *fd) {
    address at;
    danaus_status status = open_socket(name, type, &at, fd);
    if (status)
        return status;
    if (bind(*fd, (struct sockaddr *)&at.un, at.size) < 0 || listen(*fd, SOMAXCONN) < 0)
        return abandon(fd, dn_fail_errno("cannot listen on %s", name));
    return DANAUS_OK;
}

danaus_status dn_local_connect(const char *name, int type, int *fd) {
    address to;
    danaus_status status = open_socket(name, type, &to, fd);
    if (status)
        return status;
    if (connect(*fd, (struct sockaddr *)&to.un, to.size) < 0) {
        status = errno == EAGAIN ? DANAUS_EFULL : DANAUS_EPEER;
        dn_set_system_error("cannot connect to %s", name);
        return abandon(fd, status);
    }
    if (!is_same_user(*fd, NULL))
        return abandon(fd, dn_fail(DANAUS_EAUTH, "%s belongs to another user", name));
    return DANAUS_OK;
}

int dn_local_accept(int listener, pid_t *pid) {
    for (;;) {
        int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        if (fd < 0 || is_same_user(fd, pid))
            return fd;
        close(fd);
    }
}

ssize_t dn_local_send(int fd, const void *data, size_t size, const int *fds, size_t fd_count) {
    DN_ASSERT(fd_count <= DN_LOCAL_MAX_FDS);
    struct iovec part = {.iov_base = (void *)data, .iov_len = size};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1};
    control attached = {.space = {0}};
    if (fd_count) {
        message.msg_control = &attached;
        message.msg_controllen = CMSG_SPACE(fd_count * sizeof(int));
        attached.header.cmsg_level = SOL_SOCKET;
        attached.header.cmsg_type = SCM_RIGHTS;
        attached.header.cmsg_len = CMSG_LEN(fd_count * sizeof(int));
        memcpy(attached.space + CMSG_LEN(0), fds, fd_count * sizeof(int));
    }
    return TEMP_FAILURE_RETRY(sendmsg(fd, &message, MSG_NOSIGNAL));
}

ssize_t dn_local_receive(int fd, void *data, size_t size, int *fds, size_t *fd_count) {
    struct iovec part = {.iov_base = data, .iov_len = size};
    control attached = {.space = {0}};
    struct msghdr message = {.msg_iov = &part,
                             .msg_iovlen = 1,
                             .msg_control = &attached,
                             .msg_controllen = sizeof attached};
    ssize_t received = TEMP_FAILURE_RETRY(recvmsg(fd, &message, MSG_CMSG_CLOEXEC));
    /* Linux finds the queue empty, and only then looks for a hang-up. So a peer that sends and
     * closes between the two seems to have ended, with its packet still to be read. */
    if (received == 0) {
        message.msg_controllen = sizeof attached;
        received = TEMP_FAILURE_RETRY(recvmsg(fd, &message, MSG_CMSG_CLOEXEC));
    }
    *fd_count = 0;
    if (received >= 0 && message.msg_controllen && attached.header.cmsg_type == SCM_RIGHTS) {
        *fd_count = (attached.header.cmsg_len - CMSG_LEN(0)) / sizeof(int);
        memcpy(fds, attached.space + CMSG_LEN(0), *fd_count * sizeof(int));
    }
    return received;
}

static danaus_status map(dn_segment *segment, int fd, size_t size, bool writable) {
    void *data = mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, 0);
    if (data == MAP_FAILED) {
        dn_set_system_error("cannot map %zu bytes of shared memory", size);
        return DANAUS_ENOMEM;
    }
    *segment = (dn_segment){data, size};
    return DANAUS_OK;
}

danaus_status dn_segment_create(dn_segment *segment, const char *label, size_t size,
                                bool sole_writer, int *fd) {
    *fd = memfd_create(label, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0)
        return dn_fail_errno("cannot make shared memory");
    if (ftruncate(*fd, (off_t)size) < 0)
        return abandon(fd, dn_fail_errno("cannot make %zu bytes of shared memory", size));
    danaus_status status = map(segment, *fd, size, true);
    if (status)
        return abandon(fd, status);
    if (fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | (sole_writer ? F_SEAL_FUTURE_WRITE : 0)) < 0) {
        status = dn_fail_errno("cannot seal shared memory");
        dn_segment_unmap(segment);
        return abandon(fd, status);
    }
    return DANAUS_OK;
}

danaus_status dn_segment_map(dn_segment *segment, int fd, bool writable) {
    struct stat file;
    if (fstat(fd, &file) < 0)
        return dn_fail_errno("cannot read the size of shared memory");
    return map(segment, fd, (size_t)file.st_size, writable);
}

void dn_segment_unmap(dn_segment *segment) {
    if (segment->data)
        munmap(segment->data, segment->size);
    *segment = (dn_segment){0};
}

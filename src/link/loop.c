#include "link/loop.h"

#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"

static int subscribe(dn_loop *loop, int fd, bool output) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLET | (output ? EPOLLOUT : 0),
                                .data.fd = fd};
    return epoll_ctl(loop->epoll_fd, EPOLL_CTL_ADD, fd, &event);
}

danaus_status dn_loop_open(dn_loop *loop) {
    *loop = (dn_loop){.epoll_fd = epoll_create1(EPOLL_CLOEXEC),
                      .wake_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
                      .alarm_ns = DANAUS_FOREVER};
    if (loop->epoll_fd >= 0 && loop->wake_fd >= 0 && subscribe(loop, loop->wake_fd, false) == 0)
        return DANAUS_OK;
    return dn_fail_errno("cannot make an event loop");
}

void dn_loop_close(dn_loop *loop) {
    if (loop->epoll_fd >= 0)
        close(loop->epoll_fd);
    if (loop->wake_fd >= 0)
        close(loop->wake_fd);
    dn_map_free(&loop->watches);
}

danaus_status dn_loop_add(dn_loop *loop, dn_watch *watch) {
    if (subscribe(loop, watch->fd, watch->output) < 0)
        return dn_fail_errno("cannot watch descriptor %d", watch->fd);
    dn_map_put(&loop->watches, (uint64_t)watch->fd, watch);
    return DANAUS_OK;
}

void dn_loop_remove(dn_loop *loop, dn_watch *watch) {
    /* A user may have closed the descriptor, and its number may be another watch's by now. */
    if (dn_map_get(&loop->watches, (uint64_t)watch->fd) != watch)
        return;
    dn_map_remove(&loop->watches, (uint64_t)watch->fd);
    epoll_ctl(loop->epoll_fd, EPOLL_CTL_DEL, watch->fd, NULL);
}

void dn_loop_alarm(dn_loop *loop, uint64_t deadline_ns) {
    if (deadline_ns >= loop->alarm_ns)
        return;
    loop->alarm_ns = deadline_ns;
    if (loop->asleep)
        dn_loop_wake(loop);
}

void dn_loop_wake(dn_loop *loop) {
    eventfd_write(loop->wake_fd, 1);
}

uint64_t dn_loop_plan(dn_loop *loop) {
    loop->asleep = true;
    return loop->alarm_ns;
}

void dn_loop_wait(dn_loop *loop, uint64_t deadline_ns) {
    loop->event_count = epoll_wait(loop->epoll_fd, loop->events, DN_COUNT(loop->events),
                                   dn_poll_timeout_ms(deadline_ns));
}

void dn_loop_run(dn_loop *loop) {
    loop->asleep = false;
    loop->alarm_ns = DANAUS_FOREVER;
    for (int i = 0; i < loop->event_count; i++) {
        int fd = loop->events[i].data.fd;
        dn_watch *watch = dn_map_get(&loop->watches, (uint64_t)fd);
        eventfd_t wakes;
        if (fd == loop->wake_fd)
            eventfd_read(fd, &wakes);
        else if (watch)
            watch->on_readable(watch->context);
    }
}

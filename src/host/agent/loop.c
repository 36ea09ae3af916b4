#include "host/agent/loop.h"

#include "base/clock.h"
#include "base/error.h"
#include "host/protocol.h"

static int epoll_fd = -1;

bool loop_open(void) {
    epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    return epoll_fd >= 0;
}

void loop_watch(watch *watched, uint32_t events) {
    if (watched->fd < 0 || watched->events == events)
        return;
    int change = !events ? EPOLL_CTL_DEL : watched->events ? EPOLL_CTL_MOD : EPOLL_CTL_ADD;
    struct epoll_event event = {.events = events, .data.ptr = watched};
    if (epoll_ctl(epoll_fd, change, watched->fd, &event) == 0)
        watched->events = events;
}

void loop_close(watch *watched) {
    loop_watch(watched, 0);
    dn_close_fds(&watched->fd, 1);
}

void loop_turn(uint64_t deadline_ns) {
    struct epoll_event event;
    if (epoll_wait(epoll_fd, &event, 1, dn_poll_timeout_ms(deadline_ns)) == 1) {
        watch *ready = event.data.ptr;
        ready->on_ready(ready);
    }
}

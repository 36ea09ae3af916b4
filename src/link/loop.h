/* An event loop over epoll. Its user's lock guards every call but dn_loop_wait and dn_loop_wake. */
#ifndef DN_LINK_LOOP_H
#define DN_LINK_LOOP_H

#include <stdbool.h>
#include <sys/epoll.h>

#include "base/map.h"
#include "danaus/base.h"

typedef struct dn_watch {
    int fd;
    /* May run when there is nothing to read. */
    void (*on_readable)(void *context);
    void *context;
    bool output; /* it also runs when there is room to write again */
} dn_watch;

typedef struct dn_loop {
    int epoll_fd;
    int wake_fd;
    /* By descriptor, so that an event cannot name a watch that went while the loop slept. */
    dn_map watches;
    uint64_t alarm_ns;
    bool asleep;
    int event_count;
    struct epoll_event events[32];
} dn_loop;

/* Close it even if this fails. */
danaus_status dn_loop_open(dn_loop *loop);
void dn_loop_close(dn_loop *loop);

/* Edge-triggered: the watch runs when something new arrives. */
danaus_status dn_loop_add(dn_loop *loop, dn_watch *watch);
void dn_loop_remove(dn_loop *loop, dn_watch *watch);

/* Makes sure that a turn of the loop starts by then. */
void dn_loop_alarm(dn_loop *loop, uint64_t deadline_ns);
void dn_loop_wake(dn_loop *loop);

/* A turn is: plan, which gives the deadline; wait, without the lock; run, which clears the alarm.
 */
uint64_t dn_loop_plan(dn_loop *loop);
void dn_loop_wait(dn_loop *loop, uint64_t deadline_ns);
void dn_loop_run(dn_loop *loop);

#endif /* DN_LINK_LOOP_H */

/* The agent's event loop. The agent has one thread, and waits nowhere else. */
#ifndef DN_AGENT_LOOP_H
#define DN_AGENT_LOOP_H

#include <stdbool.h>
#include <stdint.h>
#include <sys/epoll.h>

/* Starts with no events. Set them to 0 again before the descriptor is closed. */
typedef struct watch {
    int fd;
    uint32_t events;
    void (*on_ready)(struct watch *watch);
} watch;

bool loop_open(void);
void loop_watch(watch *watched, uint32_t events);
/* Stops watching and closes the descriptor. Harmless when it is -1. */
void loop_close(watch *watched);

/* Runs one handler, or returns at the deadline. So a handler may free any watch. */
void loop_turn(uint64_t deadline_ns);

#endif /* DN_AGENT_LOOP_H */

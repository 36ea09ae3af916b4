/* The agent's connections: the controller, procs that spawn, and `danaus ps`. */
#ifndef DN_AGENT_CLIENT_H
#define DN_AGENT_CLIENT_H

#include <sys/queue.h>

#include "base/wire.h"
#include "host/agent/loop.h"
#include "host/protocol.h"

typedef struct client {
    watch socket;
    pid_t pid;
    size_t proc_count;
    bool leaving;          /* it is let go once its procs are gone */
    uint64_t flush_ticket; /* the flush that it waits for, or 0 */
    dn_buffer backlog;     /* packets that its socket had no room for */
    LIST_ENTRY(client) peers;
} client;

/* Takes the controller's socket, and starts listening for others. */
danaus_status clients_open(int controller_fd, pid_t controller_pid);
/* Dismisses them all, and stops listening. */
void clients_close(void);
const char *clients_address(void);
client *clients_controller(void);

/* Never waits. `body` may be NULL. */
void client_send(client *to, dn_header header, const dn_buffer *body);
/* One process, in answer to DN_LIST. */
void client_send_listing(client *to, dn_header header, const char *name, const char *remark);
/* Whether streamed lines must wait (M3). */
bool client_is_congested(const client *to);

/* Kills its procs and hears no more from it. */
void client_dismiss(client *leaver);
/* The same for each connection of a process that has died: its children may hold them open. */
void clients_dismiss_process(pid_t pid);

/* Answers the flushes that are complete, and lets go of those who have left. */
void clients_settle(void);

#endif /* DN_AGENT_CLIENT_H */

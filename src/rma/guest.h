/* Between the table of windows and the threads that serve them. */
#ifndef DN_RMA_GUEST_H
#define DN_RMA_GUEST_H

#include <pthread.h>

#include "rma/line.h"
#include "rma/protocol.h"
#include "rma/windows.h"

typedef struct dn_window {
    char *data;
    size_t size;
    unsigned flags;
    bool on_device;
    pthread_mutex_t registering;
    dn_registration registration; /* made when a peer first asks */

    /* The table's mutex guards these. */
    size_t holders;
    bool dropped;
} dn_window;

/* Checks the request, and keeps its window from being dropped: so never wait for a peer with it. */
danaus_status dn_window_hold(dn_windows *windows, const dn_request *request, dn_window **window);
void dn_window_release(dn_windows *windows, dn_window *window);
/* As dn_windows_drop, and tells dn_windows_next_dropped. */
void dn_window_drop_for_peer(dn_windows *windows, uint64_t window);

/* Answers requests until the line fails. */
void dn_guest_serve(dn_windows *windows, dn_line *line);

#endif /* DN_RMA_GUEST_H */

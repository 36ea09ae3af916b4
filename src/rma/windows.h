/* Windows: runs of this process's memory, host or GPU, that other processes may read and write.
 *
 * Threads of its own serve them, so transfers go on whatever the program does. Every call is safe
 * from any thread. */
#ifndef DN_RMA_WINDOWS_H
#define DN_RMA_WINDOWS_H

#include "rma/door.h"

/* Connections beyond so many are hung up on. */
enum { DN_MAX_GUESTS = 4096 };

enum { DN_WINDOW_WRITABLE = 1, DN_WINDOW_NO_VERBS = 2 };

typedef struct dn_windows dn_windows;

danaus_status dn_windows_start(dn_windows **windows);
/* Drops every window, and wakes dn_windows_next_dropped. May be repeated. */
void dn_windows_stop(dn_windows *windows);
void dn_windows_free(dn_windows *windows);

/* Starts to listen for other hosts, if the program has come to span them. */
danaus_status dn_windows_locate(dn_windows *windows, dn_locator *locator);

/* Borrows the memory until the window is dropped, and returns its number, which is never 0. */
uint64_t dn_windows_expose(dn_windows *windows, void *data, size_t size, unsigned flags);
/* Nothing writes to the memory once this returns, and reads that are under way fail. It waits for
 * no peer, and ignores a window that is gone. */
void dn_windows_drop(dn_windows *windows, uint64_t window);
/* Waits for a window that a peer has dropped. DANAUS_ECLOSED once stopped. */
danaus_status dn_windows_next_dropped(dn_windows *windows, uint64_t *window);

#endif /* DN_RMA_WINDOWS_H */

/* A connection to one owner of windows, for one thread at a time.
 *
 * It connects when it is first used, and again after a failure, so one error spoils one transfer.
 * Each transfer takes the best path that is open to it. */
#ifndef DN_RMA_CONDUIT_H
#define DN_RMA_CONDUIT_H

#include "rma/door.h"
#include "rma/limits.h"

typedef enum dn_path {
    DN_NO_PATH = 0,
    DN_PATH_DIRECT = 1, /* one copy, on one host */
    DN_PATH_SOCKET = 2, /* through a local socket */
    DN_PATH_VERBS = 4,
    DN_PATH_TCP = 8,
    DN_ALL_PATHS = 15,
} dn_path;

const char *dn_path_name(dn_path path);

typedef struct dn_move {
    uint64_t window;
    bool writing;
    void *data; /* host or GPU memory */
    size_t size;
    uint64_t offset; /* in the window */
    uint64_t end;    /* of the whole transfer, which must fit the window */
    unsigned paths;  /* that it may take */
} dn_move;

typedef struct dn_conduit dn_conduit;

dn_conduit *dn_conduit_new(const dn_locator *owner);
/* Ignores NULL. */
void dn_conduit_free(dn_conduit *conduit);

/* Gives the path that it took. Our memory is not touched after it returns. It fails with:
 *   DANAUS_ECLOSED    the window was dropped, before or meanwhile
 *   DANAUS_ERANGE     outside the window
 *   DANAUS_EINVAL     a write to a read-only window
 *   DANAUS_EPEER      the owner is dead or out of reach, or no path that is allowed is open
 * or as `limits` says. One that fails from the start touches no memory at either end. */
danaus_status dn_conduit_move(dn_conduit *conduit, const dn_move *move, dn_limits limits,
                              dn_path *path);
/* Succeeds also if the window is gone. */
danaus_status dn_conduit_drop(dn_conduit *conduit, uint64_t window, dn_limits limits);

#endif /* DN_RMA_CONDUIT_H */

/* A board: the shared memory in which one member posts for the others, and links to theirs.
 *
 * Only its owner can write to a board (Q3), and no lock is shared, so a member may die or freeze at
 * any instruction. A small thread hands the board to whoever asks, along with a bell, which the
 * owner rings for those asleep, and a lifeline, a pipe that hangs up when the owner is gone.
 *
 * Epochs take the two banks in turn. So a member that has finished an epoch and begun the next
 * does not disturb one that is still reading; a reader two epochs behind finds the bank's epoch
 * changed, and discards what it read. */
#ifndef DN_COLLECTIVE_BOARD_H
#define DN_COLLECTIVE_BOARD_H

#include <pthread.h>
#include <stdalign.h>

#include "collective/transport.h"
#include "link/local.h"

enum { DN_BANKS = 2 };

typedef struct dn_bank {
    alignas(128) _Atomic uint64_t epoch;
    _Atomic uint64_t rounds;  /* how many have been posted */
    _Atomic uint64_t reached; /* the members whose boards are mapped here */
    alignas(128) _Atomic uint64_t pushed[DN_MAX_MEMBERS];
    _Atomic uint64_t pulled[DN_MAX_MEMBERS];
    /* Two are enough: whoever posts round n + 1 has finished reading round n. */
    alignas(4096) uint8_t outboxes[2][DN_OUTBOX_SIZE];
    uint8_t streams[DN_MAX_MEMBERS][DN_STREAM_SIZE];
} dn_bank;

/* Pages take memory only once they are used. */
typedef struct dn_board {
    _Atomic uint64_t aborted_before;
    _Atomic bool closed;
    alignas(128) _Atomic bool asleep;
    dn_bank banks[DN_BANKS];
} dn_board;

typedef struct dn_own_board {
    dn_segment segment;
    int memory;
    int bell;
    int lifeline[2];
    int listener;
    pthread_t usher;
    bool ushering;
} dn_own_board;

danaus_status dn_board_open(dn_own_board *own, const char *address);
/* Lets go of all but the mapping and the bell, which an abort may still be using. */
void dn_board_close(dn_own_board *own);
void dn_board_free(dn_own_board *own);

/* Another member's board. An epoll watches its descriptors. The data of an event is NULL for mere
 * news, and the link when its member is dead. */
typedef struct dn_board_link {
    char address[DN_ADDRESS_SIZE];
    dn_segment segment;
    int epoll;
    int request;
    int bell;
    int lifeline;
    int process; /* tells of a death even when a forked child holds the lifeline open */
    bool dead;
} dn_board_link;

dn_board_link *dn_board_link_new(const char *address, int epoll);
/* Takes the next step toward mapping the board, without waiting. A member that cannot be reached
 * is marked dead; a failure is this process's own. */
danaus_status dn_board_link_advance(dn_board_link *link);
void dn_board_link_free(dn_board_link *link);

#endif /* DN_COLLECTIVE_BOARD_H */

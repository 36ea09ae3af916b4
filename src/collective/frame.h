/* What a member sends to one on another host, and the reading of it. No I/O happens here. */
#ifndef DN_COLLECTIVE_FRAME_H
#define DN_COLLECTIVE_FRAME_H

#include "collective/transport.h"

#define DN_FRAME_PURPOSE "collective"
/* Goes up when frames or the notes in them change. */
enum { DN_FRAME_VERSION = 1 };

enum dn_frame_kind {
    DN_FRAME_ROUND,    /* parts of the sender's outbox */
    DN_FRAME_BYTES,    /* one part: more of its stream of messages */
    DN_FRAME_ABORT,    /* it has given up the epochs before `epoch` */
    DN_FRAME_FAREWELL, /* it has closed its group */
    DN_FRAME_KINDS,
};

enum { DN_PART_NOTE, DN_PART_PRIVATE, DN_PART_PUBLIC, DN_PARTS };

/* The bytes of the parts follow it. */
typedef struct dn_frame {
    uint64_t epoch;
    uint64_t kind;
    struct {
        uint32_t offset;
        uint32_t size;
    } parts[DN_PARTS];
} dn_frame;

/* What has come from one member. It holds one round, and DN_STREAM_SIZE bytes of messages: what
 * follows those stays in the connection (M3). Frames of other epochs are skipped (Q3). */
typedef struct dn_intake {
    uint64_t epoch;
    uint64_t aborted_before;
    bool closed;

    uint8_t *inbox;  /* laid out as the sender's outbox */
    bool arrived;    /* it holds a whole round */
    dn_span landing; /* takes the place of the inbox for a public part of just this size */
    bool landed;

    uint8_t *ring;
    uint64_t pushed;
    uint64_t pulled;

    dn_frame frame;
    size_t stage; /* 0 in the head, then 1 and up in the parts */
    size_t done;  /* bytes of that stage */
} dn_intake;

void dn_intake_init(dn_intake *intake);
void dn_intake_free(dn_intake *intake);
/* Drops what it holds of the epoch before. */
void dn_intake_enter(dn_intake *intake, uint64_t epoch);
/* Expects the start of a frame, as on a new connection. */
void dn_intake_rewind(dn_intake *intake);

/* Where the next bytes go. It is empty while they must wait. */
dn_span dn_intake_room(const dn_intake *intake);
/* Says that so many have been put there. After DANAUS_EPROTOCOL it must be rewound. */
danaus_status dn_intake_fill(dn_intake *intake, size_t size);
/* Lets in the next round, and withdraws the landing. Returns whether that was used. */
bool dn_intake_take_round(dn_intake *intake);
/* Takes up to `size` bytes of messages. */
size_t dn_intake_pull(dn_intake *intake, void *into, size_t size);

#endif /* DN_COLLECTIVE_FRAME_H */

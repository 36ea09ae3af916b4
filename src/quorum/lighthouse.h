/* The Lighthouse as a state machine, with no I/O, threads or clock inside.
 *
 * It alone decides who is in the quorum and whether an attempt commits. Inputs only change its
 * memory. dn_lighthouse_flush then decides, saves, and only after that sends, so nobody acts on a
 * decision that a replacement would not know. */
#ifndef DN_QUORUM_LIGHTHOUSE_H
#define DN_QUORUM_LIGHTHOUSE_H

#include "danaus/base.h"
#include "quorum/event.h"
#include "quorum/protocol.h"

typedef struct dn_lighthouse dn_lighthouse;

typedef struct dn_lighthouse_options {
    uint32_t replicas; /* 0 when there is no supervisor to say */
    uint32_t min_replicas;
    uint64_t total_steps; /* UINT64_MAX for no end */
    uint64_t join_timeout_ns;
    uint64_t heartbeat_timeout_ns;
    uint64_t hang_timeout_ns; /* 0 to take it from step times */
} dn_lighthouse_options;

/* The Lighthouse's part of a connection. The driver zeroes it and keeps it until disconnection. */
typedef struct dn_caller {
    struct dn_replica *replica;
    uint32_t rank;
    bool refused;
    bool welcomed;
    uint64_t revision; /* of the roster that it has */
    dn_buffer replies;
    size_t owed_place; /* from 1, in the list of callers with something to send */
} dn_caller;

/* Neither function may call back into the Lighthouse. */
typedef struct dn_outlet {
    /* Must keep the new `events`, and `snapshot` in place of the last, before it returns. */
    void (*save)(void *context, const dn_buffer *snapshot, const dn_buffer *events);
    /* The next bytes of the caller's stream of frames. */
    void (*send)(void *context, dn_caller *caller, const dn_buffer *head, const dn_buffer *tail);
    void *context;
} dn_outlet;

/* `run_id` is any number but 0 that no other run has. */
dn_lighthouse *dn_lighthouse_new(const dn_lighthouse_options *options, uint64_t run_id);
/* Takes over a saved run, in a new term. NULL if the snapshot is malformed. */
dn_lighthouse *dn_lighthouse_restore(const dn_lighthouse_options *options, const void *snapshot,
                                     size_t size);
void dn_lighthouse_free(dn_lighthouse *lighthouse);

/* Time starts at 0 with each term. `unix_time` only labels events. */
void dn_lighthouse_set_time(dn_lighthouse *lighthouse, uint64_t now_ns, double unix_time);
/* Looks for silence and hangs. It is due once a period while the Lighthouse is not idle. */
void dn_lighthouse_tick(dn_lighthouse *lighthouse);
uint64_t dn_lighthouse_period_ns(const dn_lighthouse *lighthouse);
bool dn_lighthouse_idle(const dn_lighthouse *lighthouse);

void dn_lighthouse_receive(dn_lighthouse *lighthouse, dn_caller *caller, dn_reader frame);
/* The caller's process is gone. */
void dn_lighthouse_disconnect(dn_lighthouse *lighthouse, dn_caller *caller);
/* Only its connection is. A member keeps its place for as long as it may be silent. */
void dn_lighthouse_lose_touch(dn_lighthouse *lighthouse, dn_caller *caller);

void dn_lighthouse_confirm_dead(dn_lighthouse *lighthouse, uint32_t slot, uint64_t incarnation);
void dn_lighthouse_give_up(dn_lighthouse *lighthouse, uint32_t slot);
void dn_lighthouse_request_stop(dn_lighthouse *lighthouse);
void dn_lighthouse_report_unsaved(dn_lighthouse *lighthouse, int error_number);

void dn_lighthouse_flush(dn_lighthouse *lighthouse, const dn_outlet *outlet);

typedef struct dn_lighthouse_status {
    uint64_t term;
    uint64_t quorum_id;
    uint64_t commits;
    uint64_t step;
    uint8_t ending;
    dn_batches members;
    dn_batches holders;
    dn_batches joiners;
} dn_lighthouse_status;

dn_lighthouse_status dn_lighthouse_describe(const dn_lighthouse *lighthouse);
void dn_lighthouse_status_free(dn_lighthouse_status *status);

#endif /* DN_QUORUM_LIGHTHOUSE_H */

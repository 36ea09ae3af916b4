/* What the Lighthouse reports. Each event is saved with the decision that caused it. */
#ifndef DN_QUORUM_EVENT_H
#define DN_QUORUM_EVENT_H

#include "quorum/ledger.h"

/* The values of both enumerations are in state files: new ones go at the end. */
enum dn_event_kind {
    DN_EVENT_FOUNDED,
    DN_EVENT_QUORUM,
    DN_EVENT_COMMIT,
    DN_EVENT_EVICTED,
    DN_EVENT_STALLED,
    DN_EVENT_NONFINITE,
    DN_EVENT_POISONED,
    DN_EVENT_STATE_LOST,
    DN_EVENT_FINISHED,
    DN_EVENT_UNSAVED,
    DN_EVENT_KINDS,
};

enum dn_reason {
    DN_DIED,
    DN_LEFT,
    DN_REPLACED,
    DN_SILENT,
    DN_HANG,
    DN_NAN,
    DN_DIVERGED,
    DN_GIVEN_UP,
    DN_REFUSED,
    DN_STATE_LOST,
    DN_UNREACHABLE,
    DN_REASONS,
};

typedef struct dn_event {
    uint64_t number;
    double unix_time;
    uint8_t kind;
    uint8_t reason;
    uint8_t ending;
    uint64_t step;
    uint64_t quorum_id;
    uint32_t slot;
    uint64_t incarnation;
    uint64_t microbatch; /* or DN_NO_BATCH */
    uint32_t error_number;
    dn_batches slots;
    dn_batches batches;
    uint64_t tokens;
    bool has_loss;
    double loss;
} dn_event;

/* An event is a frame whose type is its kind. */
void dn_event_write(dn_event *event, dn_buffer *out);
/* Reuses the lists of `event`, which starts zeroed. */
bool dn_event_read(dn_event *event, dn_reader frame);
uint64_t dn_event_number(dn_reader frame);
void dn_event_free(dn_event *event);

const char *dn_event_name(uint8_t kind);
const char *dn_reason_name(uint8_t reason);
const char *dn_reason_text(uint8_t reason);

#endif /* DN_QUORUM_EVENT_H */

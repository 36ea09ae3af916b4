#include "quorum/event.h"

#include "quorum/protocol.h"

static void code_event(dn_codec *codec, dn_event *event) {
    dn_code_u64(codec, &event->number);
    dn_code_f64(codec, &event->unix_time);
    dn_code_choice(codec, &event->reason, DN_REASONS);
    dn_code_choice(codec, &event->ending, DN_ENDINGS);
    dn_code_u64(codec, &event->step);
    dn_code_u64(codec, &event->quorum_id);
    dn_code_u32(codec, &event->slot);
    dn_code_u64(codec, &event->incarnation);
    dn_code_u64(codec, &event->microbatch);
    dn_code_u32(codec, &event->error_number);
    dn_code_batches(codec, &event->slots);
    dn_code_batches(codec, &event->batches);
    dn_code_u64(codec, &event->tokens);
    dn_code_bool(codec, &event->has_loss);
    dn_code_f64(codec, &event->loss);
}

void dn_event_write(dn_event *event, dn_buffer *out) {
    dn_codec codec = dn_encoder(out);
    size_t begin = dn_frame_begin(out, event->kind);
    code_event(&codec, event);
    dn_frame_end(out, begin, 0);
}

bool dn_event_read(dn_event *event, dn_reader frame) {
    dn_codec codec = {.in = frame};
    dn_code_choice(&codec, &event->kind, DN_EVENT_KINDS);
    code_event(&codec, event);
    return dn_codec_done(&codec);
}

uint64_t dn_event_number(dn_reader frame) {
    dn_codec codec = {.in = frame};
    uint64_t number = 0;
    dn_get_u8(&codec.in);
    dn_code_u64(&codec, &number);
    return number;
}

void dn_event_free(dn_event *event) {
    dn_batches_free(&event->slots);
    dn_batches_free(&event->batches);
}

const char *dn_event_name(uint8_t kind) {
    static const char *const names[DN_EVENT_KINDS] = {
        "founded",   "quorum",   "commit",     "evicted",  "stalled",
        "nonfinite", "poisoned", "state_lost", "finished", "unsaved",
    };
    return names[kind];
}

static const struct {
    const char *name;
    const char *text;
} reasons[DN_REASONS] = {
    [DN_DIED] = {"died", "one of its processes died"},
    [DN_LEFT] = {"left", "one of its processes left"},
    [DN_REPLACED] = {"replaced", "a later incarnation connected"},
    [DN_SILENT] = {"silent", "its heartbeats stopped"},
    [DN_HANG] = {"hang", "it made no progress"},
    [DN_NAN] = {"nan", "its gradient was not finite"},
    [DN_DIVERGED] = {"diverged", "its state differs from that of the others"},
    [DN_GIVEN_UP] = {"given_up", "its supervisor gave it up"},
    [DN_REFUSED] = {"refused", "its microbatches, steps a commit or exact mode do not fit the run"},
    [DN_STATE_LOST] = {"state_lost", "every holder of the state is gone"},
    [DN_UNREACHABLE] = {"unreachable", "the network has cut it off from other replicas"},
};

const char *dn_reason_name(uint8_t reason) {
    return reasons[reason].name;
}

const char *dn_reason_text(uint8_t reason) {
    return reasons[reason].text;
}

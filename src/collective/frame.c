#include "collective/frame.h"

#include <string.h>

#include "base/error.h"
#include "base/memory.h"

/* Pages take memory only once they are used. */
void dn_intake_init(dn_intake *intake) {
    *intake =
        (dn_intake){.inbox = dn_alloc(1, DN_OUTBOX_SIZE), .ring = dn_alloc(1, DN_STREAM_SIZE)};
}

void dn_intake_free(dn_intake *intake) {
    free(intake->inbox);
    free(intake->ring);
}

void dn_intake_enter(dn_intake *intake, uint64_t epoch) {
    intake->epoch = epoch;
    dn_intake_take_round(intake);
    intake->pushed = intake->pulled = 0;
}

void dn_intake_rewind(dn_intake *intake) {
    intake->stage = intake->done = 0;
}

static size_t stage_size(const dn_intake *intake) {
    return intake->stage ? intake->frame.parts[intake->stage - 1].size : sizeof intake->frame;
}

dn_span dn_intake_room(const dn_intake *intake) {
    const dn_frame *frame = &intake->frame;
    size_t left = stage_size(intake) - intake->done;
    if (!intake->stage)
        return (dn_span){(uint8_t *)frame + intake->done, left};
    bool is_current = frame->epoch == intake->epoch;
    if (is_current && frame->kind == DN_FRAME_BYTES) {
        size_t at = intake->pushed % DN_STREAM_SIZE;
        size_t room = DN_STREAM_SIZE - DN_MAX(intake->pushed - intake->pulled, at);
        return (dn_span){intake->ring + at, DN_MIN(left, room)};
    }
    if (intake->arrived)
        return (dn_span){0};
    size_t part = intake->stage - 1;
    uint8_t *start = part == DN_PART_PUBLIC && intake->landed
                         ? intake->landing.data
                         : intake->inbox + frame->parts[part].offset;
    return (dn_span){start + intake->done, left};
}

static danaus_status take_head(dn_intake *intake) {
    const dn_frame *frame = &intake->frame;
    bool valid = frame->kind < DN_FRAME_KINDS;
    size_t parts = frame->kind == DN_FRAME_ROUND ? DN_PARTS : frame->kind == DN_FRAME_BYTES;
    for (size_t i = 0; i < DN_PARTS; i++)
        valid &= (uint64_t)frame->parts[i].offset + frame->parts[i].size <=
                 (i < parts ? DN_OUTBOX_SIZE : 0);
    if (!valid || (frame->kind == DN_FRAME_ROUND && !frame->parts[DN_PART_NOTE].size))
        return dn_fail(DANAUS_EPROTOCOL, "it sent a malformed frame");
    if (frame->kind == DN_FRAME_ABORT)
        intake->aborted_before = DN_MAX(intake->aborted_before, frame->epoch);
    intake->closed |= frame->kind == DN_FRAME_FAREWELL;
    return DANAUS_OK;
}

danaus_status dn_intake_fill(dn_intake *intake, size_t size) {
    const dn_frame *frame = &intake->frame;
    intake->done += size;
    if (!intake->stage && intake->done == sizeof *frame && take_head(intake))
        return DANAUS_EPROTOCOL;
    bool is_current = frame->epoch == intake->epoch;
    bool is_round = is_current && frame->kind == DN_FRAME_ROUND;
    if (intake->stage && is_current && frame->kind == DN_FRAME_BYTES)
        intake->pushed += size;
    while (intake->done == stage_size(intake)) {
        intake->done = 0;
        intake->stage = (intake->stage + 1) % (DN_PARTS + 1);
        if (is_round && intake->stage == DN_PART_PUBLIC + 1)
            intake->landed = intake->landing.size && intake->landing.size == stage_size(intake);
        intake->arrived |= is_round && !intake->stage;
    }
    return DANAUS_OK;
}

bool dn_intake_take_round(dn_intake *intake) {
    bool landed = intake->landed;
    intake->landing = (dn_span){0};
    intake->arrived = intake->landed = false;
    return landed;
}

size_t dn_intake_pull(dn_intake *intake, void *into, size_t size) {
    size_t at = intake->pulled % DN_STREAM_SIZE;
    size = DN_MIN(size, DN_MIN(intake->pushed - intake->pulled, DN_STREAM_SIZE - at));
    memcpy(into, intake->ring + at, size);
    intake->pulled += size;
    return size;
}

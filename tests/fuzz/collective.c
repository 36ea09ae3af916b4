/* Frames of the collectives arrive in any pieces, while their reader does all that it may. */
#include <string.h>

#include "collective/frame.h"
#include "fuzz.h"

enum step { ARRIVE, ARRIVE_HEAD, ARRIVE_MANY, TAKE_ROUND, OFFER_LANDING, PULL, ENTER, STEPS };

static void fill(dn_intake *intake, size_t size) {
    if (dn_intake_fill(intake, size))
        dn_intake_rewind(intake);
}

static void arrive(dn_intake *intake, dn_reader bytes) {
    for (dn_span room; bytes.left && (room = dn_intake_room(intake)).size;) {
        size_t size = DN_MIN(room.size, bytes.left);
        dn_get_bytes(&bytes, room.data, size);
        fill(intake, size);
    }
}

static void arrive_head(dn_intake *intake, dn_reader *input) {
    dn_frame frame = {.epoch = dn_get_u8(input)};
    frame.kind = dn_get_u8(input);
    for (size_t i = 0; i < DN_PARTS; i++) {
        frame.parts[i].offset = dn_get_u32(input);
        frame.parts[i].size = dn_get_u32(input);
    }
    arrive(intake, dn_reader_of(&frame, sizeof frame));
}

/* Touching both ends of the room shows as much as filling it. */
static void arrive_many(dn_intake *intake, size_t size) {
    dn_span room = dn_intake_room(intake);
    size = DN_MIN(size, room.size);
    if (!size)
        return;
    uint8_t *bytes = room.data;
    bytes[0] = bytes[room.size - 1] = 0;
    fill(intake, size);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static uint8_t pulled[DN_STREAM_SIZE];
    dn_reader input = dn_reader_of(data, size);
    dn_intake intake;
    dn_intake_init(&intake);
    while (input.left && !input.failed) {
        uint8_t step = dn_get_u8(&input) % STEPS;
        if (step == TAKE_ROUND || step == ENTER) {
            free(intake.landing.data);
            dn_intake_take_round(&intake);
        }
        if (step == ENTER)
            dn_intake_enter(&intake, intake.epoch + 1);
        if (step == ARRIVE)
            arrive(&intake, take_run(&input));
        if (step == ARRIVE_HEAD)
            arrive_head(&intake, &input);
        if (step == ARRIVE_MANY)
            arrive_many(&intake, dn_get_u32(&input));
        if (step == PULL)
            dn_intake_pull(&intake, pulled, dn_get_u32(&input) % sizeof pulled);
        if (step == OFFER_LANDING && !intake.landing.size) {
            size_t room = 1 + dn_get_u8(&input);
            intake.landing = (dn_span){dn_alloc(1, room), room};
        }
        DN_ASSERT(intake.pushed - intake.pulled <= DN_STREAM_SIZE);
    }
    free(intake.landing.data);
    dn_intake_free(&intake);
    return 0;
}

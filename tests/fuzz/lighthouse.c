/* Members and their Lighthouse talk, and any message either way may be damaged or made up. */
#include "quorum/lighthouse.h"
#include "base/clock.h"
#include "fuzz.h"
#include "quorum/member.h"

enum { SEATS = 4 };
enum step { START, ENTER, VOTE, SAY_ANYTHING, HEAR_ANYTHING, DAMAGE, TICK, HANG_UP, STEPS };

typedef struct seat {
    dn_member member;
    dn_caller caller;
    bool started;
} seat;

typedef struct scene {
    dn_reader input;
    dn_lighthouse *lighthouse;
    seat seats[SEATS];
    uint64_t now_ns;
    uint8_t damage_in; /* so many messages, or 0 */
} scene;

static const dn_lighthouse_options OPTIONS = {.total_steps = 8,
                                              .heartbeat_timeout_ns = 100 * DN_SECOND};

static void damage(scene *s, dn_reader frame) {
    if (!s->damage_in)
        return;
    if (--s->damage_in || !frame.left)
        return;
    size_t at = dn_get_u8(&s->input) % frame.left;
    ((uint8_t *)frame.data)[at] ^= dn_get_u8(&s->input);
}

/* Whatever it was told, a replacement can take over. */
static void save(void *context, const dn_buffer *snapshot, const dn_buffer *events) {
    (void)context, (void)events;
    dn_lighthouse *successor = dn_lighthouse_restore(&OPTIONS, snapshot->data, snapshot->size);
    DN_ASSERT(successor);
    dn_lighthouse_free(successor);
}

static void send_to(void *context, dn_caller *caller, const dn_buffer *head,
                    const dn_buffer *tail) {
    dn_buffer bytes = {0};
    dn_put_bytes(&bytes, head->data, head->size);
    dn_put_bytes(&bytes, tail->data, tail->size);
    for (dn_reader rest = dn_reader_of(bytes.data, bytes.size), frame;
         dn_frame_next(&rest, &frame);) {
        damage(context, frame);
        dn_member_receive(&DN_CONTAINER(caller, seat, caller)->member, frame);
    }
    dn_buffer_free(&bytes);
}

static void hang_up(scene *s, seat *who) {
    dn_lighthouse_disconnect(s->lighthouse, &who->caller);
    if (who->started)
        dn_member_fini(&who->member);
    *who = (seat){0};
}

static void start(scene *s, seat *who) {
    uint8_t choice = dn_get_u8(&s->input);
    uint32_t ranks = 1 + choice % 2;
    hang_up(s, who);
    who->started = true;
    dn_member_init(&who->member, &(dn_hello){.slot = choice & 2 ? DN_ANY_SLOT : choice >> 2 & 3,
                                             .incarnation = 1 + (choice >> 5),
                                             .rank = (choice >> 4) % ranks,
                                             .ranks = ranks,
                                             .nonce = 1});
    dn_member_connect(&who->member);
}

static void enter(dn_member *member, uint8_t choice) {
    dn_entry entry = {.terms = {choice % 4, 1 + (choice >> 2 & 1), choice & 8},
                      .init_sync = choice & 16,
                      .contribute = choice & 32,
                      .at_once = choice & 64};
    dn_position_write(&(dn_position){0}, &entry.position);
    dn_member_enter(member, &entry);
    dn_buffer_free(&entry.position);
}

static void vote(dn_member *member, uint8_t choice) {
    dn_member_take_plan(member);
    dn_member_vote(member, &(dn_vote){.epoch = member->plan.epoch,
                                      .commits = member->plan.commits,
                                      .ok = !(choice & 1),
                                      .nonfinite = choice & 2,
                                      .has_digest = choice & 4,
                                      .digest = choice & 8,
                                      .cut_off = choice >> 4,
                                      .used = DN_DEFAULT_COUNT,
                                      .want = DN_DEFAULT_COUNT});
}

static void take_step(scene *s, uint8_t step, seat *who) {
    dn_member *member = &who->member;
    if (step == START || !who->started)
        start(s, who);
    if (step == ENTER)
        enter(member, dn_get_u8(&s->input));
    if (step == VOTE)
        vote(member, dn_get_u8(&s->input));
    if (step == SAY_ANYTHING)
        dn_lighthouse_receive(s->lighthouse, &who->caller, take_run(&s->input));
    if (step == HEAR_ANYTHING)
        dn_member_receive(member, take_run(&s->input));
    if (step == DAMAGE)
        s->damage_in = dn_get_u8(&s->input) % SEATS + 1;
    if (step == HANG_UP)
        hang_up(s, who);
    if (step == TICK) {
        s->now_ns += dn_get_u8(&s->input) * DN_SECOND;
        dn_lighthouse_set_time(s->lighthouse, s->now_ns, 0);
        dn_member_beat(member);
        dn_lighthouse_tick(s->lighthouse);
    }
    for (dn_reader rest = dn_reader_of(member->outbox.data, member->outbox.size), frame;
         dn_frame_next(&rest, &frame);) {
        damage(s, frame);
        dn_lighthouse_receive(s->lighthouse, &who->caller, frame);
    }
    member->outbox.size = 0;
    dn_lighthouse_flush(s->lighthouse, &(dn_outlet){save, send_to, s});
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    scene s = {.input = dn_reader_of(data, size), .lighthouse = dn_lighthouse_new(&OPTIONS, 1)};
    while (s.input.left) {
        uint8_t choice = dn_get_u8(&s.input);
        take_step(&s, choice % STEPS, &s.seats[choice / STEPS % SEATS]);
    }
    for (size_t i = 0; i < SEATS; i++)
        hang_up(&s, &s.seats[i]);
    dn_lighthouse_free(s.lighthouse);
    return 0;
}

#include "quorum/roll_call.h"

#include <string.h>

#include "base/memory.h"
#include "quorum/run.h"

typedef struct dn_attendee {
    dn_presence presence;
    dn_caller *asker;
    uint64_t heard_ns;
    uint64_t asked_ns;
    bool in_last;
} dn_attendee;

void dn_code_presence(dn_codec *codec, dn_presence *presence) {
    dn_code_blob(codec, &presence->name, DN_MAX_NAME);
    dn_code_blob(codec, &presence->data, DN_MAX_ROLL_DATA);
    dn_code_bool(codec, &presence->shrink_only);
}

void dn_presence_free(dn_presence *presence) {
    dn_buffer_free(&presence->name);
    dn_buffer_free(&presence->data);
}

void dn_roll_call_free(dn_roll_call *roll) {
    for (size_t i = 0; i < roll->count; i++)
        dn_presence_free(&roll->attendees[i].presence);
    free(roll->attendees);
}

static int compare_names(const dn_buffer *a, const dn_buffer *b) {
    size_t shared = DN_MIN(a->size, b->size);
    int order = shared ? memcmp(a->data, b->data, shared) : 0;
    return order ? order : (a->size > b->size) - (a->size < b->size);
}

static dn_attendee *attendee_named(dn_roll_call *roll, const dn_buffer *name) {
    size_t place = 0;
    int order = 1;
    while (place < roll->count &&
           (order = compare_names(name, &roll->attendees[place].presence.name)) > 0)
        place++;
    if (!order)
        return &roll->attendees[place];
    roll->attendees =
        dn_grow(roll->attendees, &roll->capacity, roll->count + 1, sizeof(dn_attendee));
    dn_attendee *attendee = &roll->attendees[place];
    memmove(attendee + 1, attendee, (roll->count++ - place) * sizeof *attendee);
    *attendee = (dn_attendee){0};
    dn_blob_set(&attendee->presence.name, name->data, name->size);
    return attendee;
}

static void answer(dn_lighthouse *lighthouse, dn_caller *caller, const dn_buffer *participants) {
    size_t begin = dn_reply_begin(lighthouse, caller, DN_SAY_ROLL);
    dn_put_u64(&caller->replies, lighthouse->roll_call.quorum_id);
    dn_put_bytes(&caller->replies, participants->data, participants->size);
    dn_frame_end(&caller->replies, begin, 0);
}

void dn_roll_call_receive(dn_lighthouse *lighthouse, dn_caller *caller, uint8_t type,
                          dn_codec *codec) {
    dn_presence presence = {0};
    dn_code_presence(codec, &presence);
    if (!dn_codec_done(codec)) {
        dn_presence_free(&presence);
        return;
    }
    dn_attendee *attendee = attendee_named(&lighthouse->roll_call, &presence.name);
    attendee->heard_ns = lighthouse->now_ns;
    if (type == DN_SAY_PRESENT) {
        dn_presence_free(&presence);
        answer(lighthouse, caller, &(dn_buffer){0});
        return;
    }
    if (attendee->asker)
        dn_refuse(lighthouse, attendee->asker, DANAUS_EABORTED,
                  dn_strdup("a later request for a quorum has the same replica_id"));
    dn_presence_free(&attendee->presence);
    attendee->presence = presence;
    attendee->asker = caller;
    attendee->asked_ns = lighthouse->now_ns;
    dn_roll_call_review(lighthouse);
}

void dn_roll_call_forget(dn_roll_call *roll, const dn_caller *caller) {
    for (size_t i = 0; i < roll->count; i++)
        if (roll->attendees[i].asker == caller)
            roll->attendees[i].asker = NULL;
}

/* A request that still waits shows that its sender lives. */
static void drop_silent(dn_lighthouse *lighthouse) {
    dn_roll_call *roll = &lighthouse->roll_call;
    size_t kept = 0;
    for (size_t i = 0; i < roll->count; i++) {
        dn_attendee *attendee = &roll->attendees[i];
        if (attendee->asker)
            attendee->heard_ns = lighthouse->now_ns;
        if (lighthouse->now_ns - attendee->heard_ns > lighthouse->options.heartbeat_timeout_ns)
            dn_presence_free(&attendee->presence);
        else
            roll->attendees[kept++] = *attendee;
    }
    roll->count = kept;
}

static void issue(dn_lighthouse *lighthouse, bool shrink_only) {
    dn_roll_call *roll = &lighthouse->roll_call;
    dn_buffer participants = {0};
    dn_codec codec = dn_encoder(&participants);
    size_t size = 0;
    bool grew = false;
    for (size_t i = 0; i < roll->count; i++) {
        dn_attendee *attendee = &roll->attendees[i];
        bool chosen = attendee->asker && (attendee->in_last || !shrink_only);
        grew |= chosen && !attendee->in_last;
        size += chosen;
        attendee->in_last = chosen;
        if (chosen)
            dn_code_presence(&codec, &attendee->presence);
    }
    roll->quorum_id += grew || size != roll->last_size;
    roll->last_size = size;
    for (size_t i = 0; i < roll->count; i++) {
        dn_attendee *attendee = &roll->attendees[i];
        if (attendee->in_last) {
            answer(lighthouse, attendee->asker, &participants);
            attendee->asker = NULL;
        }
    }
    dn_buffer_free(&participants);
}

void dn_roll_call_review(dn_lighthouse *lighthouse) {
    const dn_roll_call *roll = &lighthouse->roll_call;
    size_t asking = 0, returning = 0;
    uint64_t waited_ns = 0;
    bool shrink_only = false;
    drop_silent(lighthouse);
    for (size_t i = 0; i < roll->count; i++) {
        const dn_attendee *attendee = &roll->attendees[i];
        if (!attendee->asker)
            continue;
        asking++;
        returning += attendee->in_last;
        shrink_only |= attendee->presence.shrink_only && roll->last_size;
        waited_ns = DN_MAX(waited_ns, lighthouse->now_ns - attendee->asked_ns);
    }
    bool all_back = returning && returning == roll->last_size;
    bool enough = (shrink_only ? returning : asking) >= lighthouse->options.min_replicas &&
                  asking > roll->count / 2 &&
                  (asking == roll->count || waited_ns >= lighthouse->options.join_timeout_ns);
    if (all_back || enough)
        issue(lighthouse, shrink_only);
}

#include "quorum/member.h"

#include "base/error.h"
#include "base/memory.h"

void dn_roster_free(dn_roster *roster) {
    for (size_t slot = 0; slot < roster->count; slot++)
        dn_peer_free(&roster->peers[slot]);
    free(roster->peers);
    *roster = (dn_roster){.version = roster->version};
}

void dn_member_init(dn_member *member, const dn_hello *hello) {
    *member = (dn_member){.hello = *hello, .siblings = dn_alloc(hello->ranks, sizeof(dn_buffer))};
}

void dn_member_fini(dn_member *member) {
    for (uint32_t rank = 0; rank < member->hello.ranks; rank++)
        dn_buffer_free(&member->siblings[rank]);
    free(member->siblings);
    dn_hello_free(&member->hello);
    dn_plan_free(&member->plan);
    dn_roster_free(&member->roster);
    dn_buffer_free(&member->entry.position);
    dn_buffer_free(&member->outbox);
    free(member->cause);
}

/* Says the latest of its kind. While there is no connection, the next one will. */
static void say(dn_member *member, uint8_t type) {
    if (!member->connected || member->failure)
        return;
    dn_codec codec = dn_encoder(&member->outbox);
    size_t begin = dn_frame_begin(&member->outbox, type);
    switch (type) {
    case DN_SAY_HELLO:
        dn_code_version(&codec);
        dn_code_hello(&codec, &member->hello);
        break;
    case DN_SAY_ENTER:
        dn_code_entry(&codec, &member->entry);
        break;
    case DN_SAY_VOTE:
        dn_code_vote(&codec, &member->vote);
        break;
    case DN_SAY_HEARTBEAT:
        dn_code_heartbeat(&codec, &member->heartbeat);
        break;
    case DN_SAY_CONFIRM:
        dn_put_u64(&member->outbox, member->confirmations_asked);
        break;
    default:
        break;
    }
    dn_frame_end(&member->outbox, begin, 0);
}

static bool vote_is_open(const dn_member *member) {
    return member->voted && member->vote.epoch == member->plan.epoch &&
           member->vote.commits == member->plan.commits;
}

void dn_member_connect(dn_member *member) {
    member->connected = true;
    member->hello.run_id = member->welcome.run_id;
    member->hello.term = member->welcome.term;
    member->hello.epoch = member->plan.epoch;
    member->hello.commits = member->plan.commits;
    member->hello.given_slot = member->welcome.slot;
    member->hello.given_incarnation = member->welcome.incarnation;
    say(member, DN_SAY_HELLO);
    say(member, DN_SAY_HEARTBEAT);
    if (member->entered)
        say(member, DN_SAY_ENTER);
    if (member->healed)
        say(member, DN_SAY_HEALED);
    if (vote_is_open(member))
        say(member, DN_SAY_VOTE);
    if (member->confirmations < member->confirmations_asked)
        say(member, DN_SAY_CONFIRM);
}

void dn_member_disconnect(dn_member *member) {
    member->connected = false;
    member->welcomed = false;
    member->outbox.size = 0;
}

void dn_member_beat(dn_member *member) {
    say(member, DN_SAY_HEARTBEAT);
}

void dn_member_fail(dn_member *member, danaus_status status, const char *cause) {
    if (member->failure)
        return;
    member->failure = status;
    member->cause = dn_strdup(cause);
    member->live_epoch = UINT64_MAX;
}

danaus_status dn_member_check(const dn_member *member) {
    return member->failure ? dn_fail(member->failure, "%s", member->cause) : DANAUS_OK;
}

static void on_refusal(dn_member *member, dn_codec *codec) {
    uint8_t status = dn_get_u8(&codec->in);
    const char *cause = dn_get_text(&codec->in);
    const danaus_status known[] = {DANAUS_EFENCED, DANAUS_EINVAL, DANAUS_EFULL, DANAUS_ECLOSED};
    for (size_t i = 0; i < DN_COUNT(known); i++)
        if (status == known[i])
            dn_member_fail(member, known[i], cause);
    dn_member_fail(member, DANAUS_EPROTOCOL, cause);
}

static void on_welcome(dn_member *member, dn_codec *codec) {
    dn_code_welcome(codec, &member->welcome);
    for (uint32_t rank = 0; rank < member->hello.ranks; rank++)
        dn_code_blob(codec, &member->siblings[rank], DN_MAX_RANK_DATA);
    member->welcomed = true;
    member->roster_is_old = true;
}

static void read_roster(dn_member *member, dn_codec *codec) {
    dn_roster *roster = &member->roster;
    if (member->roster_is_old)
        dn_roster_free(roster);
    member->roster_is_old = false;
    roster->version += codec->in.left > 0;
    while (codec->in.left) {
        uint32_t slot = 0;
        dn_code_u32(codec, &slot);
        if (!dn_codec_require(codec, slot < DN_MAX_REPLICAS))
            return;
        roster->peers = dn_grow(roster->peers, &roster->capacity, slot + 1, sizeof(dn_peer));
        while (roster->count <= slot)
            roster->peers[roster->count++] = (dn_peer){0};
        dn_code_peer(codec, &roster->peers[slot]);
    }
}

static void on_plan(dn_member *member, dn_codec *codec) {
    if (!dn_codec_require(codec, member->welcomed))
        return;
    dn_code_plan(codec, &member->plan);
    read_roster(member, codec);
    if (!dn_codec_require(codec, member->welcome.slot < member->roster.count &&
                                     dn_member_self(member)->incarnation)) {
        member->serial = 0;
        return;
    }
    member->serial++;
    member->live_epoch = DN_MAX(member->live_epoch, member->plan.epoch + member->plan.aborted);
}

void dn_member_receive(dn_member *member, dn_reader frame) {
    if (member->failure)
        return;
    dn_codec codec = {.in = frame};
    switch (dn_get_u8(&codec.in)) {
    case DN_SAY_REFUSAL:
        on_refusal(member, &codec);
        break;
    case DN_SAY_WELCOME:
        on_welcome(member, &codec);
        break;
    case DN_SAY_PLAN:
        on_plan(member, &codec);
        break;
    case DN_SAY_CONFIRMED:
        member->confirmations = dn_get_u64(&codec.in);
        break;
    default:
        dn_codec_require(&codec, false);
    }
    if (!dn_codec_done(&codec))
        dn_member_fail(member, DANAUS_EPROTOCOL, "the Lighthouse sent a malformed message");
}

const dn_peer *dn_member_self(const dn_member *member) {
    return &member->roster.peers[member->welcome.slot];
}

static bool is_inside(const dn_member *member) {
    return member->serial && dn_member_self(member)->inside;
}

/* A rank that leaves after its last commit evicts its siblings, who must still hear of it. */
bool dn_member_take_plan(dn_member *member) {
    if (member->serial && member->plan.ending)
        return true;
    if (!is_inside(member) || vote_is_open(member))
        return false;
    bool unseen_commit =
        member->voted && !member->answer_taken && member->plan.commits > member->vote.commits;
    member->answer_taken = true;
    return !member->failure || unseen_commit;
}

danaus_status dn_member_enter(dn_member *member, const dn_entry *entry) {
    if (member->failure)
        return dn_member_check(member);
    if (member->entered)
        return dn_fail(DANAUS_EINVAL, "this member has already entered");
    if (!dn_terms_valid(&entry->terms))
        return dn_fail(DANAUS_EINVAL,
                       "a commit takes at least one step and at most %u microbatches; in exact "
                       "mode, one step and at least one microbatch",
                       DN_MAX_LEASE);
    dn_position position;
    if (!dn_position_read(&position, entry->position.data, entry->position.size))
        return dn_fail(DANAUS_EINVAL, "the position is damaged, or is of a later format");
    dn_batches_free(&position.ledger.queue);
    member->entered = true;
    member->entry = *entry;
    member->entry.position = (dn_buffer){0};
    dn_blob_set(&member->entry.position, entry->position.data, entry->position.size);
    say(member, DN_SAY_ENTER);
    return DANAUS_OK;
}

static danaus_status check_inside(const dn_member *member) {
    if (member->failure)
        return dn_member_check(member);
    return is_inside(member) ? DANAUS_OK : dn_fail(DANAUS_EINVAL, "this member is in no quorum");
}

danaus_status dn_member_healed(dn_member *member) {
    danaus_status status = check_inside(member);
    if (!status && !member->healed) {
        member->healed = true;
        say(member, DN_SAY_HEALED);
    }
    return status;
}

danaus_status dn_member_vote(dn_member *member, const dn_vote *vote) {
    danaus_status status = check_inside(member);
    if (status)
        return status;
    dn_member_progress(member, DN_WORKING);
    if (vote->commits != member->plan.commits || member->plan.ending)
        return DANAUS_OK;
    if (vote->ok && !dn_member_self(member)->holder)
        dn_member_healed(member);
    if (vote->epoch != member->plan.epoch)
        return DANAUS_OK;
    if (vote_is_open(member))
        return dn_fail(DANAUS_EINVAL, "this member has already voted on this plan");
    member->voted = true;
    member->answer_taken = false;
    member->vote = *vote;
    say(member, DN_SAY_VOTE);
    return DANAUS_OK;
}

void dn_member_progress(dn_member *member, uint8_t activity) {
    member->heartbeat.progress++;
    member->heartbeat.epoch = member->plan.epoch;
    member->heartbeat.activity = activity;
}

uint64_t dn_member_confirm(dn_member *member) {
    member->confirmations_asked++;
    say(member, DN_SAY_CONFIRM);
    return member->confirmations_asked;
}

void dn_member_leave(dn_member *member) {
    say(member, DN_SAY_LEAVE);
}

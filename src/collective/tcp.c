/* The transport across hosts. It reaches members on this host through the shared-memory transport,
 * whose outbox and waiting it uses too, and each of the others through a tap and a feed. */
#include <math.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "collective/feed.h"
#include "collective/shm.h"
#include "collective/tap.h"

#define DEFAULT_SILENCE_NS (5 * DN_SECOND)
#define MAX_SILENCE_SECONDS 1e6

typedef struct tcp {
    dn_transport transport;
    dn_transport *near;
    dn_feeds *feeds;
    int epoll;
    dn_key key;
    char name[DN_ADDRESS_SIZE];
    dn_stream_options options;

    const dn_roster *roster;
    dn_tap *taps[DN_MAX_MEMBERS];
    dn_feed *claimed[DN_MAX_MEMBERS];
    size_t pushing[DN_MAX_MEMBERS]; /* bytes of messages that are sent, but not yet counted */
    uint64_t reached;

    /* Of the present wait. */
    uint64_t missing;
    uint64_t unsent;
    const dn_layout *layout;
    const uint8_t *posted;
} tcp;

static tcp *tcp_of(dn_transport *transport) {
    return DN_CONTAINER(transport, tcp, transport);
}

static void nudge(dn_transport *transport) {
    dn_transport *near = tcp_of(transport)->near;
    near->ops->nudge(near);
}

static void abort_before(dn_transport *transport, uint64_t epoch) {
    tcp *self = tcp_of(transport);
    self->near->ops->abort_before(self->near, epoch);
    dn_feeds_abort_before(self->feeds, epoch);
}

static danaus_status check(dn_transport *transport) {
    dn_transport *near = tcp_of(transport)->near;
    return near->ops->check(near);
}

static danaus_status confirm(dn_transport *transport) {
    dn_transport *near = tcp_of(transport)->near;
    return near->ops->confirm(near);
}

static uint8_t *outbox(dn_transport *transport) {
    dn_transport *near = tcp_of(transport)->near;
    return near->ops->outbox(near);
}

static void take_news(const tcp *self) {
    struct epoll_event events[DN_MAX_MEMBERS];
    int count = epoll_wait(self->epoll, events, DN_COUNT(events), 0);
    for (int i = 0; i < count; i++)
        ((dn_tap *)events[i].data.ptr)->has_news = true;
    DN_EACH_OF(member, self->roster->far) {
        dn_tap_advance(self->taps[member]);
    }
}

static uint64_t cut_off(dn_transport *transport) {
    const tcp *self = tcp_of(transport);
    uint64_t members = 0;
    take_news(self);
    DN_EACH_OF(member, self->roster->far) {
        members |= self->taps[member]->cut_off ? dn_member_bit(member) : 0;
    }
    return members;
}

/* Only those who are still missing count: one may do its part and leave, while another's is under
 * way. Losses come first, being the likely reason why others gave up. */
static danaus_status find_loss(const tcp *self) {
    const dn_roster *roster = self->roster;
    DN_EACH_OF(member, self->missing & roster->far) {
        const dn_tap *tap = self->taps[member];
        if (tap->intake.closed || tap->loss)
            return dn_roster_lose(roster, member,
                                  tap->intake.closed ? "has closed its group" : tap->loss);
    }
    danaus_status status = dn_shm_find_loss(self->near, self->missing & roster->near);
    DN_EACH_OF(member, status ? 0 : self->missing & roster->far) {
        if (self->taps[member]->intake.aborted_before > roster->epoch)
            return dn_roster_abandoned_by(roster, member);
    }
    return status;
}

typedef struct waiting {
    tcp *self;
    bool (*ready)(void *context);
    void *context;
    danaus_status status;
} waiting;

static bool is_over(void *context) {
    waiting *wait = context;
    take_news(wait->self);
    if (wait->ready(wait->context))
        return true;
    if (!find_loss(wait->self))
        return false;
    /* It may have done its part since we looked. */
    if (wait->ready(wait->context))
        return true;
    wait->status = find_loss(wait->self);
    return wait->status;
}

static danaus_status await(dn_transport *transport, uint64_t members, bool (*ready)(void *),
                           void *context, const dn_endurance *endurance) {
    tcp *self = tcp_of(transport);
    waiting wait = {self, ready, context, DANAUS_OK};
    self->missing = members;
    danaus_status status = self->near->ops->await(self->near, 0, is_over, &wait, endurance);
    if (status == DANAUS_ETIMEDOUT)
        return dn_roster_time_out(self->roster, self->missing);
    return status ? status : wait.status;
}

static dn_tap *take_tap(tcp *self, const char *address) {
    for (size_t i = 0; i < DN_MAX_MEMBERS; i++) {
        dn_tap *tap = self->taps[i];
        if (tap && !strcmp(tap->address, address)) {
            self->taps[i] = NULL;
            return tap;
        }
    }
    return dn_tap_new(address, &self->options, self->epoll);
}

static void replace_taps(tcp *self, dn_tap *const *taps) {
    for (size_t i = 0; i < DN_MAX_MEMBERS; i++) {
        dn_tap_free(self->taps[i]);
        self->taps[i] = taps[i];
        self->claimed[i] = NULL;
        self->pushing[i] = 0;
    }
}

static void enter(dn_transport *transport, const dn_roster *roster) {
    tcp *self = tcp_of(transport);
    self->roster = roster;
    self->reached = 0;
    dn_tap *taps[DN_MAX_MEMBERS] = {0};
    DN_EACH_OF(member, roster->far) {
        taps[member] = take_tap(self, roster->addresses[member]);
        dn_tap_enter(taps[member], roster->epoch);
    }
    replace_taps(self, taps);
    dn_feeds_release(self->feeds);
    self->near->ops->enter(self->near, roster);
}

static bool all_asked(void *context) {
    tcp *self = context;
    DN_EACH_OF(member, self->missing) {
        if (dn_tap_ask(self->taps[member]))
            self->missing &= ~dn_member_bit(member);
    }
    return !self->missing;
}

static danaus_status reach(dn_transport *transport, uint64_t members,
                           const dn_endurance *endurance) {
    tcp *self = tcp_of(transport);
    uint64_t wanted = members & self->roster->far & ~self->reached;
    danaus_status status =
        wanted ? await(transport, wanted, all_asked, self, endurance) : DANAUS_OK;
    if (status)
        return status;
    self->reached |= wanted;
    return self->near->ops->reach(self->near, members, endurance);
}

/* NULL until the member has asked for this epoch. */
static dn_feed *feed_to(tcp *self, size_t member) {
    dn_feed **feed = &self->claimed[member];
    if (!*feed)
        *feed = dn_feeds_claim(self->feeds, self->roster->addresses[member], self->roster->epoch);
    return *feed;
}

static void send_round(tcp *self, size_t member) {
    dn_feed *feed = feed_to(self, member);
    if (!feed)
        return;
    const dn_layout *layout = self->layout;
    const uint8_t *own = self->posted;
    dn_frame frame = {.epoch = self->roster->epoch, .kind = DN_FRAME_ROUND};
    const void *parts[DN_PARTS] = {[DN_PART_NOTE] = own};
    frame.parts[DN_PART_NOTE].size = layout->note_size;
    for (size_t part = DN_PART_PRIVATE; part < DN_PARTS; part++) {
        size_t region = part == DN_PART_PRIVATE ? member : self->roster->rank;
        frame.parts[part].offset = (uint32_t)(DN_NOTE_SIZE + region * layout->stride);
        frame.parts[part].size = layout->used[region];
        parts[part] = layout->lent[region] ? layout->lent[region] : own + frame.parts[part].offset;
    }
    if (dn_feed_send(feed, frame, parts))
        self->unsent &= ~dn_member_bit(member);
}

/* Each member starts after itself, so that they do not all send to the same one at once. */
static void send_rounds(tcp *self) {
    DN_EACH_OF(member, self->unsent & (UINT64_MAX << self->roster->rank)) {
        send_round(self, member);
    }
    DN_EACH_OF(member, self->unsent) {
        send_round(self, member);
    }
}

static bool round_is_through(void *context) {
    tcp *self = context;
    const dn_roster *roster = self->roster;
    send_rounds(self);
    DN_EACH_OF(member, self->missing & roster->far & ~self->unsent) {
        if (self->taps[member]->intake.arrived && dn_feed_is_idle(self->claimed[member]))
            self->missing &= ~dn_member_bit(member);
    }
    self->missing &= roster->far | dn_shm_unposted(self->near, self->missing & roster->near);
    return !self->missing;
}

static danaus_status exchange(dn_transport *transport, dn_layout *layout, const uint8_t **inboxes,
                              const dn_endurance *endurance) {
    tcp *self = tcp_of(transport);
    uint64_t far = self->unsent = self->roster->far;
    if (!far)
        return self->near->ops->exchange(self->near, layout, inboxes, endurance);
    danaus_status status = check(transport);
    if (status)
        return status;
    self->layout = layout;
    self->posted = outbox(transport);
    uint64_t unposted = dn_shm_post(self->near);
    send_rounds(self);
    DN_EACH_OF(member, far) {
        self->taps[member]->intake.landing = layout->landings[member];
    }
    status = await(transport, far | unposted, round_is_through, self, endurance);
    DN_EACH_OF(member, far) {
        dn_intake *intake = &self->taps[member]->intake;
        inboxes[member] = intake->inbox;
        if (status && self->claimed[member])
            dn_feed_give_back(self->claimed[member]);
        layout->landed |= dn_intake_take_round(intake) ? dn_member_bit(member) : 0;
    }
    if (!status)
        dn_shm_collect(self->near, inboxes);
    return status;
}

/* Bytes count as moved once the kernel has them, so they arrive even if we then exit. */
static size_t push(dn_transport *transport, size_t peer, const void *data, size_t size) {
    tcp *self = tcp_of(transport);
    if (!self->taps[peer])
        return self->near->ops->push(self->near, peer, data, size);
    dn_feed *feed = feed_to(self, peer);
    if (feed && !self->pushing[peer]) {
        dn_frame frame = {.epoch = self->roster->epoch, .kind = DN_FRAME_BYTES};
        frame.parts[0].size = (uint32_t)DN_MIN(size, DN_STREAM_SIZE);
        if (!dn_feed_send(feed, frame, (const void *[DN_PARTS]){data}))
            return 0;
        dn_feed_give_back(feed);
        self->pushing[peer] = frame.parts[0].size;
    }
    if (!feed || !dn_feed_is_idle(feed))
        return 0;
    size = self->pushing[peer];
    self->pushing[peer] = 0;
    return size;
}

static size_t pull(dn_transport *transport, size_t peer, void *data, size_t size) {
    tcp *self = tcp_of(transport);
    dn_tap *tap = self->taps[peer];
    if (!tap)
        return self->near->ops->pull(self->near, peer, data, size);
    dn_tap_advance(tap);
    return dn_intake_pull(&tap->intake, data, size);
}

static void close_tcp(dn_transport *transport) {
    tcp *self = tcp_of(transport);
    if (self->feeds)
        dn_feeds_close(self->feeds);
    replace_taps(self, (dn_tap *[DN_MAX_MEMBERS]){0});
    if (self->epoll >= 0)
        close(self->epoll);
    self->epoll = -1;
    self->near->ops->close(self->near);
}

static void free_tcp(dn_transport *transport) {
    tcp *self = tcp_of(transport);
    close_tcp(transport);
    if (self->feeds)
        dn_feeds_free(self->feeds);
    self->near->ops->free(self->near);
    explicit_bzero(&self->key, sizeof self->key);
    free(self);
}

static const dn_transport_ops ops = {
    .close = close_tcp,
    .abort_before = abort_before,
    .nudge = nudge,
    .free = free_tcp,
    .enter = enter,
    .check = check,
    .reach = reach,
    .cut_off = cut_off,
    .outbox = outbox,
    .exchange = exchange,
    .confirm = confirm,
    .push = push,
    .pull = pull,
    .await = await,
};

static danaus_status read_silence(uint64_t *silence_ns) {
    const char *setting = getenv("DANAUS_LINK_TIMEOUT");
    *silence_ns = DEFAULT_SILENCE_NS;
    if (!setting || !*setting)
        return DANAUS_OK;
    char *end;
    double seconds = strtod(setting, &end);
    if (*end || !(seconds >= 1))
        return dn_fail(DANAUS_EINVAL,
                       "DANAUS_LINK_TIMEOUT is '%s', and must be a number of seconds, at least 1",
                       setting);
    *silence_ns = (uint64_t)(fmin(seconds, MAX_SILENCE_SECONDS) * (double)DN_SECOND);
    return DANAUS_OK;
}

static danaus_status start(tcp *self, const dn_address *interface) {
    if (self->epoll < 0)
        return dn_fail_errno("cannot open a group's descriptors");
    memcpy(self->transport.address, self->near->address, DN_ADDRESS_SIZE);
    dn_group_address_name(self->near->address, self->name);
    self->options = (dn_stream_options){.purpose = DN_FRAME_PURPOSE,
                                        .version = DN_FRAME_VERSION,
                                        .key = &self->key,
                                        .bulk = true,
                                        .greeting = self->name,
                                        .greeting_size = strlen(self->name)};
    danaus_status status = read_silence(&self->options.silence_ns);
    if (!status)
        status = dn_key_load(NULL, &self->key);
    if (!status)
        status = dn_shm_watch(self->near, self->epoll);
    return status ? status
                  : dn_feeds_open(interface, self->options, &self->transport, &self->feeds);
}

danaus_status dn_transport_open(dn_transport **transport) {
    dn_address interface;
    danaus_status status = dn_interface_get(&interface);
    if (status)
        return status == DANAUS_ENOTFOUND ? dn_shm_transport_open(transport) : status;
    dn_transport *near;
    status = dn_shm_transport_open(&near);
    if (status)
        return status;
    tcp *self = dn_alloc(1, sizeof *self);
    self->transport.ops = &ops;
    self->near = near;
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    status = start(self, &interface);
    if (status)
        free_tcp(&self->transport);
    else
        *transport = &self->transport;
    return status;
}

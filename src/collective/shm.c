/* The shared-memory transport: members read each other's boards.
 *
 * A sleeper sets `asleep` and then looks again; a writer publishes and then looks at `asleep`. Both
 * are sequentially consistent, so one of them sees the other. */
#include "collective/shm.h"

#include <errno.h>
#include <inttypes.h>
#include <sched.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/thread.h"
#include "collective/board.h"

/* Polling saves a wake-up, which costs tens of microseconds. It yields, so that members who share a
 * core hand it straight over. A slow yield shows that other work wants the core, and takes it for
 * whole time slices: then it is better to sleep at once for a while. */
#define POLL_NS (200 * DN_MICROSECOND)
#define SLOW_YIELD_NS DN_MILLISECOND
enum { MAX_POLLS_SKIPPED = 256 };
/* How often a sleeper asks whether it is interrupted, and retries a full backlog. */
enum { NAP_MS = 100 };

typedef struct shm {
    dn_transport transport;
    dn_own_board own;
    dn_board *board;
    int epoll;
    int alarm; /* wakes only this member */

    const dn_roster *roster;
    dn_bank *bank;
    dn_board_link *links[DN_MAX_MEMBERS];
    const dn_bank *banks[DN_MAX_MEMBERS]; /* the others' banks for this epoch, once seen */

    uint64_t missing; /* whom the present wait is still for */
    unsigned polls_to_skip;
    unsigned poll_penalty;
} shm;

static shm *shm_of(dn_transport *transport) {
    return DN_CONTAINER(transport, shm, transport);
}

static const dn_board *board_of(const shm *self, size_t member) {
    return self->links[member]->segment.data;
}

static const dn_bank *bank_of(shm *self, size_t member) {
    const dn_board *board = board_of(self, member);
    for (size_t i = 0; i < DN_BANKS && !self->banks[member]; i++)
        if (atomic_load(&board->banks[i].epoch) == self->roster->epoch)
            self->banks[member] = &board->banks[i];
    return self->banks[member];
}

/* Reads a counter of another's bank, which may have been taken for a later epoch. */
static bool read_counter(const shm *self, const dn_bank *bank, const _Atomic uint64_t *counter,
                         uint64_t *value) {
    *value = atomic_load(counter);
    return atomic_load(&bank->epoch) == self->roster->epoch;
}

static void wake_sleepers(const shm *self, uint64_t members) {
    DN_EACH_OF(member, members) {
        if (atomic_load(&board_of(self, member)->asleep)) {
            eventfd_write(self->own.bell, 1);
            return;
        }
    }
}

static void nudge(dn_transport *transport) {
    eventfd_write(shm_of(transport)->alarm, 1);
}

static void abort_before(dn_transport *transport, uint64_t epoch) {
    shm *self = shm_of(transport);
    uint64_t before = atomic_load(&self->board->aborted_before);
    while (before < epoch) {
        if (atomic_compare_exchange_weak(&self->board->aborted_before, &before, epoch)) {
            eventfd_write(self->own.bell, 1);
            nudge(transport);
            return;
        }
    }
}

static danaus_status check(dn_transport *transport) {
    const shm *self = shm_of(transport);
    if (atomic_load(&self->board->aborted_before) > self->roster->epoch)
        return dn_fail(DANAUS_EABORTED, "epoch %" PRIu64 " was aborted", self->roster->epoch);
    return DANAUS_OK;
}

/* Deaths come first, being the likely reason why others gave up. */
static danaus_status find_loss(const shm *self, uint64_t members) {
    DN_EACH_OF(member, members) {
        const dn_board *board = board_of(self, member);
        bool closed = board && atomic_load(&board->closed);
        if (closed || self->links[member]->dead)
            return dn_roster_lose(self->roster, member,
                                  closed ? "has closed its group" : "is dead");
    }
    DN_EACH_OF(member, members) {
        const dn_board *board = board_of(self, member);
        if (board && atomic_load(&board->aborted_before) > self->roster->epoch)
            return dn_roster_abandoned_by(self->roster, member);
    }
    return DANAUS_OK;
}

static void take_events(const shm *self, int timeout_ms) {
    struct epoll_event events[4 * DN_MAX_MEMBERS];
    int count = epoll_wait(self->epoll, events, DN_COUNT(events), timeout_ms);
    for (int i = 0; i < count; i++)
        if (events[i].data.ptr)
            ((dn_board_link *)events[i].data.ptr)->dead = true;
}

danaus_status dn_shm_find_loss(dn_transport *transport, uint64_t members) {
    const shm *self = shm_of(transport);
    if (!find_loss(self, members))
        return DANAUS_OK;
    take_events(self, 0);
    return find_loss(self, members);
}

static bool poll_briefly(shm *self, bool (*ready)(void *), void *context) {
    if (self->polls_to_skip) {
        self->polls_to_skip--;
        return false;
    }
    uint64_t start_ns = dn_now_ns();
    for (uint64_t before_ns = start_ns, now_ns; before_ns - start_ns < POLL_NS;
         before_ns = now_ns) {
        sched_yield();
        now_ns = dn_now_ns();
        if (now_ns - before_ns > SLOW_YIELD_NS) {
            self->poll_penalty = DN_MIN(2 * self->poll_penalty + 1, MAX_POLLS_SKIPPED);
            self->polls_to_skip = self->poll_penalty;
            return false;
        }
        if (ready(context)) {
            self->poll_penalty -= self->poll_penalty > 0;
            return true;
        }
    }
    return false;
}

static danaus_status sleep_until(shm *self, uint64_t members, bool (*ready)(void *), void *context,
                                 const dn_endurance *endurance) {
    uint64_t next_question_ns = dn_deadline_ns(NAP_MS * DN_MILLISECOND);
    for (;;) {
        /* In this order, as a member may do its part and leave. */
        bool lost = find_loss(self, members);
        if (ready(context))
            return DANAUS_OK;
        if (lost)
            return dn_shm_find_loss(&self->transport, members);
        danaus_status status = check(&self->transport);
        if (status)
            return status;
        uint64_t now_ns = dn_now_ns();
        if (now_ns >= endurance->deadline_ns)
            return dn_roster_time_out(self->roster, self->missing);
        if (now_ns >= next_question_ns) {
            if (endurance->interrupted && endurance->interrupted(endurance->context))
                return dn_fail(DANAUS_EABORTED, "the wait was interrupted");
            next_question_ns = dn_deadline_ns(NAP_MS * DN_MILLISECOND);
        }
        take_events(self, dn_poll_timeout_ms(DN_MIN(endurance->deadline_ns, next_question_ns)));
    }
}

static danaus_status await(dn_transport *transport, uint64_t members, bool (*ready)(void *),
                           void *context, const dn_endurance *endurance) {
    shm *self = shm_of(transport);
    self->missing = members;
    if (ready(context) || poll_briefly(self, ready, context))
        return DANAUS_OK;
    atomic_store(&self->board->asleep, true);
    danaus_status status = sleep_until(self, members, ready, context, endurance);
    atomic_store(&self->board->asleep, false);
    return status;
}

static dn_board_link *take_link(dn_board_link **links, const char *address) {
    for (size_t i = 0; i < DN_MAX_MEMBERS; i++) {
        dn_board_link *link = links[i];
        if (link && !strcmp(link->address, address)) {
            links[i] = NULL;
            return link;
        }
    }
    return NULL;
}

static void replace_links(shm *self, dn_board_link *const *links) {
    for (size_t i = 0; i < DN_MAX_MEMBERS; i++) {
        dn_board_link_free(self->links[i]);
        self->links[i] = links[i];
        self->banks[i] = NULL;
    }
}

static void enter(dn_transport *transport, const dn_roster *roster) {
    shm *self = shm_of(transport);
    self->roster = roster;
    dn_board_link *links[DN_MAX_MEMBERS] = {0};
    DN_EACH_OF(member, self->roster->near) {
        links[member] = take_link(self->links, roster->addresses[member]);
        if (!links[member])
            links[member] = dn_board_link_new(roster->addresses[member], self->epoll);
    }
    replace_links(self, links);

    dn_bank *bank = self->bank = &self->board->banks[self->bank == &self->board->banks[0]];
    atomic_store(&bank->epoch, 0);
    atomic_store(&bank->rounds, 0);
    atomic_store(&bank->reached, 0);
    for (size_t i = 0; i < roster->size; i++) {
        atomic_store(&bank->pushed[i], 0);
        atomic_store(&bank->pulled[i], 0);
    }
    /* An exchange, so that no later write to the bank can be seen before it. */
    atomic_exchange(&bank->epoch, roster->epoch);
}

typedef struct reaching {
    shm *self;
    danaus_status status;
} reaching;

static bool advance_links(void *context) {
    reaching *attempt = context;
    shm *self = attempt->self;
    DN_EACH_OF(member, self->missing) {
        attempt->status = dn_board_link_advance(self->links[member]);
        if (attempt->status)
            return true;
        if (board_of(self, member))
            self->missing &= ~dn_member_bit(member);
    }
    /* A refused connection makes no event. */
    DN_EACH_OF(member, self->missing) {
        if (self->links[member]->dead)
            attempt->status = find_loss(self, self->missing);
    }
    return !self->missing || attempt->status;
}

static danaus_status reach(dn_transport *transport, uint64_t members,
                           const dn_endurance *endurance) {
    shm *self = shm_of(transport);
    uint64_t wanted = members & self->roster->near & ~atomic_load(&self->bank->reached);
    if (!wanted)
        return DANAUS_OK;
    reaching attempt = {self, DANAUS_OK};
    danaus_status status = await(transport, wanted, advance_links, &attempt, endurance);
    if (status || attempt.status)
        return status ? status : attempt.status;
    atomic_fetch_or(&self->bank->reached, wanted);
    wake_sleepers(self, wanted);
    return DANAUS_OK;
}

static uint64_t cut_off(dn_transport *transport) {
    (void)transport;
    return 0;
}

static uint8_t *outbox(dn_transport *transport) {
    dn_bank *bank = shm_of(transport)->bank;
    return bank->outboxes[atomic_load(&bank->rounds) % 2];
}

uint64_t dn_shm_unposted(dn_transport *transport, uint64_t members) {
    shm *self = shm_of(transport);
    uint64_t needed = atomic_load(&self->bank->rounds), rounds;
    DN_EACH_OF(member, members) {
        const dn_bank *bank = bank_of(self, member);
        if (bank && read_counter(self, bank, &bank->rounds, &rounds) && rounds >= needed)
            members &= ~dn_member_bit(member);
    }
    return members;
}

uint64_t dn_shm_post(dn_transport *transport) {
    shm *self = shm_of(transport);
    atomic_fetch_add(&self->bank->rounds, 1);
    uint64_t missing = dn_shm_unposted(transport, self->roster->near);
    /* Only the last to post wakes the others, so each sleeps at most once a round. */
    if (!missing)
        wake_sleepers(self, self->roster->near);
    return missing;
}

void dn_shm_collect(dn_transport *transport, const uint8_t **inboxes) {
    const shm *self = shm_of(transport);
    size_t turn = (atomic_load(&self->bank->rounds) - 1) % 2;
    inboxes[self->roster->rank] = self->bank->outboxes[turn];
    DN_EACH_OF(member, self->roster->near) {
        inboxes[member] = self->banks[member]->outboxes[turn];
    }
}

static bool all_posted(void *context) {
    shm *self = context;
    self->missing = dn_shm_unposted(&self->transport, self->missing);
    return !self->missing;
}

static danaus_status exchange(dn_transport *transport, dn_layout *layout, const uint8_t **inboxes,
                              const dn_endurance *endurance) {
    (void)layout; /* Readers fetch what they need for themselves. */
    shm *self = shm_of(transport);
    danaus_status status = check(transport);
    if (!status && dn_shm_post(transport))
        status = await(transport, self->roster->near, all_posted, self, endurance);
    if (!status)
        dn_shm_collect(transport, inboxes);
    return status;
}

static danaus_status confirm(dn_transport *transport) {
    shm *self = shm_of(transport);
    /* A release in place of a fence, which TSan lacks: what was read, was read before this. */
    atomic_fetch_or(&self->bank->reached, 0);
    DN_EACH_OF(member, self->roster->near) {
        if (self->banks[member] && atomic_load(&self->banks[member]->epoch) != self->roster->epoch)
            return dn_roster_abandoned_by(self->roster, member);
    }
    return DANAUS_OK;
}

/* Nothing is pushed before the peer has mapped this board, so it arrives even if we then exit. */
static size_t push(dn_transport *transport, size_t peer, const void *data, size_t size) {
    shm *self = shm_of(transport);
    size_t rank = self->roster->rank;
    const dn_bank *theirs = bank_of(self, peer);
    uint64_t pushed = atomic_load(&self->bank->pushed[peer]), pulled;
    if (!theirs || !(atomic_load(&theirs->reached) & dn_member_bit(rank)) ||
        !read_counter(self, theirs, &theirs->pulled[rank], &pulled))
        return 0;
    size_t at = pushed % DN_STREAM_SIZE;
    size = DN_MIN(size, DN_MIN(DN_STREAM_SIZE - (pushed - pulled), DN_STREAM_SIZE - at));
    if (size) {
        memcpy(self->bank->streams[peer] + at, data, size);
        atomic_store(&self->bank->pushed[peer], pushed + size);
        wake_sleepers(self, dn_member_bit(peer));
    }
    return size;
}

static size_t pull(dn_transport *transport, size_t peer, void *data, size_t size) {
    shm *self = shm_of(transport);
    size_t rank = self->roster->rank;
    const dn_bank *theirs = bank_of(self, peer);
    uint64_t pulled = atomic_load(&self->bank->pulled[peer]), pushed;
    if (!theirs || !read_counter(self, theirs, &theirs->pushed[rank], &pushed))
        return 0;
    size_t at = pulled % DN_STREAM_SIZE;
    size = DN_MIN(size, DN_MIN(pushed - pulled, DN_STREAM_SIZE - at));
    if (size) {
        memcpy(data, theirs->streams[rank] + at, size);
        atomic_store(&self->bank->pulled[peer], pulled + size);
        wake_sleepers(self, dn_member_bit(peer));
    }
    return size;
}

static void close_shm(dn_transport *transport) {
    shm *self = shm_of(transport);
    dn_board_close(&self->own);
    replace_links(self, (dn_board_link *[DN_MAX_MEMBERS]){0});
    if (self->epoll >= 0)
        close(self->epoll);
    self->epoll = -1;
}

static void free_shm(dn_transport *transport) {
    shm *self = shm_of(transport);
    close_shm(transport);
    dn_board_free(&self->own);
    if (self->alarm >= 0)
        close(self->alarm);
    free(self);
}

static const dn_transport_ops ops = {
    .close = close_shm,
    .abort_before = abort_before,
    .nudge = nudge,
    .free = free_shm,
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

danaus_status dn_shm_watch(dn_transport *transport, int fd) {
    struct epoll_event event = {.events = EPOLLIN | EPOLLET};
    if (epoll_ctl(shm_of(transport)->epoll, EPOLL_CTL_ADD, fd, &event) < 0)
        return dn_fail_errno("cannot watch a group's descriptors");
    return DANAUS_OK;
}

danaus_status dn_shm_transport_open(dn_transport **transport) {
    shm *self = dn_alloc(1, sizeof *self);
    self->transport.ops = &ops;
    dn_group_address_make(self->transport.address);
    danaus_status status = dn_board_open(&self->own, self->transport.address);
    if (status) {
        free(self);
        return status;
    }
    self->board = self->own.segment.data;
    self->epoll = epoll_create1(EPOLL_CLOEXEC);
    self->alarm = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    status = self->epoll < 0 || self->alarm < 0 ? dn_fail_errno("cannot open a group's descriptors")
                                                : dn_shm_watch(&self->transport, self->alarm);
    if (status) {
        free_shm(&self->transport);
        return status;
    }
    *transport = &self->transport;
    return DANAUS_OK;
}

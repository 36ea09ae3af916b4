/* The lock guards the feeds, and is never held while waiting. Only the thread frees one. */
#include "collective/feed.h"

#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/thread.h"
#include "link/list.h"
#include "link/listener.h"
#include "rma/pipe.h"

/* A hearer may be slow to read. This only frees the sockets of hosts that have vanished. */
#define SILENCE_NS (3600 * DN_SECOND)

enum { EVENTS_A_TURN = 64, PIECES = 1 + DN_PARTS };

struct dn_feed {
    dn_feeds *feeds;
    dn_stream *stream; /* NULL once the hearer is gone */
    dn_pipe *pipe;
    uint64_t wanted;
    uint64_t request;
    size_t request_size;
    uint64_t told;               /* of aborts */
    struct iovec unsent[PIECES]; /* of one frame; borrowed, or in `kept` */
    dn_frame head;
    dn_buffer kept;
    bool broken;
    bool busy;
    bool claimed;
    dn_list place;
};

struct dn_feeds {
    dn_transport *owner;
    dn_listener *listener;
    int poller;
    int waker;
    _Atomic uint64_t aborted_before;
    pthread_t thread;
    pthread_mutex_t lock;
    bool running;
    dn_list all;
};

static size_t count_unsent(const dn_feed *feed) {
    size_t size = 0;
    for (size_t i = 0; i < PIECES; i++)
        size += feed->unsent[i].iov_len;
    return size;
}

static bool has_unsent(dn_feed *feed) {
    return feed->broken || count_unsent(feed) || dn_pipe_pending(feed->pipe);
}

static void write_unsent(dn_feed *feed) {
    while (!feed->broken && count_unsent(feed)) {
        size_t taken = 0;
        feed->broken = dn_pipe_write(feed->pipe, feed->unsent, PIECES, &taken);
        if (!taken)
            return;
        for (struct iovec *piece = feed->unsent; taken; piece++) {
            size_t size = DN_MIN(taken, piece->iov_len);
            if (size)
                *piece = (struct iovec){(uint8_t *)piece->iov_base + size, piece->iov_len - size};
            taken -= size;
        }
    }
}

static void keep(dn_feed *feed) {
    dn_buffer rest = {0};
    for (size_t i = 0; i < PIECES; i++) {
        if (feed->unsent[i].iov_len)
            dn_put_bytes(&rest, feed->unsent[i].iov_base, feed->unsent[i].iov_len);
        feed->unsent[i].iov_len = 0;
    }
    dn_buffer_free(&feed->kept);
    feed->kept = rest;
    feed->unsent[0] = (struct iovec){rest.data, rest.size};
}

/* Nothing may be unsent. */
static void put(dn_feed *feed, dn_frame head, const void *const parts[DN_PARTS]) {
    feed->head = head;
    feed->unsent[0] = (struct iovec){&feed->head, sizeof head};
    for (size_t i = 0; i < DN_PARTS; i++)
        feed->unsent[1 + i] = (struct iovec){(void *)parts[i], head.parts[i].size};
    write_unsent(feed);
}

static void announce(dn_feed *feed, uint64_t kind, uint64_t epoch) {
    put(feed, (dn_frame){.epoch = epoch, .kind = kind}, (const void *[DN_PARTS]){0});
}

static void flush(dn_feed *feed) {
    feed->broken = feed->broken || dn_pipe_advance(feed->pipe);
    write_unsent(feed);
    if (has_unsent(feed))
        return;
    if (feed->busy)
        feed->feeds->owner->ops->nudge(feed->feeds->owner);
    feed->busy = false;
    uint64_t before = atomic_load(&feed->feeds->aborted_before);
    if (feed->told < before)
        announce(feed, DN_FRAME_ABORT, before);
    feed->told = before;
}

static void hang_up(dn_feed *feed) {
    if (feed->stream)
        epoll_ctl(feed->feeds->poller, EPOLL_CTL_DEL, dn_stream_fd(feed->stream), NULL);
    dn_pipe_free(feed->pipe);
    dn_stream_close(feed->stream);
    feed->pipe = NULL;
    feed->stream = NULL;
    feed->broken = true;
}

static void discard(dn_feed *feed) {
    hang_up(feed);
    dn_list_remove(&feed->place);
    dn_buffer_free(&feed->kept);
    free(feed);
}

static danaus_status read_requests(dn_feed *feed) {
    for (size_t got;;) {
        danaus_status status =
            dn_pipe_read(feed->pipe, (uint8_t *)&feed->request + feed->request_size,
                         sizeof feed->request - feed->request_size, &got);
        if (!got)
            return status;
        feed->request_size = (feed->request_size + got) % sizeof feed->request;
        if (feed->request_size)
            continue;
        feed->wanted = feed->request;
        feed->feeds->owner->ops->nudge(feed->feeds->owner);
    }
}

static void serve(dn_feed *feed) {
    if (!feed->stream || read_requests(feed))
        hang_up(feed);
    else
        flush(feed);
}

static bool watch(dn_feeds *feeds, int fd, uint32_t events, void *tag) {
    return !epoll_ctl(feeds->poller, EPOLL_CTL_ADD, fd,
                      &(struct epoll_event){events | EPOLLET, {.ptr = tag}});
}

static void take_hearers(dn_feeds *feeds) {
    for (dn_stream *stream; (stream = dn_listener_take(feeds->listener));) {
        dn_feed *feed = dn_alloc(1, sizeof *feed);
        *feed = (dn_feed){.feeds = feeds, .stream = stream};
        feed->pipe = dn_pipe_new(stream, true, feeds->poller, feed);
        dn_list_append(&feeds->all, &feed->place);
        if (watch(feeds, dn_stream_fd(stream), EPOLLIN | EPOLLOUT, feed))
            serve(feed);
        else
            hang_up(feed);
    }
}

static void *run(void *context) {
    dn_feeds *feeds = context;
    struct epoll_event events[EVENTS_A_TURN];
    pthread_mutex_lock(&feeds->lock);
    while (feeds->running) {
        pthread_mutex_unlock(&feeds->lock);
        int count = epoll_wait(feeds->poller, events, EVENTS_A_TURN, -1);
        pthread_mutex_lock(&feeds->lock);
        bool woken = false;
        for (int i = 0; i < count; i++) {
            if (!events[i].data.ptr)
                woken = true;
            else if (events[i].data.ptr == feeds)
                take_hearers(feeds);
            else
                serve(events[i].data.ptr);
        }
        DN_EACH (entry, &feeds->all) {
            dn_feed *feed = DN_CONTAINER(entry, dn_feed, place);
            if (!feed->stream && !feed->claimed)
                discard(feed);
            else if (woken)
                flush(feed);
        }
    }
    pthread_mutex_unlock(&feeds->lock);
    return NULL;
}

static danaus_status start(dn_feeds *feeds, const dn_address *interface,
                           dn_stream_options options) {
    if (feeds->poller < 0 || feeds->waker < 0)
        return dn_fail_errno("cannot open a group's descriptors");
    dn_pipe_prepare();
    options.silence_ns = SILENCE_NS;
    danaus_status status = dn_listener_open(interface, &options, &feeds->listener);
    if (status)
        return status;
    /* Pacing holds a connection to the share of the link that it last had, even once the others
     * have finished. A round lasts as long as its slowest connection. */
    dn_listener_stop_pacing(feeds->listener);
    char *address = feeds->owner->address;
    size_t length = strlen(address);
    snprintf(address + length, DN_ADDRESS_SIZE - length, "@%s",
             dn_listener_address(feeds->listener)->text);
    if (!watch(feeds, feeds->waker, EPOLLIN, NULL) ||
        !watch(feeds, dn_listener_fd(feeds->listener), EPOLLIN, feeds))
        return dn_fail_errno("cannot watch a group's descriptors");
    feeds->running = true;
    status = dn_thread_start(&feeds->thread, "danaus-feeds", run, feeds);
    if (status)
        feeds->running = false;
    return status;
}

danaus_status dn_feeds_open(const dn_address *interface, dn_stream_options options,
                            dn_transport *owner, dn_feeds **opened) {
    dn_feeds *feeds = dn_alloc(1, sizeof *feeds);
    feeds->owner = owner;
    feeds->poller = epoll_create1(EPOLL_CLOEXEC);
    feeds->waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    pthread_mutex_init(&feeds->lock, NULL);
    dn_list_init(&feeds->all);
    danaus_status status = start(feeds, interface, options);
    if (status)
        dn_feeds_free(feeds);
    else
        *opened = feeds;
    return status;
}

void dn_feeds_close(dn_feeds *feeds) {
    pthread_mutex_lock(&feeds->lock);
    bool was_running = feeds->running;
    feeds->running = false;
    pthread_mutex_unlock(&feeds->lock);
    if (was_running) {
        eventfd_write(feeds->waker, 1);
        pthread_join(feeds->thread, NULL);
    }
    dn_listener_close(feeds->listener);
    feeds->listener = NULL;
    DN_EACH (entry, &feeds->all) {
        dn_feed *feed = DN_CONTAINER(entry, dn_feed, place);
        if (!has_unsent(feed))
            announce(feed, DN_FRAME_FAREWELL, 0);
        discard(feed);
    }
    if (feeds->poller >= 0)
        close(feeds->poller);
    feeds->poller = -1;
}

void dn_feeds_free(dn_feeds *feeds) {
    dn_feeds_close(feeds);
    if (feeds->waker >= 0)
        close(feeds->waker);
    pthread_mutex_destroy(&feeds->lock);
    free(feeds);
}

void dn_feeds_abort_before(dn_feeds *feeds, uint64_t epoch) {
    uint64_t before = atomic_load(&feeds->aborted_before);
    while (before < epoch)
        if (atomic_compare_exchange_weak(&feeds->aborted_before, &before, epoch)) {
            eventfd_write(feeds->waker, 1);
            return;
        }
}

dn_feed *dn_feeds_claim(dn_feeds *feeds, const char *address, uint64_t epoch) {
    dn_feed *found = NULL;
    pthread_mutex_lock(&feeds->lock);
    DN_EACH (entry, &feeds->all) {
        dn_feed *feed = DN_CONTAINER(entry, dn_feed, place);
        if (feed->stream && feed->wanted == epoch &&
            dn_group_address_is_named(address, dn_stream_about(feed->stream)->greeting)) {
            found = feed;
            found->claimed = true;
            break;
        }
    }
    pthread_mutex_unlock(&feeds->lock);
    return found;
}

void dn_feeds_release(dn_feeds *feeds) {
    pthread_mutex_lock(&feeds->lock);
    DN_EACH (entry, &feeds->all)
        DN_CONTAINER(entry, dn_feed, place)->claimed = false;
    pthread_mutex_unlock(&feeds->lock);
    eventfd_write(feeds->waker, 1);
}

bool dn_feed_send(dn_feed *feed, dn_frame head, const void *const parts[DN_PARTS]) {
    pthread_mutex_lock(&feed->feeds->lock);
    bool has_room = !has_unsent(feed);
    if (has_room)
        put(feed, head, parts);
    feed->busy = has_unsent(feed);
    pthread_mutex_unlock(&feed->feeds->lock);
    return has_room;
}

void dn_feed_give_back(dn_feed *feed) {
    pthread_mutex_lock(&feed->feeds->lock);
    keep(feed);
    pthread_mutex_unlock(&feed->feeds->lock);
}

bool dn_feed_is_idle(dn_feed *feed) {
    pthread_mutex_lock(&feed->feeds->lock);
    bool busy = feed->busy;
    pthread_mutex_unlock(&feed->feeds->lock);
    return !busy;
}

/* The monitor guards everything. Only the server's thread frees a connection: others shut its
 * socket down, which that thread then sees. */
#include "quorum/server.h"

#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "link/channel.h"
#include "link/list.h"
#include "link/listener.h"
#include "quorum/journal.h"
#include "quorum/monitor.h"

/* The bound on bytes that a member has not read. */
#define MAX_UNSENT_BYTES ((size_t)2 * DN_MAX_FRAME)
/* Heartbeats find silent members. This only frees the sockets of hosts that have vanished. */
#define SILENCE_NS (120 * DN_SECOND)

enum { EVENTS_A_TURN = 1024 };

typedef struct connection {
    dn_channel channel;
    dn_caller caller;
    bool awaits_room;
    bool has_more; /* to read, though its socket may be empty */
    dn_list place;
} connection;

struct dn_lighthouse_server {
    dn_monitor monitor;
    dn_lighthouse *lighthouse;
    dn_journal journal;
    int save_error; /* of the last save */
    dn_address address;
    dn_listener *listener;
    int poller;
    int waker;
    dn_list connections;
    uint64_t looked_ns; /* on the real clock */
    uint64_t now_ns;
    uint64_t tick_ns;
    pthread_t thread;
    bool running;
};

static bool watch(dn_lighthouse_server *server, int operation, int fd, uint32_t events, void *tag) {
    return !epoll_ctl(server->poller, operation, fd, &(struct epoll_event){events, {.ptr = tag}});
}

/* Watching for room, of which there is nearly always some, also brings back one that has more. */
static void flush_connection(dn_lighthouse_server *server, connection *peer) {
    bool awaits_room = dn_channel_flush(&peer->channel) || peer->has_more;
    if (awaits_room != peer->awaits_room)
        watch(server, EPOLL_CTL_MOD, dn_channel_fd(&peer->channel),
              EPOLLIN | (awaits_room ? EPOLLOUT : 0), peer);
    peer->awaits_room = awaits_room;
    if (dn_channel_backlog(&peer->channel) > MAX_UNSENT_BYTES)
        dn_stream_break(peer->channel.stream);
}

static void save(void *context, const dn_buffer *snapshot, const dn_buffer *events) {
    dn_lighthouse_server *server = context;
    server->save_error = dn_journal_save(&server->journal, snapshot, events);
    if (events->size)
        dn_monitor_notify(&server->monitor);
}

static void send_to(void *context, dn_caller *caller, const dn_buffer *head,
                    const dn_buffer *tail) {
    connection *peer = DN_CONTAINER(caller, connection, caller);
    dn_channel_write(&peer->channel, head);
    dn_channel_write(&peer->channel, tail);
    flush_connection(context, peer);
}

/* A full disk does not stop training: it only leaves this Lighthouse without a successor. */
static void flush(dn_lighthouse_server *server) {
    dn_outlet outlet = {save, send_to, server};
    bool was_saved = !server->save_error;
    dn_lighthouse_flush(server->lighthouse, &outlet);
    if (was_saved && server->save_error && server->running) {
        dn_lighthouse_report_unsaved(server->lighthouse, server->save_error);
        dn_lighthouse_flush(server->lighthouse, &outlet);
    }
}

/* Time in which this process did not run is not held against the members. */
static void advance_clock(dn_lighthouse_server *server) {
    uint64_t real_ns = dn_now_ns();
    uint64_t longest_ns = 2 * dn_lighthouse_period_ns(server->lighthouse);
    server->now_ns += DN_MIN(real_ns - server->looked_ns, longest_ns);
    server->looked_ns = real_ns;
    struct timespec date;
    clock_gettime(CLOCK_REALTIME, &date);
    dn_lighthouse_set_time(server->lighthouse, server->now_ns,
                           (double)date.tv_sec + (double)date.tv_nsec / 1e9);
}

/* A process that dies closes its connection. One that a network broke says nothing of the process,
 * which will dial again. */
static void drop(dn_lighthouse_server *server, connection *peer) {
    dn_stream *stream = peer->channel.stream;
    const dn_stream_facts *facts = dn_stream_about(stream);
    if (dn_stream_severed(stream) && !dn_address_is_loopback(&facts->peer) &&
        facts->host != dn_host_id())
        dn_lighthouse_lose_touch(server->lighthouse, &peer->caller);
    else
        dn_lighthouse_disconnect(server->lighthouse, &peer->caller);
    watch(server, EPOLL_CTL_DEL, dn_stream_fd(stream), 0, NULL);
    dn_channel_close(&peer->channel);
    dn_list_remove(&peer->place);
    free(peer);
}

static void serve(dn_lighthouse_server *server, connection *peer) {
    danaus_status status = dn_channel_read(&peer->channel, &peer->has_more);
    flush_connection(server, peer);
    for (dn_reader frame; dn_channel_next(&peer->channel, &frame);)
        dn_lighthouse_receive(server->lighthouse, &peer->caller, frame);
    if (status)
        drop(server, peer);
}

static void take_callers(dn_lighthouse_server *server) {
    for (dn_stream *stream; (stream = dn_listener_take(server->listener));) {
        connection *peer = dn_alloc(1, sizeof *peer);
        peer->channel = (dn_channel){.stream = stream, .max_frame = DN_MAX_FRAME};
        dn_list_append(&server->connections, &peer->place);
        if (watch(server, EPOLL_CTL_ADD, dn_stream_fd(stream), EPOLLIN, peer))
            serve(server, peer);
        else
            drop(server, peer);
    }
}

static void tick(dn_lighthouse_server *server) {
    server->tick_ns = server->now_ns + dn_lighthouse_period_ns(server->lighthouse);
    dn_lighthouse_tick(server->lighthouse);
}

static int sleep_ms(const dn_lighthouse_server *server) {
    if (dn_lighthouse_idle(server->lighthouse))
        return -1;
    uint64_t wait_ns = server->tick_ns - DN_MIN(server->tick_ns, server->now_ns);
    return dn_poll_timeout_ms(server->looked_ns + wait_ns);
}

static void *run(void *context) {
    dn_lighthouse_server *server = context;
    struct epoll_event ready[EVENTS_A_TURN];
    dn_monitor_lock(&server->monitor);
    while (server->running) {
        int timeout_ms = sleep_ms(server);
        dn_monitor_unlock(&server->monitor);
        int count = epoll_wait(server->poller, ready, EVENTS_A_TURN, timeout_ms);
        dn_monitor_lock(&server->monitor);
        if (!server->running)
            break;
        advance_clock(server);
        for (int i = 0; i < count; i++) {
            if (ready[i].data.ptr == server->listener)
                take_callers(server);
            else
                serve(server, ready[i].data.ptr);
        }
        if (server->now_ns >= server->tick_ns)
            tick(server);
        flush(server);
    }
    dn_monitor_unlock(&server->monitor);
    return NULL;
}

static danaus_status load(dn_lighthouse_server *server,
                          const dn_lighthouse_server_options *options) {
    dn_buffer snapshot = {0};
    danaus_status status =
        dn_journal_open(&server->journal, options->state_file, options->keep_events, &snapshot);
    if (!status)
        server->lighthouse =
            snapshot.size ? dn_lighthouse_restore(&options->run, snapshot.data, snapshot.size)
                          : dn_lighthouse_new(&options->run, dn_random_id());
    dn_buffer_free(&snapshot);
    if (!status && !server->lighthouse)
        return dn_fail(DANAUS_EINVAL, "the state file %s is damaged", options->state_file);
    return status;
}

static danaus_status listen_with(dn_lighthouse_server *server, const dn_key *key) {
    dn_stream_options options = {.purpose = DN_QUORUM_PURPOSE,
                                 .version = DN_QUORUM_VERSION,
                                 .key = key,
                                 .silence_ns = SILENCE_NS};
    danaus_status status = dn_listener_open(&server->address, &options, &server->listener);
    if (status)
        return dn_fail(status, "the Lighthouse %s", danaus_last_error());
    server->address = *dn_listener_address(server->listener);
    return DANAUS_OK;
}

static danaus_status start(dn_lighthouse_server *server,
                           const dn_lighthouse_server_options *options) {
    dn_key key;
    danaus_status status = dn_address_parse(&server->address, options->bind);
    if (!status)
        status = dn_key_load(options->key_file, &key);
    if (!status)
        status = load(server, options);
    if (!status)
        status = listen_with(server, &key);
    if (status)
        return status;
    server->poller = epoll_create1(EPOLL_CLOEXEC);
    server->waker = eventfd(0, EFD_CLOEXEC);
    if (server->poller < 0 || server->waker < 0 ||
        !watch(server, EPOLL_CTL_ADD, server->waker, EPOLLIN, NULL) ||
        !watch(server, EPOLL_CTL_ADD, dn_listener_fd(server->listener), EPOLLIN, server->listener))
        return dn_fail_errno("cannot start the Lighthouse's event loop");
    server->looked_ns = dn_now_ns();
    advance_clock(server);
    flush(server);
    if (server->save_error)
        return dn_fail(DANAUS_ESYSTEM, "cannot write the state file %s: %s", options->state_file,
                       strerror(server->save_error));
    server->running = true;
    status = dn_thread_start(&server->thread, "dn-lighthouse", run, server);
    if (status)
        server->running = false;
    return status;
}

/* The evictions that this causes are never flushed. */
static void release(dn_lighthouse_server *server) {
    dn_listener_close(server->listener);
    DN_EACH (entry, &server->connections)
        drop(server, DN_CONTAINER(entry, connection, place));
    dn_journal_close(&server->journal);
    dn_lighthouse_free(server->lighthouse);
    if (server->poller >= 0)
        close(server->poller);
    if (server->waker >= 0)
        close(server->waker);
}

danaus_status dn_lighthouse_server_start(const dn_lighthouse_server_options *options,
                                         dn_lighthouse_server **started) {
    dn_lighthouse_server *server = dn_alloc(1, sizeof *server);
    server->poller = server->waker = server->journal.fd = -1;
    dn_list_init(&server->connections);
    danaus_status status = start(server, options);
    if (status) {
        release(server);
        free(server);
        return status;
    }
    *started = server;
    return DANAUS_OK;
}

void dn_lighthouse_server_stop(dn_lighthouse_server *server) {
    dn_monitor_lock(&server->monitor);
    bool was_running = server->running;
    server->running = false;
    dn_monitor_notify(&server->monitor);
    dn_monitor_unlock(&server->monitor);
    if (!was_running)
        return;
    eventfd_write(server->waker, 1);
    pthread_join(server->thread, NULL);
    release(server);
}

void dn_lighthouse_server_free(dn_lighthouse_server *server) {
    dn_lighthouse_server_stop(server);
    free(server);
}

const char *dn_lighthouse_server_address(const dn_lighthouse_server *server) {
    return server->address.text;
}

static danaus_status check_running(const dn_lighthouse_server *server) {
    return server->running ? DANAUS_OK : dn_fail(DANAUS_ECLOSED, "the Lighthouse is closed");
}

danaus_status dn_lighthouse_server_events(dn_lighthouse_server *server, uint64_t after,
                                          uint64_t deadline_ns, dn_buffer *events) {
    dn_monitor_lock(&server->monitor);
    danaus_status status;
    while (!(status = check_running(server))) {
        dn_journal_forget(&server->journal, after);
        dn_put_bytes(events, server->journal.events.data, server->journal.events.size);
        if (server->journal.events.size)
            break;
        status = dn_monitor_wait(&server->monitor, deadline_ns);
        if (status)
            break;
    }
    dn_monitor_unlock(&server->monitor);
    return status;
}

danaus_status dn_lighthouse_server_borrow(dn_lighthouse_server *server,
                                          dn_lighthouse **lighthouse) {
    dn_monitor_lock(&server->monitor);
    danaus_status status = check_running(server);
    if (status) {
        dn_monitor_unlock(&server->monitor);
        return status;
    }
    advance_clock(server);
    *lighthouse = server->lighthouse;
    return DANAUS_OK;
}

void dn_lighthouse_server_give_back(dn_lighthouse_server *server) {
    flush(server);
    dn_monitor_unlock(&server->monitor);
}

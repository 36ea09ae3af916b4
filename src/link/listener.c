/* The lock guards the queue of ready streams. The rest belongs to the listener's thread. */
#include "link/listener.h"

#include <errno.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/thread.h"
#include "link/guard.h"
#include "link/list.h"
#include "link/socket.h"

#define HANDSHAKE_NS (30 * DN_SECOND)
/* A caller that has shown the key keeps its place for so long, whoever else is waiting. */
#define PROTECTED_NS (5 * DN_SECOND)
#define REST_NS (20 * DN_MILLISECOND)

/* Strangers get at most a sixteenth of the process's descriptors. */
enum { MAX_STRANGERS = 256, MIN_STRANGERS = 4, SHARE_OF_DESCRIPTORS = 16 };
enum { MAX_UNTAKEN = 4096, EVENTS_A_TURN = 64 };

typedef struct caller {
    dn_stream *stream;
    uint64_t accepted_ns;
    dn_list place;
} caller;

struct dn_listener {
    int socket;
    int poller;
    int stopper;
    int bell;
    dn_address address;
    dn_stream_options options;
    dn_key key;
    char purpose[DN_MAX_PURPOSE + 1];
    uint8_t greeting[DN_MAX_GREETING];
    dn_list strangers; /* oldest first */
    size_t stranger_count;
    size_t max_strangers;
    uint64_t rest_until_ns; /* 0 while it accepts */
    pthread_t thread;
    bool running;
    pthread_mutex_t lock;
    dn_list untaken;
    size_t untaken_count;
};

static bool watch(dn_listener *listener, int operation, int fd, uint32_t events, void *tag) {
    return !epoll_ctl(listener->poller, operation, fd, &(struct epoll_event){events, {.ptr = tag}});
}

static void dismiss(caller *who) {
    dn_list_remove(&who->place);
    dn_stream_close(who->stream);
    free(who);
}

static void unlist(dn_listener *listener, caller *who) {
    watch(listener, EPOLL_CTL_DEL, dn_stream_fd(who->stream), 0, NULL);
    dn_list_remove(&who->place);
    listener->stranger_count--;
}

static void turn_away(dn_listener *listener, caller *who) {
    unlist(listener, who);
    dismiss(who);
}

static void admit(dn_listener *listener, caller *who) {
    unlist(listener, who);
    pthread_mutex_lock(&listener->lock);
    if (listener->untaken_count < MAX_UNTAKEN) {
        dn_list_append(&listener->untaken, &who->place);
        listener->untaken_count++;
        eventfd_write(listener->bell, 1);
    } else {
        dismiss(who);
    }
    pthread_mutex_unlock(&listener->lock);
}

static void serve(dn_listener *listener, caller *who) {
    if (dn_stream_advance(who->stream))
        turn_away(listener, who);
    else if (dn_stream_ready(who->stream) && !dn_stream_pending(who->stream))
        admit(listener, who);
}

/* Returns whether there is a place for one more. */
static bool make_room(dn_listener *listener) {
    if (listener->stranger_count < listener->max_strangers)
        return true;
    uint64_t now_ns = dn_now_ns();
    DN_EACH (entry, &listener->strangers) {
        caller *who = DN_CONTAINER(entry, caller, place);
        if (!dn_stream_promising(who->stream) || now_ns - who->accepted_ns > PROTECTED_NS) {
            turn_away(listener, who);
            return true;
        }
    }
    return false;
}

/* Callers wait in the kernel meanwhile. The socket would stay ready, and keep the thread spinning.
 */
static void rest(dn_listener *listener) {
    watch(listener, EPOLL_CTL_MOD, listener->socket, 0, listener);
    listener->rest_until_ns = dn_deadline_ns(REST_NS);
}

static void accept_one(dn_listener *listener) {
    if (!make_room(listener)) {
        rest(listener);
        return;
    }
    int fd = dn_socket_accept(listener->socket);
    if (fd < 0 && errno != EAGAIN && errno != ECONNABORTED)
        rest(listener);
    dn_stream *stream;
    if (fd < 0 || dn_stream_adopt(fd, true, &listener->options, &stream))
        return;
    caller *who = dn_alloc(1, sizeof *who);
    *who = (caller){.stream = stream, .accepted_ns = dn_now_ns()};
    dn_list_append(&listener->strangers, &who->place);
    listener->stranger_count++;
    if (watch(listener, EPOLL_CTL_ADD, fd, EPOLLIN | EPOLLOUT | EPOLLET, who))
        serve(listener, who);
    else
        turn_away(listener, who);
}

/* Returns when to look again. */
static uint64_t do_what_is_due(dn_listener *listener) {
    uint64_t now_ns = dn_now_ns();
    if (listener->rest_until_ns && now_ns >= listener->rest_until_ns) {
        watch(listener, EPOLL_CTL_MOD, listener->socket, EPOLLIN, listener);
        listener->rest_until_ns = 0;
    }
    uint64_t due_ns = listener->rest_until_ns ? listener->rest_until_ns : DANAUS_FOREVER;
    DN_EACH (entry, &listener->strangers) {
        caller *who = DN_CONTAINER(entry, caller, place);
        if (now_ns < who->accepted_ns + HANDSHAKE_NS)
            return DN_MIN(due_ns, who->accepted_ns + HANDSHAKE_NS);
        turn_away(listener, who);
    }
    return due_ns;
}

static void *run(void *context) {
    dn_listener *listener = context;
    for (;;) {
        struct epoll_event ready[EVENTS_A_TURN];
        int timeout_ms = dn_poll_timeout_ms(do_what_is_due(listener));
        int count = epoll_wait(listener->poller, ready, EVENTS_A_TURN, timeout_ms);
        bool knocked = false;
        for (int i = 0; i < count; i++) {
            if (!ready[i].data.ptr)
                return NULL;
            if (ready[i].data.ptr == listener)
                knocked = true;
            else
                serve(listener, ready[i].data.ptr);
        }
        /* Last, since it may turn away a caller that `ready` names. */
        if (knocked)
            accept_one(listener);
    }
}

static size_t count_places(void) {
    struct rlimit descriptors = {.rlim_cur = RLIM_INFINITY};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return DN_MIN(DN_MAX(descriptors.rlim_cur / SHARE_OF_DESCRIPTORS, MIN_STRANGERS),
                  MAX_STRANGERS);
}

static danaus_status copy_options(dn_listener *listener, const dn_stream_options *options) {
    DN_ASSERT(strlen(options->purpose) <= DN_MAX_PURPOSE);
    DN_ASSERT(options->greeting_size <= DN_MAX_GREETING);
    listener->options = *options;
    listener->options.purpose =
        memcpy(listener->purpose, options->purpose, strlen(options->purpose));
    if (options->greeting_size)
        listener->options.greeting =
            memcpy(listener->greeting, options->greeting, options->greeting_size);
    listener->options.key = &listener->key;
    if (!options->key)
        return dn_key_load(NULL, &listener->key);
    listener->key = *options->key;
    return DANAUS_OK;
}

static danaus_status find_address(dn_listener *listener) {
    dn_address *address = &listener->address;
    dn_socket_own_address(listener->socket, address);
    if (!address->any.sa_family)
        return dn_fail(DANAUS_EINVAL, "descriptor %d is not a TCP socket", listener->socket);
    if (!dn_address_is_wildcard(address))
        return DANAUS_OK;
    uint16_t port = dn_address_port(address);
    int family = address->any.sa_family, v6_only = 0;
    if (family == AF_INET6)
        getsockopt(listener->socket, IPPROTO_IPV6, IPV6_V6ONLY, &v6_only,
                   &(socklen_t){sizeof v6_only});
    danaus_status status =
        dn_interface_guess(family == AF_INET6 && !v6_only ? AF_UNSPEC : family, address);
    if (!status)
        dn_address_set_port(address, port);
    return status;
}

static danaus_status start(dn_listener *listener, const dn_stream_options *options) {
    listener->poller = epoll_create1(EPOLL_CLOEXEC);
    listener->stopper = eventfd(0, EFD_CLOEXEC);
    listener->bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (listener->poller < 0 || listener->stopper < 0 || listener->bell < 0 ||
        !watch(listener, EPOLL_CTL_ADD, listener->stopper, EPOLLIN, NULL) ||
        !watch(listener, EPOLL_CTL_ADD, listener->socket, EPOLLIN, listener))
        return dn_fail_errno("cannot start a listener's event loop");
    danaus_status status = copy_options(listener, options);
    if (!status)
        status = find_address(listener);
    if (!status)
        status = dn_thread_start(&listener->thread, "dn-listener", run, listener);
    listener->running = !status;
    return status;
}

static danaus_status open_on(int fd, const dn_stream_options *options, dn_listener **opened) {
    dn_listener *listener = dn_alloc(1, sizeof *listener);
    listener->socket = fd;
    listener->max_strangers = count_places();
    pthread_mutex_init(&listener->lock, NULL);
    dn_list_init(&listener->strangers);
    dn_list_init(&listener->untaken);
    danaus_status status = start(listener, options);
    if (status)
        dn_listener_close(listener);
    else
        *opened = listener;
    return status;
}

danaus_status dn_listener_open(const dn_address *address, const dn_stream_options *options,
                               dn_listener **listener) {
    int fd = dn_socket_listen(dn_socket_bind(address));
    return fd < 0 ? dn_fail_errno("cannot listen on %s", address->text)
                  : open_on(fd, options, listener);
}

danaus_status dn_listener_adopt(int fd, const dn_stream_options *options, dn_listener **listener) {
    dn_guard_enter();
    dn_guard_keep(fd);
    dn_guard_leave();
    return dn_socket_listen(fd) < 0 ? dn_fail_errno("cannot listen on descriptor %d", fd)
                                    : open_on(fd, options, listener);
}

void dn_listener_close(dn_listener *listener) {
    if (!listener)
        return;
    if (listener->running) {
        eventfd_write(listener->stopper, 1);
        pthread_join(listener->thread, NULL);
    }
    dn_guard_close(listener->socket);
    DN_EACH (entry, &listener->strangers)
        dismiss(DN_CONTAINER(entry, caller, place));
    DN_EACH (entry, &listener->untaken)
        dismiss(DN_CONTAINER(entry, caller, place));
    int descriptors[] = {listener->poller, listener->stopper, listener->bell};
    for (size_t i = 0; i < DN_COUNT(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    explicit_bzero(&listener->key, sizeof listener->key);
    pthread_mutex_destroy(&listener->lock);
    free(listener);
}

const dn_address *dn_listener_address(const dn_listener *listener) {
    return &listener->address;
}

void dn_listener_stop_pacing(dn_listener *listener) {
    dn_socket_stop_pacing(listener->socket);
}

int dn_listener_fd(const dn_listener *listener) {
    return listener->bell;
}

dn_stream *dn_listener_take(dn_listener *listener) {
    dn_stream *stream = NULL;
    pthread_mutex_lock(&listener->lock);
    if (listener->untaken_count) {
        caller *who = DN_CONTAINER(listener->untaken.next, caller, place);
        stream = who->stream;
        dn_list_remove(&who->place);
        free(who);
        if (!--listener->untaken_count)
            eventfd_read(listener->bell, &(eventfd_t){0});
    }
    pthread_mutex_unlock(&listener->lock);
    return stream;
}

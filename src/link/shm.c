#include "link/shm.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"

#define PROTOCOL UINT32_C(0x444e0002) /* "DN", and the version */
#define RETRY_NS (10 * DN_MILLISECOND)

/* Comes with the sender's bell. The connecting end's comes with the rings too. */
typedef struct greeting {
    uint32_t protocol;
    uint32_t slot; /* what to mark on that bell */
    uint64_t node;
} greeting;

typedef struct socket_name {
    char text[32];
} socket_name;

static socket_name name_of(uint64_t node) {
    socket_name name;
    snprintf(name.text, sizeof name.text, "node/%016" PRIx64, node);
    return name;
}

danaus_status dn_shm_listen(uint64_t node, int *listener) {
    return dn_local_listen(name_of(node).text, SOCK_SEQPACKET, listener);
}

bool dn_shm_exists(uint64_t node) {
    int fd;
    danaus_status status = dn_local_connect(name_of(node).text, SOCK_SEQPACKET, &fd);
    if (!status)
        close(fd);
    return !status || status == DANAUS_EFULL;
}

void dn_shm_retry_soon(dn_shm *shm) {
    shm->retry_ns = DN_MIN(shm->retry_ns, dn_deadline_ns(RETRY_NS));
    dn_loop_alarm(shm->station.loop, shm->retry_ns);
}

void dn_shm_break(dn_shm_link *link) {
    link->broken = true;
    shutdown(link->socket.fd, SHUT_RDWR);
}

static void destroy(dn_shm_link *link) {
    dn_shm *shm = link->shm;
    dn_shm_drop_backlog(link);
    while (link->descriptors.size) {
        int fd = dn_shm_take_descriptor(link);
        if (fd >= 0)
            close(fd);
    }
    dn_buffer_free(&link->descriptors);
    dn_loop_remove(shm->station.loop, &link->socket);
    /* The child of a fork may hold the socket too, and the peer must still see it close. */
    shutdown(link->socket.fd, SHUT_RDWR);
    close(link->socket.fd);
    dn_segment_unmap(&(dn_segment){link->area, sizeof *link->area});
    dn_segment_unmap(&(dn_segment){link->bell, sizeof *link->bell});
    dn_map_remove(&shm->slots, link->slot);
    dn_list_remove(&link->entry);
    free(link);
}

static void on_socket(void *context) {
    dn_shm_link *link = context;
    const dn_station *station = &link->shm->station;
    bool open = dn_shm_listen_to(link);
    if (link->area)
        dn_shm_drain(link);
    if (open && !link->broken)
        return;
    if (link->area)
        station->events->lost(station->context, &link->base);
    destroy(link);
}

/* Takes over the socket. */
static dn_shm_link *create(dn_shm *shm, int fd) {
    dn_shm_link *link = dn_alloc(1, sizeof *link);
    link->shm = shm;
    link->socket = (dn_watch){.fd = fd, .on_readable = on_socket, .context = link};
    while (dn_map_get(&shm->slots, link->slot))
        link->slot++;
    dn_map_put(&shm->slots, link->slot, link);
    shm->highest_slot = DN_MAX(shm->highest_slot, link->slot);
    dn_list_init(&link->backlog);
    dn_list_init(&link->backlog_entry);
    dn_list_append(&shm->strangers, &link->entry);
    if (dn_loop_add(shm->station.loop, &link->socket) == DANAUS_OK)
        return link;
    destroy(link);
    return NULL;
}

static void attach(dn_shm_link *link, uint64_t peer, dn_shm_area *area, int side) {
    link->base.peer = peer;
    link->area = area;
    link->side = side;
    link->out.ring = &area->rings[side];
    link->in.ring = &area->rings[!side];
    dn_list_remove(&link->entry);
    dn_list_append(&link->shm->links, &link->entry);
}

/* Links past the bell's number of slots share them. */
static bool greet(dn_shm_link *link, int area_fd) {
    const dn_station *station = &link->shm->station;
    greeting hello = {PROTOCOL, link->slot % DN_BELL_SLOTS, station->node};
    int fds[] = {station->bell_fd, area_fd};
    return dn_local_send(link->socket.fd, &hello, sizeof hello, fds, area_fd < 0 ? 1 : 2) >= 0 ||
           errno == EPIPE || errno == ECONNRESET; /* the loop will lose it, after its last words */
}

static void *map_exactly(int fd, size_t size) {
    dn_segment segment = {0};
    if (dn_segment_map(&segment, fd, true) == DANAUS_OK && segment.size != size)
        dn_segment_unmap(&segment);
    return segment.data;
}

static bool hear_greeting(dn_shm_link *link, const greeting *hello, const int *fds, size_t count) {
    if (hello->protocol != PROTOCOL || hello->slot >= DN_BELL_SLOTS || !hello->node ||
        count != (link->area ? 1 : 2) || !(link->bell = map_exactly(fds[0], sizeof(dn_bell))))
        return false;
    link->peer_slot = hello->slot;
    if (link->area) {
        /* Until now there was no way to tell the peer of what we sent. */
        if (link->uncounted) {
            dn_bell_cancel_countdowns(link->bell);
            dn_shm_poke(link);
        }
        dn_bell_mark(link->bell, link->peer_slot);
        dn_shm_hurry(&link->base);
        return true;
    }
    dn_shm_area *area = map_exactly(fds[1], sizeof *area);
    if (!area)
        return false;
    attach(link, hello->node, area, 1);
    const dn_station *station = &link->shm->station;
    station->events->accepted(station->context, &link->base);
    return greet(link, -1);
}

static bool hear(dn_shm_link *link, const void *packet, size_t size, int *fds, size_t *count) {
    if (size == sizeof(greeting) && !link->bell)
        return hear_greeting(link, packet, fds, *count);
    if (size != 1 || !link->area || *count > 1)
        return false;
    if (*(const char *)packet == DN_SHM_DESCRIPTOR) {
        /* The kernel drops a descriptor when we have too many. */
        dn_put_bytes(&link->descriptors, &(int){*count ? fds[0] : -1}, sizeof(int));
        *count = 0;
    }
    return true;
}

bool dn_shm_listen_to(dn_shm_link *link) {
    for (;;) {
        greeting packet[2];
        int fds[DN_LOCAL_MAX_FDS];
        size_t count;
        ssize_t size = dn_local_receive(link->socket.fd, packet, sizeof packet, fds, &count);
        if (size < 0 && errno == ECONNRESET)
            continue; /* reported ahead of what is still to be read */
        if (size <= 0) {
            bool open = size < 0 && errno == EAGAIN;
            if (link->area)
                atomic_fetch_add(&link->area->pokes_heard[link->side], 1);
            return open;
        }
        if (!link->broken && !hear(link, packet, (size_t)size, fds, &count))
            dn_shm_break(link);
        while (count)
            close(fds[--count]);
    }
}

static void on_listener(void *context) {
    dn_shm *shm = context;
    for (int fd; (fd = dn_local_accept(shm->listener.fd, NULL)) >= 0;) {
        dn_shm_link *link = create(shm, fd);
        if (link)
            on_socket(link);
    }
    if (errno != EAGAIN)
        dn_shm_retry_soon(shm);
}

static danaus_status connect_to(dn_transport *transport, uint64_t node, dn_link **connected) {
    dn_segment area;
    int fd, area_fd;
    danaus_status status =
        dn_segment_create(&area, "danaus-rings", sizeof(dn_shm_area), false, &area_fd);
    if (status)
        return status;
    dn_shm_link *link = NULL;
    status = dn_local_connect(name_of(node).text, SOCK_SEQPACKET, &fd);
    if (!status && !(link = create((dn_shm *)transport, fd)))
        status = DANAUS_ESYSTEM;
    if (!status && !greet(link, area_fd)) {
        status = dn_fail_errno("cannot greet node %016" PRIx64, node);
        destroy(link);
    }
    close(area_fd);
    if (status) {
        dn_segment_unmap(&area);
        return status;
    }
    attach(link, node, area.data, 0);
    *connected = &link->base;
    return DANAUS_OK;
}

static void close_link(dn_link *link) {
    destroy(dn_shm_link_of(link));
}

static void drain_slot(void *context, uint32_t first) {
    dn_shm *shm = context;
    for (uint64_t slot = first; slot <= shm->highest_slot; slot += DN_BELL_SLOTS) {
        dn_shm_link *link = dn_map_get(&shm->slots, slot);
        if (link && link->area)
            dn_shm_drain(link);
    }
}

static void poll_links(dn_transport *transport) {
    dn_shm *shm = (dn_shm *)transport;
    dn_bell_collect(shm->station.bell, drain_slot, shm);
}

static void settle(dn_transport *transport) {
    dn_shm *shm = (dn_shm *)transport;
    on_listener(shm);
    DN_EACH (entry, &shm->strangers)
        on_socket(DN_CONTAINER(entry, dn_shm_link, entry));
    /* Marks will not do: a peer that has not heard our greeting makes none. */
    DN_EACH (entry, &shm->links)
        dn_shm_drain(DN_CONTAINER(entry, dn_shm_link, entry));
}

static uint64_t tick(dn_transport *transport, uint64_t now_ns) {
    dn_shm *shm = (dn_shm *)transport;
    if (shm->retry_ns <= now_ns) {
        shm->retry_ns = DANAUS_FOREVER;
        on_listener(shm);
    }
    DN_EACH (entry, &shm->backlogged)
        dn_shm_flush(DN_CONTAINER(entry, dn_shm_link, backlog_entry));
    return shm->retry_ns;
}

static bool is_flushed(dn_transport *transport) {
    return dn_list_is_empty(&((dn_shm *)transport)->backlogged);
}

static void close_all(dn_transport *transport) {
    dn_shm *shm = (dn_shm *)transport;
    dn_loop_remove(shm->station.loop, &shm->listener);
    shutdown(shm->listener.fd, SHUT_RDWR);
    close(shm->listener.fd);
    DN_EACH (entry, &shm->strangers)
        destroy(DN_CONTAINER(entry, dn_shm_link, entry));
    DN_EACH (entry, &shm->links)
        destroy(DN_CONTAINER(entry, dn_shm_link, entry));
    dn_map_free(&shm->slots);
}

static void free_transport(dn_transport *transport) {
    free(transport);
}

static const dn_transport_ops ops = {
    .connect = connect_to,
    .send = dn_shm_send,
    .release = dn_shm_release,
    .hurry = dn_shm_hurry,
    .close_link = close_link,
    .poll = poll_links,
    .settle = settle,
    .tick = tick,
    .is_flushed = is_flushed,
    .close = close_all,
    .free = free_transport,
};

danaus_status dn_shm_open(const dn_station *station, int listener, dn_transport **transport) {
    dn_shm *shm = dn_alloc(1, sizeof *shm);
    *shm = (dn_shm){.base.ops = &ops,
                    .station = *station,
                    .listener = {.fd = listener, .on_readable = on_listener, .context = shm},
                    .retry_ns = DANAUS_FOREVER};
    fcntl(listener, F_SETFD, FD_CLOEXEC); /* it may have come through an exec */
    dn_list_init(&shm->links);
    dn_list_init(&shm->strangers);
    dn_list_init(&shm->backlogged);
    danaus_status status = dn_loop_add(station->loop, &shm->listener);
    if (status)
        free(shm);
    else
        *transport = &shm->base;
    return status;
}

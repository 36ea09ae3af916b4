#include "host/agent/client.h"

#include <errno.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/memory.h"
#include "base/random.h"
#include "host/agent/proc.h"
#include "host/agent/stream.h"
#include "host/agent/template.h"

enum { BACKLOG_LIMIT = 256 << 10 };

static LIST_HEAD(, client) clients;
static client *controller;
static watch listener;
static char address[48];

static void update_watch(client *peer) {
    loop_watch(&peer->socket, (peer->leaving ? 0 : EPOLLIN) | (peer->backlog.size ? EPOLLOUT : 0));
}

static void send_backlog(client *to) {
    dn_reader rest = dn_reader_of(to->backlog.data, to->backlog.size);
    while (rest.left) {
        dn_reader next = rest;
        dn_header header;
        dn_get_bytes(&next, &header, sizeof header);
        size_t size = dn_get_u64(&next);
        const void *body = dn_get_view(&next, size);
        if (!dn_packet_send(to->socket.fd, header, body, size, NULL, 0) && errno == EAGAIN)
            break;
        rest = next;
    }
    dn_buffer_consume(&to->backlog, to->backlog.size - rest.left);
    update_watch(to);
}

void client_send(client *to, dn_header header, const dn_buffer *body) {
    if (to->leaving)
        return;
    bool was_empty = !to->backlog.size;
    dn_put_bytes(&to->backlog, &header, sizeof header);
    dn_put_u64(&to->backlog, body ? body->size : 0);
    if (body)
        dn_put_bytes(&to->backlog, body->data, body->size);
    if (was_empty)
        send_backlog(to);
}

void client_send_listing(client *to, dn_header header, const char *name, const char *remark) {
    dn_buffer body = {0};
    dn_put_text(&body, name);
    dn_put_text(&body, remark);
    header.kind = DN_LISTING;
    client_send(to, header, &body);
    dn_buffer_free(&body);
}

bool client_is_congested(const client *to) {
    return to->backlog.size > BACKLOG_LIMIT;
}

void client_dismiss(client *leaver) {
    if (leaver->leaving)
        return;
    leaver->leaving = true;
    dn_buffer_free(&leaver->backlog);
    update_watch(leaver);
    procs_kill_owned_by(leaver);
    streams_resume();
}

void clients_dismiss_process(pid_t pid) {
    client *peer;
    LIST_FOREACH (peer, &clients, peers)
        if (peer->pid == pid)
            client_dismiss(peer);
}

static void on_request(client *from, dn_packet *packet) {
    const dn_header *header = &packet->header;
    switch (header->kind) {
    case DN_SPAWN:
        proc_spawn(from, packet);
        return;
    case DN_STOP:
        proc_stop(header->id, header->value);
        break;
    case DN_STREAM_ON:
    case DN_STREAM_OFF:
        proc_stream(header->id, header->kind == DN_STREAM_ON, header->value);
        break;
    case DN_FLUSH:
        from->flush_ticket = header->value;
        streams_begin_flush();
        break;
    case DN_LIST:
        procs_list(from);
        templates_list(from);
        client_send(from, (dn_header){.kind = DN_LISTED}, NULL);
        break;
    default:
        client_dismiss(from);
    }
    dn_close_fds(packet->fds, packet->fd_count);
}

static void on_socket_ready(watch *socket) {
    static dn_packet packet;
    client *peer = DN_CONTAINER(socket, client, socket);
    bool was_congested = client_is_congested(peer);
    send_backlog(peer);
    if (was_congested && !client_is_congested(peer))
        streams_resume();
    dn_arrival arrival = dn_packet_receive(socket->fd, &packet);
    if (arrival == DN_ARRIVED)
        on_request(peer, &packet);
    else if (arrival == DN_HUNG_UP)
        client_dismiss(peer);
}

static client *add_client(int fd, pid_t pid) {
    client *peer = dn_alloc(1, sizeof *peer);
    *peer = (client){.socket = {.fd = fd, .on_ready = on_socket_ready}, .pid = pid};
    LIST_INSERT_HEAD(&clients, peer, peers);
    update_watch(peer);
    return peer;
}

static void on_connection(watch *socket) {
    pid_t pid;
    for (int fd; (fd = dn_local_accept(socket->fd, &pid)) >= 0;)
        add_client(fd, pid);
}

danaus_status clients_open(int controller_fd, pid_t controller_pid) {
    controller = add_client(controller_fd, controller_pid);
    snprintf(address, sizeof address, "agent/%d-%016jx", controller_pid, (uintmax_t)dn_random_id());
    listener.on_ready = on_connection;
    danaus_status status = dn_local_listen(address, SOCK_SEQPACKET, &listener.fd);
    /* Edge-triggered, or running out of descriptors would make the loop spin. */
    loop_watch(&listener, EPOLLIN | EPOLLET);
    return status;
}

void clients_close(void) {
    loop_close(&listener);
    client *peer;
    LIST_FOREACH (peer, &clients, peers)
        client_dismiss(peer);
}

const char *clients_address(void) {
    return address;
}

client *clients_controller(void) {
    return controller;
}

void clients_settle(void) {
    for (client *peer = LIST_FIRST(&clients), *next; peer; peer = next) {
        next = LIST_NEXT(peer, peers);
        if (peer->flush_ticket && streams_are_flushed()) {
            client_send(peer, (dn_header){.kind = DN_FLUSHED, .value = peer->flush_ticket}, NULL);
            peer->flush_ticket = 0;
        }
        if (peer->leaving && !peer->proc_count && peer != controller) {
            LIST_REMOVE(peer, peers);
            loop_close(&peer->socket);
            free(peer);
        }
    }
}

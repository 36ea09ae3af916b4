#include "rma/guest.h"

#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"

typedef struct visit {
    dn_windows *windows;
    dn_line *line;
    dn_request request;
    dn_reply reply;
    dn_queue *queue;
} visit;

static danaus_status answer(visit *guest, danaus_status status) {
    guest->reply.status = status;
    if (status)
        snprintf(guest->reply.reason, sizeof guest->reply.reason, "%s", danaus_last_error());
    return dn_line_send(guest->line, &guest->reply, sizeof guest->reply, DN_NO_LIMITS);
}

static danaus_status with_window(visit *guest, danaus_status (*act)(visit *, dn_window *)) {
    dn_window *window;
    danaus_status status = dn_window_hold(guest->windows, &guest->request, &window);
    if (status)
        return status;
    status = act ? act(guest, window) : DANAUS_OK;
    dn_window_release(guest->windows, window);
    return status;
}

static size_t next_slice(const dn_request *request) {
    return DN_MIN(request->size, (uint64_t)DN_SLICE_BYTES);
}

static void step_over(dn_request *request, size_t size) {
    request->offset += size;
    request->size -= size;
}

static danaus_status try_slice(visit *guest, dn_window *window) {
    dn_request *request = &guest->request;
    size_t moved = 0;
    danaus_status status = dn_line_try(guest->line, !request->writing,
                                       window->data + request->offset, next_slice(request), &moved);
    step_over(request, moved);
    return status;
}

static danaus_status stream_host_memory(visit *guest) {
    danaus_status status = DANAUS_OK;
    for (uint64_t left; !status && (left = guest->request.size);)
        if (!(status = with_window(guest, try_slice)) && guest->request.size == left)
            status = dn_line_wait(guest->line, !guest->request.writing, DN_NO_LIMITS);
    return status ? status : dn_line_send(guest->line, NULL, 0, DN_NO_LIMITS);
}

static danaus_status copy_slice(visit *guest, void *staging) {
    const dn_request *request = &guest->request;
    dn_window *window;
    danaus_status status = dn_window_hold(guest->windows, request, &window);
    if (status)
        return status;
    char *data = window->data + request->offset;
    status = request->writing ? dn_device_copy(data, staging, next_slice(request))
                              : dn_device_copy(staging, data, next_slice(request));
    dn_window_release(guest->windows, window);
    return status;
}

static danaus_status stream_device_memory(visit *guest) {
    dn_request *request = &guest->request;
    void *staging = dn_alloc(1, next_slice(request) + 1);
    danaus_status status = DANAUS_OK;
    for (size_t size; !status && (size = next_slice(request)); step_over(request, size)) {
        if (request->writing)
            status = dn_line_receive(guest->line, staging, size, DN_NO_LIMITS);
        if (!status)
            status = copy_slice(guest, staging);
        if (!status && !request->writing)
            status = dn_line_send(guest->line, staging, size, DN_NO_LIMITS);
    }
    free(staging);
    return status;
}

static danaus_status stream(visit *guest) {
    bool writing = guest->request.writing;
    dn_window *window;
    danaus_status status = dn_window_hold(guest->windows, &guest->request, &window);
    if (status)
        return writing ? status : answer(guest, status);
    bool on_device = window->on_device;
    dn_window_release(guest->windows, window);
    if (!writing && (status = answer(guest, DANAUS_OK)))
        return status;
    status = on_device ? stream_device_memory(guest) : stream_host_memory(guest);
    return writing && !status ? answer(guest, DANAUS_OK) : status;
}

static danaus_status locate(visit *guest, dn_window *window) {
    return dn_place_of(window->data + guest->request.offset, &guest->reply.place);
}

static danaus_status pull(visit *guest) {
    dn_request *request = &guest->request;
    dn_peek peek = {0};
    danaus_status status = DANAUS_OK;
    for (size_t done = 0, size; !status && (size = next_slice(request)); done += size) {
        dn_window *window;
        /* A writer that has given up may have put its memory to another use. */
        if ((status = dn_limits_check(DN_NO_LIMITS, guest->line->fd)) ||
            (status = dn_window_hold(guest->windows, request, &window)))
            break;
        if (done ||
            !(status = dn_peek_open(&peek, guest->line->pid, &request->place, window->data)))
            status = dn_peek_read(&peek, done, window->data + request->offset, size);
        dn_window_release(guest->windows, window);
        step_over(request, size);
    }
    dn_peek_close(&peek);
    return status;
}

static danaus_status enrol(dn_window *window) {
    if (window->flags & DN_WINDOW_NO_VERBS)
        return dn_fail(DANAUS_ENOTFOUND, "rdma_disable_ibverbs is set");
    unsigned access = DN_IBV_ACCESS_REMOTE_READ;
    if (window->flags & DN_WINDOW_WRITABLE)
        access |= DN_IBV_ACCESS_LOCAL_WRITE | DN_IBV_ACCESS_REMOTE_WRITE;
    const dn_nic *nic;
    danaus_status status = dn_fabric_nearest(dn_fabric_get(), window->data, &nic);
    return status ? status
                  : dn_register(&window->registration, nic, window->data, window->size, access);
}

static danaus_status unlock(visit *guest, dn_window *window) {
    pthread_mutex_lock(&window->registering);
    bool refused = !window->registration.mr && enrol(window);
    pthread_mutex_unlock(&window->registering);
    if (refused)
        return dn_fail(DANAUS_ENOTFOUND, "at the owner, %s", danaus_last_error());
    dn_grant *grant = &guest->reply.grant;
    grant->key = dn_remote_key_of(&window->registration);
    grant->size = window->size;
    grant->nic = (uint32_t)(window->registration.nic - dn_fabric_get()->nics);
    grant->writable = window->flags & DN_WINDOW_WRITABLE;
    return DANAUS_OK;
}

static danaus_status meet(visit *guest, dn_window *window) {
    danaus_status status = unlock(guest, window);
    if (status)
        return status;
    dn_queue_free(guest->queue);
    guest->queue = NULL;
    if (dn_queue_open(&guest->queue, window->registration.nic) ||
        dn_queue_connect(guest->queue, &guest->request.card))
        return dn_fail(DANAUS_ENOTFOUND, "at the owner, %s", danaus_last_error());
    guest->reply.card = *dn_queue_card(guest->queue);
    return DANAUS_OK;
}

static danaus_status carry_out(visit *guest) {
    dn_request *request = &guest->request;
    bool local = !guest->line->stream;
    switch (request->verb) {
    case DN_VERB_CHECK:
        return answer(guest, with_window(guest, NULL));
    case DN_VERB_DROP:
        dn_window_drop_for_peer(guest->windows, request->window);
        return answer(guest, DANAUS_OK);
    case DN_VERB_STREAM:
        return stream(guest);
    case DN_VERB_DIRECT:
        if (!local)
            break;
        return answer(guest, request->writing ? pull(guest) : with_window(guest, locate));
    case DN_VERB_UNLOCK:
        return answer(guest, with_window(guest, unlock));
    case DN_VERB_MEET:
        return answer(guest, with_window(guest, meet));
    default:
        break;
    }
    return DANAUS_EPROTOCOL;
}

void dn_guest_serve(dn_windows *windows, dn_line *line) {
    visit guest = {.windows = windows, .line = line};
    while (!dn_line_receive(line, &guest.request, sizeof guest.request, DN_NO_LIMITS) &&
           !carry_out(&guest))
        guest.reply = (dn_reply){0};
    dn_queue_free(guest.queue);
}

/* The crew's mutex guards the table. One thread accepts, and each connection has another. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/map.h"
#include "link/list.h"
#include "rma/crew.h"
#include "rma/guest.h"

/* The pause after a failed accept, which is how a lack of descriptors shows. */
enum { ACCEPT_RETRY_MS = 10 };

typedef struct guest {
    dn_windows *windows;
    dn_line line;
    dn_list place;
} guest;

struct dn_windows {
    dn_crew crew;
    pthread_cond_t changed;
    dn_door door;
    int wake;
    bool stopped;
    dn_list guests;
    dn_map table;
    uint64_t last_number;
    uint64_t *dropped;
    size_t dropped_count, dropped_capacity;
};

static void *host(void *context) {
    guest *who = context;
    dn_windows *windows = who->windows;
    dn_guest_serve(windows, &who->line);
    pthread_mutex_lock(&windows->crew.mutex);
    dn_list_remove(&who->place);
    dn_line_close(&who->line);
    free(who);
    dn_crew_leave(&windows->crew);
    return NULL;
}

static void admit(dn_windows *windows, dn_line line) {
    guest *who = dn_alloc(1, sizeof *who);
    *who = (guest){.windows = windows, .line = line};
    if (windows->crew.count > DN_MAX_GUESTS ||
        dn_crew_hire(&windows->crew, "danaus-window", host, who)) {
        dn_line_close(&who->line);
        free(who);
    } else {
        dn_list_append(&windows->guests, &who->place);
    }
}

static void *accept_guests(void *context) {
    dn_windows *windows = context;
    const dn_door *door = &windows->door;
    pthread_mutex_lock(&windows->crew.mutex);
    for (bool accepting = true; !windows->stopped;) {
        struct pollfd watched[] = {
            {.fd = windows->wake, .events = POLLIN},
            {.fd = accepting ? door->local : -1, .events = POLLIN},
            {.fd = door->remote ? dn_listener_fd(door->remote) : -1, .events = POLLIN}};
        pthread_mutex_unlock(&windows->crew.mutex);
        poll(watched, DN_COUNT(watched), accepting ? -1 : ACCEPT_RETRY_MS);
        eventfd_read(windows->wake, &(eventfd_t){0});
        pthread_mutex_lock(&windows->crew.mutex);
        int fd = dn_door_accept(door);
        accepting = fd >= 0 || errno == EAGAIN;
        if (fd >= 0)
            admit(windows, dn_line_of_socket(fd));
        for (dn_stream *stream; door->remote && (stream = dn_listener_take(door->remote));)
            admit(windows, dn_line_of_stream(stream));
    }
    dn_door_close(&windows->door);
    DN_EACH (entry, &windows->guests)
        shutdown(DN_CONTAINER(entry, guest, place)->line.fd, SHUT_RDWR);
    dn_crew_leave(&windows->crew);
    return NULL;
}

danaus_status dn_windows_start(dn_windows **started) {
    dn_windows *windows = dn_alloc(1, sizeof *windows);
    dn_crew_init(&windows->crew);
    pthread_cond_init(&windows->changed, NULL);
    dn_list_init(&windows->guests);
    windows->wake = -1;
    danaus_status status = dn_door_open(&windows->door, SOCK_STREAM);
    if (!status && (windows->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        status = dn_fail_errno("cannot make an eventfd");
    pthread_mutex_lock(&windows->crew.mutex);
    if (!status)
        status = dn_crew_hire(&windows->crew, "danaus-windows", accept_guests, windows);
    pthread_mutex_unlock(&windows->crew.mutex);
    if (status)
        dn_windows_free(windows);
    else
        *started = windows;
    return status;
}

/* Returns whether this call dropped it. Lets go of the mutex meanwhile. */
static bool drop(dn_windows *windows, uint64_t number) {
    dn_window *window;
    while ((window = dn_map_get(&windows->table, number)) && window->dropped)
        pthread_cond_wait(&windows->changed, &windows->crew.mutex);
    if (!window)
        return false;
    window->dropped = true;
    while (window->holders)
        pthread_cond_wait(&windows->changed, &windows->crew.mutex);
    /* Unpinning gigabytes takes a while. */
    pthread_mutex_unlock(&windows->crew.mutex);
    dn_deregister(&window->registration);
    pthread_mutex_lock(&windows->crew.mutex);
    dn_map_remove(&windows->table, number);
    pthread_mutex_destroy(&window->registering);
    free(window);
    pthread_cond_broadcast(&windows->changed);
    return true;
}

void dn_windows_stop(dn_windows *windows) {
    pthread_mutex_lock(&windows->crew.mutex);
    windows->stopped = true;
    pthread_cond_broadcast(&windows->changed);
    eventfd_write(windows->wake, 1);
    dn_crew_await(&windows->crew);
    for (uint64_t number = windows->last_number; windows->table.count && number; number--)
        drop(windows, number);
    pthread_mutex_unlock(&windows->crew.mutex);
}

void dn_windows_free(dn_windows *windows) {
    dn_windows_stop(windows);
    dn_door_close(&windows->door);
    if (windows->wake >= 0)
        close(windows->wake);
    dn_map_free(&windows->table);
    pthread_cond_destroy(&windows->changed);
    dn_crew_destroy(&windows->crew);
    free(windows->dropped);
    free(windows);
}

static danaus_status stopped(void) {
    return dn_fail(DANAUS_ECLOSED, "this process no longer serves its memory");
}

danaus_status dn_windows_locate(dn_windows *windows, dn_locator *locator) {
    pthread_mutex_lock(&windows->crew.mutex);
    const dn_listener *before = windows->door.remote;
    danaus_status status =
        windows->stopped ? stopped() : dn_door_widen(&windows->door, DN_WINDOWS_PURPOSE);
    if (windows->door.remote != before)
        eventfd_write(windows->wake, 1);
    *locator = windows->door.locator;
    pthread_mutex_unlock(&windows->crew.mutex);
    return status;
}

uint64_t dn_windows_expose(dn_windows *windows, void *data, size_t size, unsigned flags) {
    dn_window *window = dn_alloc(1, sizeof *window);
    *window = (dn_window){.data = data,
                          .size = size,
                          .flags = flags,
                          .on_device = dn_device_of(data) != DN_HOST_MEMORY};
    pthread_mutex_init(&window->registering, NULL);
    pthread_mutex_lock(&windows->crew.mutex);
    uint64_t number = ++windows->last_number;
    dn_map_put(&windows->table, number, window);
    pthread_mutex_unlock(&windows->crew.mutex);
    return number;
}

void dn_windows_drop(dn_windows *windows, uint64_t window) {
    pthread_mutex_lock(&windows->crew.mutex);
    drop(windows, window);
    pthread_mutex_unlock(&windows->crew.mutex);
}

void dn_window_drop_for_peer(dn_windows *windows, uint64_t window) {
    pthread_mutex_lock(&windows->crew.mutex);
    if (drop(windows, window)) {
        windows->dropped = dn_grow(windows->dropped, &windows->dropped_capacity,
                                   windows->dropped_count + 1, sizeof window);
        windows->dropped[windows->dropped_count++] = window;
    }
    pthread_mutex_unlock(&windows->crew.mutex);
}

danaus_status dn_windows_next_dropped(dn_windows *windows, uint64_t *window) {
    pthread_mutex_lock(&windows->crew.mutex);
    while (!windows->stopped && !windows->dropped_count)
        pthread_cond_wait(&windows->changed, &windows->crew.mutex);
    bool found = windows->dropped_count;
    if (found)
        *window = windows->dropped[--windows->dropped_count];
    pthread_mutex_unlock(&windows->crew.mutex);
    return found ? DANAUS_OK : stopped();
}

static danaus_status check(const dn_window *window, const dn_request *request) {
    if (!window || window->dropped)
        return dn_fail(DANAUS_ECLOSED, "the buffer has been dropped");
    if (request->end > window->size || request->offset > request->end ||
        request->size > request->end - request->offset)
        return dn_fail(DANAUS_ERANGE,
                       "a transfer up to byte %" PRIu64 " is outside a buffer of %zu", request->end,
                       window->size);
    if (request->writing && !(window->flags & DN_WINDOW_WRITABLE))
        return dn_fail(DANAUS_EINVAL, "the buffer is read-only");
    return DANAUS_OK;
}

danaus_status dn_window_hold(dn_windows *windows, const dn_request *request, dn_window **held) {
    pthread_mutex_lock(&windows->crew.mutex);
    dn_window *window = dn_map_get(&windows->table, request->window);
    danaus_status status = check(window, request);
    if (!status) {
        window->holders++;
        *held = window;
    }
    pthread_mutex_unlock(&windows->crew.mutex);
    return status;
}

void dn_window_release(dn_windows *windows, dn_window *window) {
    pthread_mutex_lock(&windows->crew.mutex);
    if (!--window->holders && window->dropped)
        pthread_cond_broadcast(&windows->changed);
    pthread_mutex_unlock(&windows->crew.mutex);
}

#include "device/ferry.h"

#include <pthread.h>
#include <stdio.h>

#include "base/error.h"
#include "base/memory.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static dn_ferry *idle;

static danaus_status open_way(const dn_ferry *ferry, dn_ferry_way *way) {
    danaus_status status = ferry->ops->stream_create(ferry->device, &way->stream);
    for (size_t slot = 0; !status && slot < DN_FERRY_SLOTS; slot++)
        status = ferry->ops->event_create(ferry->device, &way->done[slot]);
    return status;
}

static void close_way(const dn_ferry *ferry, const dn_ferry_way *way) {
    for (size_t slot = 0; slot < DN_FERRY_SLOTS; slot++)
        ferry->ops->event_destroy(ferry->device, way->done[slot]);
    ferry->ops->stream_destroy(ferry->device, way->stream);
}

static dn_ferry *take_idle(int device) {
    pthread_mutex_lock(&lock);
    dn_ferry **link = &idle;
    while (*link && (*link)->device != device)
        link = &(*link)->next;
    dn_ferry *ferry = *link;
    if (ferry)
        *link = ferry->next;
    pthread_mutex_unlock(&lock);
    return ferry;
}

danaus_status dn_ferry_borrow(const dn_device_ops *ops, int device, dn_ferry **borrowed) {
    if ((*borrowed = take_idle(device)))
        return DANAUS_OK;
    dn_ferry *ferry = dn_alloc(1, sizeof *ferry);
    ferry->ops = ops;
    ferry->device = device;
    void *pinned = NULL;
    danaus_status status = open_way(ferry, &ferry->down);
    status = status ? status : open_way(ferry, &ferry->up);
    if (!status)
        status = ops->allocate_pinned(device, DN_FERRY_SLOTS * DN_FERRY_SLOT_SIZE, &pinned);
    if (status) {
        close_way(ferry, &ferry->down);
        close_way(ferry, &ferry->up);
        free(ferry);
        return status;
    }
    ferry->pinned = pinned;
    *borrowed = ferry;
    return DANAUS_OK;
}

danaus_status dn_ferry_return(dn_ferry *ferry, danaus_status status) {
    char cause[512];
    snprintf(cause, sizeof cause, "%s", status ? danaus_last_error() : "");
    danaus_status down = ferry->ops->stream_synchronize(ferry->device, ferry->down.stream);
    danaus_status up = ferry->ops->stream_synchronize(ferry->device, ferry->up.stream);
    pthread_mutex_lock(&lock);
    ferry->next = idle;
    idle = ferry;
    pthread_mutex_unlock(&lock);
    if (status)
        return dn_fail(status, "%s", cause);
    return up ? up : down;
}

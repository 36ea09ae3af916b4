/* The crew's mutex guards everything but a conduit, which belongs to its thread. */
#include "rma/courier.h"

#include <sched.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/map.h"
#include "device/device.h"
#include "link/list.h"
#include "rma/crew.h"

#define IDLE_NS (30 * DN_SECOND)

enum { THREADS_AN_OWNER = 4, SMALLEST_PIECE = 4 << 20, PAGE = 4096 };

struct dn_batch {
    dn_courier *courier;
    void *tag;
    uint64_t deadline_ns;
    size_t unfinished;
    danaus_status status;
    char *cause;
    unsigned paths;
    pthread_cond_t finished;
    dn_list place;
};

typedef struct piece {
    dn_batch *batch;
    dn_move move;
    dn_list place;
} piece;

typedef struct route {
    dn_courier *courier;
    dn_locator owner;
    dn_list queue;
    size_t queued, threads, busy;
    pthread_cond_t work;
} route;

struct dn_courier {
    dn_crew crew;
    pthread_cond_t news;
    int stopper;
    bool stopped;
    size_t processors;
    size_t unfinished;
    dn_map routes;
    dn_list finished;
    uint64_t expiry_ns; /* no queued piece expires before it */
};

static void count_off(dn_batch *batch) {
    if (--batch->unfinished)
        return;
    dn_list_append(&batch->courier->finished, &batch->place);
    pthread_cond_broadcast(&batch->finished);
    pthread_cond_broadcast(&batch->courier->news);
}

static void finish(piece *work, danaus_status status) {
    dn_batch *batch = work->batch;
    free(work);
    if (status && !batch->status) {
        batch->status = status;
        batch->cause = dn_strdup(danaus_last_error());
    }
    batch->courier->unfinished--;
    count_off(batch);
}

static piece *dequeue(route *to, dn_list *entry) {
    dn_list_remove(entry);
    to->queued--;
    return DN_CONTAINER(entry, piece, place);
}

static void carry(route *to, dn_conduit *conduit, piece *work) {
    dn_courier *courier = to->courier;
    dn_limits limits = {work->batch->deadline_ns, DANAUS_FOREVER, courier->stopper};
    dn_path path = DN_NO_PATH;
    to->busy++;
    pthread_mutex_unlock(&courier->crew.mutex);
    danaus_status status = work->move.size ? dn_conduit_move(conduit, &work->move, limits, &path)
                                           : dn_conduit_drop(conduit, work->move.window, limits);
    pthread_mutex_lock(&courier->crew.mutex);
    to->busy--;
    work->batch->paths |= path;
    finish(work, status);
}

/* An owner's address gains a port when its program comes to span hosts. */
static uint64_t key_of(const dn_locator *owner) {
    return owner->id ^ owner->host ^ dn_address_port(&owner->tcp);
}

static void forget_if_unused(route *to) {
    if (to->threads)
        return;
    dn_map_remove(&to->courier->routes, key_of(&to->owner));
    pthread_cond_destroy(&to->work);
    free(to);
}

static bool await_work(route *to) {
    uint64_t deadline_ns = dn_deadline_ns(IDLE_NS);
    while (!to->queued && !to->courier->stopped &&
           dn_condition_wait(&to->work, &to->courier->crew.mutex, deadline_ns))
        continue;
    return to->queued;
}

static void *run(void *context) {
    route *to = context;
    dn_courier *courier = to->courier;
    pthread_mutex_lock(&courier->crew.mutex);
    dn_conduit *conduit = dn_conduit_new(&to->owner);
    while (await_work(to)) {
        /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a finished piece has left the queue. */
        piece *work = dequeue(to, to->queue.next);
        if (work->batch->status)
            finish(work, DANAUS_OK);
        else
            carry(to, conduit, work);
    }
    to->threads--;
    forget_if_unused(to);
    pthread_mutex_unlock(&courier->crew.mutex);
    dn_conduit_free(conduit);
    pthread_mutex_lock(&courier->crew.mutex);
    dn_crew_leave(&courier->crew);
    return NULL;
}

static route *route_to(dn_courier *courier, const dn_locator *owner) {
    route *to = dn_map_get(&courier->routes, key_of(owner));
    if (!to) {
        to = dn_alloc(1, sizeof *to);
        *to = (route){.courier = courier, .owner = *owner};
        dn_list_init(&to->queue);
        dn_condition_init(&to->work);
        dn_map_put(&courier->routes, key_of(owner), to);
    }
    return to;
}

static void enqueue(dn_batch *batch, const dn_locator *owner, dn_move move) {
    dn_courier *courier = batch->courier;
    route *to = route_to(courier, owner);
    piece *work = dn_alloc(1, sizeof *work);
    *work = (piece){.batch = batch, .move = move};
    batch->unfinished++;
    courier->unfinished++;
    danaus_status status = DANAUS_OK;
    if (to->queued + to->busy >= to->threads && to->threads < THREADS_AN_OWNER &&
        !(status = dn_crew_hire(&courier->crew, "danaus-courier", run, to)))
        to->threads++;
    if (!to->threads) {
        finish(work, status);
        forget_if_unused(to);
        return;
    }
    dn_list_append(&to->queue, &work->place);
    to->queued++;
    pthread_cond_signal(&to->work);
    if (to->queued + to->busy > to->threads && batch->deadline_ns < courier->expiry_ns) {
        courier->expiry_ns = batch->deadline_ns;
        pthread_cond_broadcast(&courier->news);
    }
}

/* Copying and encrypting are bound by a processor, and a GPU's memory by its bus. */
static size_t piece_size(const dn_courier *courier, const dn_move *move) {
    size_t count = DN_MIN(move->size / SMALLEST_PIECE, courier->processors);
    if (count < 2 || dn_device_of(move->data) != DN_HOST_MEMORY)
        return move->size;
    return (move->size / count / PAGE + 1) * PAGE;
}

static void enqueue_pieces(dn_batch *batch, const dn_errand *errand) {
    dn_move rest = errand->move;
    size_t size = piece_size(batch->courier, &rest);
    for (; rest.size > size; rest.size -= size) {
        dn_move part = rest;
        part.size = size;
        enqueue(batch, &errand->owner, part);
        rest.data = (char *)rest.data + size;
        rest.offset += size;
    }
    enqueue(batch, &errand->owner, rest);
}

static danaus_status closed(void) {
    return dn_fail(DANAUS_ECLOSED, "this process makes no more transfers");
}

danaus_status dn_courier_submit(dn_courier *courier, const dn_errand *errands, size_t count,
                                uint64_t deadline_ns, void *tag, dn_batch **submitted) {
    danaus_status status = DANAUS_OK;
    pthread_mutex_lock(&courier->crew.mutex);
    if (courier->stopped) {
        status = closed();
    } else if (courier->unfinished + count > DN_MAX_ERRANDS) {
        status = dn_fail(DANAUS_EFULL, "at most %d transfers may be under way", DN_MAX_ERRANDS);
    } else {
        dn_batch *batch = *submitted = dn_alloc(1, sizeof *batch);
        *batch =
            (dn_batch){.courier = courier, .tag = tag, .deadline_ns = deadline_ns, .unfinished = 1};
        dn_condition_init(&batch->finished);
        for (size_t i = 0; i < count; i++)
            enqueue_pieces(batch, &errands[i]);
        count_off(batch);
    }
    pthread_mutex_unlock(&courier->crew.mutex);
    return status;
}

static void expire(dn_courier *courier) {
    uint64_t now_ns = dn_now_ns();
    courier->expiry_ns = DANAUS_FOREVER;
    size_t cursor = 0;
    for (route *to; (to = dn_map_next(&courier->routes, &cursor));) {
        DN_EACH (entry, &to->queue) {
            uint64_t deadline_ns = DN_CONTAINER(entry, piece, place)->batch->deadline_ns;
            if (deadline_ns > now_ns)
                courier->expiry_ns = DN_MIN(courier->expiry_ns, deadline_ns);
            else
                finish(dequeue(to, entry),
                       dn_fail(DANAUS_ETIMEDOUT, "the transfer timed out behind earlier ones"));
        }
    }
}

danaus_status dn_courier_next_finished(dn_courier *courier, void **tag) {
    pthread_mutex_lock(&courier->crew.mutex);
    for (;;) {
        if (dn_now_ns() >= courier->expiry_ns)
            expire(courier);
        if (!dn_list_is_empty(&courier->finished) || (courier->stopped && !courier->unfinished))
            break;
        dn_condition_wait(&courier->news, &courier->crew.mutex, courier->expiry_ns);
    }
    bool found = !dn_list_is_empty(&courier->finished);
    if (found) {
        *tag = DN_CONTAINER(courier->finished.next, dn_batch, place)->tag;
        dn_list_remove(courier->finished.next);
    }
    pthread_mutex_unlock(&courier->crew.mutex);
    return found ? DANAUS_OK : closed();
}

bool dn_batch_wait(dn_batch *batch, uint64_t deadline_ns) {
    pthread_mutex_t *mutex = &batch->courier->crew.mutex;
    pthread_mutex_lock(mutex);
    while (batch->unfinished && dn_condition_wait(&batch->finished, mutex, deadline_ns))
        continue;
    bool finished = !batch->unfinished;
    pthread_mutex_unlock(mutex);
    return finished;
}

danaus_status dn_batch_result(const dn_batch *batch, unsigned *paths) {
    *paths = batch->paths;
    return batch->status ? dn_fail(batch->status, "%s", batch->cause) : DANAUS_OK;
}

void dn_batch_free(dn_batch *batch) {
    pthread_cond_destroy(&batch->finished);
    free(batch->cause);
    free(batch);
}

danaus_status dn_courier_start(dn_courier **started) {
    int stopper = eventfd(0, EFD_CLOEXEC);
    if (stopper < 0)
        return dn_fail_errno("cannot make an eventfd");
    cpu_set_t allowed;
    int processors = sched_getaffinity(0, sizeof allowed, &allowed) ? 1 : CPU_COUNT(&allowed);
    dn_courier *courier = *started = dn_alloc(1, sizeof *courier);
    *courier = (dn_courier){.stopper = stopper,
                            .processors = (size_t)DN_MIN(processors, THREADS_AN_OWNER),
                            .expiry_ns = DANAUS_FOREVER};
    dn_crew_init(&courier->crew);
    dn_condition_init(&courier->news);
    dn_list_init(&courier->finished);
    return DANAUS_OK;
}

void dn_courier_stop(dn_courier *courier) {
    pthread_mutex_lock(&courier->crew.mutex);
    courier->stopped = true;
    eventfd_write(courier->stopper, 1);
    size_t cursor = 0;
    for (route *to; (to = dn_map_next(&courier->routes, &cursor));)
        pthread_cond_broadcast(&to->work);
    dn_crew_await(&courier->crew);
    pthread_cond_broadcast(&courier->news);
    pthread_mutex_unlock(&courier->crew.mutex);
}

void dn_courier_free(dn_courier *courier) {
    dn_courier_stop(courier);
    close(courier->stopper);
    dn_map_free(&courier->routes);
    pthread_cond_destroy(&courier->news);
    dn_crew_destroy(&courier->crew);
    free(courier);
}

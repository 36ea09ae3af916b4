#include "link/bulk.h"

#include <errno.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "link/body.h"

#define MAX_POOLED_BYTES ((size_t)1 << 30)

/* Linux allows a process 65,530 mappings, and a receiver may keep its messages for ever. */
enum { MAX_POOLED = 16, MAX_MAPPED_VIEWS = 8192, PAGE_MASK = 65536 - 1 };

/* The open views of all the process's pools. Nothing else is locked under this lock. */
static dn_list open_views = {&open_views, &open_views};
static pthread_mutex_t open_views_lock = PTHREAD_MUTEX_INITIALIZER;

/* The twin has the same pages, so the swap copies nothing and loses no other thread's write. */
static void before_fork(void) {
    pthread_mutex_lock(&open_views_lock);
    DN_EACH (entry, &open_views) {
        dn_view *view = DN_CONTAINER(entry, dn_view, entry);
        dn_segment twin = view->twin;
        view->forked = true;
        if (twin.data && mremap(twin.data, twin.size, twin.size, MREMAP_MAYMOVE | MREMAP_FIXED,
                                view->memory.data) != MAP_FAILED)
            view->twin = (dn_segment){0};
    }
}

static void after_fork(void) {
    pthread_mutex_unlock(&open_views_lock);
}

static void watch_forks(void) {
    pthread_atfork(before_fork, after_fork, after_fork);
}

void dn_pool_init(dn_pool *pool) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    *pool = (dn_pool){0};
    dn_list_init(&pool->segments);
    dn_list_init(&pool->idle_views);
}

/* A borrower's mapping keeps the memory alive. */
static void forget_segment(dn_bulk *bulk) {
    dn_list_remove(&bulk->entry);
    dn_segment_unmap(&bulk->memory);
    close(bulk->fd);
    free(bulk);
}

static void forget_view(dn_pool *pool, dn_view *view) {
    dn_list_remove(&view->entry);
    if (view->copied)
        free(view->memory.data);
    else
        dn_segment_unmap(&view->memory);
    dn_segment_unmap(&view->twin);
    pool->view_count--;
    free(view);
}

uint64_t dn_pool_trim(dn_pool *pool, uint64_t now_ns) {
    uint64_t next_ns = DANAUS_FOREVER;
    DN_EACH (entry, &pool->segments) {
        dn_bulk *bulk = DN_CONTAINER(entry, dn_bulk, entry);
        if (bulk->holds)
            bulk->used_ns = now_ns;
        if (!bulk->holds && bulk->used_ns + DN_POOL_IDLE_NS <= now_ns)
            forget_segment(bulk);
        else
            next_ns = DN_MIN(next_ns, bulk->used_ns + DN_POOL_IDLE_NS);
    }
    DN_EACH (entry, &pool->idle_views) {
        dn_view *view = DN_CONTAINER(entry, dn_view, entry);
        if (view->used_ns + DN_POOL_IDLE_NS <= now_ns)
            forget_view(pool, view);
        else
            next_ns = DN_MIN(next_ns, view->used_ns + DN_POOL_IDLE_NS);
    }
    return next_ns;
}

static void make_room(dn_pool *pool, size_t bytes) {
    size_t count = 1;
    DN_EACH (entry, &pool->segments) {
        bytes += DN_CONTAINER(entry, dn_bulk, entry)->memory.size;
        count++;
    }
    DN_EACH (entry, &pool->segments) {
        dn_bulk *bulk = DN_CONTAINER(entry, dn_bulk, entry);
        if (bulk->holds || (count <= MAX_POOLED && bytes <= MAX_POOLED_BYTES))
            continue;
        bytes -= bulk->memory.size;
        count--;
        forget_segment(bulk);
    }
}

bool dn_pool_is_crowded(const dn_pool *pool) {
    size_t count = 0;
    DN_EACH (entry, &pool->segments)
        count++;
    return count > (size_t)2 * MAX_POOLED;
}

static dn_bulk *find_free(dn_pool *pool, size_t capacity) {
    for (dn_list *at = pool->segments.previous; at != &pool->segments; at = at->previous) {
        dn_bulk *bulk = DN_CONTAINER(at, dn_bulk, entry);
        if (!bulk->holds && !bulk->loans && bulk->memory.size == capacity)
            return bulk;
    }
    return NULL;
}

danaus_status dn_bulk_acquire(dn_pool *pool, size_t size, dn_bulk **acquired) {
    /* Sizes are powers of two; pages that are never touched cost nothing. */
    size_t capacity = (size_t)1 << (64 - __builtin_clzll((size - 1) | PAGE_MASK));
    dn_bulk *bulk = find_free(pool, capacity);
    if (bulk) {
        dn_list_remove(&bulk->entry);
    } else {
        make_room(pool, capacity);
        bulk = dn_alloc(1, sizeof *bulk);
        danaus_status status =
            dn_segment_create(&bulk->memory, "danaus-bulk", capacity, false, &bulk->fd);
        if (status) {
            free(bulk);
            return status;
        }
        bulk->id = ++pool->last_id;
    }
    bulk->holds = 1;
    bulk->used_ns = dn_now_ns();
    dn_list_append(&pool->segments, &bulk->entry);
    *acquired = bulk;
    return DANAUS_OK;
}

danaus_status dn_bulk_touch(dn_bulk *bulk, size_t size) {
    uint8_t *data = bulk->memory.data;
    size_t needed = (size + PAGE_MASK) & ~(size_t)PAGE_MASK;
    if (needed > bulk->touched) {
#ifdef MADV_POPULATE_WRITE
        /* Faster than a fault for each page, and it fails where those would raise SIGBUS. */
        if (madvise(data + bulk->touched, needed - bulk->touched, MADV_POPULATE_WRITE) < 0 &&
            (errno == ENOMEM || errno == EFAULT))
            return dn_fail(DANAUS_ENOMEM, "no shared memory for a message of %zu bytes", size);
#endif
        bulk->touched = needed;
    }
    return DANAUS_OK;
}

danaus_status dn_bulk_fill(dn_bulk *bulk, const danaus_bytes *parts, size_t count, size_t size) {
    danaus_status status = dn_bulk_touch(bulk, size);
    if (!status)
        dn_body_write(bulk->memory.data, parts, count);
    return status;
}

void dn_bulk_return(dn_pool *pool, uint64_t id) {
    DN_EACH (entry, &pool->segments) {
        dn_bulk *bulk = DN_CONTAINER(entry, dn_bulk, entry);
        if (bulk->id == id && bulk->loans)
            bulk->loans--;
    }
}

static danaus_status map_private(dn_segment *segment, int fd, size_t size) {
    void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, fd, 0);
    if (data == MAP_FAILED)
        return dn_fail_errno("cannot map a message of %zu bytes", size);
    *segment = (dn_segment){data, size};
    return DANAUS_OK;
}

static danaus_status map_view(dn_view *view, int fd, size_t size) {
    struct stat file;
    if (fd < 0)
        return dn_fail(DANAUS_ESYSTEM, "too many open files to receive %zu bytes", size);
    if (fstat(fd, &file) < 0 || (size_t)file.st_size < size)
        return dn_fail(DANAUS_EPROTOCOL, "a message of %zu bytes came in less memory", size);
    if (!view->exclusive)
        return map_private(&view->memory, fd, size);
    danaus_status status = dn_segment_map(&view->memory, fd, true);
    return status ? status : map_private(&view->twin, fd, view->memory.size);
}

static void move_to_heap(dn_view *view, size_t size) {
    void *copy = malloc(size);
    if (!copy)
        return;
    memcpy(copy, view->memory.data, size);
    dn_segment_unmap(&view->memory);
    dn_segment_unmap(&view->twin);
    view->memory = (dn_segment){copy, size};
    view->copied = true;
}

static dn_view *find_or_map(dn_pool *pool, uint64_t lender, uint64_t id, bool exclusive, int fd,
                            size_t size) {
    DN_EACH (entry, &pool->idle_views) {
        dn_view *view = DN_CONTAINER(entry, dn_view, entry);
        if (exclusive && view->lender == lender && view->id == id && view->memory.size >= size) {
            dn_list_remove(entry);
            return view;
        }
    }
    dn_view *view = dn_alloc(1, sizeof *view);
    *view = (dn_view){.lender = lender, .id = id, .exclusive = exclusive};
    dn_list_init(&view->entry);
    pool->view_count++;
    if (map_view(view, fd, size)) {
        forget_view(pool, view);
        return NULL;
    }
    if (pool->view_count > MAX_MAPPED_VIEWS)
        move_to_heap(view, size);
    return view;
}

dn_view *dn_view_open(dn_pool *pool, uint64_t lender, uint64_t id, bool exclusive, int fd,
                      size_t size) {
    dn_view *view = find_or_map(pool, lender, id, exclusive, fd, size);
    if (view) {
        pthread_mutex_lock(&open_views_lock);
        dn_list_append(&open_views, &view->entry);
        pthread_mutex_unlock(&open_views_lock);
    }
    return view;
}

static void keep_idle(dn_pool *pool, dn_view *view) {
    view->used_ns = dn_now_ns();
    dn_list_append(&pool->idle_views, &view->entry);
    size_t count = 0, bytes = 0;
    for (dn_list *at = pool->idle_views.previous; at != &pool->idle_views;) {
        dn_view *idle = DN_CONTAINER(at, dn_view, entry);
        at = at->previous;
        bytes += idle->memory.size;
        if (++count > MAX_POOLED || bytes > MAX_POOLED_BYTES)
            forget_view(pool, idle);
    }
}

bool dn_view_close(dn_pool *pool, dn_view *view) {
    pthread_mutex_lock(&open_views_lock);
    dn_list_remove(&view->entry);
    pthread_mutex_unlock(&open_views_lock);
    bool returnable = !view->forked;
    if (returnable && view->exclusive && !view->copied)
        keep_idle(pool, view);
    else
        forget_view(pool, view);
    return returnable;
}

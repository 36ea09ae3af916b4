#include "machine.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { LATENESS_US = 100 };

atomic_int standin_objects;
atomic_int standin_pinned_blocks;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static _Atomic pid_t starter;
static int visible[MACHINE_MOST_GPUS], count;
static _Thread_local int current = -1;
static block *blocks;

static void apply_mask(const char *mask) {
    int before[MACHINE_MOST_GPUS], were = count;
    memcpy(before, visible, sizeof before);
    char *end;
    for (count = 0; count < were; mask = end + (*end == ',')) {
        long index = strtol(mask, &end, 10);
        if (end == mask || index < 0 || index >= were)
            break;
        visible[count++] = before[index];
    }
}

void machine_start(const char *outer_mask, const char *inner_mask) {
    pthread_mutex_lock(&lock);
    if (!starter) {
        const char *gpus = getenv("STANDIN_GPUS");
        for (; count < (gpus ? strtol(gpus, NULL, 10) : MACHINE_MOST_GPUS); count++)
            visible[count] = count;
        if (outer_mask)
            apply_mask(outer_mask);
        if (inner_mask)
            apply_mask(inner_mask);
        /* A driver keeps its device open. */
        open("/dev/full", O_RDONLY | O_CLOEXEC);
        starter = getpid();
    }
    pthread_mutex_unlock(&lock);
}

bool machine_is_running(void) {
    return starter == getpid();
}

int machine_count(void) {
    return count;
}

int machine_physical(int device) {
    return visible[device];
}

int machine_current(void) {
    return current;
}

void machine_select(int device) {
    current = device;
}

static void *make(size_t size) {
    standin_objects++;
    return calloc(1, size);
}

static void unmake(void *object) {
    standin_objects--;
    free(object);
}

int block_file(size_t size) {
    int fd = memfd_create("standin", MFD_CLOEXEC);
    if (fd < 0 || ftruncate(fd, (off_t)size) < 0)
        abort();
    return fd;
}

void block_map(block *memory, int fd) {
    memory->fd = fd;
    memory->backing = mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
}

void block_unmap(block *memory) {
    munmap(memory->backing, memory->size);
    close(memory->fd);
    memory->backing = NULL;
    memory->accessible = false;
}

block *block_new(block_kind kind, size_t size, int fd) {
    if (size > MACHINE_MEMORY)
        return NULL;
    block *memory = make(sizeof *memory);
    size_t page = (size_t)getpagesize();
    *memory = (block){.kind = kind, .device = current, .size = (size + page - 1) / page * page};
    if (kind != BLOCK_VIRTUAL) {
        block_map(memory, fd < 0 ? block_file(memory->size) : fd);
        memory->accessible = true;
    }
    standin_pinned_blocks += kind == BLOCK_PINNED;
    memory->address = kind == BLOCK_PINNED
                          ? memory->backing
                          : mmap(NULL, memory->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    pthread_mutex_lock(&lock);
    memory->next = blocks;
    blocks = memory;
    pthread_mutex_unlock(&lock);
    return memory;
}

void block_free(block *memory) {
    pthread_mutex_lock(&lock);
    block **link = &blocks;
    while (*link != memory)
        link = &(*link)->next;
    *link = memory->next;
    pthread_mutex_unlock(&lock);
    if (memory->kind == BLOCK_PINNED)
        standin_pinned_blocks--;
    else
        munmap(memory->address, memory->size);
    if (memory->backing)
        block_unmap(memory);
    unmake(memory);
}

block *block_at(const void *address) {
    pthread_mutex_lock(&lock);
    block *memory = blocks;
    while (memory && (uintptr_t)address - (uintptr_t)memory->address >= memory->size)
        memory = memory->next;
    pthread_mutex_unlock(&lock);
    return memory;
}

void *machine_reach(const void *address, size_t size) {
    const block *memory = block_at(address);
    if (!memory)
        return (void *)address;
    size_t offset = (size_t)((const char *)address - memory->address);
    if (!memory->accessible || size > memory->size - offset) {
        fprintf(stderr, "stand-in: illegal access to %zu bytes at %p\n", size, address);
        abort();
    }
    return memory->backing + offset;
}

int machine_dmabuf(const block *memory, size_t start) {
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", memory->fd);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd >= 0)
        lseek(fd, (off_t)start, SEEK_SET);
    return fd;
}

typedef struct task {
    void (*run)(void *context);
    void *context;
    struct task *next;
} task;

/* Streams are kept and used again, since an event may outlive its stream. */
struct stream {
    int device;
    task *first;
    task *last;
    uint64_t queued;
    uint64_t finished;
    bool has_thread;
    struct stream *next_spare;
};

struct event {
    stream *queue;
    uint64_t position;
};

static stream default_streams[MACHINE_MOST_GPUS], *spare_streams;

static void *serve(void *context) {
    stream *queue = context;
    pthread_mutex_lock(&lock);
    for (task *next; (next = queue->first); free(next)) {
        pthread_mutex_unlock(&lock);
        usleep(LATENESS_US);
        next->run(next->context);
        pthread_mutex_lock(&lock);
        queue->first = next->next;
        queue->finished++;
        pthread_cond_broadcast(&changed);
    }
    queue->has_thread = false;
    pthread_mutex_unlock(&lock);
    return NULL;
}

stream *stream_new(void) {
    pthread_mutex_lock(&lock);
    stream *queue = spare_streams ? spare_streams : calloc(1, sizeof *queue);
    spare_streams = queue->next_spare;
    queue->device = current;
    standin_objects++;
    pthread_mutex_unlock(&lock);
    return queue;
}

void stream_free(stream *queue) {
    pthread_mutex_lock(&lock);
    queue->next_spare = spare_streams;
    spare_streams = queue;
    standin_objects--;
    pthread_mutex_unlock(&lock);
}

stream *stream_of(void *handle) {
    stream *queue = handle;
    if (!queue)
        return &default_streams[current];
    return queue->device == current ? queue : NULL;
}

void stream_run(stream *queue, void (*run)(void *context), void *context) {
    task *added = calloc(1, sizeof *added);
    *added = (task){run, context, NULL};
    pthread_mutex_lock(&lock);
    *(queue->first ? &queue->last->next : &queue->first) = added;
    queue->last = added;
    queue->queued++;
    pthread_t thread;
    if (!queue->has_thread &&
        (pthread_create(&thread, NULL, serve, queue) || pthread_detach(thread)))
        abort();
    queue->has_thread = true;
    pthread_mutex_unlock(&lock);
}

void stream_finish(stream *queue) {
    event end;
    event_record(&end, queue);
    event_await(&end);
}

static void await_and_free(void *mark) {
    event_await(mark);
    free(mark);
}

void stream_follow(stream *queue, const event *mark) {
    event *copy = malloc(sizeof *copy);
    *copy = *mark;
    stream_run(queue, await_and_free, copy);
}

event *event_new(void) {
    return make(sizeof(event));
}

void event_free(event *mark) {
    unmake(mark);
}

void event_record(event *mark, stream *queue) {
    pthread_mutex_lock(&lock);
    *mark = (event){queue, queue->queued};
    pthread_mutex_unlock(&lock);
}

static bool has_passed(const event *mark) {
    return !mark->queue || mark->queue->finished >= mark->position;
}

bool event_is_reached(const event *mark) {
    pthread_mutex_lock(&lock);
    bool reached = has_passed(mark);
    pthread_mutex_unlock(&lock);
    return reached;
}

void event_await(const event *mark) {
    pthread_mutex_lock(&lock);
    while (!has_passed(mark))
        pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

/* A make-believe machine with GPUs, which the stand-ins for the vendors' libraries share.
 *
 * It is strict where a real one lets a mistake pass by luck: the processor cannot touch a device's
 * memory, and each task on a stream starts late. It proves our logic, and nothing of the vendors'.
 */
#ifndef TESTS_GPU_STANDINS_MACHINE_H
#define TESTS_GPU_STANDINS_MACHINE_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum { MACHINE_MOST_GPUS = 8, MACHINE_GRANULARITY = 2 << 20 };
#define MACHINE_MEMORY (UINT64_C(16) << 30)

/* Tests reach these by name, through ctypes. */
extern atomic_int standin_objects; /* blocks, streams, events and communicators that exist */
extern atomic_int standin_pinned_blocks;

/* Starts the machine, which sees its STANDIN_GPUS through each of the masks that is set. */
void machine_start(const char *outer_mask, const char *inner_mask);
/* False before the start, and in the child of a fork. */
bool machine_is_running(void);
int machine_count(void);
int machine_physical(int device);

/* This thread's device, or -1. */
int machine_current(void);
void machine_select(int device);

typedef enum block_kind { BLOCK_DEVICE, BLOCK_PINNED, BLOCK_VIRTUAL } block_kind;

typedef struct block {
    block_kind kind;
    int device;
    char *address;
    size_t size;
    int fd;
    char *backing; /* NULL while virtual memory is not mapped */
    bool accessible;
    struct block *next;
} block;

/* Takes the descriptor, if there is one. NULL if the memory is out. */
block *block_new(block_kind kind, size_t size, int fd);
void block_free(block *memory);
block *block_at(const void *address);
int block_file(size_t size);
void block_map(block *memory, int fd);
void block_unmap(block *memory);
/* Where the processor finds these bytes. Aborts if they run off the end of a block. */
void *machine_reach(const void *address, size_t size);
/* What stands for a dmabuf: a descriptor of the block, whose position is where the dmabuf starts.
 */
int machine_dmabuf(const block *memory, size_t start);

typedef struct stream stream;
typedef struct event event;

stream *stream_new(void);
void stream_free(stream *queue);
/* The stream that a handle means, or NULL if it is not of the current device. */
stream *stream_of(void *handle);
void stream_run(stream *queue, void (*run)(void *context), void *context);
void stream_finish(stream *queue);
void stream_follow(stream *queue, const event *mark);

event *event_new(void);
void event_free(event *mark);
void event_record(event *mark, stream *queue);
bool event_is_reached(const event *mark);
void event_await(const event *mark);

#endif /* TESTS_GPU_STANDINS_MACHINE_H */

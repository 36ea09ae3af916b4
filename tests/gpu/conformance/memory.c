/* Devices, memory, streams and sharing. */
#include <dlfcn.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/memory.h"
#include "device/driver.h"
#include "suite.h"

/* A tensor inside a pooled block, on no boundary of any kind. */
enum { BLOCK = 4 * MIB, SLICE_START = 5003, SLICE_SIZE = 70001, HELPER_FD = 100 };

static int last(void) {
    return gpu->count - 1;
}

static void devices_are_described(void) {
    CHECK(dn_device_in_use() == gpu);
    dn_device_info first, info;
    OK(gpu->describe(0, &first));
    OK(gpu->describe(last(), &info));
    CHECK(*info.name && info.memory > MIB);
    CHECK(strlen(info.pci) == strspn(info.pci, "0123456789abcdef:.") && strchr(info.pci, '.'));
    CHECK(!last() || memcmp(first.uuid, info.uuid, sizeof info.uuid) != 0);
    CHECK(gpu->describe(gpu->count, &info) == DANAUS_EINVAL);
    CHECK(gpu->bind(-1) == DANAUS_EINVAL);
}

static void pointers_are_located(void) {
    void *memory, *pinned;
    OK(gpu->allocate(last(), BLOCK, &memory));
    OK(gpu->allocate_pinned(last(), MIB, &pinned));
    dn_device_pointer found;
    gpu->locate((char *)memory + SLICE_START, &found);
    CHECK(found.device == last() && found.base == memory && found.size >= BLOCK);
    gpu->locate((char *)pinned + 1, &found);
    CHECK(found.device == DN_HOST_MEMORY && found.pinned);
    gpu->locate(&found, &found);
    CHECK(found.device == DN_HOST_MEMORY && !found.pinned);
    CHECK(dn_device_of(memory) == last() && dn_device_of(NULL) == DN_HOST_MEMORY);
    gpu->free_pinned(last(), pinned);
    gpu->free(last(), memory);
}

/* Asked of the vendor's library itself, as torch would. */
static dn_current current_on_thread(void) {
    void *library = dlopen(gpu->library, RTLD_LAZY | RTLD_NOLOAD);
    int (*take_error)(void) = dlsym(library, "hipGetLastError");
    int (*get)(dn_current *) = dlsym(library, take_error ? "hipGetDevice" : "cuCtxGetCurrent");
    dn_current current = {0};
    CHECK(!(take_error && take_error()) && !get(&current));
    return current;
}

static void calls_leave_no_trace_on_the_thread(void) {
    dn_current before = current_on_thread();
    void *memory;
    CHECK(gpu->allocate(last(), (size_t)1 << 50, &memory) == DANAUS_ENOMEM);
    CHECK(strstr(danaus_last_error(), "cannot allocate memory"));
    CHECK(current_on_thread().context == before.context);
    CHECK(dn_device_of(&memory) == DN_HOST_MEMORY);
    CHECK(current_on_thread().context == before.context);
    CHECK(gpu->allocate(0, 0, &memory) == DANAUS_EINVAL);
}

static void copies_go_between_all_kinds_of_memory(void) {
    enum { MOST = 17 * MIB + 5 };
    static const size_t sizes[] = {0, 1, 8 * MIB, MOST};
    void *first, *second, *pinned;
    OK(gpu->allocate(0, MOST + 1, &first));
    OK(gpu->allocate(last(), MOST + 1, &second));
    OK(gpu->allocate_pinned(0, MOST, &pinned));
    for (size_t i = 0; i < DN_COUNT(sizes); i++) {
        uint8_t *data = pattern(sizes[i], i);
        OK(dn_device_copy((char *)first + 1, data, sizes[i]));
        OK(dn_device_copy(second, (char *)first + 1, sizes[i]));
        OK(dn_device_copy(pinned, second, sizes[i]));
        CHECK(!memcmp(pinned, data, sizes[i]));
        OK(dn_device_copy(first, pinned, sizes[i]));
        CHECK(device_holds(first, data, sizes[i]));
        free(data);
    }
    gpu->free_pinned(0, pinned);
    gpu->free(last(), second);
    gpu->free(0, first);
}

static void an_event_orders_two_streams(void) {
    int device = last();
    uint8_t *data = pattern(MIB, 1);
    void *memory = to_device(device, data, MIB), *pinned;
    dn_device_stream *writer, *reader;
    dn_device_event *written;
    OK(gpu->allocate_pinned(device, MIB, &pinned));
    OK(gpu->stream_create(device, &writer));
    OK(gpu->stream_create(device, &reader));
    OK(gpu->event_create(device, &written));
    keep_busy(device, writer, memory, MIB / 4);
    OK(gpu->zero(device, memory, MIB / 2, writer));
    OK(gpu->event_record(device, written, writer));
    OK(gpu->stream_wait(device, reader, written));
    OK(gpu->copy(device, pinned, memory, MIB, reader));
    bool reached = false;
    while (!reached)
        OK(gpu->event_query(device, written, &reached));
    current_on_thread();
    OK(gpu->event_synchronize(device, written));
    OK(gpu->stream_synchronize(device, reader));
    CHECK(!memcmp(pinned, memset(data, 0, MIB / 2), MIB));
    gpu->event_destroy(device, written);
    gpu->stream_destroy(device, reader);
    gpu->stream_destroy(device, writer);
    gpu->free_pinned(device, pinned);
    gpu->free(device, memory);
    free(data);
}

int help_with_sharing(const char *kind) {
    uint8_t *slice = pattern(SLICE_SIZE, 2);
    if (!strcmp(kind, "virtual")) {
        dn_device_virtual memory;
        OK(gpu->virtual_import(last(), HELPER_FD, BLOCK - 1, &memory));
        OK(dn_device_copy((char *)memory.data + SLICE_START, slice, SLICE_SIZE));
        gpu->virtual_free(last(), &memory);
    } else {
        dn_device_share share;
        void *data;
        CHECK(read(HELPER_FD, &share, sizeof share) == sizeof share);
        OK(gpu->share_open(last(), &share, &data));
        OK(dn_device_copy(data, slice, SLICE_SIZE));
        gpu->share_close(last(), &share, data);
    }
    free(slice);
    return EXIT_SUCCESS;
}

static void run_helper(char *kind, int fd) {
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, HELPER_FD);
    pid_t helper;
    int ending;
    char *arguments[] = {"helper", "--help-with", kind, NULL};
    CHECK(!posix_spawn(&helper, "/proc/self/exe", &actions, NULL, arguments, environ));
    CHECK(waitpid(helper, &ending, 0) == helper && !ending);
    posix_spawn_file_actions_destroy(&actions);
    close(fd);
}

static void fill_block(void *block) {
    uint8_t *data = pattern(BLOCK, 3);
    OK(dn_device_copy(block, data, BLOCK));
    free(data);
}

static void check_that_only_the_slice_changed(const void *block) {
    uint8_t *expected = pattern(BLOCK, 3), *slice = pattern(SLICE_SIZE, 2);
    memcpy(expected + SLICE_START, slice, SLICE_SIZE);
    CHECK(device_holds(block, expected, BLOCK));
    free(slice);
    free(expected);
}

static void another_process_writes_to_a_slice(void) {
    void *block;
    OK(gpu->allocate(last(), BLOCK, &block));
    fill_block(block);
    dn_device_share share;
    CHECK(gpu->share(last(), &share, &share) == DANAUS_EINVAL);
    OK(gpu->share(last(), (char *)block + SLICE_START, &share));
    int ends[2];
    CHECK(!pipe(ends) && write(ends[1], &share, sizeof share) == sizeof share && !close(ends[1]));
    run_helper("allocation", ends[0]);
    check_that_only_the_slice_changed(block);
    gpu->free(last(), block);
}

static void another_process_maps_virtual_memory(void) {
    dn_device_virtual memory;
    CHECK(gpu->virtual_create(last(), 0, &memory) == DANAUS_EINVAL);
    danaus_status status = gpu->virtual_create(last(), BLOCK - 1, &memory);
    if (status == DANAUS_ENOTFOUND) {
        leave_out(danaus_last_error());
        return;
    }
    OK(status);
    CHECK(memory.size >= BLOCK && dn_device_of(memory.data) == last());
    fill_block(memory.data);
    int fd;
    OK(gpu->virtual_export(last(), &memory, &fd));
    run_helper("virtual", fd);
    check_that_only_the_slice_changed(memory.data);
    gpu->virtual_free(last(), &memory);
    CHECK(!memory.data);
}

static void a_dmabuf_addresses_its_slice(void) {
    void *block;
    OK(gpu->allocate(last(), BLOCK, &block));
    fill_block(block);
    char *start = (char *)block + SLICE_START;
    int fd;
    uint64_t offset;
    if (gpu->export_dmabuf(last(), start, SLICE_SIZE, &fd, &offset)) {
        leave_out(danaus_last_error());
    } else {
        CHECK(((uintptr_t)start - offset) % (size_t)getpagesize() == 0);
        uint8_t *slice = pattern(SLICE_SIZE, 2);
        /* A stand-in's can be written as a NIC would write it. */
        off_t origin = lseek(fd, 0, SEEK_CUR);
        if (origin >= 0 && pwrite(fd, slice, SLICE_SIZE, origin + (off_t)offset) == SLICE_SIZE)
            check_that_only_the_slice_changed(block);
        else
            leave_out("writing to it, which takes a NIC");
        free(slice);
        close(fd);
    }
    gpu->free(last(), block);
}

const test memory_tests[] = {
    TEST(devices_are_described),
    TEST(pointers_are_located),
    TEST(calls_leave_no_trace_on_the_thread),
    TEST(copies_go_between_all_kinds_of_memory),
    TEST(an_event_orders_two_streams),
    TEST(another_process_writes_to_a_slice),
    TEST(another_process_maps_virtual_memory),
    TEST(a_dmabuf_addresses_its_slice),
    {0},
};

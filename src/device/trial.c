#include "device/trial.h"

#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "device/communicator.h"

enum { COUNT = 1024, ALLOCATION_SIZE = 2 << 20 };

typedef struct trial {
    const dn_device_ops *ops;
    int device;
    void *memory;
} trial;

static danaus_status fill(void *memory) {
    float values[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        values[i] = (float)i;
    return dn_device_copy(memory, values, sizeof values);
}

static danaus_status expect(const void *memory, float factor) {
    float values[COUNT];
    danaus_status status = dn_device_copy(values, memory, sizeof values);
    for (size_t i = 0; !status && i < COUNT; i++)
        if (values[i] != factor * (float)i)
            status = dn_fail(DANAUS_ESYSTEM, "element %zu came back as %g, not %g", i, values[i],
                             factor * (float)i);
    return status;
}

static danaus_status try_copy(const trial *on) {
    danaus_status status = fill(on->memory);
    return status ? status : expect(on->memory, 1);
}

static danaus_status try_virtual(const trial *on) {
    dn_device_virtual memory;
    danaus_status status = on->ops->virtual_create(on->device, 1, &memory);
    status = status ? status : try_copy(&(trial){on->ops, on->device, memory.data});
    on->ops->virtual_free(on->device, &memory);
    return status;
}

static danaus_status try_share(const trial *on) {
    dn_device_share share;
    return on->ops->share(on->device, on->memory, &share);
}

static danaus_status try_dmabuf(const trial *on) {
    int fd;
    uint64_t offset;
    danaus_status status =
        on->ops->export_dmabuf(on->device, on->memory, ALLOCATION_SIZE, &fd, &offset);
    if (!status)
        close(fd);
    return status;
}

static danaus_status finish(dn_communicator *communicator, danaus_status status) {
    for (bool over = false; !status && !over; usleep(1000))
        status = dn_communicator_poll(communicator, &over);
    return status;
}

static danaus_status try_collective(const trial *on) {
    const dn_collective_library *library;
    dn_invitation invitation;
    danaus_status status = dn_collective_library_open(on->ops->platform, &library);
    status = status ? status : on->ops->bind(on->device);
    status = status ? status : fill(on->memory);
    if (status || (status = dn_communicator_invite(&invitation)))
        return status;
    dn_communicator *communicator;
    status = dn_communicator_join(on->ops, on->device, &invitation, 0, 1, &communicator);
    status = finish(communicator, status);
    dn_library_call call = {DN_LIBRARY_ALLREDUCE, on->memory, on->memory, COUNT, 0};
    dn_library_batch twice = {&call, 1, DN_LIBRARY_FLOAT32, DN_LIBRARY_SCALED_SUM, 2};
    status = status ? status : finish(communicator, dn_communicator_start(communicator, &twice));
    dn_communicator_discard(communicator, true);
    return status ? status : expect(on->memory, 2);
}

danaus_status dn_device_try(const dn_device_ops *ops, int device, const char *what) {
    static const struct {
        const char *name;
        danaus_status (*run)(const trial *on);
    } trials[] = {{"copy", try_copy},
                  {"virtual", try_virtual},
                  {"share", try_share},
                  {"dmabuf", try_dmabuf},
                  {"collective", try_collective}};
    for (size_t i = 0; i < DN_COUNT(trials); i++) {
        if (strcmp(what, trials[i].name) != 0)
            continue;
        trial on = {ops, device, NULL};
        danaus_status status = ops->allocate(device, ALLOCATION_SIZE, &on.memory);
        status = status ? status : trials[i].run(&on);
        ops->free(device, on.memory);
        return status;
    }
    return dn_fail(DANAUS_EINVAL, "there is no trial \"%.100s\"", what);
}

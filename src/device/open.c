/* Choosing a vendor, and starting its driver. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "device/driver.h"

static const dn_vendor *const vendors[] = {&dn_cuda, &dn_hip};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static dn_device_ops table;
/* The process that has filled the table. */
static _Atomic pid_t opener;

static const char *chosen_platform(void) {
    const char *platform = getenv("GPU_PLATFORM");
    return platform && *platform ? platform : NULL;
}

static bool is_allowed(const dn_vendor *vendor) {
    const char *platform = chosen_platform();
    return !platform || !strcmp(platform, vendor->platform);
}

static danaus_status find_devices(const char *path) {
    const dn_driver_api *api = &dn_driver.api;
    int count = 0;
    dn_api_result started = api->init(0);
    /* With no device, HIP 5 fails to start with another error, and counts all the same. */
    dn_api_result counted = api->count(&count);
    if (started == DN_API_NO_DEVICE || counted == DN_API_NO_DEVICE ||
        !(started || counted || count)) {
        dn_driver.vendor->forget_error();
        return dn_fail(DANAUS_ENOTFOUND, "%s finds no device", path);
    }
    dn_api_result result = started ? started : counted;
    dn_driver.count = DN_MIN(count, DN_MAX_DEVICES);
    for (int device = 0; !result && device < dn_driver.count; device++)
        result = api->device(&dn_driver.devices[device], device);
    return dn_driver_check(result, "start");
}

static danaus_status start(const dn_vendor *vendor) {
    void *library;
    dn_driver.vendor = vendor;
    if (dn_library_load(&vendor->driver, &library) || vendor->load(library))
        return DANAUS_ENOTFOUND;
    const char *path = dn_library_path(library);
    int version = dn_driver.version, oldest = vendor->oldest_version;
    if (version < oldest)
        return dn_fail(DANAUS_ENOTFOUND, "%s is of version %d.%d, and Danaus needs %d.%d", path,
                       version / 100, version % 100, oldest / 100, oldest % 100);
    if (find_devices(path))
        return DANAUS_ENOTFOUND;
    table = dn_driver_ops;
    table.platform = vendor->platform;
    table.library = path;
    table.version = version;
    table.count = dn_driver.count;
    atomic_store(&opener, getpid());
    return DANAUS_OK;
}

/* A vendor whose library is mapped is torch's, and goes first. */
static danaus_status start_any(void) {
    const char *platform = chosen_platform();
    if (platform && !strcmp(platform, "cpu"))
        return dn_fail(DANAUS_ENOTFOUND, "GPU_PLATFORM is cpu");
    size_t first = dn_library_mapped(&dn_hip.driver) ? 1 : 0;
    char reasons[900] = "";
    for (size_t i = 0; i < DN_COUNT(vendors); i++) {
        const dn_vendor *vendor = vendors[(first + i) % DN_COUNT(vendors)];
        if (!is_allowed(vendor))
            continue;
        if (!start(vendor))
            return DANAUS_OK;
        size_t length = strlen(reasons);
        snprintf(reasons + length, sizeof reasons - length, "%s%s: %s", length ? "; " : "",
                 vendor->platform, danaus_last_error());
    }
    if (!*reasons)
        return dn_fail(DANAUS_EINVAL, "GPU_PLATFORM must be cuda, rocm or cpu, not \"%.100s\"",
                       platform);
    return dn_fail(DANAUS_ENOTFOUND, "%s", reasons);
}

danaus_status dn_device_open(const dn_device_ops **ops) {
    danaus_status status = DANAUS_OK;
    if (!atomic_load(&opener)) {
        pthread_mutex_lock(&lock);
        status = atomic_load(&opener) ? DANAUS_OK : start_any();
        pthread_mutex_unlock(&lock);
    }
    if (!status && atomic_load(&opener) != getpid())
        status = dn_fail(DANAUS_ESYSTEM, "the GPU's driver was started before this process was "
                                         "forked, and works only in the parent");
    *ops = status ? NULL : &table;
    return status;
}

static bool any_is_started(void) {
    for (size_t i = 0; i < DN_COUNT(vendors); i++) {
        void *library = is_allowed(vendors[i]) ? dn_library_mapped(&vendors[i]->driver) : NULL;
        if (library && vendors[i]->is_started(library))
            return true;
    }
    return false;
}

const dn_device_ops *dn_device_in_use(void) {
    const dn_device_ops *ops = NULL;
    if (atomic_load(&opener) || any_is_started())
        dn_device_open(&ops);
    return ops;
}

int dn_device_of(const void *address) {
    const dn_device_ops *ops = dn_device_in_use();
    dn_device_pointer pointer = {.device = DN_HOST_MEMORY};
    if (ops)
        ops->locate(address, &pointer);
    return pointer.device;
}

/* The driver in use: the calls that both vendors share, and a table of where they differ. */
#ifndef DN_DEVICE_DRIVER_H
#define DN_DEVICE_DRIVER_H

#include "device/driver_api.h"
#include "device/library.h"

/* What was current on a thread: a context or a device. */
typedef union dn_current {
    dn_api_context context;
    int device;
} dn_current;

typedef struct dn_vendor {
    const char *platform;
    dn_library_name driver;
    dn_library_name collectives;
    const char *collectives_name;
    int oldest_version;

    /* Whether the process has started this mapped copy. Asking does not start it. */
    bool (*is_started)(void *library);
    /* Fills `dn_driver`, but for the vendor and the devices. */
    danaus_status (*load)(void *library);

    dn_api_result (*enter)(int device, dn_current *previous);
    void (*leave)(int device, dn_current previous);
    /* Keeps a failure of ours from surfacing in torch's next call. */
    void (*forget_error)(void);

    dn_api_result (*copy)(void *to, const void *from, size_t size, dn_api_stream stream);
    bool (*virtual_is_rdma_capable)(int device);
    dn_api_result (*import_descriptor)(dn_api_allocation *allocation, int fd);
    danaus_status (*export_dmabuf)(int device, const void *data, size_t size, int *fd,
                                   uint64_t *offset);
} dn_vendor;

/* Written only while the driver is being opened. */
extern struct dn_driver {
    const dn_vendor *vendor;
    dn_driver_api api;
    int version;
    unsigned host_type;
    unsigned device_type;
    unsigned lazy_peers;
    int count;
    dn_api_device devices[DN_MAX_DEVICES];
} dn_driver;

extern const dn_vendor dn_cuda, dn_hip;

/* Turns a result into a status, whose message says that the driver cannot do `what`. */
danaus_status dn_driver_check(dn_api_result result, const char *what);

/* Makes a device current. After DANAUS_OK, `dn_driver_leave` must follow. */
danaus_status dn_driver_enter(int device, dn_current *previous);
/* Puts back what was current, and checks the result of what was done meanwhile. */
danaus_status dn_driver_leave(int device, dn_current previous, dn_api_result result,
                              const char *what);

/* The table, but for what describes the driver. */
extern const dn_device_ops dn_driver_ops;

danaus_status dn_virtual_create(int device, size_t size, dn_device_virtual *memory);
danaus_status dn_virtual_export(int device, const dn_device_virtual *memory, int *fd);
danaus_status dn_virtual_import(int device, int fd, size_t size, dn_device_virtual *memory);
void dn_virtual_free(int device, dn_device_virtual *memory);

#endif /* DN_DEVICE_DRIVER_H */

/* A stand-in for libibverbs: a fabric within one process, with faults to order.
 *
 * It is compiled against the real header, and aborts on what the manual forbids. It proves our
 * logic, and nothing about any NIC. */
#ifndef TEST_RMA_STAND_IN_H
#define TEST_RMA_STAND_IN_H

#include <stdbool.h>
#include <stddef.h>

typedef struct stand_in_device {
    const char *name;
    const char *folder; /* as under /sys/class/infiniband, or NULL */
    bool infiniband, down, slow;
    bool mute; /* it takes requests, and never completes one */
} stand_in_device;

typedef struct stand_in_faults {
    bool mute;             /* as for a device, but for all */
    int doomed;            /* so many requests from now on complete with an error */
    size_t lockable_bytes; /* a larger registration fails, unless this is 0 */
    bool no_dmabuf;
    /* Where the NIC finds memory that is registered by address, or NULL if it cannot. Without this
     * function it finds all memory where the processor does. */
    void *(*pin)(const void *address, size_t size);
} stand_in_faults;

typedef struct stand_in_counts {
    size_t objects; /* that have not been freed */
    size_t bytes;   /* that have been carried */
} stand_in_counts;

/* For later calls of ibv_get_device_list. The devices are borrowed. */
void stand_in_install(const stand_in_device *devices, size_t count);
void stand_in_break(stand_in_faults faults);
stand_in_counts stand_in_count(void);

#endif /* TEST_RMA_STAND_IN_H */

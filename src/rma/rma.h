/* One-sided reads of another process's memory, on this host or another.
 *
 * An owner publishes regions under rising keys, and never waits for a reader. A reader may ask for
 * a key ahead of time: the owner sees that it is wanted, and the answer comes once the region is
 * published or the owner has advanced past it. A region behind the owner lives on while a reader
 * pins it. */
#ifndef DN_RMA_RMA_H
#define DN_RMA_RMA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "danaus/base.h"

/* How many keys one reader may have asked for, at or above its pin. */
enum { DN_RMA_MAX_REQUESTS = 8 };

#define DN_RMA_NO_PIN UINT64_MAX

/* Memory that is written once, and then only read (Q3). */
typedef struct dn_rma_region {
    int fd;
} dn_rma_region;

danaus_status dn_rma_region_create(dn_rma_region *region, size_t size);
danaus_status dn_rma_region_write(dn_rma_region region, size_t offset, const void *data,
                                  size_t size);
void dn_rma_region_free(dn_rma_region region);

/* The owner's end, served by a thread of its own. Its calls are safe from any thread. */
typedef struct dn_rma_owner dn_rma_owner;

danaus_status dn_rma_owner_start(dn_rma_owner **owner);
/* Drops every reader and region, and wakes dn_rma_await_request. May be repeated. */
void dn_rma_owner_stop(dn_rma_owner *owner);
void dn_rma_owner_free(dn_rma_owner *owner);
/* It has every way to reach the owner. */
const char *dn_rma_owner_address(const dn_rma_owner *owner);

/* Seals the region and takes it, also on failure. A key is published once. */
danaus_status dn_rma_publish(dn_rma_owner *owner, uint64_t key, dn_rma_region region);
/* Refuses from now on the keys below `key` that are not published, and frees those not pinned:
 * at once, or while a reader has a pin, at the next word from a reader. */
void dn_rma_advance(dn_rma_owner *owner, uint64_t key);
/* Advances, and also refuses the regions below `key` that have yet to be freed. */
void dn_rma_withdraw(dn_rma_owner *owner, uint64_t key);
/* Whether a reader waits for `key`. */
bool dn_rma_wanted(dn_rma_owner *owner, uint64_t key);
/* The lowest key that any reader pins, or DN_RMA_NO_PIN. */
uint64_t dn_rma_lowest_pin(dn_rma_owner *owner);
/* Disconnects the readers that pin `key`, which frees what only they held. */
void dn_rma_drop_readers(dn_rma_owner *owner, uint64_t key);
/* Waits until more than `*seen` requests have had to wait, and updates that count. Returns
 * DANAUS_ECLOSED once the owner is stopped. */
danaus_status dn_rma_await_request(dn_rma_owner *owner, uint64_t *seen);

/* A reader's connection to one owner, for one thread at a time. Each call returns DANAUS_EPEER
 * once the owner is dead or has dropped this reader. */
typedef struct dn_rma_reader dn_rma_reader;

/* Does not wait: an owner on another host that is out of reach shows in later calls. So does one
 * that is silent for `silence_ns` while it is dialled or read. */
danaus_status dn_rma_connect(const char *address, uint64_t silence_ns, dn_rma_reader **reader);
void dn_rma_close(dn_rma_reader *reader);
/* Waits until the owner has answered the dial. After DANAUS_ETIMEDOUT it may be repeated. */
danaus_status dn_rma_reach(dn_rma_reader *reader, uint64_t deadline_ns);
/* Whether each read costs a round trip. */
bool dn_rma_is_remote(const dn_rma_reader *reader);
/* What the latest read went over: "shm", "tcp" or "ibverbs". */
const char *dn_rma_transport(const dn_rma_reader *reader);

/* Lets go of the keys below `key`, and has the owner keep all the others. Pins only rise. */
danaus_status dn_rma_pin(dn_rma_reader *reader, uint64_t key);
/* Asks for a region, without waiting. Asking again does nothing. */
danaus_status dn_rma_request(dn_rma_reader *reader, uint64_t key);
/* Asks for a region and waits for it. DANAUS_ENOTFOUND if the owner has advanced past it. */
danaus_status dn_rma_open(dn_rma_reader *reader, uint64_t key, uint64_t deadline_ns, size_t *size);
/* Reads from an open region. A range outside it is DANAUS_ERANGE, and touches no memory. A wait
 * ends with DANAUS_EABORTED when `abort_fd` is readable, unless that is -1. */
danaus_status dn_rma_read(dn_rma_reader *reader, uint64_t key, size_t offset, void *into,
                          size_t size, int abort_fd);

#endif /* DN_RMA_RMA_H */

/* Large messages travel in segments of shared memory, which are pooled: fresh pages cost several
 * times as much as the copy into them.
 *
 * The sender lends a segment, and uses it again once every receiver has given it back. A sole
 * receiver works in it directly and keeps its mapping for the next time; several get copy-on-write
 * mappings. Either end lets go of what has been idle for a while, without telling the other.
 *
 * The child of a fork inherits the messages in use, and nobody knows when it has done with them. So
 * a fork makes their mappings copy-on-write, and their segments are never given back. */
#ifndef DN_LINK_BULK_H
#define DN_LINK_BULK_H

#include "base/clock.h"
#include "danaus/actor.h"
#include "link/list.h"
#include "link/local.h"

#define DN_POOL_IDLE_NS (2 * DN_SECOND)

typedef struct dn_bulk {
    dn_list entry;
    uint64_t id;
    int fd;
    dn_segment memory;
    size_t touched; /* how much of it has pages */
    size_t holds;   /* senders that have yet to pass it on */
    size_t loans;   /* receivers that have yet to give it back */
    uint64_t used_ns;
} dn_bulk;

typedef struct dn_view {
    dn_list entry;
    uint64_t lender; /* a node */
    uint64_t id;
    bool exclusive;
    bool copied; /* on the heap, because too much was mapped */
    bool forked;
    dn_segment memory;
    dn_segment twin; /* of a shared mapping: copy-on-write, and untouched until a fork */
    uint64_t used_ns;
} dn_view;

/* Both lists have the least recently used first. */
typedef struct dn_pool {
    dn_list segments;
    dn_list idle_views;
    size_t view_count;
    uint64_t last_id;
} dn_pool;

void dn_pool_init(dn_pool *pool);
/* Lets go of what is idle, and returns when to do so next. DANAUS_FOREVER lets go of all. */
uint64_t dn_pool_trim(dn_pool *pool, uint64_t now_ns);

/* Each segment has a descriptor, so what may wait for long should then be kept elsewhere. */
bool dn_pool_is_crowded(const dn_pool *pool);

/* A segment with one hold. */
danaus_status dn_bulk_acquire(dn_pool *pool, size_t size, dn_bulk **bulk);
/* Gives its first `size` bytes their pages. */
danaus_status dn_bulk_touch(dn_bulk *bulk, size_t size);
/* Needs no lock. `size` is that of the body. */
danaus_status dn_bulk_fill(dn_bulk *bulk, const danaus_bytes *parts, size_t count, size_t size);
void dn_bulk_return(dn_pool *pool, uint64_t id);

/* Maps the first `size` bytes of a lent segment. NULL, with a message, on failure. */
dn_view *dn_view_open(dn_pool *pool, uint64_t lender, uint64_t id, bool exclusive, int fd,
                      size_t size);
/* Returns whether the segment may go back to its lender. */
bool dn_view_close(dn_pool *pool, dn_view *view);

#endif /* DN_LINK_BULK_H */

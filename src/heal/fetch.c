#include "heal/fetch.h"

#include <inttypes.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "heal/checksum.h"
#include "rma/crew.h"

/* No chunk is held back for longer, whatever the rate. */
#define LONGEST_PAUSE_NS 1e15

/* The most chunks that are read in one round trip. */
enum { LONGEST_RUN = 256, RUN_BYTES = 4 << 20 };

typedef struct chunk {
    void *into;
    size_t offset;
    size_t size;
    uint64_t checksum;
} chunk;

typedef struct stripe {
    dn_fetch *fetch;
    dn_rma_reader *donor; /* NULL if it takes no part */
    bool started;
    pthread_t thread;
    /* Chunks that follow each other in the parcel. The first run is dealt before the threads
     * start, so that every donor is used however they are scheduled. */
    chunk run[LONGEST_RUN];
    size_t run_length, run_bytes;
    char *staging; /* for a run over several parts */
    uint64_t bytes;
} stripe;

struct dn_fetch {
    uint64_t key;
    dn_manifest manifest;
    stripe *stripes;
    size_t stripe_count;
    double ns_per_byte;
    int stopper; /* ends reads from other hosts; -1 until the start */

    pthread_mutex_t mutex;
    pthread_cond_t changed;
    chunk *queue; /* a stack, with the first chunk on top */
    size_t queued;
    size_t missing;
    size_t working;
    uint64_t paced_until_ns;
    bool cancelled;
    char *failure;
};

static bool sleep_until(dn_fetch *fetch, uint64_t deadline_ns) {
    return dn_condition_wait(&fetch->changed, &fetch->mutex, deadline_ns);
}

static void pace(dn_fetch *fetch, size_t size) {
    if (fetch->ns_per_byte == 0)
        return;
    fetch->paced_until_ns += (uint64_t)DN_MIN((double)size * fetch->ns_per_byte, LONGEST_PAUSE_NS);
    uint64_t turn_ns = fetch->paced_until_ns;
    while (!fetch->cancelled && sleep_until(fetch, turn_ns))
        continue;
}

static bool lands_in_one_piece(const stripe *from) {
    for (size_t i = 1; i < from->run_length; i++)
        if (from->run[i].into != (char *)from->run[i - 1].into + from->run[i - 1].size)
            return false;
    return true;
}

static danaus_status read_run(stripe *from) {
    bool staged = !lands_in_one_piece(from);
    if (staged && !from->staging)
        from->staging = dn_alloc(1, RUN_BYTES);
    char *data = staged ? from->staging : from->run[0].into;
    danaus_status status = dn_rma_read(from->donor, from->fetch->key, from->run[0].offset, data,
                                       from->run_bytes, from->fetch->stopper);
    for (size_t i = 0; !status && i < from->run_length; data += from->run[i++].size) {
        const chunk *got = &from->run[i];
        if (dn_checksum(0, data, got->size) != got->checksum)
            status = dn_fail(DANAUS_EPROTOCOL, "the chunk at %zu is damaged", got->offset);
        else if (staged)
            memcpy(got->into, data, got->size);
    }
    return status;
}

/* Runs shorten towards the end, so that the donors finish together. */
static void deal(dn_fetch *fetch, stripe *to) {
    size_t share = dn_rma_is_remote(to->donor) ? fetch->queued / fetch->stripe_count : 0;
    size_t longest = DN_MAX(DN_MIN(share, (size_t)LONGEST_RUN), 1);
    for (to->run_length = to->run_bytes = 0; fetch->queued && to->run_length < longest;) {
        chunk next = fetch->queue[fetch->queued - 1];
        if (to->run_length && (next.offset != to->run[0].offset + to->run_bytes ||
                               to->run_bytes + next.size > RUN_BYTES))
            break;
        fetch->queued--;
        to->run[to->run_length++] = next;
        to->run_bytes += next.size;
    }
}

/* A thread with nothing to take stays, since a failing donor puts its chunks back. */
static bool take(dn_fetch *fetch, stripe *to) {
    while (!fetch->cancelled && fetch->missing && !fetch->queued)
        sleep_until(fetch, DANAUS_FOREVER);
    deal(fetch, to);
    return to->run_length;
}

static void *pull(void *context) {
    stripe *from = context;
    dn_fetch *fetch = from->fetch;
    pthread_mutex_lock(&fetch->mutex);
    for (bool more = from->run_length || take(fetch, from); more; more = take(fetch, from)) {
        pace(fetch, from->run_bytes);
        if (fetch->cancelled)
            break;
        pthread_mutex_unlock(&fetch->mutex);
        danaus_status status = read_run(from);
        pthread_mutex_lock(&fetch->mutex);
        if (status) {
            while (from->run_length)
                fetch->queue[fetch->queued++] = from->run[--from->run_length];
            free(fetch->failure);
            fetch->failure = dn_strdup(danaus_last_error());
            break;
        }
        from->bytes += from->run_bytes;
        fetch->missing -= from->run_length;
    }
    fetch->working--;
    pthread_cond_broadcast(&fetch->changed);
    pthread_mutex_unlock(&fetch->mutex);
    return NULL;
}

static bool agree(const dn_manifest *a, const dn_manifest *b) {
    return a->sizes && b->sizes && a->header.digest == b->header.digest;
}

static size_t most_agreed(const dn_manifest *manifests, size_t count) {
    size_t best = count, most = 0;
    for (size_t i = 0; i < count; i++) {
        size_t votes = 0;
        for (size_t j = 0; j < count; j++)
            votes += agree(&manifests[i], &manifests[j]);
        if (votes > most) {
            best = i;
            most = votes;
        }
    }
    return best;
}

static dn_fetch *create(dn_rma_reader *const *donors, dn_manifest *manifests, size_t count,
                        size_t chosen, uint64_t key) {
    dn_fetch *fetch = dn_alloc(1, sizeof *fetch);
    fetch->key = key;
    fetch->stopper = -1;
    fetch->stripes = dn_alloc(count, sizeof(stripe));
    fetch->stripe_count = count;
    for (size_t i = 0; i < count; i++) {
        fetch->stripes[i].fetch = fetch;
        fetch->stripes[i].donor = agree(&manifests[i], &manifests[chosen]) ? donors[i] : NULL;
    }
    fetch->manifest = manifests[chosen];
    manifests[chosen] = (dn_manifest){0};
    pthread_mutex_init(&fetch->mutex, NULL);
    dn_condition_init(&fetch->changed);
    return fetch;
}

danaus_status dn_fetch_open(dn_fetch **fetch, dn_rma_reader *const *donors, size_t count,
                            uint64_t key, uint64_t deadline_ns) {
    if (!count)
        return dn_fail(DANAUS_EPEER, "there is no donor");
    /* All are asked before any is waited for. A failure here comes again from the open. */
    for (size_t i = 0; i < count; i++)
        dn_rma_request(donors[i], key);
    size_t size;
    for (size_t i = 0; i < count; i++)
        if (dn_rma_open(donors[i], key, deadline_ns, &size) == DANAUS_ETIMEDOUT)
            return DANAUS_ETIMEDOUT;
    dn_manifest *manifests = dn_alloc(count, sizeof *manifests);
    danaus_status status = DANAUS_OK;
    for (size_t i = 0; i < count; i++)
        if (!(status = dn_rma_open(donors[i], key, deadline_ns, &size)))
            status = dn_manifest_read(&manifests[i], donors[i], key, size);
    size_t chosen = most_agreed(manifests, count);
    if (chosen < count) {
        *fetch = create(donors, manifests, count, chosen, key);
        status = DANAUS_OK;
    }
    for (size_t i = 0; i < count; i++)
        dn_manifest_free(&manifests[i]);
    free(manifests);
    return status;
}

const dn_manifest *dn_fetch_manifest(const dn_fetch *fetch) {
    return &fetch->manifest;
}

static danaus_status check_parts(const dn_manifest *manifest, const dn_part *parts, size_t count) {
    if (count != manifest->header.part_count)
        return dn_fail(DANAUS_EINVAL, "the donors send %" PRIu64 " parts, not %zu",
                       manifest->header.part_count, count);
    for (size_t i = 0; i < count; i++)
        if (parts[i].size != manifest->sizes[i])
            return dn_fail(DANAUS_EINVAL, "the donors send %" PRIu64 " bytes for part %zu, not %zu",
                           manifest->sizes[i], i, parts[i].size);
    return DANAUS_OK;
}

static void enqueue(dn_fetch *fetch, const dn_part *parts, size_t count) {
    size_t total = fetch->manifest.header.chunk_count;
    size_t offset = fetch->manifest.data_offset;
    fetch->queue = dn_alloc(total + 1, sizeof(chunk));
    for (size_t i = 0; i < count; i++) {
        for (size_t at = 0; at < parts[i].size; at += DN_PARCEL_CHUNK) {
            size_t size = DN_MIN(parts[i].size - at, (size_t)DN_PARCEL_CHUNK);
            size_t index = fetch->queued++;
            fetch->queue[total - 1 - index] =
                (chunk){(char *)parts[i].data + at, offset, size, fetch->manifest.checksums[index]};
            offset += size;
        }
    }
    fetch->missing = total;
}

danaus_status dn_fetch_start(dn_fetch *fetch, const dn_part *parts, size_t count,
                             double bytes_per_second) {
    if (fetch->queue)
        return dn_fail(DANAUS_EINVAL, "this fetch has already started");
    if (!(bytes_per_second >= 0))
        return dn_fail(DANAUS_EINVAL, "a rate cannot be %g", bytes_per_second);
    danaus_status status = check_parts(&fetch->manifest, parts, count);
    if (status)
        return status;
    if ((fetch->stopper = eventfd(0, EFD_CLOEXEC)) < 0)
        return dn_fail_errno("cannot make an eventfd");
    pthread_mutex_lock(&fetch->mutex);
    enqueue(fetch, parts, count);
    fetch->ns_per_byte = bytes_per_second > 0 ? (double)DN_SECOND / bytes_per_second : 0;
    fetch->paced_until_ns = dn_now_ns();
    for (size_t i = 0; i < fetch->stripe_count; i++) {
        stripe *from = &fetch->stripes[i];
        if (!from->donor)
            continue;
        if ((status = dn_thread_start(&from->thread, "danaus-heal", pull, from)))
            break;
        from->started = true;
        fetch->working++;
        deal(fetch, from);
    }
    pthread_mutex_unlock(&fetch->mutex);
    return status;
}

danaus_status dn_fetch_wait(dn_fetch *fetch, uint64_t deadline_ns) {
    if (!fetch->queue)
        return dn_fail(DANAUS_EINVAL, "this fetch has not started");
    pthread_mutex_lock(&fetch->mutex);
    while (fetch->missing && fetch->working && sleep_until(fetch, deadline_ns))
        continue;
    danaus_status status = DANAUS_OK;
    if (fetch->missing && fetch->working)
        status = dn_fail(DANAUS_ETIMEDOUT, "%zu chunks are still to come", fetch->missing);
    else if (fetch->missing)
        status = dn_fail(DANAUS_EPEER, "every donor has failed, the last because %s",
                         fetch->failure ? fetch->failure : "its thread did not start");
    pthread_mutex_unlock(&fetch->mutex);
    return status;
}

uint64_t dn_fetch_bytes_from(dn_fetch *fetch, size_t donor) {
    DN_ASSERT(donor < fetch->stripe_count);
    pthread_mutex_lock(&fetch->mutex);
    uint64_t bytes = fetch->stripes[donor].bytes;
    pthread_mutex_unlock(&fetch->mutex);
    return bytes;
}

void dn_fetch_free(dn_fetch *fetch) {
    pthread_mutex_lock(&fetch->mutex);
    fetch->cancelled = true;
    pthread_cond_broadcast(&fetch->changed);
    pthread_mutex_unlock(&fetch->mutex);
    if (fetch->stopper >= 0)
        eventfd_write(fetch->stopper, 1);
    for (size_t i = 0; i < fetch->stripe_count; i++) {
        if (fetch->stripes[i].started)
            pthread_join(fetch->stripes[i].thread, NULL);
        free(fetch->stripes[i].staging);
    }
    if (fetch->stopper >= 0)
        close(fetch->stopper);
    pthread_cond_destroy(&fetch->changed);
    pthread_mutex_destroy(&fetch->mutex);
    dn_manifest_free(&fetch->manifest);
    free(fetch->failure);
    free(fetch->queue);
    free(fetch->stripes);
    free(fetch);
}

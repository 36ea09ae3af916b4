/* One mutex guards an owner. Any thread may answer a reader or mark it as dropped, but only the
 * serving thread closes its socket or frees regions, since freeing gigabytes takes a while. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"
#include "base/thread.h"
#include "link/local.h"
#include "rma/rma.h"
#include "rma/shm.h"

/* The pause after a failed accept, which is how a lack of descriptors shows. */
enum { ACCEPT_RETRY_MS = 10 };

typedef struct reader {
    int socket;
    bool dropped;
    uint64_t pin;
    size_t want_count;
    uint64_t wants[DN_RMA_MAX_REQUESTS];
} reader;

typedef struct entry {
    uint64_t key;
    dn_rma_region region;
} entry;

struct dn_rma_owner {
    char *address;
    int listener;
    int wake;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t requested;
    bool stopped;
    uint64_t floor;
    uint64_t waited_requests;
    reader *readers;
    size_t reader_count, reader_capacity;
    entry *entries;
    size_t entry_count, entry_capacity;
};

static const entry *find(const dn_rma_owner *owner, uint64_t key) {
    for (size_t i = 0; i < owner->entry_count; i++)
        if (owner->entries[i].key == key)
            return &owner->entries[i];
    return NULL;
}

static void drop(reader *to) {
    to->dropped = true;
    to->want_count = 0;
    to->pin = DN_RMA_NO_PIN;
    shutdown(to->socket, SHUT_RDWR);
}

/* Answers what can be answered, and keeps the rest. */
static void answer(const dn_rma_owner *owner, reader *to) {
    size_t kept = 0;
    for (size_t i = 0; i < to->want_count; i++) {
        uint64_t key = to->wants[i];
        const entry *found = find(owner, key);
        if (!found && key >= owner->floor) {
            to->wants[kept++] = key;
        } else if (dn_rma_shm_send(to->socket, found ? DN_RMA_GRANT : DN_RMA_REFUSE, key,
                                   found ? found->region.fd : -1) < 0) {
            drop(to);
            return;
        }
    }
    to->want_count = kept;
}

static void answer_all(dn_rma_owner *owner) {
    for (size_t i = 0; i < owner->reader_count; i++)
        answer(owner, &owner->readers[i]);
}

static void move_pin(reader *from, uint64_t key) {
    from->pin = key;
    size_t kept = 0;
    for (size_t i = 0; i < from->want_count; i++)
        if (from->wants[i] >= key)
            from->wants[kept++] = from->wants[i];
    from->want_count = kept;
}

static void add_request(dn_rma_owner *owner, reader *from, uint64_t key) {
    from->wants[from->want_count++] = key;
    answer(owner, from);
    if (from->want_count) {
        owner->waited_requests++;
        pthread_cond_broadcast(&owner->requested);
    }
}

static void listen_to(dn_rma_owner *owner, reader *from) {
    dn_rma_message message;
    int region;
    int result = from->dropped ? 0 : dn_rma_shm_receive(from->socket, &message, &region);
    if (result == 0)
        return;
    if (result > 0 && region >= 0)
        close(region);
    if (result > 0 && message.verb == DN_RMA_PIN)
        move_pin(from, message.key);
    else if (result > 0 && message.verb == DN_RMA_REQUEST && from->want_count < DN_RMA_MAX_REQUESTS)
        add_request(owner, from, message.key);
    else
        drop(from);
}

static uint64_t lowest_pin(const dn_rma_owner *owner) {
    uint64_t lowest = DN_RMA_NO_PIN;
    for (size_t i = 0; i < owner->reader_count; i++)
        lowest = DN_MIN(lowest, owner->readers[i].pin);
    return lowest;
}

/* Lets go of the mutex while it frees a region. */
static void sweep(dn_rma_owner *owner) {
    for (size_t i = 0; i < owner->reader_count;) {
        if (owner->stopped || owner->readers[i].dropped) {
            dn_rma_shm_hang_up(owner->readers[i].socket);
            owner->readers[i] = owner->readers[--owner->reader_count];
        } else {
            i++;
        }
    }
    for (size_t i = 0; i < owner->entry_count;) {
        entry old = owner->entries[i];
        if (old.key >= owner->floor || old.key >= lowest_pin(owner)) {
            i++;
            continue;
        }
        owner->entries[i] = owner->entries[--owner->entry_count];
        pthread_mutex_unlock(&owner->mutex);
        dn_rma_region_free(old.region);
        pthread_mutex_lock(&owner->mutex);
    }
}

static bool accept_reader(dn_rma_owner *owner) {
    int socket = dn_local_accept(owner->listener, NULL);
    if (socket < 0)
        return errno == EAGAIN;
    owner->readers =
        dn_grow(owner->readers, &owner->reader_capacity, owner->reader_count + 1, sizeof(reader));
    owner->readers[owner->reader_count++] = (reader){.socket = socket, .pin = DN_RMA_NO_PIN};
    return true;
}

static void *serve(void *context) {
    enum { WAKE, LISTENER, READERS };
    dn_rma_owner *owner = context;
    struct pollfd *watched = NULL;
    size_t capacity = 0;
    bool accepting = true;
    pthread_mutex_lock(&owner->mutex);
    while (!owner->stopped) {
        size_t count = owner->reader_count;
        watched = dn_grow(watched, &capacity, READERS + count, sizeof *watched);
        watched[WAKE] = (struct pollfd){.fd = owner->wake, .events = POLLIN};
        watched[LISTENER] =
            (struct pollfd){.fd = owner->listener, .events = accepting ? POLLIN : 0};
        for (size_t i = 0; i < count; i++)
            watched[READERS + i] =
                (struct pollfd){.fd = owner->readers[i].socket, .events = POLLIN};
        pthread_mutex_unlock(&owner->mutex);
        poll(watched, READERS + count, accepting ? -1 : ACCEPT_RETRY_MS);
        eventfd_t wakes;
        eventfd_read(owner->wake, &wakes);
        pthread_mutex_lock(&owner->mutex);
        for (size_t i = 0; i < count; i++)
            if (watched[READERS + i].revents)
                listen_to(owner, &owner->readers[i]);
        accepting = !watched[LISTENER].revents || accept_reader(owner);
        sweep(owner);
    }
    /* Any sooner, and a last request would be refused as too old instead of hung up on. */
    owner->floor = UINT64_MAX;
    sweep(owner);
    close(owner->listener);
    pthread_mutex_unlock(&owner->mutex);
    free(watched);
    return NULL;
}

static void destroy(dn_rma_owner *owner) {
    if (owner->wake >= 0)
        close(owner->wake);
    pthread_cond_destroy(&owner->requested);
    pthread_mutex_destroy(&owner->mutex);
    free(owner->entries);
    free(owner->readers);
    free(owner->address);
    free(owner);
}

danaus_status dn_rma_owner_start(dn_rma_owner **started) {
    dn_rma_owner *owner = dn_alloc(1, sizeof *owner);
    pthread_mutex_init(&owner->mutex, NULL);
    pthread_cond_init(&owner->requested, NULL);
    owner->address = dn_format(DN_RMA_SHM ":rma/%016" PRIx64, dn_random_id());
    owner->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    const char *name = owner->address + sizeof DN_RMA_SHM;
    danaus_status status = owner->wake < 0
                               ? dn_fail_errno("cannot make an eventfd")
                               : dn_local_listen(name, SOCK_SEQPACKET, &owner->listener);
    if (!status) {
        if ((status = dn_thread_start(&owner->thread, "danaus-rma", serve, owner)))
            close(owner->listener);
    }
    if (status)
        destroy(owner);
    else
        *started = owner;
    return status;
}

void dn_rma_owner_stop(dn_rma_owner *owner) {
    pthread_mutex_lock(&owner->mutex);
    bool first = !owner->stopped;
    owner->stopped = true;
    pthread_cond_broadcast(&owner->requested);
    pthread_mutex_unlock(&owner->mutex);
    if (first) {
        eventfd_write(owner->wake, 1);
        pthread_join(owner->thread, NULL);
    }
}

void dn_rma_owner_free(dn_rma_owner *owner) {
    dn_rma_owner_stop(owner);
    destroy(owner);
}

const char *dn_rma_owner_address(const dn_rma_owner *owner) {
    return owner->address;
}

static danaus_status add_entry(dn_rma_owner *owner, uint64_t key, dn_rma_region region) {
    if (owner->stopped)
        return dn_fail(DANAUS_ECLOSED, "this process no longer serves its memory");
    if (key == UINT64_MAX || find(owner, key))
        return dn_fail(DANAUS_EINVAL, "the key %" PRIu64 " is taken", key);
    if (fcntl(region.fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_WRITE) < 0)
        return dn_fail_errno("cannot seal shared memory");
    owner->entries =
        dn_grow(owner->entries, &owner->entry_capacity, owner->entry_count + 1, sizeof(entry));
    owner->entries[owner->entry_count++] = (entry){key, region};
    answer_all(owner);
    return DANAUS_OK;
}

danaus_status dn_rma_publish(dn_rma_owner *owner, uint64_t key, dn_rma_region region) {
    pthread_mutex_lock(&owner->mutex);
    danaus_status status = add_entry(owner, key, region);
    pthread_mutex_unlock(&owner->mutex);
    if (status)
        dn_rma_region_free(region);
    return status;
}

void dn_rma_advance(dn_rma_owner *owner, uint64_t key) {
    pthread_mutex_lock(&owner->mutex);
    /* A wake-up can cost the caller its processor, and a reader's next word brings a sweep. */
    bool holds = key > owner->floor && owner->entry_count && lowest_pin(owner) == DN_RMA_NO_PIN;
    owner->floor = DN_MAX(owner->floor, key);
    answer_all(owner);
    pthread_mutex_unlock(&owner->mutex);
    if (holds)
        eventfd_write(owner->wake, 1);
}

bool dn_rma_wanted(dn_rma_owner *owner, uint64_t key) {
    bool wanted = false;
    pthread_mutex_lock(&owner->mutex);
    for (size_t i = 0; i < owner->reader_count; i++)
        for (size_t j = 0; j < owner->readers[i].want_count; j++)
            wanted |= owner->readers[i].wants[j] == key;
    pthread_mutex_unlock(&owner->mutex);
    return wanted;
}

uint64_t dn_rma_lowest_pin(dn_rma_owner *owner) {
    pthread_mutex_lock(&owner->mutex);
    uint64_t lowest = lowest_pin(owner);
    pthread_mutex_unlock(&owner->mutex);
    return lowest;
}

void dn_rma_drop_readers(dn_rma_owner *owner, uint64_t key) {
    pthread_mutex_lock(&owner->mutex);
    for (size_t i = 0; i < owner->reader_count; i++)
        if (owner->readers[i].pin <= key)
            drop(&owner->readers[i]);
    pthread_mutex_unlock(&owner->mutex);
}

danaus_status dn_rma_await_request(dn_rma_owner *owner, uint64_t *seen) {
    pthread_mutex_lock(&owner->mutex);
    while (!owner->stopped && owner->waited_requests <= *seen)
        pthread_cond_wait(&owner->requested, &owner->mutex);
    *seen = owner->waited_requests;
    bool stopped = owner->stopped;
    pthread_mutex_unlock(&owner->mutex);
    return stopped ? dn_fail(DANAUS_ECLOSED, "this process no longer serves its memory")
                   : DANAUS_OK;
}

/* One mutex guards an owner. Any thread may answer a reader or mark it as dropped, but only the
 * serving thread closes its socket or frees regions, since freeing gigabytes takes a while. */
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/thread.h"
#include "rma/rma.h"
#include "rma/windows.h"
#include "rma/words.h"

/* The pause after a failed accept, which is how a lack of descriptors shows. */
enum { ACCEPT_RETRY_MS = 10 };

typedef struct reader {
    dn_rma_talk talk;
    bool dropped;
    uint64_t pin;
    size_t want_count;
    uint64_t wants[DN_RMA_MAX_REQUESTS];
} reader;

typedef struct entry {
    uint64_t key;
    dn_rma_region region;
    size_t size;
    /* Only where there may be readers on other hosts. */
    void *mapping;
    uint64_t window;
} entry;

struct dn_rma_owner {
    dn_door door;
    dn_locator_text address;
    dn_windows *windows; /* from the first reader on another host */
    dn_locator_text windows_address;
    int wake;
    pthread_t thread;
    pthread_mutex_t mutex;
    pthread_cond_t requested;
    bool stopped;
    uint64_t floor, withdrawn_below;
    uint64_t waited_requests;
    reader *readers;
    size_t reader_count, reader_capacity;
    entry *entries;
    size_t entry_count, entry_capacity;
};

static entry *find(const dn_rma_owner *owner, uint64_t key) {
    for (size_t i = 0; i < owner->entry_count; i++)
        if (owner->entries[i].key == key)
            return &owner->entries[i];
    return NULL;
}

static void drop(reader *to) {
    to->dropped = true;
    to->want_count = 0;
    to->pin = DN_RMA_NO_PIN;
    shutdown(dn_rma_talk_fd(&to->talk), SHUT_RDWR);
}

static bool grant(const dn_rma_owner *owner, reader *to, entry *found) {
    dn_rma_word word = {.verb = DN_RMA_GRANT, .key = found->key, .size = found->size};
    if (to->talk.socket < 0) {
        if (!found->window)
            found->window = dn_windows_expose(owner->windows, found->mapping, found->size, 0);
        word.window = found->window;
        word.windows = owner->windows_address;
    }
    return dn_rma_say(&to->talk, &word, found->region.fd);
}

static bool refuse(reader *to, uint64_t key) {
    return dn_rma_say(&to->talk, &(dn_rma_word){.verb = DN_RMA_REFUSE, .key = key}, -1);
}

/* Answers what can be answered, and keeps the rest. */
static void answer(const dn_rma_owner *owner, reader *to) {
    size_t kept = 0;
    for (size_t i = 0; i < to->want_count; i++) {
        uint64_t key = to->wants[i];
        entry *found = key < owner->withdrawn_below ? NULL : find(owner, key);
        if (!found && key >= owner->floor) {
            to->wants[kept++] = key;
        } else if (!(found ? grant(owner, to, found) : refuse(to, key))) {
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
    dn_rma_word word;
    int region;
    for (int result; !from->dropped && (result = dn_rma_hear(&from->talk, &word, &region));) {
        if (region >= 0)
            close(region);
        bool has_room = from->want_count < DN_RMA_MAX_REQUESTS;
        if (result > 0 && word.verb == DN_RMA_PIN)
            move_pin(from, word.key);
        else if (result > 0 && word.verb == DN_RMA_REQUEST && has_room)
            add_request(owner, from, word.key);
        else
            drop(from);
    }
}

static uint64_t lowest_pin(const dn_rma_owner *owner) {
    uint64_t lowest = DN_RMA_NO_PIN;
    for (size_t i = 0; i < owner->reader_count; i++)
        lowest = DN_MIN(lowest, owner->readers[i].pin);
    return lowest;
}

static void free_entry(const dn_rma_owner *owner, entry old) {
    if (old.window)
        dn_windows_drop(owner->windows, old.window);
    if (old.mapping)
        munmap(old.mapping, old.size);
    dn_rma_region_free(old.region);
}

/* Lets go of the mutex while it frees a region. */
static void sweep(dn_rma_owner *owner) {
    for (size_t i = 0; i < owner->reader_count;) {
        if (owner->stopped || owner->readers[i].dropped) {
            dn_rma_talk_close(&owner->readers[i].talk);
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
        free_entry(owner, old);
        pthread_mutex_lock(&owner->mutex);
    }
}

static void add_reader(dn_rma_owner *owner, dn_rma_talk talk) {
    owner->readers =
        dn_grow(owner->readers, &owner->reader_capacity, owner->reader_count + 1, sizeof(reader));
    reader *added = &owner->readers[owner->reader_count++];
    *added = (reader){.talk = talk, .pin = DN_RMA_NO_PIN};
    listen_to(owner, added);
}

static bool accept_local_reader(dn_rma_owner *owner) {
    int socket = dn_door_accept(&owner->door);
    if (socket < 0)
        return errno == EAGAIN;
    add_reader(owner, dn_rma_talk_over(socket, NULL));
    return true;
}

static danaus_status open_windows(dn_rma_owner *owner) {
    dn_locator locator;
    danaus_status status = owner->windows ? DANAUS_OK : dn_windows_start(&owner->windows);
    if (!status && !(status = dn_windows_locate(owner->windows, &locator)))
        owner->windows_address = dn_locator_format(&locator);
    return status;
}

static void accept_remote_readers(dn_rma_owner *owner) {
    for (dn_stream *stream; (stream = dn_listener_take(owner->door.remote));) {
        if (open_windows(owner))
            dn_stream_close(stream);
        else
            add_reader(owner, dn_rma_talk_over(-1, stream));
    }
}

static void *serve(void *context) {
    enum { WAKE, LOCAL, REMOTE, READERS };
    dn_rma_owner *owner = context;
    dn_door *door = &owner->door;
    struct pollfd *watched = NULL;
    size_t capacity = 0;
    bool accepting = true;
    pthread_mutex_lock(&owner->mutex);
    while (!owner->stopped) {
        size_t count = owner->reader_count;
        watched = dn_grow(watched, &capacity, READERS + count, sizeof *watched);
        watched[WAKE] = (struct pollfd){.fd = owner->wake, .events = POLLIN};
        watched[LOCAL] = (struct pollfd){.fd = accepting ? door->local : -1, .events = POLLIN};
        watched[REMOTE] = (struct pollfd){.fd = door->remote ? dn_listener_fd(door->remote) : -1,
                                          .events = POLLIN};
        for (size_t i = 0; i < count; i++)
            watched[READERS + i] =
                (struct pollfd){.fd = dn_rma_talk_fd(&owner->readers[i].talk), .events = POLLIN};
        pthread_mutex_unlock(&owner->mutex);
        poll(watched, READERS + count, accepting ? -1 : ACCEPT_RETRY_MS);
        eventfd_t wakes;
        eventfd_read(owner->wake, &wakes);
        pthread_mutex_lock(&owner->mutex);
        for (size_t i = 0; i < count; i++)
            if (watched[READERS + i].revents)
                listen_to(owner, &owner->readers[i]);
        accepting = !watched[LOCAL].revents || accept_local_reader(owner);
        if (watched[REMOTE].revents)
            accept_remote_readers(owner);
        sweep(owner);
    }
    /* Any sooner, and a last request would be refused as too old instead of hung up on. */
    owner->floor = UINT64_MAX;
    sweep(owner);
    dn_door_close(door);
    pthread_mutex_unlock(&owner->mutex);
    if (owner->windows)
        dn_windows_free(owner->windows);
    free(watched);
    return NULL;
}

static void destroy(dn_rma_owner *owner) {
    dn_door_close(&owner->door);
    if (owner->wake >= 0)
        close(owner->wake);
    pthread_cond_destroy(&owner->requested);
    pthread_mutex_destroy(&owner->mutex);
    free(owner->entries);
    free(owner->readers);
    free(owner);
}

danaus_status dn_rma_owner_start(dn_rma_owner **started) {
    dn_rma_owner *owner = dn_alloc(1, sizeof *owner);
    pthread_mutex_init(&owner->mutex, NULL);
    pthread_cond_init(&owner->requested, NULL);
    owner->wake = -1;
    danaus_status status = dn_door_open(&owner->door, SOCK_SEQPACKET);
    if (!status)
        status = dn_door_widen(&owner->door, DN_RMA_PURPOSE);
    owner->address = dn_locator_format(&owner->door.locator);
    if (!status && (owner->wake = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) < 0)
        status = dn_fail_errno("cannot make an eventfd");
    if (!status)
        status = dn_thread_start(&owner->thread, "danaus-rma", serve, owner);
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
    return owner->address.text;
}

/* Nothing writes to the mapping, but before Linux 6.2 a NIC cannot pin a read-only one. */
static danaus_status seal(entry *added, bool mapped) {
    int fd = added->region.fd;
    struct stat file;
    if (fstat(fd, &file) < 0)
        return dn_fail_errno("cannot read the size of shared memory");
    added->size = (size_t)file.st_size;
    if (mapped && added->size) {
        void *mapping = mmap(NULL, added->size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
        if (mapping == MAP_FAILED)
            return dn_fail_errno("cannot map %zu bytes of shared memory", added->size);
        added->mapping = mapping;
        madvise(mapping, added->size, MADV_DONTFORK);
    }
    int seals = F_SEAL_SHRINK | F_SEAL_GROW | (mapped ? F_SEAL_FUTURE_WRITE : F_SEAL_WRITE);
    return fcntl(fd, F_ADD_SEALS, seals) < 0 ? dn_fail_errno("cannot seal shared memory")
                                             : DANAUS_OK;
}

static danaus_status add_entry(dn_rma_owner *owner, entry *added) {
    if (owner->stopped)
        return dn_fail(DANAUS_ECLOSED, "this process no longer serves its memory");
    if (added->key == UINT64_MAX || find(owner, added->key))
        return dn_fail(DANAUS_EINVAL, "the key %" PRIu64 " is taken", added->key);
    danaus_status status = seal(added, owner->door.remote);
    if (status)
        return status;
    owner->entries =
        dn_grow(owner->entries, &owner->entry_capacity, owner->entry_count + 1, sizeof(entry));
    owner->entries[owner->entry_count++] = *added;
    answer_all(owner);
    return DANAUS_OK;
}

danaus_status dn_rma_publish(dn_rma_owner *owner, uint64_t key, dn_rma_region region) {
    entry added = {.key = key, .region = region};
    pthread_mutex_lock(&owner->mutex);
    danaus_status status = add_entry(owner, &added);
    pthread_mutex_unlock(&owner->mutex);
    if (status)
        free_entry(owner, added);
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

void dn_rma_withdraw(dn_rma_owner *owner, uint64_t key) {
    dn_rma_advance(owner, key);
    pthread_mutex_lock(&owner->mutex);
    owner->withdrawn_below = DN_MAX(owner->withdrawn_below, key);
    pthread_mutex_unlock(&owner->mutex);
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

/* A reader on another host is connected by a thread of its own, so that a silent owner holds up
 * no call that does not need its answer. The mutex guards `talk` until `dialled` is set. */
#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "rma/conduit.h"
#include "rma/crew.h"
#include "rma/rma.h"
#include "rma/words.h"

typedef struct request {
    uint64_t key;
    dn_rma_verb answer; /* 0 until there is one */
    size_t size;
    int region; /* on one host, or -1 */
    uint64_t window;
} request;

struct dn_rma_reader {
    dn_locator owner;
    uint64_t silence_ns;
    dn_rma_talk talk;
    size_t request_count;
    request requests[DN_RMA_MAX_REQUESTS];

    dn_crew dialler;
    int stopper;
    pthread_cond_t settled;
    bool dialled;
    char *unreachable; /* why the dial failed */

    dn_conduit *conduit;
    dn_path path;
};

static danaus_status lost(void) {
    return dn_fail(DANAUS_EPEER, "the owner of the memory is gone, or has dropped this reader");
}

static request *find(dn_rma_reader *reader, uint64_t key) {
    for (size_t i = 0; i < reader->request_count; i++)
        if (reader->requests[i].key == key)
            return &reader->requests[i];
    return NULL;
}

static void forget_below(dn_rma_reader *reader, uint64_t key) {
    size_t kept = 0;
    for (size_t i = 0; i < reader->request_count; i++) {
        if (reader->requests[i].key >= key)
            reader->requests[kept++] = reader->requests[i];
        else if (reader->requests[i].region >= 0)
            close(reader->requests[i].region);
    }
    reader->request_count = kept;
}

static void *dial(void *context) {
    dn_rma_reader *reader = context;
    dn_stream *stream = NULL;
    dn_patience patience = {dn_deadline_ns(reader->silence_ns), reader->stopper};
    danaus_status status =
        dn_door_dial(&reader->owner, DN_RMA_PURPOSE, reader->silence_ns, patience, &stream);
    pthread_mutex_lock(&reader->dialler.mutex);
    if (status)
        reader->unreachable = dn_strdup(danaus_last_error());
    reader->talk.channel.stream = stream;
    dn_channel_flush(&reader->talk.channel);
    reader->dialled = true;
    pthread_cond_broadcast(&reader->settled);
    dn_crew_leave(&reader->dialler);
    return NULL;
}

static danaus_status start_dialling(dn_rma_reader *reader) {
    if ((reader->stopper = eventfd(0, EFD_CLOEXEC)) < 0)
        return dn_fail_errno("cannot make an eventfd");
    pthread_mutex_lock(&reader->dialler.mutex);
    danaus_status status = dn_crew_hire(&reader->dialler, "danaus-dialler", dial, reader);
    pthread_mutex_unlock(&reader->dialler.mutex);
    return status;
}

danaus_status dn_rma_connect(const char *address, uint64_t silence_ns, dn_rma_reader **connected) {
    dn_locator owner;
    danaus_status status = dn_locator_parse(&owner, address);
    if (status)
        return status;
    dn_rma_reader *reader = dn_alloc(1, sizeof *reader);
    *reader = (dn_rma_reader){.owner = owner,
                              .silence_ns = silence_ns,
                              .talk = dn_rma_talk_over(-1, NULL),
                              .stopper = -1,
                              .dialled = dn_locator_is_local(&owner),
                              .path = DN_PATH_TCP};
    dn_crew_init(&reader->dialler);
    dn_condition_init(&reader->settled);
    status = reader->dialled ? dn_door_knock(&owner, SOCK_SEQPACKET, &reader->talk.socket)
                             : start_dialling(reader);
    if (status)
        dn_rma_close(reader);
    else
        *connected = reader;
    return status;
}

void dn_rma_close(dn_rma_reader *reader) {
    if (reader->stopper >= 0) {
        eventfd_write(reader->stopper, 1);
        pthread_mutex_lock(&reader->dialler.mutex);
        dn_crew_await(&reader->dialler);
        pthread_mutex_unlock(&reader->dialler.mutex);
        close(reader->stopper);
    }
    forget_below(reader, UINT64_MAX);
    dn_conduit_free(reader->conduit);
    dn_rma_talk_close(&reader->talk);
    pthread_cond_destroy(&reader->settled);
    dn_crew_destroy(&reader->dialler);
    free(reader->unreachable);
    free(reader);
}

bool dn_rma_is_remote(const dn_rma_reader *reader) {
    return reader->talk.socket < 0;
}

const char *dn_rma_transport(const dn_rma_reader *reader) {
    return dn_rma_is_remote(reader) ? dn_path_name(reader->path) : "shm";
}

static danaus_status say(dn_rma_reader *reader, dn_rma_verb verb, uint64_t key) {
    danaus_status status = DANAUS_OK;
    pthread_mutex_lock(&reader->dialler.mutex);
    if (reader->unreachable)
        status = dn_fail(DANAUS_EPEER, "%s", reader->unreachable);
    else if (!dn_rma_say(&reader->talk, &(dn_rma_word){.verb = verb, .key = key}, -1))
        status = lost();
    pthread_mutex_unlock(&reader->dialler.mutex);
    return status;
}

danaus_status dn_rma_pin(dn_rma_reader *reader, uint64_t key) {
    forget_below(reader, key);
    return say(reader, DN_RMA_PIN, key);
}

danaus_status dn_rma_request(dn_rma_reader *reader, uint64_t key) {
    if (find(reader, key))
        return DANAUS_OK;
    if (key == UINT64_MAX)
        return dn_fail(DANAUS_EINVAL, "no region has the key %" PRIu64, key);
    if (reader->request_count == DN_RMA_MAX_REQUESTS)
        return dn_fail(DANAUS_EFULL, "a reader may ask for %d regions", DN_RMA_MAX_REQUESTS);
    danaus_status status = say(reader, DN_RMA_REQUEST, key);
    if (!status)
        reader->requests[reader->request_count++] = (request){.key = key, .region = -1};
    return status;
}

static danaus_status await_connection(dn_rma_reader *reader, uint64_t deadline_ns) {
    pthread_mutex_lock(&reader->dialler.mutex);
    while (!reader->dialled &&
           dn_condition_wait(&reader->settled, &reader->dialler.mutex, deadline_ns))
        continue;
    bool dialled = reader->dialled;
    pthread_mutex_unlock(&reader->dialler.mutex);
    if (!dialled)
        return dn_fail(DANAUS_ETIMEDOUT, "%s has not answered yet", reader->owner.tcp.text);
    return reader->unreachable ? dn_fail(DANAUS_EPEER, "%s", reader->unreachable) : DANAUS_OK;
}

static danaus_status check_connection(const dn_rma_reader *reader) {
    return dn_limits_check(DN_NO_LIMITS, dn_rma_talk_fd(&reader->talk)) ? lost() : DANAUS_OK;
}

danaus_status dn_rma_reach(dn_rma_reader *reader, uint64_t deadline_ns) {
    danaus_status status = await_connection(reader, deadline_ns);
    return status ? status : check_connection(reader);
}

static danaus_status note_answer(dn_rma_reader *reader, const dn_rma_word *word, int region) {
    bool granted = word->verb == DN_RMA_GRANT;
    if (granted && dn_rma_is_remote(reader) && !reader->conduit) {
        dn_locator windows;
        if (dn_locator_parse(&windows, word->windows.text))
            return DANAUS_EPROTOCOL;
        /* They are wherever their owner is. */
        windows.host = reader->owner.host;
        reader->conduit = dn_conduit_new(&windows);
    }
    request *asked = find(reader, word->key);
    if (asked && !asked->answer)
        *asked = (request){word->key, granted ? DN_RMA_GRANT : DN_RMA_REFUSE, word->size, region,
                           word->window};
    else if (region >= 0)
        close(region);
    return DANAUS_OK;
}

static danaus_status take_answer(dn_rma_reader *reader, uint64_t deadline_ns) {
    dn_rma_word word;
    int region;
    int result = dn_rma_hear(&reader->talk, &word, &region);
    if (result)
        return result < 0 ? lost() : note_answer(reader, &word, region);
    struct pollfd watched = {.fd = dn_rma_talk_fd(&reader->talk), .events = POLLIN};
    if (poll(&watched, 1, dn_poll_timeout_ms(deadline_ns)) == 0)
        return dn_fail(DANAUS_ETIMEDOUT, "the owner has not published that region");
    return DANAUS_OK;
}

danaus_status dn_rma_open(dn_rma_reader *reader, uint64_t key, uint64_t deadline_ns, size_t *size) {
    danaus_status status = dn_rma_request(reader, key);
    if (!status)
        status = await_connection(reader, deadline_ns);
    const request *asked = find(reader, key);
    while (!status && !asked->answer)
        status = take_answer(reader, deadline_ns);
    if (status)
        return status;
    if (asked->answer != DN_RMA_GRANT)
        return dn_fail(DANAUS_ENOTFOUND, "the owner has moved past region %" PRIu64, key);
    *size = asked->size;
    return DANAUS_OK;
}

static danaus_status read_locally(const request *from, size_t offset, void *into, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(
            pread(from->region, (char *)into + done, size - done, (off_t)(offset + done)));
        if (got <= 0)
            return dn_fail_errno("cannot read region %" PRIu64, from->key);
        done += (size_t)got;
    }
    return DANAUS_OK;
}

static danaus_status read_remotely(dn_rma_reader *reader, const dn_move *move, int abort_fd) {
    dn_limits limits = {DANAUS_FOREVER, reader->silence_ns, abort_fd};
    danaus_status status = dn_conduit_move(reader->conduit, move, limits, &reader->path);
    if (status == DANAUS_ETIMEDOUT) {
        /* Or each later parcel would wait as long for it. */
        dn_stream_break(reader->talk.channel.stream);
        return dn_fail(DANAUS_EPEER, "%s is silent: %s", reader->owner.tcp.text,
                       danaus_last_error());
    }
    return status == DANAUS_ECLOSED ? lost() : status;
}

danaus_status dn_rma_read(dn_rma_reader *reader, uint64_t key, size_t offset, void *into,
                          size_t size, int abort_fd) {
    const request *asked = find(reader, key);
    if (!asked || asked->answer != DN_RMA_GRANT)
        return dn_fail(DANAUS_ENOTFOUND, "region %" PRIu64 " is not open", key);
    if (offset > asked->size || size > asked->size - offset)
        return dn_fail(DANAUS_ERANGE, "%zu bytes at %zu are outside a region of %zu", size, offset,
                       asked->size);
    /* A descriptor or a window may last longer, but access ends with the connection. */
    danaus_status status = check_connection(reader);
    if (status)
        return status;
    if (!dn_rma_is_remote(reader) || !size)
        return read_locally(asked, offset, into, size);
    dn_move move = {.window = asked->window,
                    .data = into,
                    .size = size,
                    .offset = offset,
                    .end = offset + size,
                    .paths = DN_ALL_PATHS};
    return read_remotely(reader, &move, abort_fd);
}

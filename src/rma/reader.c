#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "link/local.h"
#include "rma/rma.h"
#include "rma/shm.h"

typedef struct request {
    uint64_t key;
    bool answered;
    int region; /* -1 unless granted */
    size_t size;
} request;

typedef struct shm_reader {
    dn_rma_reader base;
    int socket;
    size_t request_count;
    request requests[DN_RMA_MAX_REQUESTS];
} shm_reader;

static const dn_rma_transport shm_transport;

static shm_reader *shm_of(dn_rma_reader *reader) {
    return DN_CONTAINER(reader, shm_reader, base);
}

static danaus_status lost(void) {
    return dn_fail(DANAUS_EPEER, "the owner of the memory is gone, or has dropped this reader");
}

static request *find(shm_reader *reader, uint64_t key) {
    for (size_t i = 0; i < reader->request_count; i++)
        if (reader->requests[i].key == key)
            return &reader->requests[i];
    return NULL;
}

static void forget_below(shm_reader *reader, uint64_t key) {
    size_t kept = 0;
    for (size_t i = 0; i < reader->request_count; i++) {
        if (reader->requests[i].key >= key)
            reader->requests[kept++] = reader->requests[i];
        else if (reader->requests[i].region >= 0)
            close(reader->requests[i].region);
    }
    reader->request_count = kept;
}

static danaus_status shm_connect(const char *where, dn_rma_reader **connected) {
    int socket;
    danaus_status status = dn_local_connect(where, SOCK_SEQPACKET, &socket);
    if (status)
        return status;
    shm_reader *reader = dn_alloc(1, sizeof *reader);
    reader->base.transport = &shm_transport;
    reader->socket = socket;
    *connected = &reader->base;
    return DANAUS_OK;
}

static void shm_close(dn_rma_reader *base) {
    shm_reader *reader = shm_of(base);
    forget_below(reader, UINT64_MAX);
    dn_rma_shm_hang_up(reader->socket);
    free(reader);
}

static danaus_status shm_pin(dn_rma_reader *base, uint64_t key) {
    shm_reader *reader = shm_of(base);
    forget_below(reader, key);
    return dn_rma_shm_send(reader->socket, DN_RMA_PIN, key, -1) < 0 ? lost() : DANAUS_OK;
}

static danaus_status shm_request(dn_rma_reader *base, uint64_t key) {
    shm_reader *reader = shm_of(base);
    if (find(reader, key))
        return DANAUS_OK;
    if (key == UINT64_MAX)
        return dn_fail(DANAUS_EINVAL, "no region has the key %" PRIu64, key);
    if (reader->request_count == DN_RMA_MAX_REQUESTS)
        return dn_fail(DANAUS_EFULL, "a reader may ask for %d regions", DN_RMA_MAX_REQUESTS);
    if (dn_rma_shm_send(reader->socket, DN_RMA_REQUEST, key, -1) < 0)
        return lost();
    reader->requests[reader->request_count++] = (request){.key = key, .region = -1};
    return DANAUS_OK;
}

static danaus_status take_answer(shm_reader *reader, uint64_t deadline_ns) {
    struct pollfd watched = {.fd = reader->socket, .events = POLLIN};
    if (poll(&watched, 1, dn_poll_timeout_ms(deadline_ns)) == 0)
        return dn_fail(DANAUS_ETIMEDOUT, "the owner has not published that region");
    dn_rma_message message;
    int region;
    int result = dn_rma_shm_receive(reader->socket, &message, &region);
    if (result <= 0)
        return result ? lost() : DANAUS_OK;
    request *asked = find(reader, message.key);
    struct stat file = {0};
    if (asked && !asked->answered && (region < 0 || fstat(region, &file) == 0))
        *asked = (request){message.key, true, region, (size_t)file.st_size};
    else if (region >= 0)
        close(region);
    return DANAUS_OK;
}

static danaus_status shm_open_region(dn_rma_reader *base, uint64_t key, uint64_t deadline_ns,
                                     size_t *size) {
    danaus_status status = shm_request(base, key);
    const request *asked = find(shm_of(base), key);
    while (!status && !asked->answered)
        status = take_answer(shm_of(base), deadline_ns);
    if (status)
        return status;
    if (asked->region < 0)
        return dn_fail(DANAUS_ENOTFOUND, "the owner has moved past region %" PRIu64, key);
    *size = asked->size;
    return DANAUS_OK;
}

static danaus_status shm_read(dn_rma_reader *base, uint64_t key, size_t offset, void *into,
                              size_t size) {
    shm_reader *reader = shm_of(base);
    const request *asked = find(reader, key);
    if (!asked || asked->region < 0)
        return dn_fail(DANAUS_ENOTFOUND, "region %" PRIu64 " is not open", key);
    if (offset > asked->size || size > asked->size - offset)
        return dn_fail(DANAUS_ERANGE, "%zu bytes at %zu are outside a region of %zu", size, offset,
                       asked->size);
    /* The descriptor would outlive the owner, but access ends with the connection, as it does on
     * every other transport. */
    struct pollfd watched = {.fd = reader->socket, .events = POLLRDHUP};
    if (poll(&watched, 1, 0) > 0)
        return lost();
    for (size_t done = 0; done < size;) {
        ssize_t got = TEMP_FAILURE_RETRY(
            pread(asked->region, (char *)into + done, size - done, (off_t)(offset + done)));
        if (got <= 0)
            return dn_fail_errno("cannot read region %" PRIu64, key);
        done += (size_t)got;
    }
    return DANAUS_OK;
}

static const dn_rma_transport shm_transport = {
    .name = DN_RMA_SHM,
    .connect = shm_connect,
    .close = shm_close,
    .pin = shm_pin,
    .request = shm_request,
    .open = shm_open_region,
    .read = shm_read,
};

danaus_status dn_rma_connect(const char *address, dn_rma_reader **reader) {
    size_t length = strlen(shm_transport.name);
    if (strncmp(address, shm_transport.name, length) != 0 || address[length] != ':')
        return dn_fail(DANAUS_EINVAL, "no transport reaches %s", address);
    return shm_transport.connect(address + length + 1, reader);
}

/* The lock guards everything that changes, and is never held while waiting. */
#include "link/stream.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/memory.h"
#include "link/guard.h"
#include "link/hello.h"
#include "link/socket.h"
#include "link/tls.h"

/* The space for input starts small, and doubles when it is filled. */
enum { FIRST_SPACE = 2048, MAX_SPACE = 256 << 10, MAX_BATCH = 128 << 10 };
enum { MAX_HANDSHAKE = 16 << 10 };

struct dn_stream {
    pthread_mutex_t lock;
    int fd;
    bool ready;
    bool drained; /* the last receive left nothing in the socket */
    bool severed;
    bool refused;
    danaus_status failure;
    char *cause;
    dn_tls tls;
    dn_buffer space; /* what tls.inbound points into */
    size_t sent;     /* bytes at the start of tls.outbound */
    size_t heard;    /* bytes received before it was ready */
    char purpose[DN_MAX_PURPOSE + 1];
    dn_stream_hello ours;
    dn_buffer said;   /* our hello, until TLS takes it */
    dn_buffer answer; /* theirs */
    dn_stream_facts facts;
};

static _Atomic uint64_t total_sent, total_received;

void dn_stream_totals(uint64_t *sent, uint64_t *received) {
    *sent = atomic_load_explicit(&total_sent, memory_order_relaxed);
    *received = atomic_load_explicit(&total_received, memory_order_relaxed);
}

static void fail(dn_stream *stream, danaus_status status, char *cause) {
    if (stream->failure) {
        free(cause);
        return;
    }
    stream->failure = status;
    stream->cause = cause;
}

static void lose(dn_stream *stream, const char *reason) {
    fail(stream, DANAUS_EPEER,
         dn_format("%s %s: %s", stream->ready ? "lost" : "cannot reach", stream->facts.peer.text,
                   reason));
}

static danaus_status unlock(dn_stream *stream, bool progress) {
    danaus_status status = progress ? DANAUS_OK : stream->failure;
    if (status)
        dn_set_error("%s", stream->cause);
    pthread_mutex_unlock(&stream->lock);
    return status;
}

static size_t receive(dn_stream *stream, void *into, size_t room) {
    /* NOLINTNEXTLINE(clang-analyzer-unix.BlockInCriticalSection): the socket never blocks. */
    ssize_t size = recv(stream->fd, into, room, 0);
    stream->drained = size < (ssize_t)room;
    stream->severed |= size < 0 && errno != EAGAIN && errno != EPIPE;
    stream->refused |= size < 0 && errno == ECONNREFUSED;
    if (size > 0)
        atomic_fetch_add_explicit(&total_received, (uint64_t)size, memory_order_relaxed);
    else if (!size || errno != EAGAIN)
        lose(stream, size ? strerror(errno) : "the connection was closed");
    return (size_t)DN_MAX(size, 0);
}

/* Adds to tls.inbound. Returns whether anything came. */
static bool fill(dn_stream *stream) {
    dn_buffer *space = &stream->space;
    size_t kept = stream->tls.inbound.left;
    bool was_filled = space->size == space->capacity;
    dn_buffer_consume(space, space->size - kept);
    if (was_filled && space->capacity < MAX_SPACE)
        space->data =
            dn_grow(space->data, &space->capacity, DN_MAX(2 * space->capacity, FIRST_SPACE), 1);
    size_t size = receive(stream, space->data + kept, space->capacity - kept);
    space->size += size;
    stream->tls.inbound = dn_reader_of(space->data, space->size);
    return size;
}

static size_t transmit(dn_stream *stream, const struct iovec *parts, size_t count, bool *broken) {
    struct msghdr message = {.msg_iov = (struct iovec *)parts,
                             .msg_iovlen = DN_MIN(count, IOV_MAX)};
    ssize_t size = sendmsg(stream->fd, &message, MSG_NOSIGNAL);
    *broken = size < 0 && errno != EAGAIN;
    stream->severed |= *broken && errno != EPIPE;
    stream->refused |= *broken && errno == ECONNREFUSED;
    if (size > 0)
        atomic_fetch_add_explicit(&total_sent, (uint64_t)size, memory_order_relaxed);
    return (size_t)DN_MAX(size, 0);
}

static bool pending(const dn_stream *stream) {
    return stream->sent < stream->tls.outbound.size;
}

/* Returns false, with errno set, if the socket is broken. */
static bool flush(dn_stream *stream) {
    dn_buffer *outbound = &stream->tls.outbound;
    bool broken = false;
    if (pending(stream)) {
        struct iovec part = {outbound->data + stream->sent, outbound->size - stream->sent};
        stream->sent += transmit(stream, &part, 1, &broken);
    }
    if (broken || !pending(stream))
        stream->sent = outbound->size = 0;
    return !broken;
}

/* A socket that dials a free port of its own machine may be given that very port. */
static void refuse(dn_stream *stream, danaus_status status) {
    dn_stream_facts *facts = &stream->facts;
    dn_socket_own_address(stream->fd, &facts->own);
    if (!strcmp(facts->own.text, facts->peer.text))
        lose(stream, strerror(ECONNREFUSED));
    else if (status == DANAUS_EAUTH)
        fail(stream, status,
             dn_format("%s does not have our key; see DANAUS_KEY_FILE (%s)", facts->peer.text,
                       danaus_last_error()));
    else
        fail(stream, status, dn_format("%s: %s", facts->peer.text, danaus_last_error()));
}

/* How much of their hello is missing, as far as is known. */
static size_t hello_missing(const dn_stream *stream) {
    dn_reader in = dn_reader_of(stream->answer.data, stream->answer.size);
    uint32_t size = dn_get_u32(&in);
    if (in.failed)
        return sizeof size - stream->answer.size;
    return size > DN_MAX_HELLO - sizeof size ? 0 : size - in.left;
}

static void take_hello(dn_stream *stream) {
    dn_stream_hello theirs;
    dn_reader in = dn_reader_of(stream->answer.data, stream->answer.size);
    dn_get_u32(&in);
    danaus_status status = dn_stream_hello_get(in, &stream->ours, &theirs);
    if (status) {
        fail(stream, status, dn_format("%s %s", stream->facts.peer.text, danaus_last_error()));
        return;
    }
    dn_socket_own_address(stream->fd, &stream->facts.own);
    stream->facts.host = theirs.host;
    stream->facts.greeting = theirs.greeting;
    stream->facts.encrypted = !stream->ours.clear || !theirs.clear;
    if (!stream->facts.encrypted)
        dn_tls_end(&stream->tls);
    stream->ready = true;
}

static danaus_status exchange_hellos(dn_stream *stream) {
    danaus_status status = DANAUS_OK;
    if (stream->said.size)
        status = dn_tls_write(&stream->tls, stream->said.data, stream->said.size);
    dn_buffer_free(&stream->said);
    for (size_t missing, got = 1; !status && got && (missing = hello_missing(stream));) {
        status =
            dn_tls_read(&stream->tls, dn_buffer_extend(&stream->answer, missing), missing, &got);
        stream->answer.size -= missing - got;
    }
    if (!status && !hello_missing(stream))
        take_hello(stream);
    return status;
}

static void shake_hands(dn_stream *stream) {
    do {
        danaus_status status = stream->tls.secure ? DANAUS_OK : dn_tls_shake(&stream->tls);
        if (!status && stream->tls.secure)
            status = exchange_hellos(stream);
        if (!status && !stream->ready && stream->heard > MAX_HANDSHAKE)
            status = dn_fail(DANAUS_EAUTH, "its handshake is too long");
        if (status)
            refuse(stream, status);
        if (!flush(stream) && !stream->ready)
            lose(stream, strerror(errno));
        if (stream->ready || stream->failure)
            return;
        size_t kept = stream->tls.inbound.left;
        if (!fill(stream))
            return;
        stream->heard += stream->tls.inbound.left - kept;
    } while (true);
}

/* Returns whether the stream may be used. */
static bool prepare(dn_stream *stream) {
    if (!stream->ready && !stream->failure)
        shake_hands(stream);
    return stream->ready && !stream->failure;
}

static bool wants_clear(const dn_stream_options *options) {
    const char *setting = getenv("DANAUS_ENCRYPT_BULK");
    return options->bulk && setting && !strcmp(setting, "0");
}

static danaus_status open_stream(int fd, const dn_address *dialled,
                                 const dn_stream_options *options, dn_stream **opened) {
    DN_ASSERT(strlen(options->purpose) <= DN_MAX_PURPOSE);
    DN_ASSERT(options->greeting_size <= DN_MAX_GREETING);
    dn_stream *stream = dn_alloc(1, sizeof *stream);
    pthread_mutex_init(&stream->lock, NULL);
    stream->fd = fd;
    if (options->key)
        stream->tls.key = *options->key;
    danaus_status status = options->key ? DANAUS_OK : dn_key_load(NULL, &stream->tls.key);
    if (status) {
        dn_stream_close(stream);
        return status;
    }
    stream->tls.accepting = !dialled;
    stream->facts.peer = dialled ? *dialled : (dn_address){.text = "a peer"};
    dn_socket_peer_address(fd, &stream->facts.peer);
    if (options->silence_ns)
        dn_socket_limit_silence(fd, options->silence_ns);
    memcpy(stream->purpose, options->purpose, strlen(options->purpose));
    stream->ours =
        (dn_stream_hello){.purpose = stream->purpose,
                          .version = options->version,
                          .release = danaus_version(),
                          .host = dn_host_id(),
                          .clear = wants_clear(options),
                          .greeting = dn_reader_of(options->greeting, options->greeting_size)};
    dn_stream_hello_put(&stream->said, &stream->ours);
    /* Left pending, the first message makes the caller watch for the connection to complete. */
    status = dialled ? dn_tls_shake(&stream->tls) : DANAUS_OK;
    if (status)
        dn_stream_close(stream);
    else
        *opened = stream;
    return status;
}

danaus_status dn_stream_adopt(int fd, bool accepting, const dn_stream_options *options,
                              dn_stream **stream) {
    return open_stream(fd, accepting ? NULL : &(dn_address){.text = "a peer"}, options, stream);
}

danaus_status dn_stream_dial(const dn_address *address, const dn_stream_options *options,
                             dn_stream **stream) {
    int fd = dn_socket_connect(address);
    if (fd >= 0)
        return open_stream(fd, address, options, stream);
    dn_set_system_error("cannot reach %s", address->text);
    return DANAUS_EPEER;
}

void dn_stream_close(dn_stream *stream) {
    if (!stream)
        return;
    dn_tls_end(&stream->tls);
    dn_guard_close(stream->fd);
    dn_buffer_free(&stream->tls.outbound);
    dn_buffer_free(&stream->space);
    dn_buffer_free(&stream->said);
    dn_buffer_free(&stream->answer);
    free(stream->cause);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}

void dn_stream_break(dn_stream *stream) {
    pthread_mutex_lock(&stream->lock);
    lose(stream, "this end broke the connection off");
    shutdown(stream->fd, SHUT_RDWR);
    unlock(stream, true);
}

int dn_stream_fd(const dn_stream *stream) {
    return stream->fd;
}

const dn_stream_facts *dn_stream_about(const dn_stream *stream) {
    return &stream->facts;
}

static bool look_at(dn_stream *stream, const bool *flag) {
    pthread_mutex_lock(&stream->lock);
    bool value = *flag;
    unlock(stream, true);
    return value;
}

bool dn_stream_ready(dn_stream *stream) {
    return look_at(stream, &stream->ready);
}

bool dn_stream_promising(dn_stream *stream) {
    return look_at(stream, &stream->tls.promising);
}

bool dn_stream_severed(dn_stream *stream) {
    return look_at(stream, &stream->severed);
}

bool dn_stream_refused(dn_stream *stream) {
    return look_at(stream, &stream->refused);
}

bool dn_stream_pending(dn_stream *stream) {
    pthread_mutex_lock(&stream->lock);
    bool value = pending(stream) && !stream->failure;
    unlock(stream, true);
    return value;
}

/* What the other end sent before it left can still be read, so a failed send fails only itself. */
static danaus_status unlock_after_send(dn_stream *stream, bool broken) {
    if (!broken)
        return unlock(stream, false);
    dn_set_system_error("lost %s", stream->facts.peer.text);
    shutdown(stream->fd, SHUT_RDWR);
    unlock(stream, true);
    return DANAUS_EPEER;
}

danaus_status dn_stream_advance(dn_stream *stream) {
    pthread_mutex_lock(&stream->lock);
    return unlock_after_send(stream, prepare(stream) && !flush(stream));
}

static size_t read_clear(dn_stream *stream, uint8_t *into, size_t size) {
    dn_reader *ahead = &stream->tls.inbound;
    if (!ahead->left)
        return receive(stream, into, size);
    size = DN_MIN(size, ahead->left);
    dn_get_bytes(ahead, into, size);
    return size;
}

static size_t read_encrypted(dn_stream *stream, uint8_t *into, size_t size) {
    size_t total = 0;
    do {
        size_t got;
        danaus_status status = dn_tls_read(&stream->tls, into + total, size - total, &got);
        total += got;
        if (status)
            refuse(stream, status);
    } while (!stream->failure && total < size && !(total && stream->drained) && fill(stream));
    return total;
}

danaus_status dn_stream_read(dn_stream *stream, void *into, size_t size, size_t *got) {
    pthread_mutex_lock(&stream->lock);
    *got = 0;
    if (prepare(stream) && size)
        *got = (stream->facts.encrypted ? read_encrypted : read_clear)(stream, into, size);
    return unlock(stream, *got);
}

/* Encrypts a batch of what follows the first `skip` bytes. Small parts share a record. */
static size_t encrypt(dn_stream *stream, const struct iovec *parts, size_t count, size_t skip) {
    uint8_t record[DN_TLS_RECORD];
    size_t gathered = 0, total = 0;
    danaus_status status = DANAUS_OK;
    for (size_t i = 0; i < count && !status && (total < MAX_BATCH || gathered);) {
        if (skip >= parts[i].iov_len) {
            skip -= parts[i++].iov_len;
            continue;
        }
        const uint8_t *data = (const uint8_t *)parts[i].iov_base + skip;
        size_t size = DN_MIN(parts[i].iov_len - skip, sizeof record - gathered);
        skip += size;
        total += size;
        if (!gathered && (size == sizeof record || i + 1 == count)) {
            status = dn_tls_write(&stream->tls, data, size);
            continue;
        }
        memcpy(record + gathered, data, size);
        gathered = (gathered + size) % sizeof record;
        if (!gathered)
            status = dn_tls_write(&stream->tls, record, sizeof record);
    }
    if (gathered && !status)
        status = dn_tls_write(&stream->tls, record, gathered);
    if (status)
        refuse(stream, status);
    return total;
}

danaus_status dn_stream_write(dn_stream *stream, const struct iovec *parts, size_t count,
                              size_t *taken) {
    pthread_mutex_lock(&stream->lock);
    *taken = 0;
    if (!prepare(stream))
        return unlock(stream, false);
    bool broken = !flush(stream);
    if (!stream->facts.encrypted && !broken && !pending(stream))
        *taken = transmit(stream, parts, count, &broken);
    while (stream->facts.encrypted && !broken && !pending(stream) && !stream->failure) {
        size_t size = encrypt(stream, parts, count, *taken);
        if (!size)
            break;
        *taken += size;
        broken = !flush(stream);
    }
    return unlock_after_send(stream, broken);
}

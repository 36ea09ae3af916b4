#include "quorum/channel.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "base/memory.h"
#include "quorum/guard.h"
#include "quorum/key.h"
#include "quorum/protocol.h"

enum { READ_BYTES = 16384 };

static const char IDENTITY[] = "danaus";

struct dn_tls {
    SSL_CTX *context;
    unsigned char key[DN_KEY_SIZE];
};

static unsigned give_key(SSL *ssl, const char *identity, unsigned char *key, unsigned room) {
    const dn_tls *tls = SSL_CTX_get_app_data(SSL_get_SSL_CTX(ssl));
    if (room < DN_KEY_SIZE || !identity || strcmp(identity, IDENTITY) != 0)
        return 0;
    memcpy(key, tls->key, DN_KEY_SIZE);
    return DN_KEY_SIZE;
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *key, unsigned room) {
    (void)hint;
    snprintf(identity, identity_room, "%s", IDENTITY);
    return give_key(ssl, identity, key, room);
}

static const char *openssl_reason(void) {
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    return reason ? reason : "no reason given";
}

/* Neither end has a certificate or trusts one, so only the shared key can complete a handshake. */
static danaus_status configure(dn_tls *tls) {
    SSL_CTX *context = tls->context = SSL_CTX_new(TLS_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set_num_tickets(context, 0) || !SSL_CTX_set_app_data(context, tls))
        return dn_fail(DANAUS_ESYSTEM, "cannot set up TLS 1.3: %s", openssl_reason());
    SSL_CTX_set_psk_client_callback(context, offer_key);
    SSL_CTX_set_psk_server_callback(context, give_key);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_RELEASE_BUFFERS);
    return DANAUS_OK;
}

danaus_status dn_tls_new(const char *key_file, dn_tls **tls) {
    dn_tls *made = dn_alloc(1, sizeof *made);
    dn_guard_enter();
    danaus_status status = dn_key_load(key_file, made->key);
    if (!status)
        status = configure(made);
    dn_guard_leave();
    if (status)
        dn_tls_free(made);
    else
        *tls = made;
    return status;
}

void dn_tls_free(dn_tls *tls) {
    if (!tls)
        return;
    dn_guard_enter();
    SSL_CTX_free(tls->context);
    OPENSSL_cleanse(tls->key, sizeof tls->key);
    dn_guard_leave();
    free(tls);
}

static void collect_output(dn_channel *channel) {
    BIO *output = SSL_get_wbio(channel->ssl);
    int size = (int)BIO_pending(output);
    if (size > 0)
        BIO_read(output, dn_buffer_extend(&channel->unsent, (size_t)size), size);
}

/* OpenSSL works on memory, so that a send is ours to make, and cannot raise SIGPIPE. */
static danaus_status start_tls(dn_channel *channel, dn_tls *tls, bool accepting) {
    channel->ssl = SSL_new(tls->context);
    if (channel->ssl)
        SSL_set_bio(channel->ssl, BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    if (!channel->ssl || !SSL_get_rbio(channel->ssl) || !SSL_get_wbio(channel->ssl))
        return dn_fail(DANAUS_ENOMEM, "cannot start TLS: %s", openssl_reason());
    if (accepting) {
        SSL_set_accept_state(channel->ssl);
        return DANAUS_OK;
    }
    SSL_set_verify(channel->ssl, SSL_VERIFY_PEER, NULL);
    SSL_connect(channel->ssl);
    collect_output(channel);
    return DANAUS_OK;
}

static void release(dn_channel *channel) {
    dn_guard_enter();
    SSL_free(channel->ssl);
    dn_guard_leave();
    dn_guard_close(channel->fd);
    dn_buffer_free(&channel->received);
    dn_buffer_free(&channel->unsent);
    *channel = (dn_channel){.fd = -1};
}

danaus_status dn_channel_open(dn_channel *channel, dn_tls *tls, int fd, bool accepting) {
    *channel = (dn_channel){.fd = fd};
    dn_guard_enter();
    danaus_status status = start_tls(channel, tls, accepting);
    dn_guard_leave();
    if (status)
        release(channel);
    return status;
}

void dn_channel_close(dn_channel *channel) {
    if (channel->ssl)
        release(channel);
}

static danaus_status shake_hands(dn_channel *channel) {
    int result = SSL_do_handshake(channel->ssl);
    if (result != 1 && SSL_get_error(channel->ssl, result) == SSL_ERROR_WANT_READ)
        return DANAUS_OK;
    if (result != 1 || !SSL_session_reused(channel->ssl))
        return dn_fail(DANAUS_EAUTH, "%s", openssl_reason());
    channel->secure = true;
    return DANAUS_OK;
}

static danaus_status decrypt(dn_channel *channel, uint8_t *space, int size) {
    ERR_clear_error();
    if (BIO_write(SSL_get_rbio(channel->ssl), space, size) != size)
        return dn_fail(DANAUS_ENOMEM, "out of memory for TLS");
    danaus_status status = channel->secure ? DANAUS_OK : shake_hands(channel);
    if (status || !channel->secure)
        return status;
    while ((size = SSL_read(channel->ssl, space, READ_BYTES)) > 0)
        dn_put_bytes(&channel->received, space, (size_t)size);
    if (SSL_get_error(channel->ssl, size) != SSL_ERROR_WANT_READ)
        return dn_fail(DANAUS_EPROTOCOL, "TLS failed: %s", openssl_reason());
    return DANAUS_OK;
}

danaus_status dn_channel_read(dn_channel *channel) {
    uint8_t space[READ_BYTES];
    ssize_t size = recv(channel->fd, space, sizeof space, 0);
    if (size < 0 && (errno == EAGAIN || errno == EINTR))
        return DANAUS_OK;
    if (size <= 0)
        return dn_fail(DANAUS_EPEER, "%s", size ? strerror(errno) : "the connection was closed");
    dn_buffer_consume(&channel->received, channel->delivered);
    channel->delivered = 0;
    if (channel->received.size > DN_MAX_FRAME)
        return dn_fail(DANAUS_EPROTOCOL, "a message is longer than %u bytes", DN_MAX_FRAME);
    dn_guard_enter();
    danaus_status status = decrypt(channel, space, (int)size);
    collect_output(channel);
    dn_guard_leave();
    return status;
}

bool dn_channel_next(dn_channel *channel, dn_reader *frame) {
    if (channel->delivered == channel->received.size)
        return false;
    dn_reader stream = dn_reader_of(channel->received.data + channel->delivered,
                                    channel->received.size - channel->delivered);
    if (!dn_frame_next(&stream, frame))
        return false;
    channel->delivered = channel->received.size - stream.left;
    return true;
}

void dn_channel_write(dn_channel *channel, const dn_buffer *bytes) {
    DN_ASSERT(channel->secure);
    if (!bytes->size)
        return;
    dn_guard_enter();
    size_t written;
    if (!SSL_write_ex(channel->ssl, bytes->data, bytes->size, &written))
        shutdown(channel->fd, SHUT_RDWR);
    collect_output(channel);
    dn_guard_leave();
}

bool dn_channel_flush(dn_channel *channel) {
    dn_buffer *unsent = &channel->unsent;
    if (!unsent->size)
        return false;
    ssize_t size = send(channel->fd, unsent->data, unsent->size, MSG_NOSIGNAL);
    if (size >= 0) {
        dn_buffer_consume(unsent, (size_t)size);
    } else if (errno != EAGAIN && errno != EINTR) {
        unsent->size = 0;
        shutdown(channel->fd, SHUT_RDWR);
    }
    return unsent->size;
}

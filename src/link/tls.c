#include "link/tls.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <pthread.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "link/guard.h"

/* AES-GCM wears out after some 2^24 records, and OpenSSL does not renew its key unasked. */
enum { RECORDS_A_KEY = 1 << 16 };
enum { RECORD_HEADER = 5, MESSAGE_HEADER = 4, MAX_FIRST_RECORD = 4096 };
enum { IDENTITY_ROOM = 32 };

static const char IDENTITY[] = "danaus";

static pthread_once_t once = PTHREAD_ONCE_INIT;
static SSL_CTX *context;
static BIO_METHOD *buffers;

static const char *openssl_reason(void) {
    const char *reason = ERR_reason_error_string(ERR_peek_last_error());
    ERR_clear_error();
    return reason ? reason : "no reason given";
}

static int take_inbound(BIO *bio, char *into, size_t room, size_t *got) {
    dn_tls *tls = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    *got = DN_MIN(room, tls->inbound.left);
    if (*got)
        dn_get_bytes(&tls->inbound, into, *got);
    else
        BIO_set_retry_read(bio);
    return *got > 0;
}

static int add_outbound(BIO *bio, const char *data, size_t size, size_t *written) {
    dn_tls *tls = BIO_get_data(bio);
    dn_put_bytes(&tls->outbound, data, size);
    *written = size;
    return 1;
}

static long control(BIO *bio, int command, long number, void *pointer) {
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* A wrong key under a known name ends the handshake, while an unknown name lets it go on without a
 * key. So a dialler that can do without names its key by a digest. */
static void name_by_digest(const dn_key *key, char identity[IDENTITY_ROOM]) {
    unsigned char digest[SHA256_DIGEST_LENGTH];
    uint64_t start;
    SHA256(key->bytes, sizeof key->bytes, digest);
    memcpy(&start, digest, sizeof start);
    snprintf(identity, IDENTITY_ROOM, "%s-%016llx", IDENTITY, (unsigned long long)start);
}

static unsigned give_key(SSL *ssl, const char *identity, unsigned char *key, unsigned room) {
    const dn_tls *tls = SSL_get_app_data(ssl);
    char digested[IDENTITY_ROOM];
    name_by_digest(&tls->key, digested);
    if (room < sizeof tls->key || !identity ||
        (strcmp(identity, IDENTITY) != 0 && strcmp(identity, digested) != 0))
        return 0;
    memcpy(key, tls->key.bytes, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned offer_key(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                          unsigned char *key, unsigned room) {
    (void)hint;
    const dn_tls *tls = SSL_get_app_data(ssl);
    if (identity_room < IDENTITY_ROOM)
        return 0;
    if (tls->trusting)
        name_by_digest(&tls->key, identity);
    else
        memcpy(identity, IDENTITY, sizeof IDENTITY);
    return give_key(ssl, identity, key, room);
}

/* No certificate is trusted, so only the key can complete a handshake with an end that checks. */
static void set_up(void) {
    SSL_CTX *made = SSL_CTX_new(TLS_method());
    buffers = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "danaus");
    if (!made || !buffers || !SSL_CTX_set_min_proto_version(made, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set_num_tickets(made, 0)) {
        SSL_CTX_free(made);
        return;
    }
    BIO_meth_set_read_ex(buffers, take_inbound);
    BIO_meth_set_write_ex(buffers, add_outbound);
    BIO_meth_set_ctrl(buffers, control);
    SSL_CTX_set_psk_client_callback(made, offer_key);
    SSL_CTX_set_psk_server_callback(made, give_key);
    SSL_CTX_set_session_cache_mode(made, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(made, SSL_MODE_RELEASE_BUFFERS);
    context = made;
}

/* Without a shared key, TLS wants the accepting end to have a certificate. Any will do. */
static bool use_throwaway_certificate(SSL *ssl) {
    EVP_PKEY *pair = EVP_PKEY_Q_keygen(NULL, NULL, "ED25519");
    X509 *certificate = X509_new();
    bool done = pair && certificate && X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
                X509_gmtime_adj(X509_getm_notAfter(certificate), 0) &&
                X509_set_pubkey(certificate, pair) && X509_sign(certificate, pair, NULL) &&
                SSL_use_cert_and_key(ssl, certificate, pair, NULL, 1);
    X509_free(certificate);
    EVP_PKEY_free(pair);
    return done;
}

static danaus_status start(dn_tls *tls) {
    pthread_once(&once, set_up);
    tls->trusting = dn_trusts_everyone();
    tls->ssl = context ? SSL_new(context) : NULL;
    BIO *bio = tls->ssl ? BIO_new(buffers) : NULL;
    if (bio) {
        BIO_set_data(bio, tls);
        BIO_set_init(bio, 1);
        SSL_set_bio(tls->ssl, bio, bio);
    }
    if (!bio || !SSL_set_app_data(tls->ssl, tls) ||
        (tls->accepting && tls->trusting && !use_throwaway_certificate(tls->ssl)))
        return dn_fail(DANAUS_ESYSTEM, "cannot start TLS 1.3: %s", openssl_reason());
    if (tls->accepting) {
        SSL_set_accept_state(tls->ssl);
    } else {
        SSL_set_verify(tls->ssl, tls->trusting ? SSL_VERIFY_NONE : SSL_VERIFY_PEER, NULL);
        SSL_set_connect_state(tls->ssl);
    }
    return DANAUS_OK;
}

/* OpenSSL allocates as much as a message claims. So a stranger gets none of its memory until it has
 * sent the whole of a small first one. */
static danaus_status check_opening(dn_reader inbound, bool *whole) {
    const uint8_t *head = dn_get_view(&inbound, RECORD_HEADER + MESSAGE_HEADER);
    *whole = false;
    if (!head)
        return DANAUS_OK;
    size_t record = (size_t)head[3] << 8 | head[4];
    size_t message = (size_t)head[6] << 16 | (size_t)head[7] << 8 | head[8];
    if (head[0] != SSL3_RT_HANDSHAKE || record > MAX_FIRST_RECORD ||
        message + MESSAGE_HEADER != record)
        return dn_fail(DANAUS_EAUTH, "what it sent does not open a TLS handshake");
    *whole = inbound.left >= message;
    return DANAUS_OK;
}

static danaus_status shake(dn_tls *tls) {
    danaus_status status = tls->ssl ? DANAUS_OK : start(tls);
    if (status)
        return status;
    ERR_clear_error();
    int result = SSL_do_handshake(tls->ssl);
    if (result != 1 && SSL_get_error(tls->ssl, result) != SSL_ERROR_WANT_READ)
        return dn_fail(DANAUS_EAUTH, "TLS: %s", openssl_reason());
    tls->promising = tls->trusting || SSL_session_reused(tls->ssl);
    if (result == 1 && !tls->promising)
        return dn_fail(DANAUS_EAUTH, "TLS: the handshake did not use the key");
    tls->secure = result == 1;
    return DANAUS_OK;
}

danaus_status dn_tls_shake(dn_tls *tls) {
    bool whole = true;
    danaus_status status =
        tls->accepting && !tls->ssl ? check_opening(tls->inbound, &whole) : DANAUS_OK;
    if (status || !whole)
        return status;
    dn_guard_enter();
    status = shake(tls);
    dn_guard_leave();
    return status;
}

danaus_status dn_tls_read(dn_tls *tls, void *into, size_t size, size_t *got) {
    danaus_status status = DANAUS_OK;
    *got = 0;
    dn_guard_enter();
    for (size_t more; *got < size && (tls->inbound.left || SSL_pending(tls->ssl)); *got += more) {
        if (SSL_read_ex(tls->ssl, (uint8_t *)into + *got, size - *got, &more))
            continue;
        /* Unlike SSL_get_error, this does not depend on the thread's queue of errors. */
        if (!SSL_want_read(tls->ssl))
            status = dn_fail(DANAUS_EPROTOCOL, "TLS failed: %s", openssl_reason());
        break;
    }
    dn_guard_leave();
    return status;
}

danaus_status dn_tls_write(dn_tls *tls, const void *data, size_t size) {
    DN_ASSERT(tls->secure && size <= DN_TLS_RECORD);
    tls->records = (tls->records + 1) % RECORDS_A_KEY;
    dn_guard_enter();
    size_t written;
    bool done = (tls->records || SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) &&
                SSL_write_ex(tls->ssl, data, size, &written);
    danaus_status status =
        done ? DANAUS_OK : dn_fail(DANAUS_EPROTOCOL, "TLS failed: %s", openssl_reason());
    dn_guard_leave();
    return status;
}

void dn_tls_end(dn_tls *tls) {
    dn_guard_enter();
    SSL_free(tls->ssl);
    OPENSSL_cleanse(&tls->key, sizeof tls->key);
    dn_guard_leave();
    tls->ssl = NULL;
}

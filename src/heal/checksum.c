#include "heal/checksum.h"

#include <openssl/err.h>
#include <openssl/evp.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { NONCE_BYTES = 12, LARGEST_UPDATE = 1 << 30 };

/* GMAC, which is several times as fast as OpenSSL's digests. Its key is no secret. */
uint64_t dn_checksum(uint64_t seed, const void *data, size_t size) {
    static const unsigned char key[16] = {0};
    unsigned char nonce[NONCE_BYTES] = {0};
    memcpy(nonce, &seed, sizeof seed);
    EVP_CIPHER_CTX *context = EVP_CIPHER_CTX_new();
    bool ok = context && EVP_EncryptInit_ex(context, EVP_aes_128_gcm(), NULL, key, nonce);
    int length = 0;
    for (size_t done = 0; ok && done < size; done += LARGEST_UPDATE) {
        int part = size - done < LARGEST_UPDATE ? (int)(size - done) : LARGEST_UPDATE;
        ok = EVP_EncryptUpdate(context, NULL, &length, (const unsigned char *)data + done, part);
    }
    uint64_t sum = 0;
    ok = ok && EVP_EncryptFinal_ex(context, nonce, &length) &&
         EVP_CIPHER_CTX_ctrl(context, EVP_CTRL_AEAD_GET_TAG, sizeof sum, &sum) > 0;
    EVP_CIPHER_CTX_free(context);
    if (!ok) {
        /* Out of memory, or a broken OpenSSL. No value would be safe to return. */
        (void)fputs("danaus: OpenSSL cannot compute a checksum\n", stderr);
        ERR_print_errors_fp(stderr);
        abort();
    }
    return sum;
}

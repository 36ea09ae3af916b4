#include "link/key.h"

#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <openssl/rand.h>
#include <openssl/sha.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "link/guard.h"

enum { MIN_TEXT = 16, MAX_TEXT = 4096 };

static const char BYTE_ORDER_MARK[] = "\xef\xbb\xbf";
static atomic_bool trusting;

/* The same for all of a user's processes, whatever their environments say of HOME or TMPDIR. */
static danaus_status default_path(char **path) {
    char *folder = dn_format("/tmp/danaus-%u", geteuid());
    struct stat about;
    danaus_status status = DANAUS_OK;
    if ((mkdir(folder, 0700) && errno != EEXIST) || lstat(folder, &about))
        status = dn_fail_errno("cannot make %s, for the key", folder);
    else if (!S_ISDIR(about.st_mode) || about.st_uid != geteuid() || (about.st_mode & 022))
        status = dn_fail(DANAUS_EAUTH, "%s is not a folder of this user alone; set DANAUS_KEY_FILE",
                         folder);
    else
        *path = dn_format("%s/key", folder);
    free(folder);
    return status;
}

/* Linked into place when whole, so that processes which start together get one key. */
static danaus_status make_key(const char *path) {
    unsigned char secret[sizeof(dn_key)];
    char text[2 * sizeof secret + 1];
    if (RAND_bytes(secret, sizeof secret) != 1)
        return dn_fail(DANAUS_ESYSTEM, "OpenSSL has no random bytes for a key");
    for (size_t i = 0; i < sizeof secret; i++)
        snprintf(text + 2 * i, 3, "%02x", secret[i]);
    text[sizeof text - 1] = '\n';

    char *draft = dn_format("%s.XXXXXX", path);
    int fd = mkostemp(draft, O_CLOEXEC);
    danaus_status status = DANAUS_OK;
    if (fd < 0 || write(fd, text, sizeof text) != sizeof text ||
        (link(draft, path) && errno != EEXIST))
        status = dn_fail_errno("cannot make the key file %s", path);
    if (fd >= 0) {
        close(fd);
        unlink(draft);
    }
    free(draft);
    return status;
}

/* What editors add around the text is no part of the key. */
static danaus_status derive(const char *path, const char *text, size_t size, unsigned char *key) {
    size_t mark = sizeof BYTE_ORDER_MARK - 1;
    const char *end = text + size;
    if (size >= mark && !memcmp(text, BYTE_ORDER_MARK, mark))
        text += mark;
    while (text < end && isspace((unsigned char)*text))
        text++;
    while (text < end && isspace((unsigned char)end[-1]))
        end--;
    if (end - text < MIN_TEXT || size > MAX_TEXT)
        return dn_fail(DANAUS_EINVAL, "the key file %s must hold from %d to %d bytes", path,
                       MIN_TEXT, MAX_TEXT);
    SHA256((const unsigned char *)text, (size_t)(end - text), key);
    return DANAUS_OK;
}

static danaus_status read_key(const char *path, unsigned char *key) {
    danaus_status status = access(path, F_OK) && errno == ENOENT ? make_key(path) : DANAUS_OK;
    if (status)
        return status;
    char text[MAX_TEXT + 1];
    struct stat about;
    ssize_t size = 0;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0 || fstat(fd, &about) || (size = read(fd, text, sizeof text)) < 0)
        status = dn_fail_errno("cannot read the key file %s", path);
    else if (about.st_mode & 077)
        status = dn_fail(DANAUS_EAUTH, "others can use the key file %s: run chmod 600 on it", path);
    else
        status = derive(path, text, (size_t)size, key);
    OPENSSL_cleanse(text, sizeof text);
    if (fd >= 0)
        close(fd);
    return status;
}

danaus_status dn_key_path(char **path) {
    const char *given = getenv("DANAUS_KEY_FILE");
    if (!given || !*given)
        return default_path(path);
    *path = dn_strdup(given);
    return DANAUS_OK;
}

danaus_status dn_key_load(const char *path, dn_key *key) {
    char *found = NULL;
    danaus_status status = path && *path ? DANAUS_OK : dn_key_path(&found);
    if (status)
        return status;
    dn_guard_enter();
    status = read_key(found ? found : path, key->bytes);
    dn_guard_leave();
    free(found);
    return status;
}

void dn_trust_everyone(void) {
    atomic_store(&trusting, true);
}

bool dn_trusts_everyone(void) {
    const char *setting = getenv("DANAUS_TRUST_ALL_CONNECTIONS");
    return atomic_load(&trusting) || (setting && !strcmp(setting, "1"));
}

#include "link/guard.h"

#include <openssl/ssl.h>
#include <pthread.h>
#include <unistd.h>

#include "base/map.h"

static pthread_once_t once = PTHREAD_ONCE_INIT;
static pthread_rwlock_t gate = PTHREAD_RWLOCK_INITIALIZER;
static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;
static dn_map kept; /* descriptors plus one */

static void shut_gate(void) {
    pthread_rwlock_wrlock(&gate);
}

static void in_child(void) {
    size_t cursor = 0;
    for (void *entry; (entry = dn_map_next(&kept, &cursor));)
        close((int)(uintptr_t)entry - 1);
    dn_map_free(&kept);
    kept = (dn_map){0};
    pthread_rwlock_init(&gate, NULL);
}

static void set_up(void) {
    /* Exit handlers run last first, so ours must be registered after OpenSSL's. */
    OPENSSL_init_ssl(0, NULL);
    atexit(shut_gate);
    pthread_atfork(shut_gate, dn_guard_leave, in_child);
}

void dn_guard_enter(void) {
    pthread_once(&once, set_up);
    pthread_rwlock_rdlock(&gate);
}

void dn_guard_leave(void) {
    pthread_rwlock_unlock(&gate);
}

int dn_guard_keep(int fd) {
    if (fd < 0)
        return fd;
    pthread_mutex_lock(&kept_lock);
    dn_map_put(&kept, (uint64_t)fd, (void *)((uintptr_t)fd + 1));
    pthread_mutex_unlock(&kept_lock);
    return fd;
}

void dn_guard_close(int fd) {
    if (fd < 0)
        return;
    dn_guard_enter();
    pthread_mutex_lock(&kept_lock);
    dn_map_remove(&kept, (uint64_t)fd);
    pthread_mutex_unlock(&kept_lock);
    close(fd);
    dn_guard_leave();
}

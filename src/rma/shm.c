#include "rma/shm.h"

#include <errno.h>
#include <sys/socket.h>
#include <unistd.h>

#include "link/local.h"

int dn_rma_shm_send(int socket, dn_rma_verb verb, uint64_t key, int region) {
    dn_rma_message message = {DN_RMA_SHM_VERSION, verb, key};
    return dn_local_send(socket, &message, sizeof message, &region, region >= 0) < 0 ? -1 : 0;
}

int dn_rma_shm_receive(int socket, dn_rma_message *message, int *region) {
    int fds[DN_LOCAL_MAX_FDS];
    size_t count;
    ssize_t size = dn_local_receive(socket, message, sizeof *message, fds, &count);
    if (size < 0 && errno == EAGAIN)
        return 0;
    if (size == sizeof *message && message->version == DN_RMA_SHM_VERSION &&
        count == (size_t)(message->verb == DN_RMA_GRANT)) {
        *region = count ? fds[0] : -1;
        return 1;
    }
    for (size_t i = 0; i < count; i++)
        close(fds[i]);
    return -1;
}

void dn_rma_shm_hang_up(int socket) {
    shutdown(socket, SHUT_RDWR);
    close(socket);
}

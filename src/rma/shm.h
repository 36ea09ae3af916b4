/* The same-host transport: a region is a sealed memfd, which its owner hands over on a socket. */
#ifndef DN_RMA_SHM_H
#define DN_RMA_SHM_H

#include <stdint.h>

#define DN_RMA_SHM "shm"

enum { DN_RMA_SHM_VERSION = 1 };

typedef enum dn_rma_verb {
    DN_RMA_PIN = 1, /* reader to owner */
    DN_RMA_REQUEST, /* reader to owner */
    DN_RMA_GRANT,   /* owner to reader, with the descriptor */
    DN_RMA_REFUSE,  /* owner to reader */
} dn_rma_verb;

typedef struct dn_rma_message {
    uint32_t version;
    uint32_t verb;
    uint64_t key;
} dn_rma_message;

/* Never blocks. `region` is a descriptor to attach, or -1. Returns 0, or -1 with errno set. */
int dn_rma_shm_send(int socket, dn_rma_verb verb, uint64_t key, int region);
/* Never blocks. Returns 1 for a message, whose `region` is the caller's or -1; 0 if none is there;
 * -1 if the connection has ended or carries anything else. */
int dn_rma_shm_receive(int socket, dn_rma_message *message, int *region);
/* Ends the connection even if a forked child still has the descriptor. */
void dn_rma_shm_hang_up(int socket);

#endif /* DN_RMA_SHM_H */

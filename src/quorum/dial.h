/* How members and requests reach a Lighthouse. */
#ifndef DN_QUORUM_DIAL_H
#define DN_QUORUM_DIAL_H

#include "link/channel.h"

typedef struct dn_dialler {
    dn_address address;
    dn_key key;
} dn_dialler;

/* `key_file` is as for dn_key_load. */
danaus_status dn_dialler_init(dn_dialler *dialler, const char *address, const char *key_file);
/* Starts to connect a closed channel. Reading from it carries that on. */
danaus_status dn_dialler_dial(const dn_dialler *dialler, dn_channel *channel);

#endif /* DN_QUORUM_DIAL_H */

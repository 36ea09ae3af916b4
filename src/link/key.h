/* The job's key, which both ends of a connection must have (M4). */
#ifndef DN_LINK_KEY_H
#define DN_LINK_KEY_H

#include <stdbool.h>

#include "danaus/base.h"

typedef struct dn_key {
    unsigned char bytes[32];
} dn_key;

/* Reads `path`, else the file that DANAUS_KEY_FILE names, else the user's default. A file that is
 * missing is made, with a random key. */
danaus_status dn_key_load(const char *path, dn_key *key);
/* The file that dn_key_load reads when given no path. The caller frees it. */
danaus_status dn_key_path(char **path);

/* From now on this process does not ask its peers for the key, on any connection. It still shows
 * its own to those who ask. DANAUS_TRUST_ALL_CONNECTIONS=1 does the same from the start. */
void dn_trust_everyone(void);
bool dn_trusts_everyone(void);

#endif /* DN_LINK_KEY_H */

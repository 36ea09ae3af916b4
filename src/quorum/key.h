/* The job's key, which both ends of a connection must have (M4). */
#ifndef DN_QUORUM_KEY_H
#define DN_QUORUM_KEY_H

#include "danaus/base.h"

#define DN_KEY_SIZE 32

/* Reads `path`, else the file that DANAUS_KEY_FILE names, else the user's default. A file that is
 * missing is made, with a random key. */
danaus_status dn_key_load(const char *path, unsigned char key[DN_KEY_SIZE]);

#endif /* DN_QUORUM_KEY_H */

/* Status codes and error messages, shared by the whole API. */
#ifndef DANAUS_BASE_H
#define DANAUS_BASE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define DANAUS_API __attribute__((visibility("default")))

/* A timeout that never expires. */
#define DANAUS_FOREVER UINT64_MAX

/* The values are part of the ABI: new ones go at the end. */
typedef enum danaus_status {
    DANAUS_OK = 0,
    DANAUS_EINVAL,    /* the caller's arguments are wrong */
    DANAUS_ENOMEM,    /* memory or shared memory ran out */
    DANAUS_ESYSTEM,   /* a system call failed */
    DANAUS_ETIMEDOUT, /* nothing happened in time */
    DANAUS_EINTR,     /* a wait was interrupted, and may be repeated */
    DANAUS_EFULL,     /* a bounded queue has no room */
    DANAUS_ETOOBIG,   /* past a size limit */
    DANAUS_ECLOSED,   /* this end was closed or stopped */
    DANAUS_EPEER,     /* the other end is dead or cannot be reached */
    DANAUS_EABORTED,  /* the operation was abandoned; its inputs are intact */
    DANAUS_EPROTOCOL, /* a peer sent something malformed or damaged */
    DANAUS_EAUTH,     /* a peer could not be authenticated */
    DANAUS_EFENCED,   /* this incarnation is no longer a member */
    DANAUS_ENOTFOUND, /* no such name */
    DANAUS_ERANGE,    /* an index is out of range */
} danaus_status;

/* Says why the calling thread's last failed call failed. Valid until its next failure. */
DANAUS_API const char *danaus_last_error(void);

DANAUS_API const char *danaus_version(void);

#ifdef __cplusplus
}
#endif

#endif /* DANAUS_BASE_H */

/* Whether copies of this process would work as if they were new. */
#ifndef DN_HOST_FORKABLE_H
#define DN_HOST_FORKABLE_H

#include <stdbool.h>
#include <stddef.h>

#include "danaus/host.h"

/* The open files of a template, whose positions its copies must not share. */
typedef struct dn_open_files {
    int *fds;
    size_t count;
    size_t capacity;
} dn_open_files;

/* When it fails, danaus_last_error says what is in the way. `control` does not count. */
danaus_status dn_check_forkable(int control, const danaus_fork_hooks *hooks, dn_open_files *files);

/* In a copy: opens each file anew, under the same descriptor and at the same position. */
void dn_reopen_files(const dn_open_files *files);

#endif /* DN_HOST_FORKABLE_H */

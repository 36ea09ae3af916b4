/* A proc's options on their way from its owner, through the agent, to the proc.
 *
 * They travel in a memory file, so no packet limits the environment or the payload. */
#ifndef DN_HOST_SPEC_H
#define DN_HOST_SPEC_H

#include "danaus/host.h"
#include "host/binding.h"

typedef struct dn_spec {
    uint64_t id;
    const char *name;
    const char *program;
    char **argv;
    char **env;
    const char *cwd;
    const char *template_key; /* or NULL */
    const void *payload;
    size_t payload_size;
    dn_binding binding;
    bool forward_output;
    uint32_t tail_lines;
    uint64_t start_idle_ns;
    uint64_t frozen_ns;
    uint64_t owner_frozen_ns;
    void *storage; /* what the pointers above point into */
} dn_spec;

/* Fills in the defaults from this process. */
danaus_status dn_spec_write(const danaus_proc_options *options, int *fd);
danaus_status dn_spec_read(dn_spec *spec, int fd);
void dn_spec_free(dn_spec *spec);

/* Gives the calling process the environment, directory and binding. It needs `spec` from then on.
 */
danaus_status dn_spec_apply(const dn_spec *spec);

#endif /* DN_HOST_SPEC_H */

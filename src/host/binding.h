/* The processors and memory that a proc may use. */
#ifndef DN_HOST_BINDING_H
#define DN_HOST_BINDING_H

#include <sched.h>

#include "danaus/host.h"

/* An empty set leaves that part as it is. */
typedef struct dn_binding {
    cpu_set_t cpus;
    cpu_set_t memory_nodes;
} dn_binding;

danaus_status dn_binding_parse(dn_binding *binding, const danaus_proc_options *options);
/* Binds the calling process. */
danaus_status dn_binding_apply(const dn_binding *binding);

#endif /* DN_HOST_BINDING_H */

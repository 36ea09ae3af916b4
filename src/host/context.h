/* What the parts of program.h share.
 *
 * A request's parts are a name, of an endpoint or an actor type, and an argument. A spawn has the
 * actor's ownership chain as a third. A reply's tag is a status, and its part is the answer or the
 * error's text. A cast's tag is the id of the mesh. */
#ifndef DN_HOST_CONTEXT_H
#define DN_HOST_CONTEXT_H

#include <string.h>

#include "base/clock.h"
#include "base/map.h"
#include "danaus/host.h"
#include "danaus/program.h"

enum { DN_PART_NAME, DN_PART_ARGUMENT, DN_PART_CHAIN };

/* For room in a full mailbox. */
#define DN_SEND_PATIENCE_NS (30 * DN_SECOND)

/* One process's part of a program. */
typedef struct dn_program {
    danaus_node *node;
    danaus_host *host;
    uint64_t controller;
    char *executable;
    char *const *argv;
    const danaus_actor_type *const *types;
    char hostname[256];
} dn_program;

struct danaus_context {
    dn_program *program;
    danaus_port *port;
    char *chain; /* its owners and itself, as "<root>.<name[rank]>" */
    dn_map meshes;
    danaus_message **gathered;
    danaus_bytes *answers;
    size_t gathered_count;
    /* The controller's. */
    danaus_message *last_failure;
    /* An actor's. */
    size_t rank;
    void *state;
    const danaus_message *unanswered;
};

static inline danaus_bytes dn_text_part(const char *text) {
    return (danaus_bytes){(void *)text, strlen(text) + 1};
}

/* "" unless that part is there and is text. */
static inline const char *dn_text_in(const danaus_message *message, size_t part) {
    const danaus_bytes *bytes = part < message->part_count ? &message->parts[part] : NULL;
    return bytes && bytes->size && memchr(bytes->data, '\0', bytes->size) ? bytes->data : "";
}

static inline danaus_failure dn_failure_in(const danaus_message *signal) {
    return (danaus_failure){.mesh = signal->tag,
                            .rank = signal->rank,
                            .cause = signal->cause.text,
                            .undelivered = signal->kind == DANAUS_UNDELIVERED};
}

/* As danaus_call_wait for all replies, but a signal handler does not end it. */
danaus_status dn_await_replies(danaus_call *call, uint64_t timeout_ns);

/* Stops all that the context owns, and waits until it is gone. */
void dn_context_wind_down(danaus_context *self, const danaus_cause *failure);
/* Frees it with its meshes, but not its port. */
void dn_context_free(danaus_context *self);

/* Runs the actor of a DANAUS_SPAWN on a thread of its own. Takes the message. */
void dn_actor_thread_start(dn_program *program, danaus_message *spawn);

#endif /* DN_HOST_CONTEXT_H */

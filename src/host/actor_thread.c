/* The thread of an actor that is written in C. */
#include <pthread.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

#include "host/context.h"

typedef struct actor {
    danaus_context *self;
    const danaus_actor_type *type;
    danaus_message *spawn;
    char *failure; /* the account of it, once it has failed */
} actor;

void *danaus_state(danaus_context *self) {
    return self->state;
}

size_t danaus_rank(const danaus_context *self) {
    return self->rank;
}

static danaus_status answer(danaus_context *self, danaus_status outcome, danaus_bytes part) {
    const danaus_message *request = self->unanswered;
    danaus_status status = danaus_send(self->program->node, &(danaus_envelope){
                                                                .nodes = &request->reply_to.node,
                                                                .count = 1,
                                                                .port = request->reply_to.port,
                                                                .first_rank = request->rank,
                                                                .tag = outcome,
                                                                .parts = &part,
                                                                .part_count = 1,
                                                            });
    if (!status)
        self->unanswered = NULL;
    return status;
}

danaus_status danaus_reply(danaus_context *self, const void *data, size_t size) {
    return self->unanswered ? answer(self, DANAUS_OK, (danaus_bytes){(void *)data, size})
                            : DANAUS_OK;
}

static char *describe_error(const danaus_context *self, const char *activity) {
    return dn_format("%s (pid %d on %s) failed in %s: %s", self->chain, getpid(),
                     self->program->hostname, activity, danaus_last_error());
}

static danaus_status run_callback(danaus_context *self, const char *activity,
                                  danaus_status (*run)(danaus_context *, danaus_bytes),
                                  const danaus_message *request) {
    if (request->part_count <= DN_PART_ARGUMENT)
        return dn_fail(DANAUS_EPROTOCOL, "the message has no argument");
    dn_set_error("it gave no reason");
    danaus_actor_set_activity(self->port, activity);
    danaus_status status = run(self, request->parts[DN_PART_ARGUMENT]);
    danaus_actor_set_activity(self->port, NULL);
    return status;
}

static void handle_request(actor *running, const danaus_message *request) {
    danaus_context *self = running->self;
    const char *name = dn_text_in(request, DN_PART_NAME);
    const danaus_endpoint *endpoint = running->type->endpoints;
    while (endpoint && endpoint->name && strcmp(endpoint->name, name) != 0)
        endpoint++;
    self->unanswered = request->reply_to.node ? request : NULL;
    danaus_status status = endpoint && endpoint->name
                               ? run_callback(self, name, endpoint->run, request)
                               : dn_fail(DANAUS_ENOTFOUND, "there is no such endpoint");
    if (!status)
        status = danaus_reply(self, NULL, 0);
    if (!status)
        return;
    char *error = describe_error(self, name);
    if (self->unanswered && !answer(self, status, dn_text_part(error)))
        free(error);
    else
        running->failure = error;
    self->unanswered = NULL;
}

static void handle_failure(actor *running, const danaus_message *signal) {
    danaus_failure failure = dn_failure_in(signal);
    if (!running->type->supervise || !running->type->supervise(running->self, &failure))
        running->failure = dn_strdup(failure.cause);
}

static void serve(actor *running) {
    for (bool stopped = false; !stopped && !running->failure;) {
        danaus_message *message;
        danaus_status status =
            danaus_receive(running->self->port, DANAUS_ANY, DANAUS_FOREVER, &message);
        if (status) {
            stopped = status != DANAUS_EINTR;
            continue;
        }
        if (message->kind == DANAUS_MESSAGE)
            handle_request(running, message);
        else if (message->kind == DANAUS_FAILURE || message->kind == DANAUS_UNDELIVERED)
            handle_failure(running, message);
        stopped = message->kind == DANAUS_STOP;
        danaus_message_free(message);
    }
}

static void end(actor *running, bool was_made) {
    danaus_context *self = running->self;
    danaus_cause failure = {.kind = DANAUS_CAUSE_FAILED, .text = running->failure};
    dn_context_wind_down(self, running->failure ? &failure : NULL);
    if (was_made && running->type->cleanup)
        running->type->cleanup(self);
    danaus_port *port = self->port;
    dn_context_free(self);
    danaus_message_free(running->spawn);
    free(running->failure);
    free(running);
    danaus_port_free(port);
}

static void *live(void *context) {
    actor *running = context;
    const danaus_actor_type *type = running->type;
    if (type->init && run_callback(running->self, "init", type->init, running->spawn))
        running->failure = describe_error(running->self, "init");
    bool was_made = !running->failure;
    serve(running);
    end(running, was_made);
    return NULL;
}

static danaus_status start_thread(actor *running) {
    const char *name = dn_text_in(running->spawn, DN_PART_NAME);
    const danaus_actor_type *const *type = running->self->program->types;
    while (*type && strcmp((*type)->name, name) != 0)
        type++;
    if (!(running->type = *type))
        return dn_fail(DANAUS_ENOTFOUND, "this process has no actor type %s", name);
    if (!(running->self->state = calloc(1, DN_MAX((*type)->state_size, 1))))
        return dn_fail(DANAUS_ENOMEM, "no memory for %zu bytes of state", (*type)->state_size);
    /* Not dn_thread_start: this is the user's code, whose signals must not be blocked. */
    pthread_t thread;
    int error = pthread_create(&thread, NULL, live, running);
    if (error)
        return dn_fail(DANAUS_ESYSTEM, "cannot start its thread: %s", strerror(error));
    pthread_detach(thread);
    return DANAUS_OK;
}

void dn_actor_thread_start(dn_program *program, danaus_message *spawn) {
    actor *running = dn_alloc(1, sizeof *running);
    danaus_context *self = dn_alloc(1, sizeof *self);
    *running = (actor){.self = self, .spawn = spawn};
    self->program = program;
    self->port = spawn->actor;
    self->rank = spawn->rank;
    self->chain = dn_format("%s[%zu]>", dn_text_in(spawn, DN_PART_CHAIN), self->rank);
    if (start_thread(running)) {
        running->failure = describe_error(self, "its start");
        end(running, false);
    }
}

/* The start and the end of a C program's processes. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "host/context.h"

static const uint64_t exit_grace_ns = 10 * DN_SECOND;
static const uint64_t sending_patience_ns = DN_SECOND;

static void on_proc_event(void *context, const danaus_proc_event *event) {
    dn_program *program = context;
    if (event->kind != DANAUS_PROC_ENDED)
        return;
    size_t tail_size = strlen(event->tail);
    tail_size -= tail_size && event->tail[tail_size - 1] == '\n';
    char *text = dn_format(
        "the proc %s (pid %d on %s) %s%s%.*s", event->name, event->pid, program->hostname,
        event->text, tail_size ? "; its last lines of stderr:\n" : "", (int)tail_size, event->tail);
    danaus_cause cause = {.kind = event->requested ? DANAUS_CAUSE_STOPPED : DANAUS_CAUSE_DIED,
                          .text = text};
    danaus_proc_ended(program->node, event->id, &cause);
    free(text);
}

static void on_proc_stop(void *context, uint64_t proc) {
    danaus_host_stop(((dn_program *)context)->host, proc, exit_grace_ns);
}

static danaus_status open_node(dn_program *program, const danaus_birth *birth) {
    danaus_node_options options = {.size = sizeof options,
                                   .name = program_invocation_short_name,
                                   .on_proc_stop = on_proc_stop,
                                   .context = program};
    if (birth) {
        memcpy(&options.controller, birth->payload, sizeof options.controller);
        options.id = birth->id;
        options.listener = &birth->listener;
        options.name = birth->name;
    }
    danaus_status status = danaus_node_open(&options, &program->node);
    if (!status)
        program->controller = birth ? options.controller : danaus_node_id(program->node);
    return status;
}

static void close_program(danaus_context *root) {
    danaus_actor_finish(root->port, NULL);
    danaus_node_close(root->program->node, sending_patience_ns);
}

/* Nothing is freed, since an actor that would not stop may still be running. */
_Noreturn static void serve_as_proc(danaus_context *root) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    for (bool stopped = false; !stopped;) {
        danaus_message *message;
        danaus_status status = danaus_receive(root->port, DANAUS_ANY, DANAUS_FOREVER, &message);
        stopped = status ? status != DANAUS_EINTR : message->kind == DANAUS_STOP;
        if (!status && message->kind == DANAUS_SPAWN)
            dn_actor_thread_start(root->program, message);
        else if (!status)
            danaus_message_free(message);
    }
    dn_context_wind_down(root, NULL);
    close_program(root);
    exit(0);
}

static danaus_status check_types(const danaus_actor_type *const *types) {
    for (size_t i = 0; types[i]; i++) {
        if (types[i]->size < sizeof *types[i] || !types[i]->name)
            return dn_fail(DANAUS_EINVAL, "actor type %zu lacks its size or its name", i);
        for (size_t earlier = 0; earlier < i; earlier++)
            if (strcmp(types[earlier]->name, types[i]->name) == 0)
                return dn_fail(DANAUS_EINVAL, "two actor types are named %s", types[i]->name);
    }
    return DANAUS_OK;
}

static void free_program(dn_program *program) {
    danaus_host_close(program->host);
    if (program->node)
        danaus_node_free(program->node);
    free(program->executable);
    free(program);
}

danaus_status danaus_program_start(char *const *argv, const danaus_actor_type *const *types,
                                   danaus_context **controller) {
    danaus_status status = check_types(types);
    if (status)
        return status;
    const danaus_birth *birth = danaus_template_serve(NULL) ? NULL : danaus_proc_birth();
    /* Some other program's proc is the controller of its own. */
    if (birth && (birth->listener < 0 || birth->payload_size != sizeof(uint64_t)))
        birth = NULL;

    dn_program *program = dn_alloc(1, sizeof *program);
    *program = (dn_program){.argv = argv, .types = types};
    gethostname(program->hostname, sizeof program->hostname - 1);
    program->host = danaus_host_open(on_proc_event, program);
    program->executable = realpath("/proc/self/exe", NULL);
    status = program->executable ? open_node(program, birth)
                                 : dn_fail_errno("cannot find this program's executable");
    if (status && birth) {
        fprintf(stderr, "danaus: %s\n", danaus_last_error());
        exit(1);
    }
    if (status) {
        free_program(program);
        return status;
    }
    danaus_context *root = *controller = dn_alloc(1, sizeof *root);
    root->program = program;
    root->port = danaus_node_root(program->node);
    root->chain = dn_strdup("<root>");
    if (birth)
        serve_as_proc(root);
    return DANAUS_OK;
}

danaus_status danaus_await_failure(danaus_context *controller, uint64_t timeout_ns,
                                   danaus_failure *failure) {
    if (controller->port != danaus_node_root(controller->program->node))
        return dn_fail(DANAUS_EINVAL, "an actor hears of failures through `supervise`");
    danaus_message *signal;
    danaus_status status = danaus_receive(controller->port, DANAUS_SIGNALS, timeout_ns, &signal);
    if (status)
        return dn_fail(status, "no failure came before the wait ended");
    if (controller->last_failure)
        danaus_message_free(controller->last_failure);
    controller->last_failure = signal;
    *failure = dn_failure_in(signal);
    return DANAUS_OK;
}

static bool print_failures(danaus_context *controller) {
    bool printed = false;
    for (danaus_failure failure; !danaus_await_failure(controller, 0, &failure); printed = true)
        fprintf(stderr, "danaus: a failure was not handled: %s\n", failure.cause);
    return printed;
}

int danaus_program_end(danaus_context *controller) {
    dn_program *program = controller->program;
    bool failed = print_failures(controller);
    dn_context_wind_down(controller, NULL);
    failed |= print_failures(controller);
    close_program(controller);
    dn_context_free(controller);
    free_program(program);
    return failed;
}

danaus_status danaus_error(danaus_status status, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    return dn_fail(status, "%s", text);
}

/* What an owner does with meshes. */
#include "host/context.h"

#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

typedef struct owned_mesh {
    char *name;
    size_t count;
    uint64_t nodes[];
} owned_mesh;

danaus_status dn_await_replies(danaus_call *call, uint64_t timeout_ns) {
    uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
    danaus_status status;
    while ((status = danaus_call_wait(call, SIZE_MAX, timeout_ns)) == DANAUS_EINTR) {
        uint64_t now_ns = dn_now_ns();
        timeout_ns = deadline_ns > now_ns ? deadline_ns - now_ns : 0;
    }
    return status;
}

static danaus_status await_and_free(danaus_call *call) {
    danaus_status status = dn_await_replies(call, DANAUS_FOREVER);
    danaus_call_free(call);
    return status;
}

/* In order of position, for the caller to free. */
static uint64_t *list_nodes(const danaus_mesh *mesh, size_t *count) {
    *count = danaus_shape_count(&mesh->shape);
    uint64_t *nodes = dn_alloc(*count, sizeof *nodes);
    for (size_t position = 0; position < *count; position++)
        nodes[position] = mesh->nodes[danaus_shape_rank(&mesh->shape, position)];
    return nodes;
}

/* Makes a whole mesh with the dimensions of `shape`, and room for its nodes. */
static danaus_status new_mesh(danaus_context *self, const char *name, const danaus_shape *shape,
                              danaus_mesh *mesh, owned_mesh **owned) {
    danaus_status status = danaus_shape_check(shape);
    if (status)
        return status;
    danaus_shape whole = *shape;
    size_t count = 1;
    whole.offset = 0;
    for (size_t i = whole.dim_count; i--; count *= whole.dims[i].size)
        whole.dims[i].stride = count;
    if (!count || count > UINT32_MAX)
        return dn_fail(DANAUS_EINVAL, "the mesh %s would have %zu members", name, count);
    if (!(*owned = calloc(1, sizeof **owned + count * sizeof(uint64_t))))
        return dn_fail(DANAUS_ENOMEM, "no memory for a mesh of %zu", count);
    (*owned)->name = dn_strdup(name);
    *mesh = (danaus_mesh){.shape = whole,
                          .id = danaus_mesh_id(self->program->node),
                          .name = (*owned)->name,
                          .nodes = (*owned)->nodes};
    dn_map_put(&self->meshes, mesh->id, *owned);
    return DANAUS_OK;
}

static void free_mesh(owned_mesh *owned) {
    free(owned->name);
    free(owned);
}

static danaus_status start_proc(danaus_context *self, const danaus_mesh *procs, owned_mesh *owned) {
    dn_program *program = self->program;
    uint64_t id;
    int listener;
    danaus_status status = danaus_node_reserve(&id, &listener);
    if (status)
        return status;
    char *name = dn_format("%s[%zu]", procs->name, owned->count);
    danaus_proc_options options = {.size = sizeof options,
                                   .id = id,
                                   .name = name,
                                   .program = program->executable,
                                   .argv = (const char *const *)program->argv,
                                   .template_key = "",
                                   .payload = &program->controller,
                                   .payload_size = sizeof program->controller,
                                   .listener = &listener};
    status = danaus_proc_adopt(self->port, id, procs->id, (uint32_t)owned->count);
    if (!status) {
        status = danaus_host_spawn(program->host, &options);
        danaus_cause unborn = {.kind = DANAUS_CAUSE_STOPPED, .text = "it never started"};
        if (status)
            danaus_proc_ended(program->node, id, &unborn);
        else
            owned->nodes[owned->count++] = id;
    }
    free(name);
    close(listener);
    return status;
}

static danaus_status stop_members(danaus_context *self, const danaus_mesh *mesh) {
    owned_mesh *owned = dn_map_remove(&self->meshes, mesh->id);
    danaus_status status = DANAUS_OK;
    danaus_call *call;
    if (owned->count)
        status = danaus_stop(self->program->node, owned->nodes, owned->count, mesh->port,
                             "stopped by its owner", &call);
    if (owned->count && !status)
        status = await_and_free(call);
    free_mesh(owned);
    return status;
}

/* Undoes a spawn that failed, and keeps its error. */
static danaus_status abandon(danaus_context *self, const danaus_mesh *mesh, danaus_status status) {
    char *error = dn_format("cannot spawn %s: %s", mesh->name, danaus_last_error());
    stop_members(self, mesh);
    dn_set_error("%s", error);
    free(error);
    return status;
}

danaus_status danaus_spawn_procs(danaus_context *self, const char *name, const danaus_shape *shape,
                                 danaus_mesh *procs) {
    owned_mesh *owned;
    danaus_status status = new_mesh(self, name, shape, procs, &owned);
    if (status)
        return status;
    procs->port = DANAUS_ROOT_PORT;
    for (size_t count = danaus_shape_count(&procs->shape); !status && owned->count < count;)
        status = start_proc(self, procs, owned);
    return status ? abandon(self, procs, status) : DANAUS_OK;
}

static bool is_registered(const dn_program *program, const danaus_actor_type *type) {
    for (size_t i = 0; program->types[i]; i++)
        if (program->types[i] == type)
            return true;
    return false;
}

danaus_status danaus_spawn_actors(danaus_context *self, const danaus_mesh *procs, const char *name,
                                  const danaus_actor_type *type, const void *argument, size_t size,
                                  danaus_mesh *actors) {
    if (procs->port != DANAUS_ROOT_PORT)
        return dn_fail(DANAUS_EINVAL, "%s is a mesh of actors, not of procs", procs->name);
    if (!is_registered(self->program, type))
        return dn_fail(DANAUS_ENOTFOUND, "the type of %s was not given to danaus_program_start",
                       name);
    danaus_mesh made;
    owned_mesh *owned;
    danaus_status status = new_mesh(self, name, &procs->shape, &made, &owned);
    if (status)
        return status;
    made.port = made.id;
    size_t count;
    uint64_t *nodes = list_nodes(procs, &count);
    memcpy(owned->nodes, nodes, count * sizeof *nodes);
    free(nodes);

    char *chain = dn_format("%s.<%s %s", self->chain, type->name, name);
    danaus_bytes parts[] = {
        dn_text_part(type->name), {(void *)argument, size}, dn_text_part(chain)};
    danaus_envelope envelope = {.nodes = owned->nodes,
                                .count = count,
                                .port = made.port,
                                .parts = parts,
                                .part_count = DN_COUNT(parts),
                                .from = self->port,
                                .timeout_ns = DN_SEND_PATIENCE_NS};
    status = danaus_spawn(self->program->node, &envelope, name, NULL);
    free(chain);
    if (status)
        return abandon(self, &made, status);
    owned->count = count;
    *actors = made;
    return DANAUS_OK;
}

/* Casts if `call` is NULL. */
static danaus_status request(danaus_context *self, const danaus_mesh *actors, const char *endpoint,
                             danaus_bytes argument, uint64_t timeout_ns, danaus_call **call) {
    if (actors->port == DANAUS_ROOT_PORT)
        return dn_fail(DANAUS_EINVAL, "%s is a mesh of procs, not of actors", actors->name);
    danaus_bytes parts[] = {dn_text_part(endpoint), argument};
    danaus_envelope envelope = {.port = actors->port,
                                .tag = actors->id,
                                .parts = parts,
                                .part_count = DN_COUNT(parts),
                                .from = self->port,
                                .timeout_ns = timeout_ns};
    uint64_t *nodes = list_nodes(actors, &envelope.count);
    envelope.nodes = nodes;
    danaus_node *node = self->program->node;
    danaus_status status =
        call ? danaus_call_start(node, &envelope, call) : danaus_send(node, &envelope);
    free(nodes);
    return status;
}

danaus_status danaus_cast(danaus_context *self, const danaus_mesh *actors, const char *endpoint,
                          const void *argument, size_t size) {
    return request(self, actors, endpoint, (danaus_bytes){(void *)argument, size},
                   DN_SEND_PATIENCE_NS, NULL);
}

static void drop_gathered(danaus_context *self) {
    for (size_t i = 0; i < self->gathered_count; i++)
        danaus_message_free(self->gathered[i]);
    free(self->gathered);
    free(self->answers);
    self->gathered = NULL;
    self->answers = NULL;
    self->gathered_count = 0;
}

static danaus_status keep_replies(danaus_context *self, danaus_call *call, size_t count) {
    self->gathered = dn_alloc(count, sizeof(danaus_message *));
    self->answers = dn_alloc(count, sizeof *self->answers);
    self->gathered_count = count;
    const danaus_message *first_error = NULL;
    for (danaus_message *reply; (reply = danaus_call_take(call));) {
        self->gathered[reply->rank] = reply;
        if (reply->part_count)
            self->answers[reply->rank] = reply->parts[0];
        if (reply->tag && (!first_error || reply->rank < first_error->rank))
            first_error = reply;
    }
    return first_error ? dn_fail((danaus_status)first_error->tag, "%s", dn_text_in(first_error, 0))
                       : DANAUS_OK;
}

danaus_status danaus_gather(danaus_context *self, const danaus_mesh *actors, const char *endpoint,
                            const void *argument, size_t size, uint64_t timeout_ns,
                            const danaus_bytes **replies) {
    danaus_call *call;
    danaus_status status =
        request(self, actors, endpoint, (danaus_bytes){(void *)argument, size}, timeout_ns, &call);
    if (status)
        return status;
    /* Only now, since the argument may be an earlier reply. */
    drop_gathered(self);
    status = dn_await_replies(call, timeout_ns);
    if (!status)
        status = keep_replies(self, call, danaus_shape_count(&actors->shape));
    else if (status == DANAUS_EPEER)
        dn_set_error("%s", danaus_call_failure(call)->cause.text);
    else
        dn_set_error(status == DANAUS_ETIMEDOUT ? "not all replied in time" : "the program ended");
    danaus_call_free(call);
    if (status)
        return dn_fail(status, "%s.%s failed: %s", actors->name, endpoint, danaus_last_error());
    if (replies)
        *replies = self->answers;
    return DANAUS_OK;
}

danaus_status danaus_mesh_stop(danaus_context *self, const danaus_mesh *mesh) {
    const owned_mesh *owned = dn_map_get(&self->meshes, mesh->id);
    if (!owned)
        return dn_fail(DANAUS_ENOTFOUND, "that mesh is another's, or was stopped already");
    if (danaus_shape_count(&mesh->shape) != owned->count)
        return dn_fail(DANAUS_EINVAL, "a slice of %s cannot be stopped alone", owned->name);
    return stop_members(self, mesh);
}

void dn_context_wind_down(danaus_context *self, const danaus_cause *failure) {
    await_and_free(danaus_actor_wind_down(self->port, failure));
}

void dn_context_free(danaus_context *self) {
    drop_gathered(self);
    owned_mesh *owned;
    for (size_t cursor = 0; (owned = dn_map_next(&self->meshes, &cursor));)
        free_mesh(owned);
    dn_map_free(&self->meshes);
    if (self->last_failure)
        danaus_message_free(self->last_failure);
    free(self->chain);
    free(self->state);
    free(self);
}

/* Whole programs in C: meshes of procs and actors, casts, gathers and supervision.
 *
 * This joins host.h, actor.h and mesh.h, for a program whose procs run the same executable.
 * A context belongs to one thread: the controller's to whichever calls with it, and an actor's to
 * the thread that runs its callbacks, one at a time. */
#ifndef DANAUS_PROGRAM_H
#define DANAUS_PROGRAM_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "danaus/actor.h"
#include "danaus/base.h"
#include "danaus/mesh.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The controller, or one actor. It owns the meshes that it spawns, and they end when it does. */
typedef struct danaus_context danaus_context;

/* Procs or actors. A copy whose shape has been cut, as by danaus_shape_at, is a slice of it. */
typedef struct danaus_mesh {
    danaus_shape shape;
    uint64_t id;
    uint64_t port; /* DANAUS_ROOT_PORT for procs */
    const char *name;
    const uint64_t *nodes; /* by rank */
} danaus_mesh;

typedef struct danaus_failure {
    uint64_t mesh; /* the `id` of the mesh */
    size_t rank;
    const char *cause; /* the first one, with who failed and where */
    bool undelivered;  /* not news of an end: a cast of ours found that member gone */
} danaus_failure;

/* An error goes to whoever gathers, and the actor lives. Under a cast it fails the actor. */
typedef struct danaus_endpoint {
    const char *name;
    danaus_status (*run)(danaus_context *self, danaus_bytes argument);
} danaus_endpoint;

/* Each callback may be NULL. Their arguments last for the call. */
typedef struct danaus_actor_type {
    size_t size; /* sizeof(danaus_actor_type), so that fields can be added */
    const char *name;
    size_t state_size;                /* of what danaus_state gives */
    const danaus_endpoint *endpoints; /* ends with one that has no name */
    danaus_status (*init)(danaus_context *self, danaus_bytes argument);
    /* Runs between messages. Unless it returns true this actor fails too, with the same cause. */
    bool (*supervise)(danaus_context *self, const danaus_failure *failure);
    /* Runs after what the actor owns has stopped, unless `init` failed or the process died. */
    void (*cleanup)(danaus_context *self);
} danaus_actor_type;

/* ---- The controller ---- */

/* Call it first in `main`: procs run `main` up to here, with the same `argv`, then serve actors of
 * these `types` and never return. `types` ends with NULL. Both must last. */
DANAUS_API danaus_status danaus_program_start(char *const *argv,
                                              const danaus_actor_type *const *types,
                                              danaus_context **controller);

/* Takes the controller's next failure, whose cause lasts until the next call. */
DANAUS_API danaus_status danaus_await_failure(danaus_context *controller, uint64_t timeout_ns,
                                              danaus_failure *failure);

/* Stops everything and frees the controller. Returns a status for `main`: 0, or 1 after it has
 * printed failures that were never taken. */
DANAUS_API int danaus_program_end(danaus_context *controller);

/* ---- Meshes ---- */

/* Both return at once, and the mesh can be used at once. It borrows the labels of the shape. */
DANAUS_API danaus_status danaus_spawn_procs(danaus_context *self, const char *name,
                                            const danaus_shape *shape, danaus_mesh *procs);
DANAUS_API danaus_status danaus_spawn_actors(danaus_context *self, const danaus_mesh *procs,
                                             const char *name, const danaus_actor_type *type,
                                             const void *argument, size_t size,
                                             danaus_mesh *actors);

/* Sends to every member, with no reply. Waits up to 30 s for room in a full mailbox. */
DANAUS_API danaus_status danaus_cast(danaus_context *self, const danaus_mesh *actors,
                                     const char *endpoint, const void *argument, size_t size);

/* Calls every member, and gives their replies in order of position. They last until this context
 * next gathers. Fails with DANAUS_EPEER as soon as a member has ended, and otherwise with the
 * error of the first member that returned one. `replies` may be NULL. */
DANAUS_API danaus_status danaus_gather(danaus_context *self, const danaus_mesh *actors,
                                       const char *endpoint, const void *argument, size_t size,
                                       uint64_t timeout_ns, const danaus_bytes **replies);

/* Stops a mesh that `self` spawned, after the mail that it has, and waits until it is gone. That
 * is no failure. Neither the mesh nor its slices may be used again. Give the whole mesh. */
DANAUS_API danaus_status danaus_mesh_stop(danaus_context *self, const danaus_mesh *mesh);

/* ---- Inside an actor ---- */

/* Zeroed before `init`. */
DANAUS_API void *danaus_state(danaus_context *self);

/* Its position in the mesh as it was spawned. */
DANAUS_API size_t danaus_rank(const danaus_context *self);

/* Answers the current message. An endpoint that succeeds without it answers with no bytes. */
DANAUS_API danaus_status danaus_reply(danaus_context *self, const void *data, size_t size);

/* Sets the message of danaus_last_error, and returns `status`, for a callback to return. */
DANAUS_API danaus_status danaus_error(danaus_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#ifdef __cplusplus
}
#endif

#endif /* DANAUS_PROGRAM_H */

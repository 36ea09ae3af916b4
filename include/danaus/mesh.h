/* Shapes: which members of a mesh a view names, and in what order.
 *
 * A shape is a plain value. These functions allocate nothing, are safe from any thread, and allow
 * their result to be their input. On failure the result is left as it was. */
#ifndef DANAUS_MESH_H
#define DANAUS_MESH_H

#include <stddef.h>

#include "danaus/base.h"

#ifdef __cplusplus
extern "C" {
#endif

#define DANAUS_MAX_DIMS 32

typedef struct danaus_dim {
    const char *label; /* borrowed, by this shape and by every shape made from it */
    size_t size;
    size_t stride;
} danaus_dim;

/* A view's own positions count from 0 in row-major order. The member at coordinates `c` has the
 * rank `offset + sum(c[i] * dims[i].stride)` in the mesh that the view was cut from.
 * With no dimensions, a shape has one member. */
typedef struct danaus_shape {
    size_t offset;
    size_t dim_count;
    danaus_dim dims[DANAUS_MAX_DIMS];
} danaus_shape;

/* Makes the shape of a whole mesh, whose ranks are its positions. */
DANAUS_API danaus_status danaus_shape_init(const char *const *labels, const size_t *sizes,
                                           size_t dim_count, danaus_shape *shape);

/* Checks a shape that was filled in by hand, or came from a peer: its labels differ, and its
 * count and ranks fit in a ptrdiff_t. The functions below expect a shape that passes. */
DANAUS_API danaus_status danaus_shape_check(const danaus_shape *shape);

/* The number of members. */
DANAUS_API size_t danaus_shape_count(const danaus_shape *shape);

/* The rank of the member at `position`, which is below the count. */
DANAUS_API size_t danaus_shape_rank(const danaus_shape *shape, size_t position);

/* Writes the rank of every member, in order of position. */
DANAUS_API void danaus_shape_ranks(const danaus_shape *shape, size_t *ranks);

/* Writes one coordinate for each dimension. `position` is below the count. */
DANAUS_API void danaus_shape_coordinates(const danaus_shape *shape, size_t position,
                                         size_t *coordinates);

/* Picks one index of a dimension, which it removes.
 * DANAUS_ENOTFOUND for an unknown label, DANAUS_ERANGE for an index past the end. */
DANAUS_API danaus_status danaus_shape_at(const danaus_shape *shape, const char *label, size_t index,
                                         danaus_shape *result);

/* Keeps every `step`th index of a dimension, from `start` and below `stop`, which may be past the
 * end. DANAUS_ENOTFOUND for an unknown label, DANAUS_EINVAL if nothing would be left. */
DANAUS_API danaus_status danaus_shape_select(const danaus_shape *shape, const char *label,
                                             size_t start, size_t stop, size_t step,
                                             danaus_shape *result);

/* Replaces a dimension by `part_count` new ones, outermost first; by one, to rename it. One size
 * may be 0, and is then inferred. DANAUS_ENOTFOUND for an unknown label, DANAUS_EINVAL if the
 * sizes do not multiply to the old one or a label would be repeated. */
DANAUS_API danaus_status danaus_shape_split(const danaus_shape *shape, const char *label,
                                            const char *const *labels, const size_t *sizes,
                                            size_t part_count, danaus_shape *result);

/* Puts all members in one dimension. DANAUS_EINVAL unless their ranks are contiguous. */
DANAUS_API danaus_status danaus_shape_flatten(const danaus_shape *shape, const char *label,
                                              danaus_shape *result);

#ifdef __cplusplus
}
#endif

#endif /* DANAUS_MESH_H */

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "danaus/mesh.h"

static danaus_status check_dim_count(size_t dim_count) {
    if (dim_count > DANAUS_MAX_DIMS)
        return dn_fail(DANAUS_EINVAL, "a shape has at most %d dimensions, not %zu", DANAUS_MAX_DIMS,
                       dim_count);
    return DANAUS_OK;
}

static danaus_status find(const danaus_shape *shape, const char *label, size_t *axis) {
    for (*axis = 0; *axis < shape->dim_count; ++*axis)
        if (strcmp(shape->dims[*axis].label, label) == 0)
            return DANAUS_OK;
    return dn_fail(DANAUS_ENOTFOUND, "the shape has no dimension '%s'", label);
}

/* Computes `*total += a * b`, unless the result would not fit in a ptrdiff_t. */
static bool add_product(size_t *total, size_t a, size_t b) {
    size_t product;
    return !__builtin_mul_overflow(a, b, &product) &&
           !__builtin_add_overflow(*total, product, total) && *total <= PTRDIFF_MAX;
}

danaus_status danaus_shape_check(const danaus_shape *shape) {
    danaus_status status = check_dim_count(shape->dim_count);
    if (status != DANAUS_OK)
        return status;
    size_t count = 1, last_rank = shape->offset;
    bool fits = last_rank <= PTRDIFF_MAX;
    for (size_t axis = 0; axis < shape->dim_count; axis++) {
        const danaus_dim *dim = &shape->dims[axis];
        if (!dim->label)
            return dn_fail(DANAUS_EINVAL, "dimension %zu has no label", axis);
        for (size_t earlier = 0; earlier < axis; earlier++)
            if (strcmp(shape->dims[earlier].label, dim->label) == 0)
                return dn_fail(DANAUS_EINVAL, "two dimensions are named '%s'", dim->label);
        size_t outer = count;
        count = 0;
        fits = fits && add_product(&count, outer, dim->size) &&
               add_product(&last_rank, dim->size ? dim->size - 1 : 0, dim->stride);
    }
    return fits ? DANAUS_OK : dn_fail(DANAUS_EINVAL, "the shape is too large to count");
}

static danaus_status publish(const danaus_shape *shape, danaus_shape *result) {
    danaus_status status = danaus_shape_check(shape);
    if (status == DANAUS_OK)
        *result = *shape;
    return status;
}

static void lay_out_row_major(danaus_dim *dims, size_t dim_count, size_t inner_stride) {
    for (size_t axis = dim_count; axis-- > 0;) {
        dims[axis].stride = inner_stride;
        inner_stride *= dims[axis].size;
    }
}

danaus_status danaus_shape_init(const char *const *labels, const size_t *sizes, size_t dim_count,
                                danaus_shape *shape) {
    danaus_status status = check_dim_count(dim_count);
    if (status != DANAUS_OK)
        return status;
    danaus_shape whole = {.dim_count = dim_count};
    for (size_t axis = 0; axis < dim_count; axis++)
        whole.dims[axis] = (danaus_dim){.label = labels[axis], .size = sizes[axis]};
    lay_out_row_major(whole.dims, dim_count, 1);
    return publish(&whole, shape);
}

size_t danaus_shape_count(const danaus_shape *shape) {
    size_t count = 1;
    for (size_t axis = 0; axis < shape->dim_count; axis++)
        count *= shape->dims[axis].size;
    return count;
}

void danaus_shape_coordinates(const danaus_shape *shape, size_t position, size_t *coordinates) {
    for (size_t axis = shape->dim_count; axis-- > 0;) {
        coordinates[axis] = position % shape->dims[axis].size;
        position /= shape->dims[axis].size;
    }
}

size_t danaus_shape_rank(const danaus_shape *shape, size_t position) {
    size_t coordinates[DANAUS_MAX_DIMS], rank = shape->offset;
    danaus_shape_coordinates(shape, position, coordinates);
    for (size_t axis = 0; axis < shape->dim_count; axis++)
        rank += coordinates[axis] * shape->dims[axis].stride;
    return rank;
}

void danaus_shape_ranks(const danaus_shape *shape, size_t *ranks) {
    if (danaus_shape_count(shape) == 0)
        return;
    /* From the innermost dimension out, each one repeats the block so far at its own stride. */
    ranks[0] = shape->offset;
    size_t block = 1;
    for (size_t axis = shape->dim_count; axis-- > 0;) {
        const danaus_dim *dim = &shape->dims[axis];
        for (size_t position = block; position < block * dim->size; position++)
            ranks[position] = ranks[position - block] + dim->stride;
        block *= dim->size;
    }
}

/* Makes room for `count` dimensions in place of the one at `axis`. */
static void replace_axis(danaus_shape *shape, size_t axis, size_t count) {
    memmove(&shape->dims[axis + count], &shape->dims[axis + 1],
            (shape->dim_count - axis - 1) * sizeof(danaus_dim));
    shape->dim_count = shape->dim_count - 1 + count;
}

danaus_status danaus_shape_at(const danaus_shape *shape, const char *label, size_t index,
                              danaus_shape *result) {
    size_t axis;
    danaus_status status = find(shape, label, &axis);
    if (status != DANAUS_OK)
        return status;
    danaus_dim dim = shape->dims[axis];
    if (index >= dim.size)
        return dn_fail(DANAUS_ERANGE, "index %zu is out of range for '%s', of size %zu", index,
                       label, dim.size);
    *result = *shape;
    result->offset += index * dim.stride;
    replace_axis(result, axis, 0);
    return DANAUS_OK;
}

danaus_status danaus_shape_select(const danaus_shape *shape, const char *label, size_t start,
                                  size_t stop, size_t step, danaus_shape *result) {
    size_t axis;
    danaus_status status = find(shape, label, &axis);
    if (status != DANAUS_OK)
        return status;
    danaus_dim dim = shape->dims[axis];
    size_t end = DN_MIN(stop, dim.size);
    if (step == 0 || start >= end)
        return dn_fail(DANAUS_EINVAL, "%zu:%zu:%zu selects nothing from '%s', of size %zu", start,
                       stop, step, label, dim.size);
    size_t size = (end - start - 1) / step + 1;
    *result = *shape;
    result->offset += start * dim.stride;
    /* A step past the end picks one index, and could overflow the stride. */
    result->dims[axis] = (danaus_dim){dim.label, size, size > 1 ? dim.stride * step : dim.stride};
    return DANAUS_OK;
}

/* Fills in the one size of `parts` that may be 0, so that they multiply to the size of `whole`. */
static danaus_status infer_size(const danaus_dim *whole, danaus_dim *parts, size_t part_count) {
    danaus_dim *unknown = NULL;
    size_t known = 1;
    for (danaus_dim *part = parts; part < parts + part_count; part++) {
        if (part->size == 0 && unknown)
            return dn_fail(DANAUS_EINVAL, "cannot infer the sizes of both '%s' and '%s'",
                           unknown->label, part->label);
        if (part->size == 0)
            unknown = part;
        else if (__builtin_mul_overflow(known, part->size, &known))
            return dn_fail(DANAUS_EINVAL, "the parts of '%s' are too large to count", whole->label);
    }
    if (unknown ? whole->size % known != 0 : whole->size != known)
        return dn_fail(DANAUS_EINVAL, "cannot split '%s', of size %zu: the sizes given make %zu",
                       whole->label, whole->size, known);
    if (unknown)
        unknown->size = whole->size / known;
    return DANAUS_OK;
}

danaus_status danaus_shape_split(const danaus_shape *shape, const char *label,
                                 const char *const *labels, const size_t *sizes, size_t part_count,
                                 danaus_shape *result) {
    size_t axis;
    danaus_status status = find(shape, label, &axis);
    if (status == DANAUS_OK)
        status = check_dim_count(part_count);
    if (status == DANAUS_OK)
        status = check_dim_count(shape->dim_count - 1 + part_count);
    if (status != DANAUS_OK)
        return status;
    danaus_shape split = *shape;
    replace_axis(&split, axis, part_count);
    danaus_dim *parts = &split.dims[axis];
    for (size_t part = 0; part < part_count; part++)
        parts[part] = (danaus_dim){.label = labels[part], .size = sizes[part]};
    status = infer_size(&shape->dims[axis], parts, part_count);
    if (status != DANAUS_OK)
        return status;
    lay_out_row_major(parts, part_count, shape->dims[axis].stride);
    return publish(&split, result);
}

danaus_status danaus_shape_flatten(const danaus_shape *shape, const char *label,
                                   danaus_shape *result) {
    size_t count = 1;
    for (size_t axis = shape->dim_count; axis-- > 0;) {
        const danaus_dim *dim = &shape->dims[axis];
        if (dim->size > 1 && dim->stride != count)
            return dn_fail(DANAUS_EINVAL,
                           "cannot flatten ranks that are not contiguous: '%s' has a stride of "
                           "%zu, where %zu is needed",
                           dim->label, dim->stride, count);
        count *= dim->size;
    }
    danaus_shape flat = {.offset = shape->offset, .dim_count = 1, .dims = {{label, count, 1}}};
    return publish(&flat, result);
}

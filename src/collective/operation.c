#include "collective/operation.h"

#include <math.h>
#include <stdio.h>

#include "base/error.h"
#include "base/thread.h"

enum { PENDING, AWAITED, DONE };

/* How many arrays a collective takes, where that is not a plain number. */
enum { ONE_OR_NONE = -1, ONE_A_MEMBER = -2, ONE_A_SUBTREE = -3 };

static const struct {
    const char *name;
    int inputs;
    int outputs;
    bool reduces;
} collectives[DN_COLLECTIVES] = {
    [DN_BARRIER] = {"barrier", 0, 0, false},
    [DN_ALLREDUCE] = {"allreduce", ONE_OR_NONE, 1, true},
    [DN_ALLREDUCE_TREE] = {"allreduce_tree", ONE_A_SUBTREE, 1, true},
    [DN_ALLREDUCE_QUANTIZED] = {"allreduce_quantized", ONE_OR_NONE, 1, true},
    [DN_REDUCE_SCATTER] = {"reduce_scatter", ONE_A_MEMBER, 1, true},
    [DN_ALLGATHER] = {"allgather", 1, ONE_A_MEMBER, false},
    [DN_ALLTOALL] = {"alltoall", ONE_A_MEMBER, ONE_A_MEMBER, false},
    [DN_BROADCAST] = {"broadcast", 0, 1, false},
    [DN_SEND] = {"send", 1, 0, false},
    [DN_RECEIVE] = {"recv", 0, 1, false},
};

const char *dn_collective_name(dn_collective kind) {
    return collectives[kind].name;
}

bool dn_collective_reduces(dn_collective kind) {
    return collectives[kind].reduces;
}

static danaus_status check_count(const char *what, size_t count, int rule, size_t members) {
    size_t most = rule == ONE_OR_NONE     ? 1
                  : rule == ONE_A_MEMBER  ? members
                  : rule == ONE_A_SUBTREE ? DN_MAX_PARTS
                                          : (size_t)rule;
    bool fewer_will_do = rule == ONE_OR_NONE || rule == ONE_A_SUBTREE;
    if (count == most || (count < most && fewer_will_do))
        return DANAUS_OK;
    return dn_fail(DANAUS_EINVAL, "it takes %s%zu %s, not %zu", fewer_will_do ? "at most " : "",
                   most, what, count);
}

static danaus_status check_pair(dn_span input, dn_span output) {
    if (input.size != output.size)
        return dn_fail(DANAUS_EINVAL, "an input has %zu bytes, and its output %zu", input.size,
                       output.size);
    uintptr_t from = (uintptr_t)input.data, to = (uintptr_t)output.data;
    if (from != to && from < to + output.size && to < from + input.size)
        return dn_fail(DANAUS_EINVAL, "an input and its output overlap without being the same");
    return DANAUS_OK;
}

static bool holds_elements(const dn_span *spans, size_t count, dn_dtype dtype) {
    for (size_t i = 0; i < count; i++)
        if (spans[i].size && (spans[i].size | (uintptr_t)spans[i].data) % dn_dtype_size(dtype))
            return false;
    return true;
}

static danaus_status check_reduction(const dn_operation *operation) {
    dn_dtype dtype = operation->dtype;
    dn_reduction reduction = operation->reduction;
    if (dtype >= DN_DTYPES || reduction >= DN_REDUCTIONS)
        return dn_fail(DANAUS_EINVAL, "there is no such type or reduction");
    bool adds_floats = dn_dtype_is_float(dtype) && dn_reduction_adds(reduction);
    bool possible = dn_dtype_is_float(dtype) ? reduction < DN_BIT_AND : reduction != DN_AVERAGE;
    if (operation->kind == DN_ALLREDUCE_TREE)
        possible = adds_floats;
    if (operation->kind == DN_ALLREDUCE_QUANTIZED)
        possible = adds_floats && dn_dtype_has_kernels(dtype);
    if (!possible)
        return dn_fail(DANAUS_EINVAL, "it cannot take the %s of %s", dn_reduction_name(reduction),
                       dn_dtype_name(dtype));
    if (!isfinite(operation->scale) || !isfinite(operation->weight) || operation->weight < 0)
        return dn_fail(DANAUS_EINVAL,
                       "the scale (%g) must be finite, and the weight (%g) finite "
                       "and not negative",
                       operation->scale, operation->weight);
    if (operation->scale != 1 && (!adds_floats || operation->kind == DN_ALLREDUCE_TREE))
        return dn_fail(DANAUS_EINVAL, "only a plain floating-point sum takes a scale");
    if (!holds_elements(operation->inputs, operation->input_count, dtype) ||
        !holds_elements(operation->outputs, operation->output_count, dtype))
        return dn_fail(DANAUS_EINVAL, "an array is not whole, aligned elements of %s",
                       dn_dtype_name(dtype));
    return DANAUS_OK;
}

static danaus_status check_subtrees(const dn_operation *operation) {
    if (!operation->leaves || operation->leaves > DN_MAX_LEAVES)
        return dn_fail(DANAUS_EINVAL, "a tree has from 1 to %d leaves, not %u", DN_MAX_LEAVES,
                       operation->leaves);
    for (size_t i = 0; i < operation->input_count; i++) {
        dn_subtree part = operation->subtrees[i];
        if (!dn_is_subtree(part, operation->leaves))
            return dn_fail(DANAUS_EINVAL, "leaves %u to %u are not a subtree of %u leaves",
                           part.start, part.stop, operation->leaves);
    }
    return DANAUS_OK;
}

static danaus_status check_arrays(const dn_operation *operation, size_t members, size_t rank) {
    const dn_span *inputs = operation->inputs, *outputs = operation->outputs;
    switch (operation->kind) {
    case DN_REDUCE_SCATTER:
        return check_pair(inputs[rank], outputs[0]);
    case DN_ALLGATHER:
        return check_pair(inputs[0], outputs[rank]);
    case DN_ALLTOALL:
        return check_pair(inputs[rank], outputs[rank]);
    case DN_BROADCAST:
    case DN_SEND:
    case DN_RECEIVE:
        if (operation->peer >= members)
            return dn_fail(DANAUS_EINVAL, "there is no member %zd among %zu", operation->peer,
                           members);
        if (operation->peer == rank && dn_operation_is_message(operation))
            return dn_fail(DANAUS_EINVAL, "member %zu is this one", rank);
        return DANAUS_OK;
    default:
        for (size_t i = 0; i < operation->input_count; i++)
            if (check_pair(inputs[i], outputs[0]))
                return DANAUS_EINVAL;
        return DANAUS_OK;
    }
}

danaus_status dn_operation_check(const dn_operation *operation, size_t members, size_t rank) {
    dn_collective kind = operation->kind;
    if (kind >= DN_COLLECTIVES)
        return dn_fail(DANAUS_EINVAL, "there is no collective number %u", kind);
    if (operation->ready && (kind == DN_BARRIER || dn_operation_is_message(operation)))
        return dn_fail(DANAUS_EINVAL, "%s takes no memory of a GPU", collectives[kind].name);
    if (check_count("inputs", operation->input_count, collectives[kind].inputs, members) ||
        check_count("outputs", operation->output_count, collectives[kind].outputs, members) ||
        (collectives[kind].reduces && check_reduction(operation)) ||
        (kind == DN_ALLREDUCE_TREE && check_subtrees(operation)) ||
        check_arrays(operation, members, rank))
        return dn_fail(DANAUS_EINVAL, "%s: %s", collectives[kind].name, danaus_last_error());
    return DANAUS_OK;
}

void dn_operation_reset(dn_operation *operation) {
    operation->outcome = (dn_outcome){.finite = true};
    operation->next = NULL;
    operation->moved = 0;
    atomic_init(&operation->state, PENDING);
}

bool dn_operation_is_done(const dn_operation *operation) {
    return atomic_load(&operation->state) == DONE;
}

danaus_status dn_operation_wait(dn_operation *operation, uint64_t deadline_ns) {
    for (;;) {
        uint32_t state = PENDING;
        if (!atomic_compare_exchange_strong(&operation->state, &state, AWAITED) && state == DONE)
            return DANAUS_OK;
        danaus_status status = dn_futex_wait(&operation->state, AWAITED, deadline_ns);
        if (status)
            return status;
    }
}

void dn_operation_finish(dn_operation *operation, danaus_status status) {
    dn_outcome *outcome = &operation->outcome;
    outcome->status = status;
    if (status)
        snprintf(outcome->message, sizeof outcome->message, "%s failed: %s",
                 dn_collective_name(operation->kind), danaus_last_error());
    /* The owner may free the operation at once, but waking only uses the address. */
    if (atomic_exchange(&operation->state, DONE) == AWAITED)
        dn_futex_wake_all(&operation->state);
}

/* The all-reduce along the fixed tree. A first round tells everyone who holds which subtrees. */
#include <assert.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "collective/algorithms.h"

/* Unfinished sums wait on a stack, one for each level of the tree, a batch of elements at a time.
 */
enum { MAX_DEPTH = 32, BATCH_SIZE = 8192 };
static_assert(MAX_DEPTH * BATCH_SIZE <= DN_SCRATCH_SIZE, "the stack must fit in the scratch");

typedef struct part {
    dn_subtree leaves;
    uint32_t member;
    uint32_t index;
    uint32_t additions; /* how many sums are complete once this part is on the stack */
} part;

typedef struct plan {
    part *parts;
    size_t count;
    size_t most_held;
} plan;

static int by_first_leaf(const void *a, const void *b) {
    uint32_t left = ((const part *)a)->leaves.start, right = ((const part *)b)->leaves.start;
    return (left > right) - (left < right);
}

static void collect_parts(const dn_session *session, plan *tree) {
    size_t capacity = 0;
    for (uint32_t member = 0; member < session->size; member++) {
        const dn_note *note = dn_session_note_of(session, member);
        size_t held = note->inputs;
        held = DN_MIN(held, DN_MAX_PARTS);
        tree->most_held = DN_MAX(tree->most_held, held);
        tree->parts = dn_grow(tree->parts, &capacity, tree->count + held + 1, sizeof(part));
        for (uint32_t i = 0; i < held; i++)
            tree->parts[tree->count++] = (part){note->subtrees[i], member, i, 0};
    }
    if (tree->count)
        qsort(tree->parts, tree->count, sizeof(part), by_first_leaf);
}

static danaus_status order_additions(plan *tree, uint32_t leaves) {
    uint32_t starts[MAX_DEPTH], covered = 0;
    size_t depth = 0;
    for (size_t i = 0; i < tree->count && tree->parts[i].leaves.start <= covered; i++) {
        part *next = &tree->parts[i];
        if (next->leaves.start < covered || !dn_is_subtree(next->leaves, leaves))
            return dn_fail(DANAUS_EPROTOCOL, "leaf %u is in two parts", next->leaves.start);
        starts[depth++] = covered;
        covered = next->leaves.stop;
        for (; depth > 1 && dn_is_subtree((dn_subtree){starts[depth - 2], covered}, leaves);
             depth--)
            next->additions++;
    }
    if (covered < leaves)
        return dn_fail(DANAUS_EPROTOCOL, "no member holds leaf %u of %u", covered, leaves);
    return DANAUS_OK;
}

static void scatter(dn_session *session, size_t owner, dn_piece piece) {
    const dn_operation *operation = session->operation;
    size_t size = dn_session_bytes(session, piece.length);
    uint8_t *to = dn_session_fill(session, owner, operation->input_count * size);
    for (size_t i = 0; i < operation->input_count; i++)
        memcpy(to + i * size, dn_session_element(session, operation->inputs[i], piece.start), size);
}

static const uint8_t *locate(const dn_session *session, const part *wanted, dn_piece piece) {
    if (wanted->member == session->rank)
        return dn_session_element(session, session->operation->inputs[wanted->index], piece.start);
    return dn_session_private(session, wanted->member) +
           wanted->index * dn_session_bytes(session, piece.length);
}

static bool add_batch(const dn_session *session, const plan *tree, dn_piece piece, size_t offset,
                      size_t length, uint8_t *to) {
    static const double unscaled[] = {1, 1};
    dn_dtype dtype = session->operation->dtype;
    const void *stack[MAX_DEPTH];
    size_t depth = 0;
    for (const part *next = tree->parts; next < tree->parts + tree->count; next++) {
        stack[depth++] = locate(session, next, piece) + offset;
        for (size_t i = 0; i < next->additions; i++) {
            size_t left = --depth - 1;
            uint8_t *sum = (uint8_t *)session->channel->scratch + left * BATCH_SIZE;
            dn_reduce(dtype, DN_SUM, &(dn_terms){&stack[left], unscaled, 2, 1}, sum, length);
            stack[left] = sum;
        }
    }
    /* Apart from the last addition, since a member that holds the whole tree has rounded that. */
    return dn_reduce(dtype, DN_SUM, &(dn_terms){stack, unscaled, 1, session->divisor}, to, length);
}

static void combine(dn_session *session, dn_piece piece, void *context) {
    const plan *tree = context;
    dn_operation *operation = session->operation;
    size_t size = dn_session_bytes(session, piece.length);
    uint8_t *result = dn_session_fill(session, session->rank, size);
    bool finite = true;
    for (size_t offset = 0; offset < size; offset += BATCH_SIZE) {
        size_t length = DN_MIN(BATCH_SIZE, size - offset) / dn_session_bytes(session, 1);
        finite &= add_batch(session, tree, piece, offset, length, result + offset);
    }
    operation->outcome.finite &= finite;
    for (size_t i = 0; !finite && i < tree->count; i++)
        if (!dn_is_finite(operation->dtype, locate(session, &tree->parts[i], piece), piece.length))
            operation->outcome.nonfinite |= dn_member_bit(tree->parts[i].member);
}

danaus_status dn_allreduce_tree(dn_session *session) {
    const dn_operation *operation = session->operation;
    for (size_t i = 0; i < operation->input_count; i++)
        dn_session_note(session)->subtrees[i] = operation->subtrees[i];
    danaus_status status = dn_session_exchange(session);
    if (status)
        return status;
    plan tree = {0};
    collect_parts(session, &tree);
    status = order_additions(&tree, operation->leaves);
    dn_scheme scheme = {.unit = DN_CACHE_LINE / dn_session_bytes(session, 1),
                        .unit_size = DN_CACHE_LINE * tree.most_held,
                        .scatter = scatter,
                        .combine = combine,
                        .gather = dn_gather_elements,
                        .context = &tree};
    if (!status)
        status = dn_scatter_and_gather(session, &scheme);
    free(tree.parts);
    return status;
}

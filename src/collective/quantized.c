/* The all-reduce in 8 bits, with error feedback.
 *
 * Values are rounded twice: on the way to a piece's owner, and as the result on the way back. The
 * owner's own input is not rounded, so its residual for that piece is free to take the loss of the
 * second rounding. Thus nothing is lost for good. */
#include <stdalign.h>
#include <string.h>

#include "base/memory.h"
#include "collective/algorithms.h"
#include "collective/kernels.h"

typedef struct batch {
    alignas(DN_CACHE_LINE) float values[DN_BLOCK_LENGTH];
} batch;

static size_t blocks_in(dn_piece piece) {
    return (piece.length + DN_BLOCK_LENGTH - 1) / DN_BLOCK_LENGTH;
}

static dn_piece block_of(dn_piece piece, size_t index) {
    size_t skipped = index * DN_BLOCK_LENGTH;
    return (dn_piece){piece.start + skipped, DN_MIN(DN_BLOCK_LENGTH, piece.length - skipped)};
}

/* Loads `scale * (input + residual)`, padded with zeros. */
static void load_input(const dn_session *session, dn_piece block, double scale, batch *to) {
    dn_operation *operation = session->operation;
    if (block.length < DN_BLOCK_LENGTH)
        *to = (batch){0};
    dn_widen(operation->dtype, dn_session_element(session, operation->inputs[0], block.start),
             to->values, block.length);
    const void *arrays[] = {to->values,
                            operation->residual ? operation->residual + block.start : NULL};
    dn_terms terms = {arrays, (double[]){scale, scale}, operation->residual ? 2 : 1, 1};
    if (!dn_sum(DN_FLOAT32, &terms, to->values, block.length))
        operation->outcome.nonfinite |= dn_member_bit(session->rank);
}

static void keep_loss(const dn_session *session, dn_piece block, const batch *loss, double factor) {
    if (!session->operation->next_residual)
        return;
    dn_terms terms = {(const void *[]){loss->values}, &factor, 1, 1};
    dn_sum(DN_FLOAT32, &terms, session->operation->next_residual + block.start, block.length);
}

static void scatter(dn_session *session, size_t owner, dn_piece piece) {
    if (!session->operation->input_count)
        return;
    const dn_kernels *kernels = dn_usable_kernels(0);
    size_t count = blocks_in(piece);
    dn_block *blocks = (dn_block *)dn_session_fill(session, owner, count * sizeof *blocks);
    for (size_t i = 0; i < count; i++) {
        batch input;
        load_input(session, block_of(piece, i), 1, &input);
        kernels->quantize(input.values, &blocks[i]);
        keep_loss(session, block_of(piece, i), &input, 1);
    }
}

static void combine(dn_session *session, dn_piece piece, void *context) {
    (void)context;
    const dn_kernels *kernels = dn_usable_kernels(0);
    bool contributes = session->operation->input_count;
    double own_share = session->scales[session->rank] / session->divisor;
    size_t count = blocks_in(piece);
    dn_block *results =
        (dn_block *)dn_session_fill(session, session->rank, count * sizeof *results);
    for (size_t i = 0; i < count; i++) {
        batch sum;
        if (contributes)
            load_input(session, block_of(piece, i), own_share, &sum);
        else
            sum = (batch){0};
        for (size_t member = 0; member < session->size; member++)
            if (member != session->rank && dn_session_contributes(session, member))
                kernels->accumulate((const dn_block *)dn_session_private(session, member) + i,
                                    (float)(session->scales[member] / session->divisor),
                                    sum.values);
        kernels->quantize(sum.values, &results[i]);
        if (contributes)
            keep_loss(session, block_of(piece, i), &sum, own_share != 0 ? 1 / own_share : 0);
    }
}

static void gather(dn_session *session, const uint8_t *result, dn_piece piece) {
    const dn_kernels *kernels = dn_usable_kernels(0);
    dn_operation *operation = session->operation;
    for (size_t i = 0; i < blocks_in(piece); i++) {
        dn_piece block = block_of(piece, i);
        batch sum = {0};
        kernels->accumulate((const dn_block *)result + i, 1, sum.values);
        operation->outcome.finite &= dn_narrow(
            operation->dtype, sum.values,
            dn_session_element(session, operation->outputs[0], block.start), block.length);
    }
}

danaus_status dn_allreduce_quantized(dn_session *session) {
    const dn_operation *operation = session->operation;
    /* A member that gives nothing still owes what it owed. */
    if (!operation->input_count && operation->next_residual) {
        size_t size = operation->outputs[0].size / dn_session_bytes(session, 1) * sizeof(float);
        if (operation->residual)
            memmove(operation->next_residual, operation->residual, size);
        else
            memset(operation->next_residual, 0, size);
    }
    dn_scheme scheme = {DN_BLOCK_LENGTH, sizeof(dn_block), scatter, combine, gather, NULL};
    return dn_scatter_and_gather(session, &scheme);
}

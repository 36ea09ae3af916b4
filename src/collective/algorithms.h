/* The collectives, each a few rounds of a session. */
#ifndef DN_COLLECTIVE_ALGORITHMS_H
#define DN_COLLECTIVE_ALGORITHMS_H

#include "collective/session.h"

danaus_status dn_allreduce(dn_session *session);
danaus_status dn_allreduce_tree(dn_session *session);
danaus_status dn_allreduce_quantized(dn_session *session);
danaus_status dn_reduce_scatter(dn_session *session);
danaus_status dn_allgather(dn_session *session);
danaus_status dn_alltoall(dn_session *session);
danaus_status dn_broadcast(dn_session *session);

/* A run of an array's elements. */
typedef struct dn_piece {
    size_t start;
    size_t length;
} dn_piece;

/* How one kind of all-reduce treats a piece. */
typedef struct dn_scheme {
    /* Pieces are multiples of `unit` elements, each of which needs `unit_size` bytes of a region.
     */
    size_t unit;
    size_t unit_size;
    /* Sends this member's input to the piece's owner. */
    void (*scatter)(dn_session *session, size_t owner, dn_piece piece);
    /* Combines what all sent, and publishes the result. */
    void (*combine)(dn_session *session, dn_piece piece, void *context);
    /* Writes a published result to the output. */
    void (*gather)(dn_session *session, const uint8_t *result, dn_piece piece);
    void *context;
} dn_scheme;

/* A reduce-scatter and an all-gather, pipelined: a round carries the inputs of one chunk and the
 * results of the one before. Each member moves about twice the array, whatever their number. */
danaus_status dn_scatter_and_gather(dn_session *session, const dn_scheme *scheme);
/* A scheme's `gather` for results that are plain elements. */
void dn_gather_elements(dn_session *session, const uint8_t *result, dn_piece piece);

static inline size_t dn_session_bytes(const dn_session *session, size_t elements) {
    return elements * dn_dtype_size(session->operation->dtype);
}

static inline uint8_t *dn_session_element(const dn_session *session, dn_span array, size_t index) {
    return (uint8_t *)array.data + dn_session_bytes(session, index);
}

#endif /* DN_COLLECTIVE_ALGORITHMS_H */

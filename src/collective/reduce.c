/* Reductions in the order of the members' ranks. */
#include <string.h>

#include "base/memory.h"
#include "collective/algorithms.h"

/* Up to this many bytes from all the others, a saved round is worth more than the shared work. */
enum { DIRECT_LIMIT = 1 << 17, DIRECT_LIMIT_AFAR = 1 << 16 };
/* Small enough that a chunk is still in the core's cache when it is read back. */
enum { DIRECT_CHUNK = 1 << 18 };

static size_t length_of(const dn_session *session, dn_span array) {
    return array.size / dn_session_bytes(session, 1);
}

static dn_piece piece_of(size_t length, size_t start, size_t most) {
    return (dn_piece){start, start < length ? DN_MIN(most, length - start) : 0};
}

static void expect_result(dn_session *session, size_t owner, dn_piece piece) {
    dn_span output = session->operation->outputs[0];
    if (piece.length)
        dn_session_expect(session, owner,
                          (dn_span){dn_session_element(session, output, piece.start),
                                    dn_session_bytes(session, piece.length)});
}

danaus_status dn_scatter_and_gather(dn_session *session, const dn_scheme *scheme) {
    size_t length = length_of(session, session->operation->outputs[0]);
    size_t units_each =
        (length + scheme->unit * session->size - 1) / (scheme->unit * session->size);
    units_each = DN_MIN(units_each, dn_session_widest_stride(session) / scheme->unit_size);
    size_t each = units_each * scheme->unit, chunk = each * session->size;
    session->layout.stride = units_each * scheme->unit_size;

    for (size_t start = 0;; start += chunk) {
        for (size_t owner = 0; owner < session->size; owner++) {
            dn_piece piece = piece_of(length, start + owner * each, each);
            if (piece.length && owner != session->rank)
                scheme->scatter(session, owner, piece);
            if (start && scheme->gather == dn_gather_elements)
                expect_result(session, owner, piece_of(length, start - chunk + owner * each, each));
        }
        danaus_status status = dn_session_exchange(session);
        if (status)
            return status;
        for (size_t owner = 0; start && owner < session->size; owner++) {
            dn_piece piece = piece_of(length, start - chunk + owner * each, each);
            if (piece.length && owner != session->rank && !dn_session_landed(session, owner))
                scheme->gather(session, dn_session_public(session, owner), piece);
        }
        if (start >= length)
            return DANAUS_OK;
        dn_piece own = piece_of(length, start + session->rank * each, each);
        if (own.length) {
            scheme->combine(session, own, scheme->context);
            const uint8_t *result =
                dn_session_fill(session, session->rank, session->layout.used[session->rank]);
            scheme->gather(session, result, own);
        }
    }
}

void dn_gather_elements(dn_session *session, const uint8_t *result, dn_piece piece) {
    memcpy(dn_session_element(session, session->operation->outputs[0], piece.start), result,
           dn_session_bytes(session, piece.length));
}

static void send_piece(dn_session *session, size_t member, dn_span array, dn_piece piece) {
    size_t size = dn_session_bytes(session, piece.length);
    if (size)
        dn_session_send(session, member, dn_session_element(session, array, piece.start), size);
}

/* Reduces `own` and what the others sent. False if the result is not finite, and then `culprits`
 * gets those whose input is not, provided that `to` is not `own`. */
static bool reduce_inputs(const dn_session *session, const void *own, void *to, size_t length,
                          uint64_t *culprits) {
    const dn_operation *operation = session->operation;
    const void *arrays[DN_MAX_MEMBERS];
    double scales[DN_MAX_MEMBERS];
    uint8_t members[DN_MAX_MEMBERS];
    dn_terms terms = {arrays, scales, 0, session->divisor};
    for (size_t member = 0; member < session->size; member++) {
        if (!dn_session_contributes(session, member))
            continue;
        arrays[terms.count] = member == session->rank ? own : dn_session_private(session, member);
        scales[terms.count] = session->scales[member];
        members[terms.count++] = (uint8_t)member;
    }
    if (dn_reduce(operation->dtype, operation->reduction, &terms, to, length))
        return true;
    for (size_t i = 0; culprits && i < terms.count; i++)
        if (!dn_is_finite(operation->dtype, arrays[i], length))
            *culprits |= dn_member_bit(members[i]);
    return false;
}

static void scatter(dn_session *session, size_t owner, dn_piece piece) {
    if (session->operation->input_count)
        send_piece(session, owner, session->operation->inputs[0], piece);
}

static void combine(dn_session *session, dn_piece piece, void *context) {
    (void)context;
    dn_operation *operation = session->operation;
    const void *own = operation->input_count
                          ? dn_session_element(session, operation->inputs[0], piece.start)
                          : NULL;
    uint8_t *result =
        dn_session_fill(session, session->rank, dn_session_bytes(session, piece.length));
    operation->outcome.finite &=
        reduce_inputs(session, own, result, piece.length, &operation->outcome.nonfinite);
}

/* Everyone publishes its input and reduces them all: one round a chunk. */
static danaus_status allreduce_directly(dn_session *session) {
    dn_operation *operation = session->operation;
    dn_span output = operation->outputs[0];
    size_t length = length_of(session, output), start = 0;
    do {
        dn_piece piece = piece_of(length, start, DIRECT_CHUNK / dn_session_bytes(session, 1));
        size_t size = dn_session_bytes(session, piece.length);
        if (operation->input_count && size)
            memcpy(dn_session_fill(session, session->rank, size),
                   dn_session_element(session, operation->inputs[0], start), size);
        danaus_status status = dn_session_exchange(session);
        if (status || !piece.length)
            return status;
        operation->outcome.finite &=
            reduce_inputs(session, dn_session_public(session, session->rank),
                          dn_session_element(session, output, start), piece.length,
                          &operation->outcome.nonfinite);
        start += piece.length;
    } while (start < length);
    return DANAUS_OK;
}

static bool is_short(const dn_session *session) {
    size_t size = session->operation->outputs[0].size;
    if (dn_session_spans_hosts(session))
        return size <= DIRECT_LIMIT_AFAR / (session->size - 1);
    return session->size <= 2 || size <= DIRECT_LIMIT / (session->size - 1);
}

danaus_status dn_allreduce(dn_session *session) {
    if (is_short(session))
        return allreduce_directly(session);
    dn_scheme scheme = {.unit = DN_CACHE_LINE / dn_session_bytes(session, 1),
                        .unit_size = DN_CACHE_LINE,
                        .scatter = scatter,
                        .combine = combine,
                        .gather = dn_gather_elements};
    return dn_scatter_and_gather(session, &scheme);
}

danaus_status dn_reduce_scatter(dn_session *session) {
    const dn_span *inputs = session->operation->inputs;
    dn_span output = session->operation->outputs[0];
    session->layout.stride = dn_session_widest_stride(session);
    size_t each = session->layout.stride / dn_session_bytes(session, 1), longest = 0, start = 0;
    for (size_t member = 0; member < session->size; member++)
        longest = DN_MAX(longest, length_of(session, inputs[member]));
    do {
        for (size_t member = 0; member < session->size; member++)
            if (member != session->rank)
                send_piece(session, member, inputs[member],
                           piece_of(length_of(session, inputs[member]), start, each));
        danaus_status status = dn_session_exchange(session);
        if (status)
            return status;
        dn_piece piece = piece_of(length_of(session, output), start, each);
        if (piece.length)
            reduce_inputs(session, dn_session_element(session, inputs[session->rank], start),
                          dn_session_element(session, output, start), piece.length, NULL);
        start += each;
    } while (start < longest);
    return DANAUS_OK;
}

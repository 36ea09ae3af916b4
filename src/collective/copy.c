/* The collectives that only move bytes. */
#include <inttypes.h>
#include <string.h>

#include "base/error.h"
#include "base/memory.h"
#include "collective/algorithms.h"

static void send_part(dn_session *session, size_t member, dn_span from, size_t start, size_t most) {
    if (start < from.size)
        dn_session_send(session, member, (const uint8_t *)from.data + start,
                        DN_MIN(most, from.size - start));
}

static void take_part(dn_span to, const uint8_t *from, size_t start, size_t most) {
    if (start < to.size)
        memcpy((uint8_t *)to.data + start, from, DN_MIN(most, to.size - start));
}

static void expect_part(dn_session *session, size_t member, dn_span to, size_t start, size_t most) {
    if (start < to.size)
        dn_session_expect(session, member,
                          (dn_span){(uint8_t *)to.data + start, DN_MIN(most, to.size - start)});
}

static void take_public_part(const dn_session *session, size_t member, dn_span to, size_t start,
                             size_t most) {
    if (member != session->rank && !dn_session_landed(session, member))
        take_part(to, dn_session_public(session, member), start, most);
}

static void copy_own(dn_span to, dn_span from) {
    if (to.data != from.data)
        take_part(to, from.data, 0, from.size);
}

/* Fills each of `arrays` from the member of its index. */
static danaus_status share(dn_session *session, const dn_span *arrays) {
    size_t longest = 0, start = 0;
    for (size_t member = 0; member < session->size; member++)
        longest = DN_MAX(longest, arrays[member].size);
    do {
        send_part(session, session->rank, arrays[session->rank], start, DN_PAYLOAD_SIZE);
        for (size_t member = 0; member < session->size; member++)
            expect_part(session, member, arrays[member], start, DN_PAYLOAD_SIZE);
        danaus_status status = dn_session_exchange(session);
        if (status)
            return status;
        for (size_t member = 0; member < session->size; member++)
            take_public_part(session, member, arrays[member], start, DN_PAYLOAD_SIZE);
        start += DN_PAYLOAD_SIZE;
    } while (start < longest);
    return DANAUS_OK;
}

danaus_status dn_allgather(dn_session *session) {
    const dn_operation *operation = session->operation;
    copy_own(operation->outputs[session->rank], operation->inputs[0]);
    return share(session, operation->outputs);
}

/* The root sends each member a piece of its own, which that member passes on to all in the next
 * round. So no link carries more than twice the array. */
static danaus_status relay(dn_session *session) {
    dn_span array = session->operation->outputs[0];
    size_t root = session->operation->peer, rank = session->rank;
    size_t each = session->layout.stride = dn_session_widest_stride(session);
    size_t chunk = each * session->size;
    for (size_t start = 0; start < array.size + chunk; start += chunk) {
        for (size_t member = 0; member < session->size; member++) {
            if (rank == root && member != root)
                send_part(session, member, array, start + member * each, each);
            if (start && member == rank)
                send_part(session, rank, array, start - chunk + rank * each, each);
            else if (start && rank != root)
                expect_part(session, member, array, start - chunk + member * each, each);
        }
        danaus_status status = dn_session_exchange(session);
        if (status)
            return status;
        if (rank == root)
            continue;
        take_part(array, dn_session_private(session, root), start + rank * each, each);
        for (size_t member = 0; start && member < session->size; member++)
            take_public_part(session, member, array, start - chunk + member * each, each);
    }
    return DANAUS_OK;
}

danaus_status dn_broadcast(dn_session *session) {
    if (dn_session_spans_hosts(session) && session->size > 2 &&
        session->operation->outputs[0].size > DN_PAYLOAD_SIZE)
        return relay(session);
    dn_span arrays[DN_MAX_MEMBERS] = {0};
    arrays[session->operation->peer] = session->operation->outputs[0];
    return share(session, arrays);
}

/* Checks what the others mean to send here, and finds the most that anyone sends to anyone. */
static danaus_status read_sizes(const dn_session *session, size_t *longest) {
    for (size_t member = 0; member < session->size; member++) {
        const uint64_t *sizes = dn_session_note_of(session, member)->sizes;
        size_t room = session->operation->outputs[member].size;
        if (sizes[session->rank] != room)
            return dn_fail(DANAUS_EPROTOCOL,
                           "member %zu sends %" PRIu64 " bytes to member %zu, which expects %zu",
                           member, sizes[session->rank], session->rank, room);
        for (size_t to = 0; to < session->size; to++)
            *longest = DN_MAX(*longest, sizes[to]);
    }
    return DANAUS_OK;
}

danaus_status dn_alltoall(dn_session *session) {
    const dn_span *inputs = session->operation->inputs, *outputs = session->operation->outputs;
    size_t each = session->layout.stride = dn_session_widest_stride(session);
    size_t longest = 0, start = 0;
    for (size_t member = 0; member < session->size; member++)
        dn_session_note(session)->sizes[member] = inputs[member].size;
    copy_own(outputs[session->rank], inputs[session->rank]);
    do {
        for (size_t member = 0; member < session->size; member++)
            if (member != session->rank)
                send_part(session, member, inputs[member], start, each);
        danaus_status status = dn_session_exchange(session);
        if (!status && !start)
            status = read_sizes(session, &longest);
        if (status)
            return status;
        for (size_t member = 0; member < session->size; member++)
            if (member != session->rank)
                take_part(outputs[member], dn_session_private(session, member), start, each);
        start += each;
    } while (start < longest);
    return DANAUS_OK;
}

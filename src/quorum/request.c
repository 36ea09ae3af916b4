#include "quorum/request.h"

#include <errno.h>
#include <poll.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"

#define REDIAL_NS (20 * DN_MILLISECOND)

danaus_status dn_request_init(dn_request *request, const char *address, const char *key_file,
                              uint8_t type, dn_presence *presence) {
    *request = (dn_request){0};
    if (presence) {
        if (presence->name.size > DN_MAX_NAME || presence->data.size > DN_MAX_ROLL_DATA)
            return dn_fail(DANAUS_EINVAL, "a replica_id may take %d bytes, and its data %u",
                           DN_MAX_NAME, DN_MAX_ROLL_DATA);
        dn_codec codec = dn_encoder(&request->question);
        size_t begin = dn_frame_begin(&request->question, type);
        dn_code_version(&codec);
        dn_code_presence(&codec, presence);
        dn_frame_end(&request->question, begin, 0);
    }
    return dn_dialler_init(&request->dialler, address, key_file);
}

void dn_request_fini(dn_request *request) {
    dn_channel_close(&request->channel);
    dn_buffer_free(&request->question);
}

static danaus_status open_answer(dn_reader *answer) {
    uint8_t type = dn_get_u8(answer);
    if (type == DN_SAY_ROLL)
        return DANAUS_OK;
    dn_get_u8(answer);
    return dn_fail(DANAUS_EPROTOCOL, "the Lighthouse refused the request: %s", dn_get_text(answer));
}

/* Closes the channel if it is worth another try. */
static danaus_status receive(dn_request *request) {
    dn_channel *channel = &request->channel;
    danaus_status status = dn_channel_read(channel, &request->has_more);
    if (dn_stream_ready(channel->stream) && !request->connected) {
        request->connected = true;
        dn_channel_write(channel, &request->question);
    }
    if (status == DANAUS_EPEER && !request->connected) {
        dn_channel_close(channel);
        return DANAUS_OK;
    }
    return status ? dn_fail(status, "cannot ask the Lighthouse: %s", danaus_last_error())
                  : DANAUS_OK;
}

danaus_status dn_request_wait(dn_request *request, uint64_t deadline_ns, dn_reader *answer) {
    dn_channel *channel = &request->channel;
    for (uint64_t dial_ns = 0;;) {
        if (!channel->stream && dn_now_ns() >= dial_ns) {
            dn_dialler_dial(&request->dialler, channel);
            dial_ns = dn_deadline_ns(REDIAL_NS);
        }
        struct pollfd watched = {dn_channel_fd(channel),
                                 dn_channel_flush(channel) ? POLLIN | POLLOUT : POLLIN, 0};
        uint64_t until_ns = channel->stream ? deadline_ns : DN_MIN(deadline_ns, dial_ns);
        if (!request->has_more && poll(&watched, 1, dn_poll_timeout_ms(until_ns)) < 0 &&
            errno == EINTR)
            return DANAUS_EINTR;
        danaus_status status = watched.revents || request->has_more ? receive(request) : DANAUS_OK;
        if (status || (request->connected && !request->question.size))
            return status;
        if (dn_channel_next(channel, answer))
            return open_answer(answer);
        if (dn_now_ns() >= deadline_ns)
            return dn_fail(DANAUS_ETIMEDOUT, "timed out waiting for %s at %s",
                           request->connected ? "a quorum from the Lighthouse" : "a Lighthouse",
                           request->dialler.address.text);
    }
}

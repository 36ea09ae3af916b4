#include "rma/words.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "link/guard.h"
#include "link/local.h"

dn_rma_talk dn_rma_talk_over(int socket, dn_stream *stream) {
    return (dn_rma_talk){socket, {.stream = stream, .max_frame = sizeof(dn_rma_word)}};
}

int dn_rma_talk_fd(const dn_rma_talk *talk) {
    return talk->socket >= 0 ? talk->socket : dn_channel_fd(&talk->channel);
}

void dn_rma_talk_close(dn_rma_talk *talk) {
    dn_guard_close(talk->socket);
    dn_channel_close(&talk->channel);
}

bool dn_rma_say(dn_rma_talk *talk, const dn_rma_word *word, int region) {
    if (talk->socket >= 0)
        return dn_local_send(talk->socket, word, sizeof *word, &region, region >= 0) >= 0;
    dn_channel_put(&talk->channel, word, sizeof *word);
    return !dn_channel_flush(&talk->channel);
}

static int hear_locally(int socket, dn_rma_word *word, int *region) {
    int fds[DN_LOCAL_MAX_FDS];
    size_t count;
    ssize_t size = dn_local_receive(socket, word, sizeof *word, fds, &count);
    if (size < 0 && errno == EAGAIN)
        return 0;
    if (size == sizeof *word && count == (size_t)(word->verb == DN_RMA_GRANT)) {
        *region = count ? fds[0] : -1;
        return 1;
    }
    for (size_t i = 0; i < count; i++)
        close(fds[i]);
    return -1;
}

int dn_rma_hear(dn_rma_talk *talk, dn_rma_word *word, int *region) {
    *region = -1;
    if (talk->socket >= 0)
        return hear_locally(talk->socket, word, region);
    dn_reader frame;
    if (!dn_channel_next(&talk->channel, &frame)) {
        bool more;
        danaus_status status = dn_channel_read(&talk->channel, &more);
        if (!dn_channel_next(&talk->channel, &frame))
            return status ? -1 : 0;
    }
    dn_get_bytes(&frame, word, sizeof *word);
    return frame.failed || !memchr(word->windows.text, 0, sizeof word->windows.text) ? -1 : 1;
}

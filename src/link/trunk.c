/* Records over one stream. Nothing here keeps the node's lock for long: past a budget, the rest
 * waits for the loop's next turn. */
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <sys/socket.h>

#include "base/error.h"
#include "link/line.h"

enum { READ_BUDGET = 1 << 20, WRITE_BUDGET = 512 * 1024 };

static void enlist(dn_list *list, dn_list *entry) {
    if (dn_list_is_empty(entry))
        dn_list_append(list, entry);
}

static bool hear(void *context, const dn_record *record) {
    dn_trunk *trunk = context;
    if (!trunk->line != (record->kind == DN_RECORD_HELLO))
        return false;
    if (trunk->line)
        dn_line_hear(trunk, record);
    else
        dn_handshake_hear(trunk, &record->hello);
    return trunk->stream != NULL;
}

static danaus_status read_some(dn_trunk *trunk, size_t *got) {
    danaus_bytes space = dn_decoder_space(&trunk->decoder);
    danaus_status status = dn_stream_read(trunk->stream, space.data, space.size, got);
    if (status || !*got)
        return status;
    trunk->board->traffic.bytes_received += *got;
    /* Any byte shows that the peer lives, so bulk cannot make it seem silent (M3). */
    if (trunk->line)
        trunk->line->session.heard_ns = dn_now_ns();
    if (dn_decoder_take(&trunk->decoder, *got, hear, trunk) || !trunk->stream)
        return DANAUS_OK;
    return dn_fail(DANAUS_EPROTOCOL, "%s sent a malformed record",
                   dn_stream_about(trunk->stream)->peer.text);
}

void dn_trunk_read(dn_trunk *trunk) {
    dn_list_remove(&trunk->unread);
    for (size_t total = 0, got = 1; got && trunk->stream; total += got) {
        if (total >= READ_BUDGET) {
            enlist(&trunk->board->unread, &trunk->unread);
            dn_loop_alarm(trunk->board->station.loop, 0);
            return;
        }
        danaus_status status = read_some(trunk, &got);
        if (status)
            dn_trunk_fail(trunk, status, false);
    }
}

/* A stream that has failed shows it when it is read. */
void dn_trunk_write(dn_trunk *trunk) {
    for (size_t total = 0; total < WRITE_BUDGET;) {
        struct iovec parts[2];
        dn_encoder_peek(&trunk->encoder, parts);
        parts[0].iov_len = DN_MIN(parts[0].iov_len, WRITE_BUDGET);
        size_t size = parts[0].iov_len + parts[1].iov_len, taken = 0;
        if (size)
            (void)dn_stream_write(trunk->stream, parts, parts[1].iov_len ? 2 : 1, &taken);
        else if (dn_stream_pending(trunk->stream))
            (void)dn_stream_advance(trunk->stream);
        if (taken)
            dn_encoder_consume(&trunk->encoder, taken);
        trunk->board->traffic.bytes_sent += taken;
        total += taken;
        if (!size || taken < size) {
            dn_list_remove(&trunk->unwritten);
            return;
        }
    }
    dn_loop_alarm(trunk->board->station.loop, 0);
}

void dn_trunk_put(dn_trunk *trunk, const dn_record *record) {
    dn_encoder_put(&trunk->encoder, record);
    enlist(&trunk->board->unwritten, &trunk->unwritten);
}

static void advance(dn_trunk *trunk) {
    /* The stream would not tell a refusal, which shows a death, from other errors. */
    int error = 0;
    getsockopt(trunk->watch.fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    danaus_status status = error
                               ? dn_fail(DANAUS_EPEER, "cannot reach %s: %s",
                                         dn_stream_about(trunk->stream)->peer.text, strerror(error))
                               : dn_stream_advance(trunk->stream);
    if (status) {
        dn_trunk_fail(trunk, status, error == ECONNREFUSED || status == DANAUS_EAUTH);
    } else if (dn_stream_ready(trunk->stream)) {
        trunk->ready = true;
        dn_handshake_begin(trunk);
    }
}

static void on_socket(void *context) {
    dn_trunk *trunk = context;
    if (!trunk->ready)
        advance(trunk);
    if (!trunk->ready || !trunk->stream)
        return;
    enlist(&trunk->board->unwritten, &trunk->unwritten);
    dn_trunk_read(trunk);
}

dn_trunk *dn_trunk_open(dn_switchboard *board, dn_stream *stream, uint64_t deadline_ns) {
    dn_trunk *trunk = dn_alloc(1, sizeof *trunk);
    *trunk = (dn_trunk){.board = board,
                        .stream = stream,
                        .watch = {dn_stream_fd(stream), on_socket, trunk, .output = true},
                        .decoder.pool = board->station.pool,
                        .ready = dn_stream_ready(stream),
                        .deadline_ns = deadline_ns};
    trunk->dialled = !trunk->ready;
    /* Nothing can overtake what the kernel has taken, so it gets little ahead of time. */
    setsockopt(trunk->watch.fd, IPPROTO_TCP, TCP_NOTSENT_LOWAT, &(int){WRITE_BUDGET}, sizeof(int));
    dn_encoder_init(&trunk->encoder);
    dn_list_init(&trunk->unwritten);
    dn_list_init(&trunk->unread);
    dn_list_append(&board->strangers, &trunk->entry);
    dn_switchboard_alarm(board, deadline_ns);
    if (dn_loop_add(board->station.loop, &trunk->watch) == DANAUS_OK)
        return trunk;
    dn_trunk_close(trunk);
    return NULL;
}

void dn_trunk_close(dn_trunk *trunk) {
    dn_switchboard *board = trunk->board;
    dn_loop_remove(board->station.loop, &trunk->watch);
    dn_stream_close(trunk->stream);
    trunk->stream = NULL;
    trunk->line = NULL;
    dn_list_remove(&trunk->unwritten);
    dn_list_remove(&trunk->unread);
    dn_list_remove(&trunk->entry);
    dn_list_append(&board->closed, &trunk->entry);
    dn_loop_alarm(board->station.loop, 0);
}

void dn_trunk_free(dn_trunk *trunk) {
    dn_list_remove(&trunk->entry);
    dn_encoder_free(&trunk->encoder);
    dn_decoder_free(&trunk->decoder);
    if (trunk->search)
        explicit_bzero(&trunk->search->key, sizeof trunk->search->key);
    free(trunk->search);
    free(trunk);
}

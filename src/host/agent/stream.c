#include "host/agent/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/time.h>
#include <unistd.h>

#include "base/memory.h"
#include "host/agent/client.h"

enum {
    CHUNK_BYTES = 8 << 10,
    LINE_BYTES = 16 << 10, /* a longer line is streamed in pieces */
    TAIL_BYTES = 16 << 10,
    WRITE_PATIENCE_US = 20000,
};

struct stream {
    watch pipe;
    watch destination;
    dn_header lines_header;
    char *name;
    bool subscribed;
    bool finished;
    uint32_t tail_lines;
    uint64_t read_bytes;
    uint64_t flush_mark; /* a flush needs this much of the pipe passed on */
    bool holds_up_flush;
    dn_buffer unwritten;
    dn_buffer partial_line;
    dn_buffer tail;
    LIST_ENTRY(stream) peers;
};

static LIST_HEAD(, stream) streams;
static size_t unflushed_count;

/* The descriptor is shared with the user's shell, so it cannot be made non-blocking. A write
 * after poll blocks only if another writer got in first, and then the alarm ends it. */
static ssize_t write_without_waiting(int fd, const uint8_t *data, size_t size) {
    if (poll(&(struct pollfd){.fd = fd, .events = POLLOUT}, 1, 0) < 1)
        return 0;
    if (size > PIPE_BUF) {
        const uint8_t *line_end = memrchr(data, '\n', PIPE_BUF);
        size = line_end ? (size_t)(line_end + 1 - data) : PIPE_BUF;
    }
    struct timeval patience = {.tv_usec = WRITE_PATIENCE_US};
    setitimer(ITIMER_REAL, &(struct itimerval){patience, patience}, NULL);
    ssize_t written = write(fd, data, size);
    bool try_again = written < 0 && (errno == EINTR || errno == EAGAIN);
    setitimer(ITIMER_REAL, &(struct itimerval){0}, NULL);
    return try_again ? 0 : written;
}

static void write_out(stream *output) {
    dn_buffer *unwritten = &output->unwritten;
    while (unwritten->size) {
        ssize_t written =
            write_without_waiting(output->destination.fd, unwritten->data, unwritten->size);
        if (!written)
            return;
        /* A full disk or a closed pipe loses output, but does not stop the proc. */
        dn_buffer_consume(unwritten, written < 0 ? unwritten->size : (size_t)written);
    }
}

static void send_lines(stream *output, size_t size) {
    dn_buffer body = {0};
    dn_put_text(&body, output->name);
    bool is_terminated = output->partial_line.data[size - 1] == '\n';
    dn_put_u32(&body, (uint32_t)size + !is_terminated + 1);
    dn_put_bytes(&body, output->partial_line.data, size);
    dn_put_bytes(&body, is_terminated ? "" : "\n", !is_terminated + 1);
    client_send(clients_controller(), output->lines_header, &body);
    dn_buffer_free(&body);
    dn_buffer_consume(&output->partial_line, size);
}

static void take_text(stream *output, char *text, size_t size) {
    /* Lines and tails are C strings. */
    for (char *zero = text; (zero = memchr(zero, '\0', size - (size_t)(zero - text)));)
        *zero = '?';
    if (output->tail_lines) {
        dn_put_bytes(&output->tail, text, size);
        if (output->tail.size > TAIL_BYTES)
            dn_buffer_consume(&output->tail, output->tail.size - TAIL_BYTES);
    }
    if (!output->subscribed)
        return;
    dn_buffer *line = &output->partial_line;
    dn_put_bytes(line, text, size);
    const uint8_t *last_end = memrchr(line->data, '\n', line->size);
    if (last_end)
        send_lines(output, (size_t)(last_end + 1 - line->data));
    else if (line->size >= LINE_BYTES)
        send_lines(output, line->size);
}

static bool read_chunk(stream *output) {
    char chunk[CHUNK_BYTES];
    ssize_t size = read(output->pipe.fd, chunk, sizeof chunk);
    if (size == 0)
        loop_close(&output->pipe);
    if (size <= 0)
        return false;
    output->read_bytes += (size_t)size;
    dn_put_bytes(&output->unwritten, chunk, (size_t)size);
    take_text(output, chunk, (size_t)size);
    write_out(output);
    return true;
}

static uint64_t written_so_far(const stream *output) {
    int in_pipe = 0;
    ioctl(output->pipe.fd, FIONREAD, &in_pipe);
    return output->read_bytes + (uint64_t)in_pipe;
}

/* Reads what the pipe holds now, whatever is waiting to be written. */
static void catch_up(stream *output) {
    uint64_t mark = written_so_far(output);
    while (output->read_bytes < mark && read_chunk(output))
        continue;
}

/* Must follow each change. Frees a stream that has nothing left to do. */
static void update(stream *output) {
    bool behind = output->read_bytes - output->unwritten.size < output->flush_mark;
    unflushed_count = unflushed_count + behind - output->holds_up_flush;
    output->holds_up_flush = behind;

    bool congested = output->subscribed && client_is_congested(clients_controller());
    loop_watch(&output->pipe, output->unwritten.size || congested ? 0 : EPOLLIN);
    loop_watch(&output->destination, output->unwritten.size ? EPOLLOUT : 0);
    if (!output->finished || output->unwritten.size)
        return;
    LIST_REMOVE(output, peers);
    loop_close(&output->destination);
    dn_buffer_free(&output->unwritten);
    dn_buffer_free(&output->partial_line);
    dn_buffer_free(&output->tail);
    free(output->name);
    free(output);
}

static void on_pipe_ready(watch *pipe) {
    stream *output = DN_CONTAINER(pipe, stream, pipe);
    read_chunk(output);
    update(output);
}

static void on_destination_ready(watch *destination) {
    stream *output = DN_CONTAINER(destination, stream, destination);
    write_out(output);
    update(output);
}

stream *stream_open(const dn_spec *spec, bool is_stderr, int destination, int *inlet) {
    int fds[3] = {-1, -1, fcntl(destination, F_DUPFD_CLOEXEC, 0)};
    if (fds[2] < 0 || pipe2(fds, O_CLOEXEC) < 0) {
        dn_close_fds(fds, DN_COUNT(fds));
        return NULL;
    }
    fcntl(fds[0], F_SETFL, O_NONBLOCK);
    *inlet = fds[1];
    stream *output = dn_alloc(1, sizeof *output);
    *output = (stream){
        .pipe = {.fd = fds[0], .on_ready = on_pipe_ready},
        .destination = {.fd = fds[2], .on_ready = on_destination_ready},
        .lines_header = {.kind = is_stderr ? DN_STDERR : DN_STDOUT, .id = spec->id},
        .name = dn_strdup(spec->name),
        .tail_lines = is_stderr ? spec->tail_lines : 0,
    };
    LIST_INSERT_HEAD(&streams, output, peers);
    update(output);
    return output;
}

static void end_partial_line(stream *output) {
    if (output->partial_line.size)
        send_lines(output, output->partial_line.size);
}

void stream_subscribe(stream *output, bool on, pid_t pid, uint64_t window_ns) {
    /* Lines already written go out under the old setting. New ones may be here before the request
     * that turns streaming on, and those must not be dropped. */
    if (output->subscribed)
        catch_up(output);
    if (!on)
        end_partial_line(output);
    output->subscribed = on;
    output->lines_header.pid = pid;
    output->lines_header.value = window_ns;
    update(output);
}

static char *last_lines(const dn_buffer *text, uint32_t count) {
    if (!text->size)
        return dn_strdup("");
    size_t start = text->size - 1;
    while (start && (text->data[start - 1] != '\n' || --count))
        start--;
    return dn_format("%.*s", (int)(text->size - start), text->data + start);
}

char *stream_finish(stream *output) {
    if (!output)
        return dn_strdup("");
    catch_up(output);
    end_partial_line(output);
    loop_close(&output->pipe);
    char *tail = last_lines(&output->tail, output->tail_lines);
    output->finished = true;
    update(output);
    return tail;
}

void streams_resume(void) {
    stream *output;
    LIST_FOREACH (output, &streams, peers)
        if (output->subscribed && !output->finished)
            update(output);
}

void streams_begin_flush(void) {
    for (stream *output = LIST_FIRST(&streams), *next; output; output = next) {
        next = LIST_NEXT(output, peers);
        output->flush_mark = written_so_far(output);
        update(output);
    }
}

bool streams_are_flushed(void) {
    return !unflushed_count;
}

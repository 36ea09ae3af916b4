/* A ready stream, of which one direction moves to RDMA if a trial read works. No call blocks, and
 * one thread calls at a time.
 *
 * The other direction stays on TCP, which so goes on showing a death or a silence. Bytes are sent
 * into buffers that the receiver has posted: no peer ever holds a key to write with (Q3). */
#ifndef DN_RMA_PIPE_H
#define DN_RMA_PIPE_H

#include "link/stream.h"

typedef struct dn_pipe dn_pipe;

/* Tries this host's ports, which may take seconds the first time, so that no pipe has to. */
void dn_pipe_prepare(void);

/* Borrows the stream, which the caller watches in `epoll`, edge-triggered and with `tag` for data.
 * The pipe adds its own descriptors alike. At each event the sender reads and then advances, and
 * the receiver advances and then reads. */
dn_pipe *dn_pipe_new(dn_stream *stream, bool sender, int epoll, void *tag);
/* Gives what is pending a moment to arrive. Ignores NULL. */
void dn_pipe_free(dn_pipe *pipe);

/* As the stream's calls of these names. A failure of the fabric breaks the stream. */
danaus_status dn_pipe_advance(dn_pipe *pipe);
danaus_status dn_pipe_read(dn_pipe *pipe, void *into, size_t size, size_t *got);
danaus_status dn_pipe_write(dn_pipe *pipe, const struct iovec *parts, size_t count, size_t *taken);
/* Whether the path is still being chosen, or bytes that it has taken would be lost by an exit. */
bool dn_pipe_pending(dn_pipe *pipe);

#endif /* DN_RMA_PIPE_H */

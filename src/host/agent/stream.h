/* One output of one process, on its way through a pipe to a descriptor and to the controller.
 *
 * A destination that is not being read holds up the process that writes, never the agent (M3). */
#ifndef DN_AGENT_STREAM_H
#define DN_AGENT_STREAM_H

#include "host/spec.h"

typedef struct stream stream;

/* Copies `destination`, and gives the end for the process in `inlet`. NULL with errno set. */
stream *stream_open(const dn_spec *spec, bool is_stderr, int destination, int *inlet);

/* Sends the controller the lines that are written from now on, as `pid`'s, or stops that. */
void stream_subscribe(stream *output, bool on, pid_t pid, uint64_t window_ns);

/* For when the process is gone. Returns its last lines for the caller to free. What it wrote is
 * still passed on, and then the stream frees itself. `output` may be NULL. */
char *stream_finish(stream *output);

/* For when the controller may have room for lines again. */
void streams_resume(void);

void streams_begin_flush(void);
/* Whether all that was written before the last flush began has been passed on. */
bool streams_are_flushed(void);

#endif /* DN_AGENT_STREAM_H */

/* A tap: the connection on which this member hears one on another host. Never blocks.
 *
 * The hearer dials, so it learns of a death or an abort whatever the other is doing. All that it
 * says is each epoch that it wants. Having nothing else to send, it can tell a silent network from
 * a peer that is slow to read. */
#ifndef DN_COLLECTIVE_TAP_H
#define DN_COLLECTIVE_TAP_H

#include "collective/frame.h"
#include "rma/pipe.h"

typedef struct dn_tap {
    char address[DN_ADDRESS_SIZE];
    const dn_stream_options *options;
    int epoll; /* watches the connection, with this tap as the data of its events */
    dn_intake intake;
    char *loss;    /* how the member was lost in this epoch, or NULL */
    bool cut_off;  /* it was lost, and no connection has been made since */
    bool has_news; /* set this for each event */

    dn_stream *stream;
    dn_pipe *pipe; /* once the stream is established */
    bool wanted;   /* in this epoch */
    dn_buffer requests;
    uint64_t redial_ns;
    uint64_t give_up_ns;
} dn_tap;

/* The options are borrowed. */
dn_tap *dn_tap_new(const char *address, const dn_stream_options *options, int epoll);
/* Ignores NULL. */
void dn_tap_free(dn_tap *tap);

/* A connection that broke is made again in the next epoch, and not before: bytes may be lost. */
void dn_tap_enter(dn_tap *tap, uint64_t epoch);
/* Goes on with asking for this epoch's frames, and returns whether that is done. */
bool dn_tap_ask(dn_tap *tap);
/* Reads as much as the intake has room for. */
void dn_tap_advance(dn_tap *tap);

#endif /* DN_COLLECTIVE_TAP_H */

/* A peer that has the key says anything in place of its hello, and of the messages after that. */
#include <unistd.h>

#include "fuzz.h"
#include "link/channel.h"
#include "link/hello.h"
#include "link/tls.h"

enum { MAX_FRAME = 300, MAX_FLIGHT = 4096 };

static const dn_key KEY = {{1}};

static void deliver(dn_tls *peer, int wire, dn_channel *channel) {
    send(wire, peer->outbound.data, peer->outbound.size, MSG_NOSIGNAL);
    peer->outbound.size = 0;
    bool more;
    dn_channel_read(channel, &more);
    for (dn_reader frame; dn_channel_next(channel, &frame);)
        DN_ASSERT(frame.left <= MAX_FRAME && dn_stream_ready(channel->stream));
}

static void shake_hands(dn_tls *peer, int wire, dn_channel *channel) {
    uint8_t flight[MAX_FLIGHT];
    while (!peer->secure) {
        deliver(peer, wire, channel);
        ssize_t size = recv(wire, flight, sizeof flight, 0);
        peer->inbound = dn_reader_of(flight, (size_t)DN_MAX(size, 0));
        DN_ASSERT(!dn_tls_shake(peer));
    }
    peer->inbound = (dn_reader){0};
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    dn_reader input = dn_reader_of(data, size);
    int wire;
    dn_tls peer = {.key = KEY, .accepting = dn_get_u8(&input) % 2};
    dn_stream_options options = {.purpose = "fuzz", .key = &KEY};
    dn_channel channel = {open_on_wire(!peer.accepting, &options, &wire), .max_frame = MAX_FRAME};
    shake_hands(&peer, wire, &channel);

    /* A sound hello with one byte changed gets further than chance would. */
    dn_buffer said = {0};
    dn_stream_hello_put(&said, &(dn_stream_hello){.purpose = options.purpose, .release = "0"});
    size_t at = dn_get_u8(&input) % said.size;
    said.data[at] ^= dn_get_u8(&input);
    at = dn_get_u8(&input);
    said.size -= DN_MIN(at, said.size);
    for (dn_reader run = dn_reader_of(said.data, said.size); run.left || input.left;
         run = take_run(&input)) {
        DN_ASSERT(!run.left || !dn_tls_write(&peer, run.data, run.left));
        deliver(&peer, wire, &channel);
    }
    dn_buffer_free(&said);
    dn_tls_end(&peer);
    dn_buffer_free(&peer.outbound);
    dn_channel_close(&channel);
    close(wire);
    return 0;
}

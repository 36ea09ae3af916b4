/* Two ends shake hands through a wire that damages, cuts and adds bytes. With different keys,
 * neither may become ready. With one key, each gets just what the other sent, or less. */
#include <string.h>
#include <unistd.h>

#include "fuzz.h"

enum { TURNS = 6, MAX_FLIGHT = 4096 };
enum edit { PASS, FLIP, CUT, ADD, EDITS };

static const char SECRET[] = "for those who have the key";

typedef struct end {
    dn_stream *stream;
    int wire;
    bool spoke;
    size_t heard;
} end;

static void act(end *self, bool shares_key) {
    char text[sizeof SECRET];
    size_t got, taken = 0;
    dn_stream_read(self->stream, text, sizeof text, &got);
    DN_ASSERT(self->heard + got <= sizeof SECRET && !memcmp(text, SECRET + self->heard, got));
    self->heard += got;
    if (!self->spoke)
        dn_stream_write(self->stream, &(struct iovec){(void *)SECRET, sizeof SECRET}, 1, &taken);
    self->spoke |= taken > 0;
    DN_ASSERT(shares_key || !(self->spoke || dn_stream_ready(self->stream)));
}

static void carry(const end *from, const end *to, dn_reader *input) {
    uint8_t flight[MAX_FLIGHT];
    ssize_t received = recv(from->wire, flight, sizeof flight, 0);
    size_t size = (size_t)DN_MAX(received, 0), start = 0;
    DN_ASSERT(!memmem(flight, size, SECRET, sizeof SECRET));
    for (uint8_t edit; (edit = dn_get_u8(input) % EDITS) != PASS;) {
        size_t at = start + dn_get_u32(input) % (size - start + 1);
        if (edit == FLIP && at < size)
            flight[at] ^= dn_get_u8(input);
        if (edit == CUT)
            size = at;
        if (edit == ADD) {
            dn_reader added = take_run(input);
            send(to->wire, flight + start, at - start, MSG_NOSIGNAL);
            send(to->wire, added.data, added.left, MSG_NOSIGNAL);
            start = at;
        }
    }
    send(to->wire, flight + start, size - start, MSG_NOSIGNAL);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    dn_reader input = dn_reader_of(data, size);
    bool shares_key = dn_get_u8(&input) % 2, untouched = size == 1;
    end ends[2] = {0};
    for (size_t i = 0; i < 2; i++) {
        dn_key key = {{shares_key ? 0 : (uint8_t)i}};
        dn_stream_options options = {.purpose = "fuzz", .key = &key};
        ends[i].stream = open_on_wire(i, &options, &ends[i].wire);
    }
    for (size_t turn = 0; turn < TURNS; turn++) {
        act(&ends[turn % 2], shares_key);
        carry(&ends[turn % 2], &ends[1 - turn % 2], &input);
    }
    for (size_t i = 0; i < 2; i++) {
        DN_ASSERT(!shares_key || !untouched || ends[i].heard == sizeof SECRET);
        dn_stream_close(ends[i].stream);
        close(ends[i].wire);
    }
    return 0;
}

/* Each .c file here is a libFuzzer target: see scripts/fuzz. */
#ifndef DN_TEST_FUZZ_H
#define DN_TEST_FUZZ_H

#include <sys/socket.h>

#include "base/error.h"
#include "base/memory.h"
#include "link/stream.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* As many bytes as the next one says, or all that are left. */
static inline dn_reader take_run(dn_reader *input) {
    size_t size = dn_get_u8(input);
    size = DN_MIN(size, input->left);
    return dn_reader_of(dn_get_view(input, size), size);
}

/* A stream whose other end is the bare socket `*wire`. */
static inline dn_stream *open_on_wire(bool accepting, const dn_stream_options *options, int *wire) {
    int ends[2];
    dn_stream *stream;
    DN_ASSERT(!socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends));
    DN_ASSERT(!dn_stream_adopt(ends[0], accepting, options, &stream));
    *wire = ends[1];
    return stream;
}

#endif /* DN_TEST_FUZZ_H */

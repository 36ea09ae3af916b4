#include "link/hello.h"

#include <string.h>

#include "base/error.h"

#define MARK UINT32_C(0x73756e44)

void dn_stream_hello_put(dn_buffer *out, const dn_stream_hello *hello) {
    size_t begin = out->size;
    dn_put_u32(out, 0);
    dn_put_u32(out, MARK);
    dn_put_text(out, hello->purpose);
    dn_put_u32(out, hello->version);
    dn_put_text(out, hello->release);
    dn_put_u64(out, hello->host);
    dn_put_u8(out, hello->clear);
    dn_put_bytes(out, hello->greeting.data, hello->greeting.left);
    uint32_t size = (uint32_t)(out->size - begin - sizeof size);
    memcpy(out->data + begin, &size, sizeof size);
}

danaus_status dn_stream_hello_get(dn_reader in, const dn_stream_hello *ours,
                                  dn_stream_hello *theirs) {
    bool marked = dn_get_u32(&in) == MARK;
    theirs->purpose = dn_get_text(&in);
    theirs->version = dn_get_u32(&in);
    theirs->release = dn_get_text(&in);
    if (!marked || in.failed)
        return dn_fail(DANAUS_EPROTOCOL, "does not greet as Danaus %s does", ours->release);
    if (strcmp(theirs->purpose, ours->purpose) != 0)
        return dn_fail(DANAUS_EPROTOCOL, "speaks the %.40s protocol, not the %s protocol",
                       theirs->purpose, ours->purpose);
    if (theirs->version != ours->version)
        return dn_fail(DANAUS_EPROTOCOL,
                       "speaks version %u of the %s protocol (Danaus %.40s), and we speak version "
                       "%u (Danaus %s)",
                       theirs->version, ours->purpose, theirs->release, ours->version,
                       ours->release);
    theirs->host = dn_get_u64(&in);
    theirs->clear = dn_get_u8(&in);
    theirs->greeting = in;
    return in.failed ? dn_fail(DANAUS_EPROTOCOL, "sent a malformed greeting") : DANAUS_OK;
}

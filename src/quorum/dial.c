#include "quorum/dial.h"

#include "base/clock.h"
#include "quorum/protocol.h"

/* TCP tries again ever more rarely. A new connection finds a mended network sooner, and costs
 * nothing: the Lighthouse does not take a timeout for a death. */
#define SILENCE_NS (4 * DN_SECOND)

danaus_status dn_dialler_init(dn_dialler *dialler, const char *address, const char *key_file) {
    danaus_status status = dn_address_parse(&dialler->address, address);
    return status ? status : dn_key_load(key_file, &dialler->key);
}

danaus_status dn_dialler_dial(const dn_dialler *dialler, dn_channel *channel) {
    bool near =
        dn_address_is_loopback(&dialler->address) || dn_address_is_wildcard(&dialler->address);
    dn_stream_options options = {.purpose = DN_QUORUM_PURPOSE,
                                 .version = DN_QUORUM_VERSION,
                                 .key = &dialler->key,
                                 .silence_ns = near ? 0 : SILENCE_NS};
    channel->max_frame = DN_MAX_FRAME;
    return dn_stream_dial(&dialler->address, &options, &channel->stream);
}

/* What gateways say to each other, and its bytes on one connection. There is no I/O here.
 *
 * A record is its size and its kind, 32 bits each, and then its fields. A large body follows its
 * shipment in chunks, and express records may come between those. */
#ifndef DN_LINK_RECORD_H
#define DN_LINK_RECORD_H

#include <sys/uio.h>

#include "base/wire.h"
#include "link/cargo.h"

/* Of the records, and of the frames within them. */
enum { DN_RECORD_VERSION = 1 };

typedef enum dn_record_kind {
    DN_RECORD_HELLO,
    DN_RECORD_PULSE,
    DN_RECORD_QUERY,
    DN_RECORD_ANSWER,
    DN_RECORD_GOODBYE,
    DN_RECORD_SHIPMENT,
    DN_RECORD_CHUNK, /* the decoder keeps these to itself */
} dn_record_kind;

/* A TCP address that needs no look-up. */
typedef struct dn_packed_address {
    uint8_t ip[16];
    uint32_t version; /* 4, 6, or 0 for no address */
    uint32_t port;
} dn_packed_address;

/* The first record each way, the dialler's first. */
typedef struct dn_hello {
    uint64_t gateway;
    uint64_t epoch;      /* in a reply, 0 says that the session is over */
    uint64_t your_epoch; /* 0 if unknown */
    dn_packed_address address;
} dn_hello;

typedef struct dn_pulse {
    uint64_t delivered[DN_LANES];
    uint64_t awaited[DN_LANES]; /* unless 0, say at once when so many have been delivered */
    uint64_t timeout_ns;        /* the silence that the sender would bear, */
    uint64_t standing;          /* and its right to decide that */
} dn_pulse;

typedef struct dn_query {
    uint64_t site;
    uint64_t hops; /* how much further to pass it on */
} dn_query;

/* With neither a gateway nor a failure, the site is still being waited for. */
typedef struct dn_answer {
    uint64_t site;
    uint64_t gateway;
    dn_packed_address address;
    char failure[256];
} dn_answer;

typedef struct dn_record {
    dn_record_kind kind;
    union {
        dn_hello hello;
        dn_pulse pulse;
        dn_query query;
        dn_answer answer;
        dn_shipment shipment;
    };
} dn_record;

/* The size of the fields of a kind before DN_RECORD_SHIPMENT. */
size_t dn_record_size(dn_record_kind kind);

typedef struct dn_record_header {
    uint32_t size;
    uint32_t kind;
} dn_record_header;

enum { DN_MAX_CHUNK = 256 * 1024, DN_MAX_RECORD = 64 << 20 };

typedef struct dn_encoder {
    dn_buffer express;
    size_t express_sent;
    dn_list freight;
    /* The piece of freight that has begun to leave, which nothing may interrupt. */
    struct iovec piece[2];
    dn_record_header chunk;
} dn_encoder;

void dn_encoder_init(dn_encoder *encoder);
void dn_encoder_free(dn_encoder *encoder);
void dn_encoder_put(dn_encoder *encoder, const dn_record *record);
/* The next bytes to send. Returns their size, which is 0 when there are none. */
size_t dn_encoder_peek(dn_encoder *encoder, struct iovec parts[2]);
/* Of the last peek. */
void dn_encoder_consume(dn_encoder *encoder, size_t size);

/* To start one, zero it and set `pool`, where large bodies go. */
typedef struct dn_decoder {
    dn_pool *pool;
    dn_buffer input;
    dn_shipment pending; /* its body is arriving */
    size_t filled;
    size_t chunk_left;
} dn_decoder;

/* Returns false to stop. The record lasts for the call. */
typedef bool (*dn_record_visit)(void *context, const dn_record *record);

void dn_decoder_free(dn_decoder *decoder);
/* Where to put the next bytes. Memory grows only as they arrive. */
danaus_bytes dn_decoder_space(dn_decoder *decoder);
/* Takes `size` bytes from there. After false, for malformed bytes or a stop, it is of no use. */
bool dn_decoder_take(dn_decoder *decoder, size_t size, dn_record_visit visit, void *context);

#endif /* DN_LINK_RECORD_H */

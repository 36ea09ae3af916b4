/* What an owner of regions and its readers say to each other.
 *
 * On one host a region is a sealed memfd, which comes with its grant. For other hosts it is a
 * window, which the grant names. */
#ifndef DN_RMA_WORDS_H
#define DN_RMA_WORDS_H

#include "link/channel.h"
#include "rma/door.h"

#define DN_RMA_PURPOSE "donor of state"

typedef enum dn_rma_verb {
    DN_RMA_NO_VERB,
    DN_RMA_PIN,     /* reader to owner */
    DN_RMA_REQUEST, /* reader to owner */
    DN_RMA_GRANT,   /* owner to reader */
    DN_RMA_REFUSE,  /* owner to reader */
} dn_rma_verb;

typedef struct dn_rma_word {
    uint64_t verb, key;
    /* Of a grant. */
    uint64_t size, window;
    dn_locator_text windows;
} dn_rma_word;

/* A local socket, or a channel. No call blocks. */
typedef struct dn_rma_talk {
    int socket; /* or -1 */
    dn_channel channel;
} dn_rma_talk;

/* With a socket of -1 and no stream, words wait until the channel is given one. */
dn_rma_talk dn_rma_talk_over(int socket, dn_stream *stream);
int dn_rma_talk_fd(const dn_rma_talk *talk);
void dn_rma_talk_close(dn_rma_talk *talk);

/* `region` is a descriptor to attach on one host, or -1. Returns whether it went. */
bool dn_rma_say(dn_rma_talk *talk, const dn_rma_word *word, int region);
/* Returns 1 for a word, whose `region` is the caller's or -1; 0 if none is there, and only then may
 * the caller wait; -1 if the connection has ended or carries anything else. */
int dn_rma_hear(dn_rma_talk *talk, dn_rma_word *word, int *region);

#endif /* DN_RMA_WORDS_H */

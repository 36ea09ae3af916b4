/* Feeds: the connections on which members on other hosts hear this one. No call waits for a peer.
 *
 * A thread takes in the hearers, tells them of aborts, and sends what a socket had no room for. So
 * neither the program nor a slow hearer can hold back an abort (M3). */
#ifndef DN_COLLECTIVE_FEED_H
#define DN_COLLECTIVE_FEED_H

#include "collective/frame.h"
#include "link/stream.h"

typedef struct dn_feeds dn_feeds;
typedef struct dn_feed dn_feed;

/* Listens on `interface`, and adds the port to the address of `owner`, which it nudges whenever a
 * feed may have become ready to claim, or idle. */
danaus_status dn_feeds_open(const dn_address *interface, dn_stream_options options,
                            dn_transport *owner, dn_feeds **feeds);
/* Says farewell, and lets go of all but what an abort needs. Harmless when repeated. */
void dn_feeds_close(dn_feeds *feeds);
void dn_feeds_free(dn_feeds *feeds);
/* Safe from any thread, and takes no lock. */
void dn_feeds_abort_before(dn_feeds *feeds, uint64_t epoch);

/* The feed to the member of that address, once it has asked for this epoch; else NULL. */
dn_feed *dn_feeds_claim(dn_feeds *feeds, const char *address, uint64_t epoch);
/* Ends all claims. */
void dn_feeds_release(dn_feeds *feeds);

/* Starts to send a frame, unless the last is still under way. The parts are borrowed until the feed
 * is idle, or gives them back. */
bool dn_feed_send(dn_feed *feed, dn_frame head, const void *const parts[DN_PARTS]);
/* Copies what is unsent. A frame is always finished, so the connection outlasts an abort. */
void dn_feed_give_back(dn_feed *feed);
/* Whether the kernel has all that was sent. After a send on a broken connection it never does: the
 * hearer finds the break, and gives up the epoch. */
bool dn_feed_is_idle(dn_feed *feed);

#endif /* DN_COLLECTIVE_FEED_H */

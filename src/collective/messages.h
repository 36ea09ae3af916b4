/* Sends and receives. Those that stand next to each other in the queue move together, so two
 * members may both send first, whatever the size. */
#ifndef DN_COLLECTIVE_MESSAGES_H
#define DN_COLLECTIVE_MESSAGES_H

#include "collective/session.h"

/* Where further messages come from while some are under way. */
typedef struct dn_message_source {
    bool (*has_next)(void *context);
    /* NULL when there is none. */
    dn_operation *(*take_next)(void *context);
    /* Hands back an operation, with danaus_last_error if it failed. */
    void (*finish)(void *context, dn_operation *operation, danaus_status status);
    void *context;
} dn_message_source;

/* Finishes `first` and all that it takes from the source. */
void dn_move_messages(dn_channel *channel, dn_operation *first, const dn_message_source *source);

#endif /* DN_COLLECTIVE_MESSAGES_H */

/* Threads that come and go under one mutex, and timed waits for them. */
#ifndef DN_RMA_CREW_H
#define DN_RMA_CREW_H

#include <stdbool.h>

#include "base/thread.h"

/* A condition whose deadlines are those of dn_now_ns. */
void dn_condition_init(pthread_cond_t *condition);
/* Returns false at the deadline. */
bool dn_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ns);

/* Each thread that leaves joins the one that left before it. Every call needs the mutex. */
typedef struct dn_crew {
    pthread_mutex_t mutex;
    pthread_cond_t left;
    size_t count;
    bool unjoined;
    pthread_t last;
} dn_crew;

void dn_crew_init(dn_crew *crew);
void dn_crew_destroy(dn_crew *crew);
danaus_status dn_crew_hire(dn_crew *crew, const char *name, void *(*run)(void *), void *context);
/* A thread's last act. It lets go of the mutex. */
void dn_crew_leave(dn_crew *crew);
/* Waits until every thread has ended. */
void dn_crew_await(dn_crew *crew);

#endif /* DN_RMA_CREW_H */

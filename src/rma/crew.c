#include "rma/crew.h"

#include <errno.h>

#include "base/clock.h"

void dn_condition_init(pthread_cond_t *condition) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &monotonic);
    pthread_condattr_destroy(&monotonic);
}

bool dn_condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, uint64_t deadline_ns) {
    struct timespec deadline = dn_timespec(deadline_ns);
    if (deadline_ns == DANAUS_FOREVER)
        return pthread_cond_wait(condition, mutex) == 0;
    return pthread_cond_timedwait(condition, mutex, &deadline) != ETIMEDOUT;
}

void dn_crew_init(dn_crew *crew) {
    *crew = (dn_crew){0};
    pthread_mutex_init(&crew->mutex, NULL);
    pthread_cond_init(&crew->left, NULL);
}

void dn_crew_destroy(dn_crew *crew) {
    pthread_cond_destroy(&crew->left);
    pthread_mutex_destroy(&crew->mutex);
}

danaus_status dn_crew_hire(dn_crew *crew, const char *name, void *(*run)(void *), void *context) {
    pthread_t thread;
    danaus_status status = dn_thread_start(&thread, name, run, context);
    crew->count += !status;
    return status;
}

void dn_crew_leave(dn_crew *crew) {
    bool unjoined = crew->unjoined;
    pthread_t before = crew->last;
    crew->unjoined = true;
    crew->last = pthread_self();
    crew->count--;
    pthread_cond_broadcast(&crew->left);
    pthread_mutex_unlock(&crew->mutex);
    if (unjoined)
        pthread_join(before, NULL);
}

void dn_crew_await(dn_crew *crew) {
    while (crew->count)
        pthread_cond_wait(&crew->left, &crew->mutex);
    if (crew->unjoined)
        pthread_join(crew->last, NULL);
    crew->unjoined = false;
}

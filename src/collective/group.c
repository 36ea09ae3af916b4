/* The queue of operations, and who runs them.
 *
 * One thread at a time is the runner: the group's own, or a caller of dn_group_run. It alone uses
 * the channel, and does so without the lock. All that is queued belongs to the present epoch. */
#include "collective/group.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "base/thread.h"
#include "collective/algorithms.h"
#include "collective/messages.h"
#include "collective/route.h"

struct dn_group {
    dn_channel channel;
    dn_route route;
    pid_t pid;
    _Atomic uint64_t epoch;

    /* The first failure of an epoch. The runner's own. */
    uint64_t failed_epoch;
    danaus_status failure;
    char cause[sizeof((dn_outcome *)0)->message];

    pthread_mutex_t lock;
    pthread_cond_t changed;
    dn_roster roster;
    uint64_t cut_off;
    dn_operation *first;
    dn_operation *last;
    size_t queued;
    pthread_t worker;
    pthread_t runner;
    bool running;
    bool released;
    _Atomic bool closed;
};

static bool is_forked(const dn_group *group) {
    return getpid() != group->pid;
}

static danaus_status refuse_closed(const dn_group *group) {
    return dn_fail(DANAUS_ECLOSED, "the group %s",
                   is_forked(group) ? "belongs to the process that this one was forked from"
                                    : "is closed");
}

static dn_operation *dequeue(dn_group *group) {
    dn_operation *operation = group->first;
    group->first = operation->next;
    group->queued--;
    return operation;
}

static void fail_queued(dn_group *group, danaus_status status) {
    while (group->first)
        dn_operation_finish(dequeue(group), status);
}

/* This may change danaus_last_error. */
static void note_who_is_cut_off(dn_group *group) {
    dn_channel *channel = &group->channel;
    uint64_t members = channel->transport->ops->cut_off(channel->transport);
    pthread_mutex_lock(&group->lock);
    if (group->roster.epoch == channel->roster.epoch)
        group->cut_off = members;
    pthread_mutex_unlock(&group->lock);
}

static void finish(void *context, dn_operation *operation, danaus_status status) {
    dn_group *group = context;
    dn_channel *channel = &group->channel;
    if (status && atomic_load(&group->closed)) {
        status = refuse_closed(group);
    } else if (status && group->failed_epoch != channel->roster.epoch) {
        group->failed_epoch = channel->roster.epoch;
        group->failure = status;
        snprintf(group->cause, sizeof group->cause, "%s", danaus_last_error());
        channel->transport->ops->abort_before(channel->transport, group->failed_epoch + 1);
        note_who_is_cut_off(group);
        dn_set_error("%s", group->cause);
    }
    dn_operation_finish(operation, status);
}

static bool message_is_next(const dn_group *group) {
    return group->first && dn_operation_is_message(group->first) &&
           group->roster.epoch == group->channel.roster.epoch;
}

static bool has_next_message(void *context) {
    dn_group *group = context;
    pthread_mutex_lock(&group->lock);
    bool found = message_is_next(group);
    pthread_mutex_unlock(&group->lock);
    return found;
}

static dn_operation *take_next_message(void *context) {
    dn_group *group = context;
    pthread_mutex_lock(&group->lock);
    dn_operation *operation = message_is_next(group) ? dequeue(group) : NULL;
    pthread_mutex_unlock(&group->lock);
    if (operation)
        operation->deadline_ns = dn_deadline_ns(operation->timeout_ns);
    return operation;
}

static danaus_status run_collective(dn_channel *channel, dn_operation *operation) {
    static danaus_status (*const algorithms[DN_COLLECTIVES])(dn_session *) = {
        [DN_BARRIER] = dn_session_exchange,
        [DN_ALLREDUCE] = dn_allreduce,
        [DN_ALLREDUCE_TREE] = dn_allreduce_tree,
        [DN_ALLREDUCE_QUANTIZED] = dn_allreduce_quantized,
        [DN_REDUCE_SCATTER] = dn_reduce_scatter,
        [DN_ALLGATHER] = dn_allgather,
        [DN_ALLTOALL] = dn_alltoall,
        [DN_BROADCAST] = dn_broadcast,
    };
    dn_session session;
    danaus_status status = dn_session_begin(&session, channel, operation);
    if (!status)
        status = algorithms[operation->kind](&session);
    if (status && status != DANAUS_EPROTOCOL)
        return status;
    /* What seems a disagreement may be a note of a later epoch. */
    danaus_status overwritten = channel->transport->ops->confirm(channel->transport);
    return overwritten ? overwritten : status;
}

static void enter_epoch(dn_channel *channel) {
    channel->roster_digest = dn_roster_digest(&channel->roster);
    channel->transport->ops->enter(channel->transport, &channel->roster);
}

/* Called with the lock, which it lets go of meanwhile. */
static void run(dn_group *group, dn_operation *operation) {
    dn_channel *channel = &group->channel;
    bool new_epoch = channel->roster.epoch != group->roster.epoch;
    if (new_epoch)
        channel->roster = group->roster;
    group->running = true;
    group->runner = pthread_self();
    pthread_mutex_unlock(&group->lock);

    if (new_epoch)
        enter_epoch(channel);
    operation->deadline_ns = dn_deadline_ns(operation->timeout_ns);
    dn_message_source source = {has_next_message, take_next_message, finish, group};
    if (group->failed_epoch == channel->roster.epoch)
        finish(group, operation, dn_fail(group->failure, "%s", group->cause));
    else if (dn_operation_is_message(operation))
        dn_move_messages(channel, operation, &source);
    else if (operation->ready)
        finish(group, operation, dn_route_run(&group->route, operation));
    else
        finish(group, operation, run_collective(channel, operation));

    pthread_mutex_lock(&group->lock);
    group->running = false;
    if (group->first || atomic_load(&group->closed))
        pthread_cond_broadcast(&group->changed);
}

static void *work(void *context) {
    dn_group *group = context;
    pthread_mutex_lock(&group->lock);
    while (!atomic_load(&group->closed)) {
        if (group->first && !group->running)
            run(group, dequeue(group));
        else
            pthread_cond_wait(&group->changed, &group->lock);
    }
    pthread_mutex_unlock(&group->lock);
    dn_route_close(&group->route);
    return NULL;
}

static void destroy(dn_group *group) {
    group->channel.transport->ops->free(group->channel.transport);
    pthread_cond_destroy(&group->changed);
    pthread_mutex_destroy(&group->lock);
    free(group->channel.scratch);
    free(group);
}

danaus_status dn_group_open(dn_group **opened) {
    dn_transport *transport;
    danaus_status status = dn_transport_open(&transport);
    if (status)
        return status;
    dn_group *group = dn_alloc(1, sizeof *group);
    group->channel.transport = transport;
    group->channel.scratch = dn_alloc(1, DN_SCRATCH_SIZE);
    group->route = (dn_route){.channel = &group->channel, .on_host = run_collective};
    group->pid = getpid();
    pthread_mutex_init(&group->lock, NULL);
    pthread_cond_init(&group->changed, NULL);
    status = dn_thread_start(&group->worker, "danaus-group", work, group);
    if (status)
        destroy(group);
    else
        *opened = group;
    return status;
}

void dn_group_close(dn_group *group) {
    if (is_forked(group))
        return;
    dn_transport *transport = group->channel.transport;
    pthread_mutex_lock(&group->lock);
    atomic_store(&group->closed, true);
    fail_queued(group, refuse_closed(group));
    pthread_cond_broadcast(&group->changed);
    if (group->running)
        transport->ops->abort_before(transport, UINT64_MAX);
    /* The runner itself may close from its `interrupted`, and then freeing does the rest. */
    while (group->running && !pthread_equal(group->runner, pthread_self()))
        pthread_cond_wait(&group->changed, &group->lock);
    bool release = !group->running && !group->released;
    group->released |= release;
    pthread_mutex_unlock(&group->lock);
    if (release) {
        pthread_join(group->worker, NULL);
        transport->ops->close(transport);
    }
}

void dn_group_free(dn_group *group) {
    /* A child has neither the threads nor the right to touch the parent's epoll. */
    if (!group || is_forked(group))
        return;
    dn_group_close(group);
    destroy(group);
}

const char *dn_group_address(const dn_group *group) {
    return group->channel.transport->address;
}

dn_traffic dn_group_traffic(const dn_group *group) {
    return (dn_traffic){atomic_load(&group->channel.sent), atomic_load(&group->channel.received)};
}

dn_place dn_group_place(dn_group *group) {
    if (is_forked(group))
        return (dn_place){0};
    pthread_mutex_lock(&group->lock);
    dn_place place = {group->roster.epoch, group->roster.rank, group->roster.size};
    pthread_mutex_unlock(&group->lock);
    return place;
}

uint64_t dn_group_cut_off(dn_group *group) {
    if (is_forked(group))
        return 0;
    pthread_mutex_lock(&group->lock);
    uint64_t members = group->cut_off;
    pthread_mutex_unlock(&group->lock);
    return members;
}

danaus_status dn_group_configure(dn_group *group, uint64_t epoch, const char *const *addresses,
                                 size_t count) {
    if (is_forked(group))
        return refuse_closed(group);
    dn_roster roster = {.epoch = epoch};
    danaus_status status = dn_roster_fill(&roster, dn_group_address(group), addresses, count);
    if (status)
        return status;
    pthread_mutex_lock(&group->lock);
    if (atomic_load(&group->closed)) {
        status = refuse_closed(group);
    } else if (epoch <= group->roster.epoch || epoch == UINT64_MAX) {
        status = dn_fail(DANAUS_EINVAL, "epoch %" PRIu64 " cannot follow epoch %" PRIu64, epoch,
                         group->roster.epoch);
    } else {
        dn_group_abort_before(group, epoch);
        fail_queued(group,
                    dn_fail(DANAUS_EABORTED, "epoch %" PRIu64 " was aborted", group->roster.epoch));
        group->roster = roster;
        group->cut_off = 0;
        atomic_store(&group->epoch, epoch);
    }
    pthread_mutex_unlock(&group->lock);
    return status;
}

void dn_group_abort_before(dn_group *group, uint64_t epoch) {
    if (!is_forked(group))
        group->channel.transport->ops->abort_before(group->channel.transport, epoch);
}

void dn_group_abort(dn_group *group) {
    dn_group_abort_before(group, atomic_load(&group->epoch) + 1);
}

static danaus_status admit(const dn_group *group, const dn_operation *operation) {
    if (!group->roster.epoch)
        return dn_fail(DANAUS_EINVAL, "the group has no members until it is configured");
    if (group->queued == DN_GROUP_MAX_QUEUED)
        return dn_fail(DANAUS_EFULL, "%d operations are queued already", DN_GROUP_MAX_QUEUED);
    return dn_operation_check(operation, group->roster.size, group->roster.rank);
}

static danaus_status start(dn_group *group, dn_operation *operation, bool here) {
    dn_operation_reset(operation);
    if (is_forked(group)) {
        dn_operation_finish(operation, refuse_closed(group));
        return DANAUS_OK;
    }
    pthread_mutex_lock(&group->lock);
    bool closed = atomic_load(&group->closed), wake_worker = false;
    danaus_status status = closed ? DANAUS_OK : admit(group, operation);
    if (closed) {
        dn_operation_finish(operation, refuse_closed(group));
    } else if (!status && here && !group->first && !group->running) {
        run(group, operation);
    } else if (!status) {
        operation->interrupted = NULL;
        *(group->first ? &group->last->next : &group->first) = operation;
        group->last = operation;
        group->queued++;
        wake_worker = !group->running;
        if (group->running && dn_operation_is_message(operation))
            group->channel.transport->ops->nudge(group->channel.transport);
    }
    pthread_mutex_unlock(&group->lock);
    if (wake_worker)
        pthread_cond_broadcast(&group->changed);
    return status;
}

danaus_status dn_group_submit(dn_group *group, dn_operation *operation) {
    return start(group, operation, false);
}

danaus_status dn_group_run(dn_group *group, dn_operation *operation) {
    /* The device is made current only on the group's own thread. */
    return start(group, operation, !operation->ready);
}

#include <sched.h>

#include "actor/node.h"
#include "base/clock.h"
#include "base/thread.h"

#define SPIN_NS (50 * DN_MICROSECOND)

/* Whether this thread's waits have been short enough for spinning to pay. */
static _Thread_local bool spinning_pays;

static void work(danaus_node *node) {
    while (!node->closed && (node->loopback.count || node->put_off.count)) {
        for (dn_message *message; (message = dn_queue_pop(&node->loopback));)
            dn_dispatch(node, message);
        size_t count = node->put_off.count;
        if (count)
            node->transport->ops->settle(node->transport);
        while (count--)
            dn_dispatch_put_off(node, dn_queue_pop(&node->put_off));
    }
}

void dn_lock(danaus_node *node) {
    pthread_mutex_lock(&node->lock);
}

void dn_unlock(danaus_node *node) {
    work(node);
    dn_loop_alarm(&node->loop, node->supervisor.deadline_ns);
    uint32_t classes = node->to_wake;
    if (classes) {
        node->to_wake = 0;
        atomic_store_explicit(&node->deliveries, node->deliveries + 1, memory_order_relaxed);
    }
    pthread_mutex_unlock(&node->lock);
    if (classes)
        dn_bell_ring(node->bell, classes, NULL);
}

void dn_poll(danaus_node *node) {
    if (!node->closed && dn_bell_is_marked(node->bell))
        node->transport->ops->poll(node->transport);
    work(node);
}

void dn_tally_add(dn_tally *tally, uint32_t classes, int change) {
    for (; classes; classes &= classes - 1) {
        int index = __builtin_ctz(classes);
        tally->counts[index] += (uint32_t)change;
        tally->classes &= ~(UINT32_C(1) << index);
        tally->classes |= (uint32_t)(tally->counts[index] != 0) << index;
    }
}

static void spin(danaus_node *node, uint64_t until_ns) {
    uint32_t seen = node->deliveries + (node->to_wake != 0);
    dn_unlock(node);
    while (!dn_bell_is_marked(node->bell) && node->deliveries == seen && dn_now_ns() < until_ns)
        sched_yield();
    dn_lock(node);
}

static danaus_status doze(danaus_node *node, uint32_t classes, uint64_t deadline_ns) {
    dn_tally_add(&node->sleepers, classes, 1);
    uint32_t ticket = dn_bell_arm(node->bell, node->sleepers.classes);
    dn_unlock(node);
    danaus_status status = dn_bell_is_marked(node->bell)
                               ? DANAUS_OK
                               : dn_bell_sleep(node->bell, ticket, classes, deadline_ns);
    dn_lock(node);
    dn_tally_add(&node->sleepers, classes, -1);
    atomic_store_explicit(&node->bell->sleepers, node->sleepers.classes, memory_order_release);
    return status;
}

static danaus_status explain(danaus_node *node, danaus_status status) {
    if (node->closed)
        return dn_fail_closed();
    return dn_fail(status, status == DANAUS_EINTR ? "the wait was interrupted" : "timed out");
}

danaus_status dn_wait(danaus_node *node, const uint32_t *classes, bool (*is_over)(void *context),
                      void *context, uint64_t timeout_ns) {
    if (is_over(context))
        return DANAUS_OK;
    danaus_status status = timeout_ns ? DANAUS_OK : DANAUS_ETIMEDOUT;
    uint64_t start_ns = 0, deadline_ns = 0;
    for (dn_poll(node); !is_over(context); dn_poll(node)) {
        if (status || node->closed) {
            spinning_pays &= !start_ns;
            return explain(node, status);
        }
        uint64_t now_ns = dn_now_ns();
        if (!start_ns) {
            start_ns = now_ns;
            deadline_ns =
                timeout_ns < DANAUS_FOREVER - now_ns ? now_ns + timeout_ns : DANAUS_FOREVER;
        }
        if (now_ns >= deadline_ns)
            status = DANAUS_ETIMEDOUT;
        else if (spinning_pays && now_ns < start_ns + SPIN_NS)
            spin(node, DN_MIN(start_ns + SPIN_NS, deadline_ns));
        else
            status = doze(node, *classes, deadline_ns);
    }
    if (start_ns)
        spinning_pays = dn_now_ns() - start_ns < 3 * SPIN_NS;
    return DANAUS_OK;
}

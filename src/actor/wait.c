#include <sched.h>

#include "actor/gateway.h"
#include "base/clock.h"
#include "base/thread.h"

/* Waking a sleeper on an idle core costs tens of microseconds, so a thread whose last wait was
 * short spins first. It yields as it spins: there may be more procs than cores, and passing the
 * core round that way is cheaper than sleeping and waking. A turn then takes as long as the mesh.
 */
#define SPIN_NS (50 * DN_MICROSECOND)
#define SPIN_PER_MEMBER_NS (20 * DN_MICROSECOND)
#define MAX_SPIN_NS (8 * DN_MILLISECOND)

/* A yield to a busy process loses a whole time slice, which a sleeper would have cut short. After
 * one, the node does not spin for this many times as long. */
#define TIME_SLICE_NS (500 * DN_MICROSECOND)
#define MAX_PENALTY_NS (100 * DN_MILLISECOND)
enum { PENALTY_FACTOR = 10 };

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
    if (dn_board_of(node))
        dn_switchboard_flush(dn_board_of(node));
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

static void spin(danaus_node *node, uint64_t now_ns, uint64_t until_ns, uint64_t window_ns) {
    uint32_t seen = node->deliveries + (node->to_wake != 0);
    uint64_t yield_ns = 0;
    dn_unlock(node);
    while (!dn_bell_is_marked(node->bell) && node->deliveries == seen && now_ns < until_ns) {
        sched_yield();
        yield_ns = dn_now_ns() - now_ns;
        now_ns += yield_ns;
    }
    dn_lock(node);
    if (yield_ns > window_ns + TIME_SLICE_NS)
        node->no_spin_until_ns = now_ns + DN_MIN(PENALTY_FACTOR * yield_ns, MAX_PENALTY_NS);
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
    return dn_fail(status, "%s", status == DANAUS_EINTR ? "the wait was interrupted" : "timed out");
}

static danaus_status block(danaus_node *node, const dn_waiter *waiter, uint64_t timeout_ns) {
    uint64_t start_ns = dn_now_ns();
    uint64_t deadline_ns = start_ns + DN_MIN(timeout_ns, DANAUS_FOREVER - start_ns);
    uint64_t window_ns = DN_MIN(SPIN_NS + waiter->mesh_size * SPIN_PER_MEMBER_NS, MAX_SPIN_NS);
    uint32_t own_class = *waiter->classes & -*waiter->classes;
    bool pays = (node->brisk_classes & own_class) && node->no_spin_until_ns <= start_ns;
    node->brisk_classes &= ~own_class;
    uint64_t spin_until_ns = pays ? DN_MIN(start_ns + window_ns, deadline_ns) : 0;
    danaus_status status = DANAUS_OK;
    for (uint64_t now_ns = start_ns; !status && !node->closed;) {
        if (now_ns >= deadline_ns)
            status = DANAUS_ETIMEDOUT;
        else if (now_ns < spin_until_ns)
            spin(node, now_ns, spin_until_ns, window_ns);
        else
            status = doze(node, *waiter->classes, deadline_ns);
        dn_poll(node);
        now_ns = dn_now_ns();
        if (waiter->is_over(waiter->context)) {
            node->brisk_classes |= now_ns - start_ns < 2 * window_ns ? own_class : 0;
            return DANAUS_OK;
        }
    }
    return explain(node, status);
}

danaus_status dn_wait(danaus_node *node, const dn_waiter *waiter, uint64_t timeout_ns) {
    if (waiter->is_over(waiter->context))
        return DANAUS_OK;
    dn_poll(node);
    if (waiter->is_over(waiter->context))
        return DANAUS_OK;
    return timeout_ns || node->closed ? block(node, waiter, timeout_ns) : DANAUS_ETIMEDOUT;
}

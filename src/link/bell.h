/* A node's doorbell: one page that its peers on the host share, to wake just the thread that cares.
 *
 * Each message has a key, whose low bits are its class. A thread sleeps on a set of classes. When
 * nobody sleeps on a message's class, it stays in its ring until some thread looks.
 *
 * A sender publishes, marks its ring, and then looks for sleepers. A sleeper announces itself and
 * then looks for marks. All of that is sequentially consistent, so one sees the other. Senders
 * never clear anything: one that is frozen or killed half-way cannot silence the others. */
#ifndef DN_LINK_BELL_H
#define DN_LINK_BELL_H

#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "danaus/base.h"

enum { DN_CLASS_BITS = 5, DN_CLASSES = 32, DN_BELL_SLOTS = 64 * 64, DN_BELL_COUNTDOWNS = 64 };

/* Set in keys that may have a countdown. */
#define DN_KEY_COUNTED (UINT64_C(1) << 61)

typedef struct dn_bell {
    _Atomic uint32_t rung;         /* the futex */
    _Atomic uint32_t sleeps;       /* how many times a thread has gone to sleep */
    _Atomic uint32_t sleepers;     /* the classes that threads sleep on */
    _Atomic uint32_t loop_classes; /* the classes that the node's own thread must be woken for */
    _Atomic uint64_t summary;      /* the words of `marks` to look at */
    _Atomic uint64_t marks[DN_BELL_SLOTS / 64];
    /* Messages yet to come before a wake-up is worth its cost. */
    alignas(64) _Atomic uint64_t countdowns[DN_BELL_COUNTDOWNS];
} dn_bell;

/* What a sender has rung already, so that a burst costs one system call. Starts zeroed. */
typedef struct dn_bell_memo {
    uint32_t sleeps;
    uint32_t classes;
} dn_bell_memo;

static inline uint32_t dn_class_of(uint64_t key) {
    return UINT32_C(1) << (key % DN_CLASSES);
}

static inline bool dn_bell_is_marked(const dn_bell *bell) {
    return atomic_load(&bell->summary) != 0;
}

void dn_bell_mark(dn_bell *bell, uint32_t slot);
/* Clears the marks, and visits the slot of each. */
void dn_bell_collect(dn_bell *bell, void (*visit)(void *context, uint32_t slot), void *context);

/* Wakes those that sleep on any of the classes. `memo` may be NULL. */
void dn_bell_ring(dn_bell *bell, uint32_t classes, dn_bell_memo *memo);
/* Announces all classes now slept on, and returns the ticket to sleep with. */
uint32_t dn_bell_arm(dn_bell *bell, uint32_t sleepers);
/* DANAUS_OK (perhaps spuriously), DANAUS_ETIMEDOUT or DANAUS_EINTR, with no message. */
danaus_status dn_bell_sleep(dn_bell *bell, uint32_t ticket, uint32_t classes, uint64_t deadline_ns);

/* Asks that only the last of `count` messages with this key ring. Does nothing if out of room. */
void dn_bell_start_countdown(dn_bell *bell, uint64_t key, uint64_t count);
/* Counts one message, and says whether to ring for it. */
bool dn_bell_count_down(dn_bell *bell, uint64_t key);
/* Whoever cancels must then see to the messages that have not rung. */
void dn_bell_cancel_countdown(dn_bell *bell, uint64_t key);
void dn_bell_cancel_countdowns(dn_bell *bell);

#endif /* DN_LINK_BELL_H */

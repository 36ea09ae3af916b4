#include "link/bell.h"

#include <errno.h>
#include <limits.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

/* A countdown holds its key's serial number above what is left. */
enum { LEFT_BITS = 20, LEFT_MASK = (1 << LEFT_BITS) - 1 };

static void set_bit(_Atomic uint64_t *word, uint32_t index) {
    uint64_t bit = UINT64_C(1) << index;
    if (!(atomic_load(word) & bit))
        atomic_fetch_or(word, bit);
}

void dn_bell_mark(dn_bell *bell, uint32_t slot) {
    set_bit(&bell->marks[slot / 64], slot % 64);
    set_bit(&bell->summary, slot / 64);
}

void dn_bell_collect(dn_bell *bell, void (*visit)(void *context, uint32_t slot), void *context) {
    if (!dn_bell_is_marked(bell))
        return;
    for (uint64_t words = atomic_exchange(&bell->summary, 0); words; words &= words - 1) {
        uint32_t word = (uint32_t)__builtin_ctzll(words);
        for (uint64_t bits = atomic_exchange(&bell->marks[word], 0); bits; bits &= bits - 1)
            visit(context, word * 64 + (uint32_t)__builtin_ctzll(bits));
    }
}

void dn_bell_ring(dn_bell *bell, uint32_t classes, dn_bell_memo *memo) {
    classes &= atomic_load(&bell->sleepers);
    if (classes && memo) {
        uint32_t sleeps = atomic_load(&bell->sleeps);
        if (sleeps != memo->sleeps)
            *memo = (dn_bell_memo){.sleeps = sleeps};
        classes &= ~memo->classes;
        memo->classes |= classes;
    }
    if (!classes)
        return;
    atomic_fetch_add(&bell->rung, 1);
    syscall(SYS_futex, &bell->rung, FUTEX_WAKE_BITSET, INT_MAX, NULL, NULL, classes);
}

uint32_t dn_bell_arm(dn_bell *bell, uint32_t sleepers) {
    /* The ticket comes first: a sender that sees this sleep rings after it was taken. */
    uint32_t ticket = atomic_load(&bell->rung);
    atomic_fetch_add(&bell->sleeps, 1);
    atomic_store(&bell->sleepers, sleepers);
    return ticket;
}

danaus_status dn_bell_sleep(dn_bell *bell, uint32_t ticket, uint32_t classes,
                            uint64_t deadline_ns) {
    struct timespec deadline = dn_timespec(deadline_ns);
    if (syscall(SYS_futex, &bell->rung, FUTEX_WAIT_BITSET, ticket,
                deadline_ns == DANAUS_FOREVER ? NULL : &deadline, NULL, classes) == 0)
        return DANAUS_OK;
    return errno == ETIMEDOUT ? DANAUS_ETIMEDOUT : errno == EINTR ? DANAUS_EINTR : DANAUS_OK;
}

static _Atomic uint64_t *countdown_of(dn_bell *bell, uint64_t key) {
    return &bell->countdowns[(key >> DN_CLASS_BITS) % DN_BELL_COUNTDOWNS];
}

static uint64_t stamp_of(uint64_t key) {
    return key >> DN_CLASS_BITS << LEFT_BITS;
}

static bool is_running(uint64_t countdown, uint64_t key) {
    return (countdown & LEFT_MASK) && (countdown & ~(uint64_t)LEFT_MASK) == stamp_of(key);
}

void dn_bell_start_countdown(dn_bell *bell, uint64_t key, uint64_t count) {
    _Atomic uint64_t *countdown = countdown_of(bell, key);
    if (count <= LEFT_MASK && !(atomic_load(countdown) & LEFT_MASK))
        atomic_store(countdown, stamp_of(key) | count);
}

bool dn_bell_count_down(dn_bell *bell, uint64_t key) {
    if (!(key & DN_KEY_COUNTED))
        return true;
    _Atomic uint64_t *countdown = countdown_of(bell, key);
    for (uint64_t seen = atomic_load(countdown); is_running(seen, key);)
        if (atomic_compare_exchange_weak(countdown, &seen, seen - 1))
            return (seen & LEFT_MASK) == 1;
    return true;
}

void dn_bell_cancel_countdown(dn_bell *bell, uint64_t key) {
    _Atomic uint64_t *countdown = countdown_of(bell, key);
    if ((key & DN_KEY_COUNTED) && is_running(atomic_load(countdown), key))
        atomic_store(countdown, 0);
}

void dn_bell_cancel_countdowns(dn_bell *bell) {
    for (int i = 0; i < DN_BELL_COUNTDOWNS; i++)
        atomic_store(&bell->countdowns[i], 0);
}

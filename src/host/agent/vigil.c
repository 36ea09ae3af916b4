#include "host/agent/vigil.h"

#include "base/clock.h"
#include "base/memory.h"

/* Time alone would not do: it also passes while the whole job is suspended, this process too. */
enum { REPEATS_NEEDED = 4 };

bool vigil_has_expired(vigil *self, uint64_t limit_ns, vigil_probe probe, pid_t pid,
                       uint64_t *next_ns) {
    if (!limit_ns)
        return false;
    uint64_t now_ns = dn_now_ns();
    if (self->due_ns && self->due_ns <= now_ns) {
        uint64_t sample = probe(pid);
        if (self->since_ns && sample == self->sample)
            self->repeats++;
        else
            *self = (vigil){.sample = sample, .since_ns = now_ns};
    }
    if (self->due_ns <= now_ns) {
        /* On a grid, so that one wake-up serves all procs. */
        uint64_t period_ns = DN_MAX(limit_ns / REPEATS_NEEDED, DN_MILLISECOND);
        self->due_ns = now_ns - now_ns % period_ns + period_ns;
    }
    *next_ns = DN_MIN(*next_ns, self->due_ns);
    return self->repeats >= REPEATS_NEEDED && now_ns - self->since_ns >= limit_ns;
}

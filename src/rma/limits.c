#include "rma/limits.h"

#include <errno.h>
#include <poll.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"

uint64_t dn_limits_deadline_ns(dn_limits limits) {
    uint64_t stalled_ns = dn_deadline_ns(limits.stall_ns);
    return DN_MIN(limits.deadline_ns, stalled_ns);
}

danaus_status dn_limits_stalled(dn_limits limits) {
    return dn_fail(DANAUS_ETIMEDOUT, "the transfer made no progress for %.3g s",
                   (double)limits.stall_ns / DN_SECOND);
}

static danaus_status watch(dn_limits limits, struct pollfd wanted, int peer, uint64_t until_ns) {
    struct pollfd watched[] = {
        {.fd = limits.abort_fd, .events = POLLIN}, {.fd = peer, .events = POLLRDHUP}, wanted};
    int count = TEMP_FAILURE_RETRY(poll(watched, DN_COUNT(watched), dn_poll_timeout_ms(until_ns)));
    if (watched[0].revents)
        return dn_fail(DANAUS_EABORTED, "the transfer was cancelled");
    if (watched[1].revents)
        return dn_fail(DANAUS_EPEER, "the other end of the transfer has hung up");
    if (dn_now_ns() >= limits.deadline_ns)
        return dn_fail(DANAUS_ETIMEDOUT, "the transfer did not finish in time");
    return count == 0 && wanted.fd >= 0 ? dn_limits_stalled(limits) : DANAUS_OK;
}

danaus_status dn_limits_wait(dn_limits limits, int fd, short events, int peer) {
    return watch(limits, (struct pollfd){.fd = fd, .events = events}, peer,
                 dn_limits_deadline_ns(limits));
}

danaus_status dn_limits_check(dn_limits limits, int peer) {
    return watch(limits, (struct pollfd){.fd = -1}, peer, 0);
}

/* The monitor guards everything. Only the client's thread opens, reads and closes the channel. */
#include "quorum/client.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/random.h"
#include "quorum/dial.h"
#include "quorum/monitor.h"

/* Redialling slows as an outage lasts, staying a small part of it. */
#define MIN_REDIAL_NS (2 * DN_MILLISECOND)
#define MAX_REDIAL_NS (100 * DN_MILLISECOND)
#define REDIALS_IN_OUTAGE 32
/* Closing before the Lighthouse has read our last words could lose them. */
#define FAREWELL_NS DN_SECOND

struct dn_member_client {
    dn_monitor monitor;
    dn_member member;
    dn_dialler dialler;
    dn_channel channel;
    bool has_more; /* to read, though the socket may be empty */
    dn_abort_hook hook;
    uint64_t live_epoch; /* as the hook was last told */
    uint64_t connect_timeout_ns;
    uint64_t lost_ns; /* when we were last connected */
    char *trouble;    /* why we are not */
    uint64_t due_ns;  /* of the next heartbeat, or dial */
    uint64_t farewell_ns;
    int waker;
    pthread_t thread;
    bool stopped;
};

/* Returns whether bytes wait for room in the socket. */
static bool act(dn_member_client *client) {
    dn_member *member = &client->member;
    if (client->hook.abort_before && member->live_epoch > client->live_epoch)
        client->hook.abort_before(client->hook.context, member->live_epoch);
    client->live_epoch = member->live_epoch;
    if (member->outbox.size)
        dn_channel_write(&client->channel, &member->outbox);
    member->outbox.size = 0;
    return dn_channel_flush(&client->channel);
}

static void fail(dn_member_client *client, danaus_status status, char *cause) {
    dn_member_fail(&client->member, status, cause);
    dn_monitor_notify(&client->monitor);
    free(cause);
}

static void hang_up(dn_member_client *client, const char *trouble) {
    uint64_t now_ns = dn_now_ns();
    if (client->member.connected)
        client->lost_ns = now_ns;
    free(client->trouble);
    client->trouble = dn_strdup(trouble);
    dn_channel_close(&client->channel);
    client->has_more = false;
    dn_member_disconnect(&client->member);
    uint64_t pause_ns = (now_ns - client->lost_ns) / REDIALS_IN_OUTAGE;
    client->due_ns = now_ns + DN_MIN(DN_MAX(pause_ns, MIN_REDIAL_NS), MAX_REDIAL_NS);
}

static void dial(dn_member_client *client) {
    if (dn_dialler_dial(&client->dialler, &client->channel))
        hang_up(client, danaus_last_error());
    else
        client->due_ns = DANAUS_FOREVER;
}

static void receive(dn_member_client *client) {
    dn_member *member = &client->member;
    danaus_status status = dn_channel_read(&client->channel, &client->has_more);
    if (dn_stream_ready(client->channel.stream) && !member->connected)
        dn_member_connect(member);
    bool was_welcomed = member->welcomed;
    for (dn_reader frame; dn_channel_next(&client->channel, &frame);) {
        dn_member_receive(member, frame);
        dn_monitor_notify(&client->monitor);
    }
    if (member->welcomed && !was_welcomed)
        client->due_ns = dn_deadline_ns(member->welcome.heartbeat_ns);
    if (status && status != DANAUS_EPEER && !member->connected)
        fail(client, status, dn_format("cannot join the Lighthouse: %s", danaus_last_error()));
    if (status)
        hang_up(client, danaus_last_error());
}

static uint64_t give_up_ns(const dn_member_client *client) {
    if (client->member.connected || client->connect_timeout_ns == DANAUS_FOREVER)
        return DANAUS_FOREVER;
    return client->lost_ns + client->connect_timeout_ns;
}

static void do_what_is_due(dn_member_client *client) {
    uint64_t now_ns = dn_now_ns();
    if (now_ns >= client->due_ns && client->member.welcomed) {
        dn_member_beat(&client->member);
        client->due_ns = dn_deadline_ns(client->member.welcome.heartbeat_ns);
    } else if (now_ns >= client->due_ns) {
        dial(client);
    } else if (now_ns >= give_up_ns(client)) {
        fail(client, DANAUS_EPEER,
             dn_format("no Lighthouse has answered at %s for %g s (%s)",
                       client->dialler.address.text, (double)client->connect_timeout_ns / 1e9,
                       client->trouble));
    }
}

static bool has_work(const dn_member_client *client) {
    return !client->member.failure ||
           (client->member.connected && dn_now_ns() < client->farewell_ns);
}

static void *run(void *context) {
    dn_member_client *client = context;
    dn_monitor_lock(&client->monitor);
    for (bool unsent = act(client); has_work(client); unsent = act(client)) {
        struct pollfd watched[] = {
            {.fd = dn_channel_fd(&client->channel), .events = unsent ? POLLIN | POLLOUT : POLLIN},
            {.fd = client->waker, .events = POLLIN},
        };
        if (client->stopped && !unsent)
            shutdown(dn_channel_fd(&client->channel), SHUT_WR);
        uint64_t deadline_ns =
            client->stopped ? client->farewell_ns : DN_MIN(client->due_ns, give_up_ns(client));
        dn_monitor_unlock(&client->monitor);
        poll(watched, DN_COUNT(watched), client->has_more ? 0 : dn_poll_timeout_ms(deadline_ns));
        dn_monitor_lock(&client->monitor);
        if (watched[1].revents)
            eventfd_read(client->waker, &(eventfd_t){0});
        if (watched[0].revents || client->has_more)
            receive(client);
        if (!client->member.failure)
            do_what_is_due(client);
    }
    hang_up(client, "it is no longer a member");
    dn_monitor_unlock(&client->monitor);
    return NULL;
}

static danaus_status check_hello(const dn_hello *hello) {
    if (hello->slot >= DN_MAX_REPLICAS && hello->slot != DN_ANY_SLOT)
        return dn_fail(DANAUS_EINVAL, "a replica's number must be below %d", DN_MAX_REPLICAS);
    if (!hello->incarnation)
        return dn_fail(DANAUS_EINVAL, "incarnations count from 1");
    if (hello->rank >= hello->ranks || hello->ranks > DN_MAX_RANKS)
        return dn_fail(DANAUS_EINVAL, "rank %u of %u: a replica has 1 to %d ranks, counted from 0",
                       hello->rank, hello->ranks, DN_MAX_RANKS);
    if (hello->name.size > DN_MAX_NAME || hello->data.size > DN_MAX_RANK_DATA)
        return dn_fail(DANAUS_EINVAL, "a member's name may take %d bytes, and its data %d",
                       DN_MAX_NAME, DN_MAX_RANK_DATA);
    return DANAUS_OK;
}

static void release(dn_member_client *client) {
    if (client->waker >= 0)
        close(client->waker);
}

danaus_status dn_member_client_start(const dn_member_client_options *options,
                                     dn_member_client **started) {
    const dn_hello *given = &options->hello;
    danaus_status status = check_hello(given);
    if (status)
        return status;
    dn_hello hello = {.slot = given->slot,
                      .incarnation = given->incarnation,
                      .rank = given->rank,
                      .ranks = given->ranks,
                      .nonce = dn_random_id()};
    dn_blob_set(&hello.name, given->name.data, given->name.size);
    dn_blob_set(&hello.data, given->data.data, given->data.size);
    dn_member_client *client = dn_alloc(1, sizeof *client);
    dn_member_init(&client->member, &hello);
    client->hook = options->hook;
    client->connect_timeout_ns = options->connect_timeout_ns;
    client->trouble = dn_strdup("the handshake did not finish");
    client->lost_ns = dn_now_ns();
    client->waker = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);

    status = client->waker < 0
                 ? dn_fail_errno("cannot make an eventfd")
                 : dn_dialler_init(&client->dialler, options->address, options->key_file);
    if (!status)
        status = dn_thread_start(&client->thread, "dn-member", run, client);
    if (status) {
        release(client);
        client->stopped = true;
        dn_member_client_free(client);
        return status;
    }
    *started = client;
    return DANAUS_OK;
}

void dn_member_client_stop(dn_member_client *client, bool failed) {
    dn_monitor_lock(&client->monitor);
    bool was_stopped = client->stopped;
    client->stopped = true;
    if (!client->member.failure && !failed) {
        dn_member_leave(&client->member);
        client->farewell_ns = dn_deadline_ns(FAREWELL_NS);
    }
    fail(client, DANAUS_ECLOSED, dn_strdup("this member is closed"));
    dn_monitor_unlock(&client->monitor);
    if (was_stopped)
        return;
    eventfd_write(client->waker, 1);
    pthread_join(client->thread, NULL);
    release(client);
}

void dn_member_client_free(dn_member_client *client) {
    dn_member_client_stop(client, false);
    dn_member_fini(&client->member);
    free(client->trouble);
    free(client);
}

dn_member *dn_member_client_borrow(dn_member_client *client) {
    dn_monitor_lock(&client->monitor);
    return &client->member;
}

static void send_now(dn_member_client *client) {
    if (client->member.outbox.size && !client->stopped && act(client))
        eventfd_write(client->waker, 1);
}

void dn_member_client_give_back(dn_member_client *client) {
    send_now(client);
    dn_monitor_unlock(&client->monitor);
}

static const char *awaited(const dn_member_client *client) {
    const dn_member *member = &client->member;
    if (!member->connected)
        return client->trouble;
    if (!member->serial)
        return "not all of this replica's ranks have connected";
    if (!dn_member_self(member)->inside)
        return "this replica is not yet in a quorum";
    return member->plan.paused ? "the quorum has fewer replicas than min_replicas"
                               : "other ranks have not voted";
}

danaus_status dn_member_client_wait(dn_member_client *client, uint64_t deadline_ns) {
    if (client->member.failure)
        return dn_member_check(&client->member);
    send_now(client);
    danaus_status status = dn_monitor_wait(&client->monitor, deadline_ns);
    if (status == DANAUS_ETIMEDOUT)
        dn_set_error("timed out waiting for the Lighthouse at %s: %s", client->dialler.address.text,
                     awaited(client));
    return status;
}

#include "host/agent/template.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "host/activity.h"

enum {
    TEMPLATES_KEPT = 8,
    SPARES_KEPT = 2,      /* of a command that cannot be forked */
    FORKS_IN_FLIGHT = 32, /* far fewer than a socket holds */
    DEATHS_TOLERATED = 2, /* in a row, of a loaded template or of its new copies */
};

typedef struct template template;

/* A process that runs the template's command and is not a proc yet. */
typedef struct standby {
    child process;
    template *family;
    watch control;
    stream *outputs[2];
    enum { LOADING, FORKING, SPARE, LOST } state;
    size_t forks_owed;
    char *last_words;
    vigil vigil;
    LIST_ENTRY(standby) peers;
} standby;

struct template {
    dn_spec spec; /* for its command and key */
    TAILQ_HEAD(, proc) waiting;
    size_t waiting_count;
    LIST_HEAD(, standby) standbys;
    char *obstacle; /* why it cannot be forked, once that is known */
    size_t deaths;
    bool retired;
    uint64_t used_ns;
    LIST_ENTRY(template) peers;
};

static LIST_HEAD(, template) templates;

static void on_control_ready(watch *control);
static void on_end(child *process, pid_t pid, const dn_ending *ending);

static standby *find_standby(const template *family, unsigned state) {
    standby *each;
    LIST_FOREACH (each, &family->standbys, peers)
        if (each->state == state)
            break;
    return each;
}

/* Those that were started by exec, as opposed to forked. */
static size_t count_launched(const template *family) {
    size_t count = 0;
    const standby *each;
    LIST_FOREACH (each, &family->standbys, peers)
        count += family->obstacle || each->state != SPARE;
    return count;
}

static standby *add_standby(template *family, int control) {
    standby *added = dn_alloc(1, sizeof *added);
    *added = (standby){.process.on_end = on_end,
                       .family = family,
                       .control = {.fd = control, .on_ready = on_control_ready}};
    LIST_INSERT_HEAD(&family->standbys, added, peers);
    loop_watch(&added->control, EPOLLIN);
    return added;
}

static void remove_standby(standby *gone) {
    LIST_REMOVE(gone, peers);
    loop_close(&gone->control);
    for (size_t i = 0; i < DN_COUNT(gone->outputs); i++)
        free(stream_finish(gone->outputs[i]));
    free(gone->last_words);
    free(gone);
}

static void discard(standby *unwanted) {
    unwanted->state = LOST;
    loop_close(&unwanted->control);
    child_kill(&unwanted->process);
}

/* It loads in the surroundings of the first proc in line, and prints where that proc would. */
static danaus_status launch_standby(template *family) {
    const proc *first = TAILQ_FIRST(&family->waiting);
    const int *destinations = &first->fds[DN_FD_STDOUT];
    int ends[2];
    if (!dn_packet_pair(ends))
        return dn_fail_errno("cannot open a socket to its template");
    standby *loader = add_standby(family, ends[0]);
    int given[] = {-1, -1, ends[1]};
    danaus_status status = DANAUS_OK;
    for (size_t i = 0; !status && i < DN_COUNT(loader->outputs); i++)
        if (!(loader->outputs[i] = stream_open(&first->spec, i, destinations[i], &given[i])))
            status = dn_fail_errno("cannot make a pipe for its template's output");
    dn_packet_send(ends[0], (dn_header){.kind = DN_BE_TEMPLATE}, NULL, 0, NULL, 0);
    if (!status)
        status = child_launch(&loader->process, &first->spec, false, ends[1], given[0], given[1]);
    dn_close_fds(given, DN_COUNT(given));
    if (status)
        remove_standby(loader);
    return status;
}

static void fail_waiting(template *family, const char *reason, const char *tail) {
    while (family->waiting_count)
        proc_fail(TAILQ_FIRST(&family->waiting), reason, tail);
}

static void hand_out_spares(template *family) {
    while (family->waiting_count) {
        standby *spare = find_standby(family, SPARE);
        if (!spare)
            return;
        loop_watch(&spare->control, 0);
        int control = spare->control.fd;
        spare->control.fd = -1;
        if (proc_take_spare(TAILQ_FIRST(&family->waiting), spare->process.pid, control))
            remove_standby(spare);
        else
            discard(spare);
    }
}

static void order_forks(template *family, standby *parent) {
    while (parent->forks_owed < DN_MIN(family->waiting_count, FORKS_IN_FLIGHT) &&
           dn_packet_send(parent->control.fd, (dn_header){.kind = DN_FORK}, NULL, 0, NULL, 0))
        parent->forks_owed++;
}

/* Spares are replaced only when one is asked for, so a command that keeps dying stays dead. */
static void launch_standbys(template *family) {
    size_t wanted = family->obstacle ? family->waiting_count + SPARES_KEPT : 1;
    for (size_t count = count_launched(family); count < wanted; count++) {
        if (launch_standby(family)) {
            if (count < family->waiting_count)
                fail_waiting(family, danaus_last_error(), "");
            return;
        }
    }
}

static void supply(template *family) {
    if (family->waiting_count)
        launch_standbys(family);
    hand_out_spares(family);
    standby *parent = find_standby(family, FORKING);
    if (parent)
        order_forks(family, parent);
}

static void take_forked(standby *parent, dn_packet *packet) {
    template *family = parent->family;
    parent->forks_owed--;
    if (packet->fd_count != 1) {
        fail_waiting(family, "the host agent has too many open files", "");
        return;
    }
    standby *spare = add_standby(family, packet->fds[0]);
    spare->state = SPARE;
    if (family->waiting_count && child_adopt(&spare->process, (pid_t)packet->header.pid)) {
        family->deaths = 0;
        return;
    }
    /* One that is not needed exits when its socket closes. */
    remove_standby(spare);
    if (family->waiting_count && ++family->deaths > DEATHS_TOLERATED)
        fail_waiting(family, "the copies of its template die as they are forked", "");
}

static bool read_report(standby *from) {
    static dn_packet packet;
    template *family = from->family;
    dn_arrival arrival = dn_packet_receive(from->control.fd, &packet);
    /* It is ending, and its own cause is the one to report. */
    if (arrival == DN_HUNG_UP)
        loop_close(&from->control);
    if (arrival != DN_ARRIVED)
        return false;
    if (packet.header.kind == DN_READY) {
        if (packet.body_size && !family->obstacle)
            family->obstacle = dn_strdup(packet.body);
        from->state = family->obstacle ? SPARE : FORKING;
    } else if (packet.header.kind == DN_FORKED) {
        take_forked(from, &packet);
    } else if (!from->last_words) {
        from->last_words = dn_strdup(packet.body);
    }
    return true;
}

static void on_control_ready(watch *control) {
    standby *from = DN_CONTAINER(control, standby, control);
    if (!read_report(from) && control->fd < 0 && from->state == SPARE)
        discard(from);
    supply(from->family);
}

static void free_if_retired(template *family) {
    if (!family->retired || !LIST_EMPTY(&family->standbys))
        return;
    LIST_REMOVE(family, peers);
    dn_spec_free(&family->spec);
    free(family->obstacle);
    free(family);
}

static void retire(template *family) {
    family->retired = true;
    standby *each;
    LIST_FOREACH (each, &family->standbys, peers)
        discard(each);
    free_if_retired(family);
}

static void on_end(child *process, pid_t pid, const dn_ending *ending) {
    standby *gone = DN_CONTAINER(process, standby, process);
    template *family = gone->family;
    while (gone->control.fd >= 0 && read_report(gone))
        continue;
    bool is_fatal =
        gone->state == LOADING || gone->last_words ||
        (gone->state == FORKING && family->waiting_count && ++family->deaths > DEATHS_TOLERATED);
    char *reason = gone->last_words ? dn_strdup(gone->last_words)
                                    : dn_format("its template (pid %d) %s", pid, ending->text);
    char *tail = stream_finish(gone->outputs[1]);
    gone->outputs[1] = NULL;
    remove_standby(gone);
    if (is_fatal)
        fail_waiting(family, reason, tail);
    free(reason);
    free(tail);
    if (is_fatal || family->retired)
        retire(family);
    else
        supply(family);
}

static bool is_same_command(const dn_spec *a, const dn_spec *b) {
    size_t i = 0;
    while (a->argv[i] && b->argv[i] && strcmp(a->argv[i], b->argv[i]) == 0)
        i++;
    return !a->argv[i] && !b->argv[i] && strcmp(a->program, b->program) == 0 &&
           strcmp(a->template_key, b->template_key) == 0;
}

static void make_room(void) {
    size_t count = 0;
    template *each, *stalest = NULL;
    LIST_FOREACH (each, &templates, peers) {
        if (each->retired)
            continue;
        count++;
        if (!each->waiting_count && (!stalest || each->used_ns < stalest->used_ns))
            stalest = each;
    }
    if (count >= TEMPLATES_KEPT && stalest)
        retire(stalest);
}

static template *template_for(const proc *waiting) {
    template *family;
    LIST_FOREACH (family, &templates, peers)
        if (!family->retired && is_same_command(&family->spec, &waiting->spec))
            return family;
    dn_spec spec;
    if (dn_spec_read(&spec, waiting->fds[DN_FD_SPEC]))
        return NULL;
    make_room();
    family = dn_alloc(1, sizeof *family);
    family->spec = spec;
    TAILQ_INIT(&family->waiting);
    LIST_INSERT_HEAD(&templates, family, peers);
    return family;
}

void template_request(proc *waiting) {
    template *family = template_for(waiting);
    if (!family) {
        proc_fail(waiting, danaus_last_error(), "");
        return;
    }
    family->used_ns = dn_now_ns();
    waiting->waits_for = family;
    TAILQ_INSERT_TAIL(&family->waiting, waiting, queue);
    family->waiting_count++;
    supply(family);
}

void template_withdraw(proc *waiting) {
    template *family = waiting->waits_for;
    if (!family)
        return;
    TAILQ_REMOVE(&family->waiting, waiting, queue);
    family->waiting_count--;
    waiting->waits_for = NULL;
}

/* Its end fails the procs that wait, with its last lines of stderr. */
static void condemn_if_stuck(standby *each, uint64_t limit_ns, uint64_t *next_ns) {
    bool is_awaited = each->state == LOADING || each->forks_owed;
    if (!is_awaited || each->last_words ||
        !vigil_has_expired(&each->vigil, limit_ns, dn_activity, each->process.pid, next_ns))
        return;
    each->last_words = dn_format("its template (pid %d) made no progress for %g s",
                                 each->process.pid, (double)limit_ns / DN_SECOND);
    child_kill(&each->process);
}

uint64_t templates_keep_vigil(void) {
    uint64_t next_ns = DANAUS_FOREVER;
    template *family;
    standby *each;
    LIST_FOREACH (family, &templates, peers)
        if (family->waiting_count)
            LIST_FOREACH (each, &family->standbys, peers)
                condemn_if_stuck(each, TAILQ_FIRST(&family->waiting)->spec.start_idle_ns, &next_ns);
    return next_ns;
}

void templates_list(client *to) {
    const template *family;
    const standby *each;
    LIST_FOREACH (family, &templates, peers) {
        LIST_FOREACH (each, &family->standbys, peers) {
            if (each->state == LOST)
                continue;
            dn_header header = {.pid = each->process.pid};
            char *remark = family->obstacle ? dn_format("not forked: %s", family->obstacle)
                                            : dn_strdup(each->state == LOADING ? "loading" : "");
            client_send_listing(to, header, family->obstacle ? "spare" : "template", remark);
            free(remark);
        }
    }
}

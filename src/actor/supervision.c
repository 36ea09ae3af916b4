#include "actor/supervision.h"

#include <inttypes.h>

#include "base/error.h"

/* How many timeouts to wait for an account that is promised, by the agent or by the controller. */
enum { PATIENCE = 12 };

static const danaus_cause no_cause = {.text = ""};

static danaus_cause stopped(const char *reason) {
    return (danaus_cause){.kind = DANAUS_CAUSE_STOPPED, .text = reason};
}

static bool is_buried(const dn_supervisor *self, uint64_t node) {
    return dn_fates_find(&self->fates, (danaus_address){node, 0}) != NULL;
}

static void notify(dn_supervisor *self, uint64_t node, dn_notice_kind kind, uint64_t subject,
                   const danaus_cause *cause) {
    if (!is_buried(self, node))
        self->actions->send(self->context, node, &(dn_notice){kind, subject, *cause});
}

/* Sets of nodes are maps to boxed ids, since a map does not give its keys back. */
static void add_node(dn_map *set, uint64_t node) {
    if (dn_map_get(set, node))
        return;
    uint64_t *boxed = dn_alloc(1, sizeof *boxed);
    *boxed = node;
    dn_map_put(set, node, boxed);
}

static void clear_nodes(dn_map *set) {
    uint64_t *node;
    for (size_t cursor = 0; (node = dn_map_next(set, &cursor));)
        free(node);
    dn_map_free(set);
}

static void notify_all(dn_supervisor *self, dn_map *set, dn_notice_kind kind, uint64_t subject,
                       const danaus_cause *cause) {
    const uint64_t *node;
    for (size_t cursor = 0; (node = dn_map_next(set, &cursor));)
        notify(self, *node, kind, subject, cause);
    clear_nodes(set);
}

static uint64_t schedule(dn_supervisor *self, uint64_t now_ns, uint64_t timeout_ns,
                         uint64_t times) {
    bool never = timeout_ns >= (DANAUS_FOREVER - now_ns) / times;
    uint64_t deadline_ns = never ? DANAUS_FOREVER : now_ns + timeout_ns * times;
    self->deadline_ns = DN_MIN(self->deadline_ns, deadline_ns);
    return deadline_ns;
}

/* ---- Children ---- */

static dn_remote *remote_of(dn_supervisor *self, uint64_t node) {
    dn_remote *remote = dn_map_get(&self->remotes_by_node, node);
    if (!remote) {
        remote = dn_alloc(1, sizeof *remote);
        *remote = (dn_remote){.node = node, .deadline_ns = DANAUS_FOREVER};
        dn_list_init(&remote->actors);
        dn_list_append(&self->remotes, &remote->entry);
        dn_map_put(&self->remotes_by_node, node, remote);
    }
    return remote;
}

static dn_child *new_child(dn_actor *owner, dn_list *list, danaus_address address, uint64_t mesh,
                           uint32_t rank) {
    dn_child *child = dn_alloc(1, sizeof *child);
    *child = (dn_child){.address = address, .mesh = mesh, .rank = rank, .owner = owner};
    dn_list_append(list, &child->owner_entry);
    dn_list_init(&child->node_entry);
    return child;
}

static void free_child(dn_child *child) {
    dn_list_remove(&child->owner_entry);
    dn_list_remove(&child->node_entry);
    free(child->stop);
    free(child);
}

static void free_remote(dn_supervisor *self, dn_remote *remote) {
    DN_EACH (entry, &remote->actors)
        free_child(DN_CONTAINER(entry, dn_child, node_entry));
    if (remote->proc)
        free_child(remote->proc);
    clear_nodes(&remote->inquirers);
    dn_map_remove(&self->remotes_by_node, remote->node);
    dn_list_remove(&remote->entry);
    free(remote);
}

static void stop_proc(dn_supervisor *self, dn_child *proc, const danaus_cause *reason) {
    if (proc->stop)
        return;
    proc->stop = dn_cause_copy(reason);
    notify(self, proc->address.node, DN_NOTICE_STOP, DANAUS_ROOT_PORT, reason);
    self->actions->proc_stopping(self->context, proc->address.node);
}

static danaus_cause reason_for_children(const dn_actor *owner) {
    if (dn_cause_is_fault(owner->cause))
        return stopped("its owner failed");
    return stopped(owner->abandoned ? "its owner did not stop in time" : owner->cause->text);
}

static void stop_child_actors(dn_supervisor *self, dn_actor *owner) {
    danaus_cause reason = reason_for_children(owner);
    DN_EACH (entry, &owner->actors) {
        danaus_address child = DN_CONTAINER(entry, dn_child, owner_entry)->address;
        notify(self, child.node, DN_NOTICE_STOP, child.port, &reason);
    }
}

static void stop_child_procs(dn_supervisor *self, dn_actor *owner) {
    danaus_cause reason = reason_for_children(owner);
    DN_EACH (entry, &owner->procs)
        stop_proc(self, DN_CONTAINER(entry, dn_child, owner_entry), &reason);
    owner->procs_asked = true;
}

/* ---- An actor's life ---- */

static void note_cause(dn_actor *actor, const danaus_cause *cause) {
    if (actor->cause && (dn_cause_is_fault(actor->cause) || !dn_cause_is_fault(cause)))
        return;
    free(actor->cause);
    actor->cause = dn_cause_copy(cause);
}

static void enter(dn_supervisor *self, dn_actor *actor, dn_actor_state state, uint64_t now_ns) {
    actor->state = state;
    /* Children get time to be abandoned before their owner gives up on them. */
    actor->deadline_ns =
        schedule(self, now_ns, self->stop_timeout_ns, state == DN_WINDING_DOWN ? 3 : 1);
    self->actions->entered(self->context, actor);
}

static void request_stop(dn_supervisor *self, dn_actor *actor, const danaus_cause *reason,
                         uint64_t now_ns) {
    note_cause(actor, reason);
    if (actor->state == DN_RUNNING)
        enter(self, actor, DN_STOPPING, now_ns);
}

static void stop_residents(dn_supervisor *self, uint64_t now_ns) {
    danaus_cause reason = stopped(self->root->cause->text);
    DN_EACH (entry, &self->actors) {
        dn_actor *actor = DN_CONTAINER(entry, dn_actor, entry);
        if (actor->state == DN_RUNNING && actor != self->root)
            request_stop(self, actor, &reason, now_ns);
    }
}

static void end(dn_supervisor *self, dn_actor *actor, uint64_t now_ns) {
    stop_child_actors(self, actor);
    stop_child_procs(self, actor);
    DN_EACH (entry, &actor->actors)
        free_child(DN_CONTAINER(entry, dn_child, owner_entry));
    DN_EACH (entry, &actor->procs) {
        DN_CONTAINER(entry, dn_child, owner_entry)->owner = NULL;
        dn_list_remove(entry);
    }
    if (actor == self->root)
        stop_residents(self, now_ns);
    if (actor->owner.node) {
        self->resident_count--;
        add_node(&actor->stoppers, actor->owner.node);
    }
    if (actor->state != DN_UNBORN)
        dn_fates_add(&self->fates, (danaus_address){self->node, actor->port}, 0, actor->cause);
    notify_all(self, &actor->stoppers, DN_NOTICE_ENDED, actor->port, actor->cause);
    dn_map_remove(&self->actors_by_port, actor->port);
    dn_list_remove(&actor->entry);
    actor->state = DN_ENDED;
    self->actions->entered(self->context, actor);
}

static void leave_children(dn_supervisor *self, dn_actor *actor, uint64_t now_ns) {
    if (actor->abandoned)
        end(self, actor, now_ns);
    else
        enter(self, actor, DN_CLEANING, now_ns);
}

/* Actors go before procs, so that their clean-up can still use those procs. */
static void advance(dn_supervisor *self, dn_actor *actor, uint64_t now_ns) {
    if (actor->state != DN_WINDING_DOWN || !dn_list_is_empty(&actor->actors) ||
        (actor == self->root && self->resident_count))
        return;
    if (!actor->procs_asked)
        stop_child_procs(self, actor);
    if (dn_list_is_empty(&actor->procs))
        leave_children(self, actor, now_ns);
}

static dn_actor *create(dn_supervisor *self, uint64_t port) {
    dn_actor *actor = self->actions->create(self->context, port);
    actor->port = port;
    dn_list_init(&actor->actors);
    dn_list_init(&actor->procs);
    dn_list_append(&self->actors, &actor->entry);
    dn_map_put(&self->actors_by_port, port, actor);
    return actor;
}

void dn_supervision_start(dn_supervisor *self) {
    self->deadline_ns = DANAUS_FOREVER;
    dn_list_init(&self->actors);
    dn_list_init(&self->remotes);
    self->root = create(self, DANAUS_ROOT_PORT);
    self->root->state = DN_RUNNING;
    self->root->deadline_ns = DANAUS_FOREVER;
}

void dn_supervision_free(dn_supervisor *self) {
    DN_EACH (entry, &self->remotes)
        free_remote(self, DN_CONTAINER(entry, dn_remote, entry));
    dn_map_free(&self->remotes_by_node);
    dn_map_free(&self->actors_by_port);
    dn_fates_free(&self->fates);
}

void dn_actor_release(dn_actor *actor) {
    clear_nodes(&actor->stoppers);
    free(actor->cause);
}

const danaus_cause *dn_supervision_fate(const dn_supervisor *self, danaus_address who) {
    if (who.node == self->node && who.port == DANAUS_ROOT_PORT && self->root->state == DN_ENDED)
        return self->root->cause;
    const dn_fate *fate = dn_fates_find(&self->fates, who);
    if (!fate)
        fate = dn_fates_find(&self->fates, (danaus_address){who.node, 0});
    return fate ? fate->cause : NULL;
}

bool dn_supervision_keeps(const dn_supervisor *self, uint64_t node) {
    const dn_remote *remote = dn_map_get(&self->remotes_by_node, node);
    return remote && remote->proc;
}

dn_actor *dn_supervision_find(dn_supervisor *self, uint64_t port, uint64_t now_ns) {
    dn_actor *actor = dn_map_get(&self->actors_by_port, port);
    if (actor || dn_supervision_fate(self, (danaus_address){self->node, port}))
        return actor;
    actor = create(self, port);
    actor->deadline_ns = schedule(self, now_ns, self->delivery_timeout_ns, 1);
    return actor;
}

void dn_supervision_spawn(dn_supervisor *self, dn_actor *owner, danaus_address address,
                          uint32_t rank) {
    DN_ASSERT(dn_actor_may_own(owner));
    dn_child *child = new_child(owner, &owner->actors, address, address.port, rank);
    const dn_fate *fate = dn_fates_find(&self->fates, (danaus_address){address.node, 0});
    if (!fate) {
        dn_list_append(&remote_of(self, address.node)->actors, &child->node_entry);
        return;
    }
    /* The proc's owner has heard of that death already. */
    if (dn_cause_is_fault(fate->cause) && fate->owner != owner->port)
        self->actions->report(self->context, owner, child, fate->cause);
    free_child(child);
}

void dn_supervision_adopt(dn_supervisor *self, dn_actor *owner, uint64_t proc, uint64_t mesh,
                          uint32_t rank) {
    DN_ASSERT(dn_actor_may_own(owner) && !dn_supervision_keeps(self, proc));
    remote_of(self, proc)->proc =
        new_child(owner, &owner->procs, (danaus_address){proc, DANAUS_ROOT_PORT}, mesh, rank);
    if (self->controller != self->node)
        notify(self, self->controller, DN_NOTICE_ADOPTED, proc, &no_cause);
}

dn_actor *dn_supervision_birth(dn_supervisor *self, uint64_t port, danaus_address owner,
                               uint32_t rank, uint64_t now_ns) {
    if (is_buried(self, owner.node)) /* the agent has yet to kill it */
        return NULL;
    dn_actor *actor = dn_supervision_find(self, port, now_ns);
    if (!actor || actor->state != DN_UNBORN) {
        danaus_cause taken = {.kind = DANAUS_CAUSE_FAILED, .text = "its mesh number was in use"};
        notify(self, owner.node, DN_NOTICE_ENDED, port, &taken);
        return NULL;
    }
    actor->owner = owner;
    actor->rank = rank;
    actor->state = DN_RUNNING;
    actor->deadline_ns = DANAUS_FOREVER;
    self->resident_count++;
    if (self->root->state == DN_RUNNING) {
        if (actor->cause) /* another's request to stop overtook the spawn */
            enter(self, actor, DN_STOPPING, now_ns);
        return actor;
    }
    danaus_cause reason = stopped(self->root->cause->text);
    note_cause(actor, &reason);
    end(self, actor, now_ns);
    return NULL;
}

bool dn_supervision_stop(dn_supervisor *self, danaus_address who, const char *reason) {
    danaus_cause cause = stopped(reason);
    if (who.port == DANAUS_ROOT_PORT && dn_supervision_keeps(self, who.node))
        stop_proc(self, remote_of(self, who.node)->proc, &cause);
    else if (dn_supervision_fate(self, who))
        return false;
    else
        notify(self, who.node, DN_NOTICE_STOP, who.port, &cause);
    return true;
}

static void note_outcome(dn_actor *actor, const danaus_cause *failure) {
    danaus_cause by_itself = stopped("it stopped itself");
    note_cause(actor, failure ? failure : &by_itself);
}

static void wind_down(dn_supervisor *self, dn_actor *actor, uint64_t now_ns) {
    enter(self, actor, DN_WINDING_DOWN, now_ns);
    stop_child_actors(self, actor);
    if (actor == self->root)
        stop_residents(self, now_ns);
    advance(self, actor, now_ns);
}

void dn_supervision_wind_down(dn_supervisor *self, dn_actor *actor, const danaus_cause *failure,
                              uint64_t now_ns) {
    if (actor->state == DN_ENDED)
        return;
    note_outcome(actor, failure);
    if (actor->state < DN_WINDING_DOWN)
        wind_down(self, actor, now_ns);
}

void dn_supervision_finish(dn_supervisor *self, dn_actor *actor, const danaus_cause *failure,
                           uint64_t now_ns) {
    if (actor->state == DN_ENDED)
        return;
    note_outcome(actor, failure);
    end(self, actor, now_ns);
    advance(self, self->root, now_ns);
}

/* ---- The ends of others ---- */

static void child_ended(dn_supervisor *self, dn_child *child, const danaus_cause *cause, bool tell,
                        uint64_t now_ns) {
    dn_actor *owner = child->owner;
    if (owner && tell && dn_cause_is_fault(cause))
        self->actions->report(self->context, owner, child, cause);
    free_child(child);
    if (owner)
        advance(self, owner, now_ns);
    advance(self, self->root, now_ns);
}

static void actor_ended(dn_supervisor *self, danaus_address who, const danaus_cause *cause,
                        uint64_t now_ns) {
    /* An actor that was never heard of may yet be spawned. */
    if (cause->kind != DANAUS_CAUSE_UNREACHABLE)
        dn_fates_add(&self->fates, who, 0, cause);
    dn_remote *remote = dn_map_get(&self->remotes_by_node, who.node);
    if (remote)
        DN_EACH (entry, &remote->actors) {
            dn_child *child = DN_CONTAINER(entry, dn_child, node_entry);
            if (child->address.port == who.port) {
                child_ended(self, child, cause, true, now_ns);
                break;
            }
        }
    self->actions->gone(self->context, who, cause);
}

static void stop_orphans(dn_supervisor *self, uint64_t node, uint64_t now_ns) {
    danaus_cause reason = stopped("its owner's process ended");
    DN_EACH (entry, &self->actors) {
        dn_actor *actor = DN_CONTAINER(entry, dn_actor, entry);
        if (actor->owner.node == node)
            request_stop(self, actor, &reason, now_ns);
    }
}

static void bury(dn_supervisor *self, dn_remote *remote, const danaus_cause *cause,
                 uint64_t now_ns) {
    danaus_address who = {remote->node, 0};
    dn_child *proc = remote->proc;
    dn_fates_add(&self->fates, who, proc && proc->owner ? proc->owner->port : 0, cause);
    stop_orphans(self, remote->node, now_ns);
    bool tell_of_proc = true;
    while (!dn_list_is_empty(&remote->actors)) {
        dn_list *first = remote->actors.next;
        dn_list_remove(first);
        dn_child *child = DN_CONTAINER(first, dn_child, node_entry);
        tell_of_proc &= !proc || child->owner != proc->owner;
        child_ended(self, child, cause, true, now_ns);
    }
    if (proc) {
        remote->proc = NULL;
        child_ended(self, proc, cause, tell_of_proc, now_ns);
        if (self->controller != self->node)
            notify(self, self->controller, DN_NOTICE_ACCOUNT, remote->node, cause);
    }
    notify_all(self, &remote->inquirers, DN_NOTICE_ACCOUNT, remote->node, cause);
    free_remote(self, remote);
    self->actions->gone(self->context, who, cause);
}

static dn_remote *find_kept_by(dn_supervisor *self, uint64_t keeper) {
    DN_EACH (entry, &self->remotes) {
        dn_remote *remote = DN_CONTAINER(entry, dn_remote, entry);
        if (remote->keeper == keeper)
            return remote;
    }
    return NULL;
}

static void node_ended(dn_supervisor *self, uint64_t node, const danaus_cause *cause,
                       uint64_t now_ns) {
    bury(self, remote_of(self, node), cause, now_ns);
    /* The agent kills a proc's procs, and nobody is left to give their accounts. */
    for (dn_remote *kept; (kept = find_kept_by(self, node));) {
        char *text = dn_format("ended with the proc that started it: %s", cause->text);
        node_ended(self, kept->node, &(danaus_cause){cause->kind, text, cause->detail}, now_ns);
        free(text);
    }
    if (node == self->controller)
        DN_EACH (entry, &self->remotes) {
            dn_remote *remote = DN_CONTAINER(entry, dn_remote, entry);
            if (remote->lost && !remote->proc)
                remote->deadline_ns = schedule(self, now_ns, 0, 1);
        }
}

void dn_supervision_proc_ended(dn_supervisor *self, uint64_t proc, const danaus_cause *cause,
                               uint64_t now_ns) {
    if (!dn_supervision_keeps(self, proc))
        return;
    const danaus_cause *stop = remote_of(self, proc)->proc->stop;
    danaus_cause *account = dn_cause_copy(stop ? stop : cause);
    node_ended(self, proc, account, now_ns);
    free(account);
}

static void await_account(dn_supervisor *self, dn_remote *remote, uint64_t now_ns) {
    if ((remote->proc && !remote->lost) || remote->keeper || remote->deadline_ns != DANAUS_FOREVER)
        return;
    uint64_t timeout_ns = self->account_timeout_ns, times = 1;
    if (remote->proc) {
        times = PATIENCE;
    } else if (remote->node == self->controller || is_buried(self, self->controller)) {
        timeout_ns = 0;
    } else if (self->controller != self->node) {
        notify(self, self->controller, DN_NOTICE_INQUIRY, remote->node, &no_cause);
        times = PATIENCE;
    }
    remote->deadline_ns = schedule(self, now_ns, timeout_ns, times);
}

void dn_supervision_link_lost(dn_supervisor *self, uint64_t node, uint64_t now_ns) {
    if (is_buried(self, node))
        return;
    dn_remote *remote = remote_of(self, node);
    remote->lost = true;
    stop_orphans(self, node, now_ns);
    await_account(self, remote, now_ns);
}

static void on_stop(dn_supervisor *self, uint64_t from, const dn_notice *notice, uint64_t now_ns) {
    dn_actor *actor = dn_supervision_find(self, notice->subject, now_ns);
    if (!actor) {
        danaus_address who = {self->node, notice->subject};
        notify(self, from, DN_NOTICE_ENDED, who.port, dn_supervision_fate(self, who));
        return;
    }
    add_node(&actor->stoppers, from);
    danaus_cause reason = stopped(notice->cause.text);
    request_stop(self, actor, &reason, now_ns);
}

static void on_inquiry(dn_supervisor *self, uint64_t from, uint64_t node, uint64_t now_ns) {
    const danaus_cause *cause = dn_supervision_fate(self, (danaus_address){node, 0});
    if (cause) {
        notify(self, from, DN_NOTICE_ACCOUNT, node, cause);
        return;
    }
    dn_remote *remote = remote_of(self, node);
    add_node(&remote->inquirers, from);
    await_account(self, remote, now_ns);
}

void dn_supervision_notice(dn_supervisor *self, uint64_t from, const dn_notice *notice,
                           uint64_t now_ns) {
    uint64_t subject = notice->subject;
    switch (notice->kind) {
    case DN_NOTICE_STOP:
        on_stop(self, from, notice, now_ns);
        break;
    case DN_NOTICE_ENDED:
        actor_ended(self, (danaus_address){from, subject}, &notice->cause, now_ns);
        break;
    case DN_NOTICE_ADOPTED:
        /* A keeper that is buried, though not yet killed, will give no account. */
        if (!is_buried(self, subject) && !is_buried(self, from)) {
            remote_of(self, subject)->keeper = from;
            remote_of(self, subject)->deadline_ns = DANAUS_FOREVER;
        }
        break;
    case DN_NOTICE_INQUIRY:
        on_inquiry(self, from, subject, now_ns);
        break;
    case DN_NOTICE_ACCOUNT:
        if (subject != self->node && !is_buried(self, subject) &&
            !dn_supervision_keeps(self, subject))
            node_ended(self, subject, &notice->cause, now_ns);
        break;
    }
}

/* ---- Time ---- */

static void abandon(dn_supervisor *self, dn_actor *actor, uint64_t now_ns) {
    char *text = dn_format("%s (the stop timed out, so its queue and its clean-up were dropped)",
                           actor->cause->text);
    free(actor->cause);
    actor->cause = dn_cause_copy(&(danaus_cause){.kind = DANAUS_CAUSE_STOPPED, .text = text});
    free(text);
    actor->abandoned = true;
    wind_down(self, actor, now_ns);
}

static void expire_actor(dn_supervisor *self, dn_actor *actor, uint64_t now_ns) {
    if (actor->state == DN_STOPPING) {
        abandon(self, actor, now_ns);
    } else if (actor->state == DN_WINDING_DOWN) {
        stop_child_procs(self, actor);
        leave_children(self, actor, now_ns);
    } else {
        danaus_cause unknown = {DANAUS_CAUSE_UNREACHABLE, "no such actor was spawned there", {0}};
        if (actor->state == DN_UNBORN)
            note_cause(actor, &unknown);
        end(self, actor, now_ns);
    }
    advance(self, self->root, now_ns);
}

static void expire_remote(dn_supervisor *self, dn_remote *remote, uint64_t now_ns) {
    remote->deadline_ns = DANAUS_FOREVER;
    if (remote->proc) {
        /* It lives on with no link, which is of no use. Its death will bring an account. */
        self->actions->proc_stopping(self->context, remote->node);
        return;
    }
    char *text = remote->node == self->controller
                     ? dn_strdup("the controller is gone")
                     : dn_format("node %016" PRIx64 " is gone, and nobody knows why", remote->node);
    danaus_cause cause = {.kind = DANAUS_CAUSE_UNREACHABLE, .text = text};
    if (remote->lost) {
        node_ended(self, remote->node, &cause, now_ns);
    } else {
        notify_all(self, &remote->inquirers, DN_NOTICE_ACCOUNT, remote->node, &cause);
        if (dn_list_is_empty(&remote->actors))
            free_remote(self, remote);
    }
    free(text);
}

/* One expiry can end others, so each starts the search again. */
static bool expire_one(dn_supervisor *self, uint64_t now_ns) {
    self->deadline_ns = DANAUS_FOREVER;
    DN_EACH (entry, &self->actors) {
        dn_actor *actor = DN_CONTAINER(entry, dn_actor, entry);
        if (actor->deadline_ns <= now_ns) {
            expire_actor(self, actor, now_ns);
            return true;
        }
        self->deadline_ns = DN_MIN(self->deadline_ns, actor->deadline_ns);
    }
    DN_EACH (entry, &self->remotes) {
        dn_remote *remote = DN_CONTAINER(entry, dn_remote, entry);
        if (remote->deadline_ns <= now_ns) {
            expire_remote(self, remote, now_ns);
            return true;
        }
        self->deadline_ns = DN_MIN(self->deadline_ns, remote->deadline_ns);
    }
    return false;
}

void dn_supervision_tick(dn_supervisor *self, uint64_t now_ns) {
    if (self->deadline_ns <= now_ns)
        while (expire_one(self, now_ns))
            continue;
}

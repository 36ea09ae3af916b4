/* A node's account of itself, which its own thread gives however busy the actors are. */
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "actor/node.h"

static const char *const state_names[] = {
    [DN_UNBORN] = "unborn",        [DN_RUNNING] = "running",
    [DN_STOPPING] = "stopping",    [DN_WINDING_DOWN] = "winding down",
    [DN_CLEANING] = "cleaning up", [DN_ENDED] = "ended",
};

static void put_raw(dn_buffer *json, const char *text) {
    dn_put_bytes(json, text, strlen(text));
}

static void put_separator(dn_buffer *json) {
    if (!strchr("{[", json->data[json->size - 1]))
        put_raw(json, ", ");
}

static void put_key(dn_buffer *json, const char *key) {
    put_separator(json);
    put_raw(json, "\"");
    put_raw(json, key);
    put_raw(json, "\": ");
}

static void put_text(dn_buffer *json, const char *key, const char *text) {
    put_key(json, key);
    put_raw(json, "\"");
    for (; text && *text; text++) {
        char escaped[8] = {*text};
        if ((unsigned char)*text < ' ' || *text == '"' || *text == '\\')
            snprintf(escaped, sizeof escaped, "\\u%04x", (unsigned char)*text);
        put_raw(json, escaped);
    }
    put_raw(json, "\"");
}

static void put_id(dn_buffer *json, const char *key, uint64_t id) {
    char text[24];
    snprintf(text, sizeof text, "%016" PRIx64, id);
    put_text(json, key, text);
}

static void put_number(dn_buffer *json, const char *key, uint64_t number) {
    char text[24];
    snprintf(text, sizeof text, "%" PRIu64, number);
    put_key(json, key);
    put_raw(json, text);
}

static void put_actor(dn_buffer *json, const danaus_port *port) {
    put_separator(json);
    put_raw(json, "{");
    put_id(json, "port", port->id);
    put_text(json, "name", port->name);
    put_number(json, "rank", port->actor.rank);
    put_id(json, "owner_node", port->actor.owner.node);
    put_id(json, "owner_port", port->actor.owner.port);
    put_text(json, "state", state_names[port->actor.state]);
    put_text(json, "activity", port->activity);
    put_number(json, "queued", port->mail.count);
    put_raw(json, "}");
}

static void put_proc(dn_buffer *json, const dn_child *proc) {
    put_separator(json);
    put_raw(json, "{");
    put_id(json, "node", proc->address.node);
    put_id(json, "mesh", proc->mesh);
    put_number(json, "rank", proc->rank);
    put_id(json, "owner_port", proc->owner ? proc->owner->port : 0);
    put_raw(json, "}");
}

void dn_inspect(danaus_node *node, const dn_message *request) {
    dn_buffer json = {0};
    put_raw(&json, "{");
    put_number(&json, "version", 1);
    put_id(&json, "node", node->id);
    put_text(&json, "name", node->name);
    put_number(&json, "pid", (uint64_t)node->pid);
    char host[HOST_NAME_MAX + 1] = "";
    (void)gethostname(host, HOST_NAME_MAX);
    put_text(&json, "host", host);
    put_id(&json, "gateway", node->gateway);
    put_id(&json, "controller", node->supervisor.controller);
    put_key(&json, "actors");
    put_raw(&json, "[");
    DN_EACH (entry, &node->supervisor.actors)
        put_actor(&json, dn_port_of(DN_CONTAINER(entry, dn_actor, entry)));
    put_raw(&json, "]");
    put_key(&json, "procs");
    put_raw(&json, "[");
    DN_EACH (entry, &node->supervisor.remotes) {
        const dn_child *proc = DN_CONTAINER(entry, dn_remote, entry)->proc;
        if (proc)
            put_proc(&json, proc);
    }
    put_raw(&json, "]}");
    dn_peer_reply(node, request, (danaus_bytes){json.data, json.size});
    dn_buffer_free(&json);
}

danaus_status danaus_inspect(danaus_node *node, uint64_t target, danaus_call **call) {
    if (!target)
        return dn_fail(DANAUS_EINVAL, "there is no node 0");
    dn_peer *peer = NULL;
    dn_lock(node);
    danaus_status status = node->closed ? dn_fail_closed() : dn_peer_reach(node, target, &peer);
    if (!status) {
        *call = dn_call_create(node, DN_CALL_REPLIES, &target, 1, 0, 0);
        dn_frame frame = {.type = DN_FRAME_INSPECT, .reply_to = dn_call_address(*call)};
        if (peer)
            dn_peer_post(node, target, &frame, NULL);
        else
            dn_call_fail(*call, 0,
                         dn_supervision_fate(&node->supervisor, (danaus_address){target, 0}));
    }
    dn_unlock(node);
    return status;
}

void danaus_actor_set_activity(danaus_port *actor, const char *activity) {
    size_t size = activity ? strnlen(activity, sizeof actor->activity - 1) : 0;
    while (size && (activity[size] & 0xc0) == 0x80) /* not in the middle of a character */
        size--;
    dn_lock(actor->node);
    if (size)
        memcpy(actor->activity, activity, size);
    actor->activity[size] = '\0';
    dn_unlock(actor->node);
}

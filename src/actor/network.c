/* The functions of danaus/network.h. */
#include <arpa/inet.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "actor/gateway.h"
#include "base/random.h"
#include "link/site.h"

/* The gateway times a search. This is for one that is frozen. */
#define SEARCH_MARGIN_NS DN_SECOND

uint64_t danaus_node_gateway(const danaus_node *node) {
    return node->gateway;
}

/* Numbers count up from a random one, so those of two nodes hardly ever meet. */
static uint64_t next_number(danaus_node *node) {
    return atomic_fetch_add(&node->last_number, 1) % DN_ID_NUMBER + 1;
}

danaus_status danaus_node_reserve_near(danaus_node *node, uint64_t *id, int *listener) {
    if (!node->gateway)
        return danaus_node_reserve(id, listener);
    *id = dn_site_of(node->id) | next_number(node);
    return dn_shm_listen(*id, listener);
}

uint64_t danaus_proc_id(danaus_node *node, uint64_t host) {
    return dn_site_of(host) ? dn_site_of(host) | DN_ID_CLAIMED | next_number(node) : 0;
}

/* Takes the lock if it succeeds. */
static danaus_status lock_gateway(danaus_node *node) {
    if (node->gateway != node->id)
        return dn_fail(DANAUS_EINVAL, "only a gateway can do that, and this node is a proc");
    dn_lock(node);
    if (!node->closed)
        return DANAUS_OK;
    dn_unlock(node);
    return dn_fail_closed();
}

danaus_status danaus_node_claim(danaus_node *node, uint64_t id, int *listener) {
    if (!dn_is_claimed(id))
        return dn_fail(DANAUS_EINVAL, "only an id from danaus_proc_id can be claimed");
    danaus_status status = lock_gateway(node);
    if (status)
        return status;
    status = dn_resident_claim(dn_gateway_of(node), id, listener);
    dn_unlock(node);
    return status;
}

/* ---- Listening ---- */

static danaus_status read_contact(const danaus_contact *given, danaus_contact *contact) {
    *contact = (danaus_contact){0};
    memcpy(contact, given, DN_MIN(given->size, sizeof *contact));
    if (!contact->address)
        return dn_fail(DANAUS_EINVAL, "a contact needs its size and an address");
    if (strlen(contact->address) >= DANAUS_ADDRESS_BYTES)
        return dn_fail(DANAUS_EINVAL, "an address of %zu bytes is too long",
                       strlen(contact->address));
    return DANAUS_OK;
}

/* A name may not resolve yet, or not here. Other hosts are then told the listener's own address,
 * unless one of them has found it by that name. */
static danaus_status read_advertised(const char *text, dn_address *numeric, uint16_t *port) {
    const char *colon = strrchr(text, ':');
    if (!colon || colon == text || strlen(text) + sizeof "65535" > DANAUS_ADDRESS_BYTES)
        return dn_fail(DANAUS_EINVAL, "the address to advertise, '%s', is not HOST:PORT", text);
    char *host = dn_format("%.*s", (int)(colon - text), text);
    bool is_numeric = *host == '[' || inet_pton(AF_INET, host, &(struct in_addr){0}) == 1;
    free(host);
    dn_address parsed;
    danaus_status status = dn_address_parse(&parsed, is_numeric ? text : colon);
    if (status)
        return status;
    *port = dn_address_port(&parsed);
    if (is_numeric)
        *numeric = parsed;
    return DANAUS_OK;
}

static danaus_status prepare_to_listen(const danaus_contact *contact, dn_listening *request,
                                       uint16_t *advertised_port) {
    danaus_status status =
        contact->socket ? DANAUS_OK : dn_address_parse(&request->address, contact->address);
    if (!status && contact->advertised)
        status = read_advertised(contact->advertised, &request->advertised, advertised_port);
    return status ? status : dn_key_load(contact->key_file, &request->key);
}

danaus_status danaus_node_listen(danaus_node *node, const danaus_contact *given,
                                 char address[DANAUS_ADDRESS_BYTES]) {
    danaus_contact contact;
    danaus_status status = read_contact(given, &contact);
    dn_listening request = {.socket = contact.socket ? *contact.socket : -1};
    uint16_t port = 0;
    if (!status)
        status = prepare_to_listen(&contact, &request, &port);
    if (!status)
        status = lock_gateway(node);
    if (status) {
        if (request.socket >= 0)
            close(request.socket);
        return status;
    }
    if (contact.trust_all)
        dn_trust_everyone();
    dn_address bound;
    status = dn_switchboard_listen(dn_gateway_board(node), &request, &bound);
    dn_unlock(node);
    explicit_bzero(&request.key, sizeof request.key);
    if (status)
        return status;
    const char *text = contact.advertised ? contact.advertised : bound.text;
    snprintf(address, DANAUS_ADDRESS_BYTES, "%.*s:%u", (int)(strrchr(text, ':') - text), text,
             port ? port : dn_address_port(&bound));
    return DANAUS_OK;
}

/* ---- Finding hosts ---- */

static void send_errand(danaus_node *node, dn_errand errand, uint64_t host, danaus_bytes part) {
    dn_frame frame = {.type = DN_FRAME_ERRAND, .tag = errand, .port = host};
    if (node->gateway)
        dn_peer_post_bytes(node, node->gateway, &frame, part);
}

uint64_t danaus_node_new_host(danaus_node *node) {
    uint64_t alias = dn_site_of(dn_random_id() | DN_ID_SITED | DN_ID_ALIAS);
    dn_lock(node);
    send_errand(node, DN_ERRAND_EXPECT, alias, (danaus_bytes){0});
    dn_unlock(node);
    return alias;
}

void danaus_node_abandon_host(danaus_node *node, uint64_t host, const char *reason) {
    reason = reason ? reason : "its host was never found";
    dn_lock(node);
    send_errand(node, DN_ERRAND_ABANDON, host, (danaus_bytes){(void *)reason, strlen(reason) + 1});
    dn_unlock(node);
}

static danaus_call *start_search(danaus_node *node, dn_search *search) {
    dn_lock(node);
    danaus_call *call = dn_call_create(node, DN_CALL_REPLIES, &node->gateway, 1, 0, 0);
    const danaus_cause *fate =
        dn_supervision_fate(&node->supervisor, (danaus_address){node->gateway, 0});
    search->caller = dn_call_address(call);
    if (fate)
        dn_call_fail(call, 0, fate);
    else
        send_errand(node, DN_ERRAND_SEARCH, search->alias, (danaus_bytes){search, sizeof *search});
    dn_unlock(node);
    return call;
}

static danaus_status await_search(danaus_call *call, const dn_search *search, uint64_t *gateway) {
    uint64_t deadline_ns =
        dn_deadline_ns(DN_MAX(search->timeout_ns, search->timeout_ns + SEARCH_MARGIN_NS));
    danaus_status status;
    do
        status = danaus_call_wait(call, 1, deadline_ns - DN_MIN(deadline_ns, dn_now_ns()));
    while (status == DANAUS_EINTR);
    if (status == DANAUS_ETIMEDOUT)
        return dn_fail(status, "this host's gateway did not look for %s in time", search->name);
    if (status)
        return status;
    danaus_message *reply = danaus_call_take(call);
    danaus_bytes part = reply->parts[0];
    status = (danaus_status)reply->tag;
    if (status)
        dn_set_error("%.*s", (int)part.size, (const char *)part.data);
    else
        memcpy(gateway, part.data, sizeof *gateway);
    danaus_message_free(reply);
    return status;
}

danaus_status danaus_node_locate(danaus_node *node, uint64_t host, const danaus_contact *given,
                                 uint64_t timeout_ns, uint64_t *gateway) {
    if (!node->gateway)
        return dn_fail(DANAUS_EINVAL, "this node has no gateway, so it cannot reach other hosts");
    danaus_contact contact;
    dn_search search = {.alias = dn_site_of(host), .timeout_ns = timeout_ns};
    danaus_status status = read_contact(given, &contact);
    if (!status)
        status = dn_address_parse(&search.address, contact.address);
    if (!status)
        status = dn_key_load(contact.key_file, &search.key);
    if (status)
        return status;
    search.trust_all = contact.trust_all;
    snprintf(search.name, sizeof search.name, "%s", contact.address);
    danaus_call *call = start_search(node, &search);
    explicit_bzero(&search.key, sizeof search.key);
    status = await_search(call, &search, gateway);
    danaus_call_free(call);
    if (status)
        return status;
    dn_lock(node);
    dn_supervision_pardon(&node->supervisor, *gateway);
    dn_unlock(node);
    return DANAUS_OK;
}

/* ---- Watching ---- */

danaus_status danaus_watch(danaus_node *node, uint64_t target, danaus_call **call) {
    if (!target)
        return dn_fail(DANAUS_EINVAL, "there is no node 0");
    dn_peer *peer = NULL;
    dn_lock(node);
    danaus_status status = node->closed ? dn_fail_closed() : dn_peer_reach(node, target, &peer);
    if (!status) {
        *call = dn_call_create(node, DN_CALL_WATCH, &target, 1, 0, 0);
        if (!peer)
            dn_call_fail(*call, 0,
                         dn_supervision_fate(&node->supervisor, (danaus_address){target, 0}));
        else if (peer->lost)
            dn_calls_cut_off(node, target, NULL);
        else if (peer->far)
            dn_far_watch(node, peer->via, target);
    }
    dn_unlock(node);
    return status;
}

void danaus_node_traffic(danaus_node *node, danaus_traffic *traffic) {
    danaus_traffic totals = {0};
    dn_lock(node);
    if (dn_board_of(node))
        totals = *dn_switchboard_traffic(dn_board_of(node));
    dn_unlock(node);
    totals.size = traffic->size;
    memcpy(traffic, &totals, DN_MIN(traffic->size, sizeof totals));
}

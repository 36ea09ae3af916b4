/* The objects of danaus._actor, which python/danaus/_actor.pyi describes.
 *
 * Every object holds its node, so that the node is freed last. A wait releases the GIL and ends
 * early on a signal; the loops that repeat it are in Python, where signal handlers run. */
#ifndef DN_EXT_ACTOR_OBJECTS_H
#define DN_EXT_ACTOR_OBJECTS_H

#define PY_SSIZE_T_CLEAN
#include "common/convert.h"

#include <pthread.h>
#include <stdatomic.h>

#include "danaus/actor.h"
#include "danaus/host.h"
#include "danaus/network.h"

typedef struct NodeObject {
    PyObject ob_base;
    danaus_node *node;
    unsigned forks; /* dn_actor.forks when it was made */
    uint64_t room_timeout_ns;
    _Atomic uint64_t exit_timeout_ns;
    danaus_port *proc_events;
    pthread_rwlock_t host_lock; /* held for writing only to take `host` away */
    danaus_host *host;
} NodeObject;

typedef struct PortObject {
    PyObject ob_base;
    NodeObject *node;
    danaus_port *port;
    bool borrowed;
} PortObject;

typedef struct MessageObject {
    PyObject ob_base;
    NodeObject *node;
    danaus_message *message;
    PyObject *actor;
} MessageObject;

extern struct dn_actor_state {
    PyTypeObject *node_type, *port_type, *message_type, *part_type, *call_type, *route_type;
    PyObject *plain_dumps, *dumps, *loads;
    unsigned forks;
} dn_actor;

extern PyType_Spec dn_node_spec, dn_port_spec, dn_message_spec, dn_part_spec, dn_call_spec,
    dn_route_spec;

/* The bits of a reply's tag. */
enum { DN_REPLY_ERROR = 1, DN_REPLY_UNRANKED = 2 };

/* What the host's thread and the node's tell Python, beyond danaus_proc_event_kind. */
enum { DN_PROC_STOPPING = 100 };

#define DN_METHOD(function) ((PyCFunction)(void (*)(void))(function))
#define DN_INTERNAL_TYPE (Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION)

/* In the child of a fork the node's locks may be held for ever, so it is not even freed. */
static inline bool dn_node_is_ours(const NodeObject *node) {
    return node->forks == dn_actor.forks;
}

/* Raises unless the node is ours. */
bool dn_node_check(const NodeObject *node);
void dn_object_free(void *object);

/* "O&" converters: to a PortObject pointer, and from a tuple of ints to dn_nodes. */
typedef struct dn_nodes {
    uint64_t *ids; /* the caller's to give to PyMem_Free */
    size_t count;
} dn_nodes;
int dn_convert_port(PyObject *object, void *port);
int dn_convert_nodes(PyObject *tuple, void *nodes);

/* Each takes over its second argument, even when it fails. */
PyObject *dn_port_new(NodeObject *node, danaus_port *port, bool borrowed);
PyObject *dn_message_new(NodeObject *node, danaus_message *message);
PyObject *dn_call_new(NodeObject *node, danaus_call *call, size_t count);

/* (kind, text, detail) */
PyObject *dn_cause_to_python(const danaus_cause *cause);
/* Points into the tuple. */
int dn_convert_cause(PyObject *tuple, void *cause);

/* ---- codec.c ---- */

/* A value as message parts: an optional header, the pickle, then its large buffers. */
typedef struct dn_payload {
    danaus_bytes *parts;
    size_t count;
    size_t size;
    danaus_bytes few[2];
    PyObject *pickled;
    Py_buffer *views;
    size_t view_count;
} dn_payload;

/* `header` is bytes or NULL. None has no pickle. Release the payload if this succeeds. */
bool dn_payload_pack(dn_payload *payload, PyObject *header, PyObject *value);
void dn_payload_release(dn_payload *payload);
/* The value whose pickle is part `first`. */
PyObject *dn_message_load(MessageObject *message, size_t first);

/* ---- route.c ---- */

/* Sends `value`, waiting for room. With `call` it starts a call, and with `name` a spawn. */
bool dn_transmit(NodeObject *node, danaus_envelope *envelope, PyObject *header, PyObject *value,
                 const char *name, danaus_call **call);

/* ---- message.c ---- */

/* Does nothing when no reply is wanted. */
bool dn_message_reply(MessageObject *message, PyObject *value, uint64_t tag);

/* ---- port.c and serve.c ---- */

/* Gives the next message, None if there was none in time, or NULL. */
PyObject *dn_port_receive(PortObject *port, unsigned what, uint64_t timeout_ns);
PyObject *dn_port_serve(PortObject *port, PyObject *args);

/* ---- network.c ---- */

PyObject *dn_network_reserve(NodeObject *node, PyObject *unused);
PyObject *dn_network_listen(NodeObject *node, PyObject *args, PyObject *keywords);
PyObject *dn_network_new_host(NodeObject *node, PyObject *unused);
PyObject *dn_network_locate(NodeObject *node, PyObject *args, PyObject *keywords);
PyObject *dn_network_abandon_host(NodeObject *node, PyObject *args);
PyObject *dn_network_proc_id(NodeObject *node, PyObject *args);
PyObject *dn_network_claim(NodeObject *node, PyObject *args);
PyObject *dn_network_watch(NodeObject *node, PyObject *args);
PyObject *dn_network_traffic(NodeObject *node, PyObject *unused);

/* ---- procs.c ---- */

void dn_procs_open(NodeObject *node);
void dn_procs_close(NodeObject *node);
void dn_procs_on_stop(void *node, uint64_t proc);
PyObject *dn_procs_start(NodeObject *node, PyObject *args, PyObject *keywords);
PyObject *dn_procs_end(NodeObject *node, PyObject *args);
PyObject *dn_procs_kill(NodeObject *node, PyObject *args);
PyObject *dn_procs_fate(NodeObject *node, PyObject *args);
PyObject *dn_procs_dismiss_agent(NodeObject *node, PyObject *unused);
PyObject *dn_procs_activity(PyObject *module, PyObject *unused);
PyObject *dn_procs_stream(NodeObject *node, PyObject *args);
PyObject *dn_procs_flush(NodeObject *node, PyObject *timeout);
PyObject *dn_procs_agent_pid(NodeObject *node, PyObject *unused);

/* ---- tunnel.c ---- */

PyObject *dn_tunnel_pump_out(PyObject *module, PyObject *args);
PyObject *dn_tunnel_pump_in(PyObject *module, PyObject *args);

#endif /* DN_EXT_ACTOR_OBJECTS_H */

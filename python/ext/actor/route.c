/* Route: where messages go, converted once so that a send converts only its value. */
#include "actor/objects.h"

#include "base/clock.h"
#include "base/memory.h"

/* A smaller send takes less time than handing the GIL over and getting it back. */
#define BRIEF_SEND_BYTES ((size_t)1 << 18)
#define SIGNAL_CHECK_NS (100 * DN_MILLISECOND)

typedef struct RouteObject {
    PyObject ob_base;
    dn_nodes nodes;
    uint64_t port;
    PyObject *header;
} RouteObject;

static danaus_status attempt(danaus_node *node, const danaus_envelope *envelope, const char *name,
                             danaus_call **call) {
    if (name)
        return danaus_spawn(node, envelope, name, call);
    return call ? danaus_call_start(node, envelope, call) : danaus_send(node, envelope);
}

static bool attempt_until_room(NodeObject *node, danaus_envelope *envelope, const char *name,
                               danaus_call **call) {
    uint64_t deadline_ns = dn_deadline_ns(node->room_timeout_ns);
    for (;;) {
        envelope->timeout_ns = DN_MIN(node->room_timeout_ns, SIGNAL_CHECK_NS);
        PyThreadState *thread = PyEval_SaveThread();
        danaus_status status = attempt(node->node, envelope, name, call);
        PyEval_RestoreThread(thread);
        if (!status)
            return true;
        if (status != DANAUS_EINTR && (status != DANAUS_EFULL || dn_now_ns() >= deadline_ns)) {
            dn_raise(status);
            return false;
        }
        if (PyErr_CheckSignals() < 0)
            return false;
    }
}

bool dn_transmit(NodeObject *node, danaus_envelope *envelope, PyObject *header, PyObject *value,
                 const char *name, danaus_call **call) {
    dn_payload payload;
    if (!dn_node_check(node) || !dn_payload_pack(&payload, header, value))
        return false;
    envelope->parts = payload.parts;
    envelope->part_count = payload.count;
    bool brief = payload.size * envelope->count < BRIEF_SEND_BYTES;
    danaus_status status = brief ? attempt(node->node, envelope, name, call) : DANAUS_EFULL;
    bool sent = status == DANAUS_EFULL ? attempt_until_room(node, envelope, name, call) : !status;
    if (status && status != DANAUS_EFULL)
        dn_raise(status);
    dn_payload_release(&payload);
    return sent;
}

int dn_convert_nodes(PyObject *tuple, void *nodes) {
    dn_nodes *result = nodes;
    Py_ssize_t count = PyTuple_Size(tuple);
    if (count < 0)
        return 0;
    *result = (dn_nodes){PyMem_Calloc((size_t)count, sizeof(uint64_t)), (size_t)count};
    if (!result->ids)
        PyErr_NoMemory();
    for (Py_ssize_t i = 0; result->ids && i < count && !PyErr_Occurred(); i++)
        result->ids[i] = PyLong_AsUnsignedLongLong(PyTuple_GetItem(tuple, i));
    return !PyErr_Occurred();
}

static void route_dealloc(RouteObject *self) {
    PyMem_Free(self->nodes.ids);
    Py_XDECREF(self->header);
    dn_object_free(self);
}

static PyObject *route_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    RouteObject *self = (RouteObject *)PyType_GenericAlloc(type, 0);
    PyObject *header = NULL;
    if (self &&
        !PyArg_ParseTuple(args, "O&K|S", dn_convert_nodes, &self->nodes, &self->port, &header))
        Py_CLEAR(self);
    if (self)
        self->header = Py_XNewRef(header);
    return (PyObject *)self;
}

static danaus_envelope envelope_of(const RouteObject *route, const PortObject *sender) {
    return (danaus_envelope){.nodes = route->nodes.ids,
                             .count = route->nodes.count,
                             .port = route->port,
                             .from = sender->port};
}

static PyObject *start_call(RouteObject *self, PortObject *sender, PyObject *value,
                            const char *name) {
    danaus_envelope envelope = envelope_of(self, sender);
    envelope.quiet = true; /* the call's failure says it */
    danaus_call *call;
    if (!dn_transmit(sender->node, &envelope, self->header, value, name, &call))
        return NULL;
    return dn_call_new(sender->node, call, self->nodes.count);
}

static PyObject *route_call(RouteObject *self, PyObject *const *args, Py_ssize_t count) {
    PortObject *sender;
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "call takes a sender and a value");
    return dn_convert_port(args[0], (void *)&sender) ? start_call(self, sender, args[1], NULL)
                                                     : NULL;
}

static PyObject *route_spawn(RouteObject *self, PyObject *args) {
    PortObject *owner;
    PyObject *value;
    const char *name;
    if (!PyArg_ParseTuple(args, "O&Os", dn_convert_port, &owner, &value, &name))
        return NULL;
    return start_call(self, owner, value, name);
}

static PyObject *route_send(RouteObject *self, PyObject *args) {
    PortObject *sender;
    PyObject *value;
    uint64_t tag = 0;
    unsigned rank = 0;
    int quiet = false;
    danaus_address reply_to = {0};
    if (!PyArg_ParseTuple(args, "O&O|IKp(KK)", dn_convert_port, &sender, &value, &rank, &tag,
                          &quiet, &reply_to.node, &reply_to.port))
        return NULL;
    danaus_envelope envelope = envelope_of(self, sender);
    envelope.first_rank = rank;
    envelope.tag = tag;
    envelope.quiet = quiet;
    envelope.reply_to = reply_to;
    if (!dn_transmit(sender->node, &envelope, self->header, value, NULL, NULL))
        return NULL;
    Py_RETURN_NONE;
}

static PyObject *route_stop(RouteObject *self, PyObject *args) {
    PortObject *sender;
    const char *reason;
    if (!PyArg_ParseTuple(args, "O&s", dn_convert_port, &sender, &reason))
        return NULL;
    danaus_call *call;
    danaus_status status = danaus_stop(sender->node->node, self->nodes.ids, self->nodes.count,
                                       self->port, reason, &call);
    return status ? dn_raise(status) : dn_call_new(sender->node, call, self->nodes.count);
}

static PyMethodDef methods[] = {
    {"call", DN_METHOD(route_call), METH_FASTCALL, NULL},
    {"spawn", DN_METHOD(route_spawn), METH_VARARGS, NULL},
    {"send", DN_METHOD(route_send), METH_VARARGS, NULL},
    {"stop", DN_METHOD(route_stop), METH_VARARGS, NULL},
    {0},
};

PyType_Spec dn_route_spec = {
    .name = "danaus._actor.Route",
    .basicsize = sizeof(RouteObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, route_new}, {Py_tp_dealloc, route_dealloc}, {Py_tp_methods, methods}, {0}},
};

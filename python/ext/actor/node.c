/* Node: this process's end of the runtime. */
#include "actor/objects.h"

bool dn_node_check(const NodeObject *node) {
    if (!dn_node_is_ours(node))
        PyErr_SetString(
            PyExc_RuntimeError,
            "this actor, future or channel belongs to the process that forked this one");
    return dn_node_is_ours(node);
}

static void node_dealloc(NodeObject *self) {
    if (self->node && dn_node_is_ours(self)) {
        dn_procs_close(self);
        danaus_port_free(self->proc_events);
        danaus_node_free(self->node);
        pthread_rwlock_destroy(&self->host_lock);
    }
    dn_object_free(self);
}

static PyObject *node_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    danaus_node_options options = {.size = sizeof options, .on_proc_stop = dn_procs_on_stop};
    int listener = -1;
    if (!PyArg_ParseTuple(args, "s|KiKK", &options.name, &options.id, &listener,
                          &options.controller, &options.gateway))
        return NULL;
    NodeObject *self = (NodeObject *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->forks = dn_actor.forks;
    options.listener = listener < 0 ? NULL : &listener;
    options.context = self;
    danaus_node *node;
    danaus_status status = danaus_node_open(&options, &node);
    if (status) {
        Py_DECREF(self);
        return dn_raise(status);
    }
    self->node = node;
    dn_procs_open(self);
    return (PyObject *)self;
}

static PyObject *node_configure(NodeObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"mailbox_bytes",
                            "message_bytes",
                            "delivery_timeout",
                            "stop_timeout",
                            "exit_timeout",
                            "host_timeout",
                            NULL};
    danaus_node_options options = {.size = sizeof options};
    uint64_t exit_timeout_ns;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "KKO&O&O&|O&", names, &options.mailbox_bytes,
                                     &options.message_bytes, dn_convert_timeout,
                                     &options.delivery_timeout_ns, dn_convert_timeout,
                                     &options.stop_timeout_ns, dn_convert_timeout, &exit_timeout_ns,
                                     dn_convert_timeout, &options.host_timeout_ns) ||
        !dn_node_check(self))
        return NULL;
    danaus_node_configure(self->node, &options);
    self->room_timeout_ns = options.delivery_timeout_ns;
    self->exit_timeout_ns = exit_timeout_ns;
    Py_RETURN_NONE;
}

static PyObject *node_close(NodeObject *self, PyObject *timeout) {
    uint64_t timeout_ns;
    if (!dn_convert_timeout(timeout, &timeout_ns) || !dn_node_check(self))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    dn_procs_close(self);
    danaus_node_close(self->node, timeout_ns);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *node_open_port(NodeObject *self, PyObject *Py_UNUSED(unused)) {
    return dn_node_check(self) ? dn_port_new(self, danaus_port_open(self->node), false) : NULL;
}

static PyObject *node_mesh_id(NodeObject *self, PyObject *Py_UNUSED(unused)) {
    return dn_node_check(self) ? PyLong_FromUnsignedLongLong(danaus_mesh_id(self->node)) : NULL;
}

static PyObject *node_adopt(NodeObject *Py_UNUSED(self), PyObject *args) {
    PortObject *owner;
    uint64_t proc, mesh;
    unsigned rank;
    if (!PyArg_ParseTuple(args, "O&KKI", dn_convert_port, &owner, &proc, &mesh, &rank))
        return NULL;
    danaus_status status = danaus_proc_adopt(owner->port, proc, mesh, rank);
    return status ? dn_raise(status) : Py_NewRef(Py_None);
}

static PyObject *node_proc_ended(NodeObject *self, PyObject *args) {
    uint64_t proc;
    danaus_cause cause;
    if (!PyArg_ParseTuple(args, "KO&", &proc, dn_convert_cause, &cause) || !dn_node_check(self))
        return NULL;
    danaus_proc_ended(self->node, proc, &cause);
    Py_RETURN_NONE;
}

static PyObject *node_inspect(NodeObject *self, PyObject *args) {
    uint64_t target;
    if (!PyArg_ParseTuple(args, "K", &target) || !dn_node_check(self))
        return NULL;
    danaus_call *call;
    danaus_status status = danaus_inspect(self->node, target, &call);
    return status ? dn_raise(status) : dn_call_new(self, call, 1);
}

static PyObject *get_id(NodeObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(danaus_node_id(self->node));
}

static PyObject *get_gateway(NodeObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(danaus_node_gateway(self->node));
}

static PyObject *get_root(NodeObject *self, void *Py_UNUSED(closure)) {
    return dn_port_new(self, danaus_node_root(self->node), true);
}

static PyObject *get_proc_events(NodeObject *self, void *Py_UNUSED(closure)) {
    return dn_port_new(self, self->proc_events, true);
}

static PyMethodDef methods[] = {
    {"configure", DN_METHOD(node_configure), METH_VARARGS | METH_KEYWORDS, NULL},
    {"close", DN_METHOD(node_close), METH_O, NULL},
    {"open_port", DN_METHOD(node_open_port), METH_NOARGS, NULL},
    {"mesh_id", DN_METHOD(node_mesh_id), METH_NOARGS, NULL},
    {"adopt", DN_METHOD(node_adopt), METH_VARARGS, NULL},
    {"proc_ended", DN_METHOD(node_proc_ended), METH_VARARGS, NULL},
    {"inspect", DN_METHOD(node_inspect), METH_VARARGS, NULL},
    {"reserve", DN_METHOD(dn_network_reserve), METH_NOARGS, NULL},
    {"listen", DN_METHOD(dn_network_listen), METH_VARARGS | METH_KEYWORDS, NULL},
    {"new_host", DN_METHOD(dn_network_new_host), METH_NOARGS, NULL},
    {"locate", DN_METHOD(dn_network_locate), METH_VARARGS | METH_KEYWORDS, NULL},
    {"abandon_host", DN_METHOD(dn_network_abandon_host), METH_VARARGS, NULL},
    {"proc_id", DN_METHOD(dn_network_proc_id), METH_VARARGS, NULL},
    {"claim", DN_METHOD(dn_network_claim), METH_VARARGS, NULL},
    {"watch", DN_METHOD(dn_network_watch), METH_VARARGS, NULL},
    {"traffic", DN_METHOD(dn_network_traffic), METH_NOARGS, NULL},
    {"start_proc", DN_METHOD(dn_procs_start), METH_VARARGS | METH_KEYWORDS, NULL},
    {"end_proc", DN_METHOD(dn_procs_end), METH_VARARGS, NULL},
    {"kill_proc", DN_METHOD(dn_procs_kill), METH_VARARGS, NULL},
    {"fate", DN_METHOD(dn_procs_fate), METH_VARARGS, NULL},
    {"dismiss_agent", DN_METHOD(dn_procs_dismiss_agent), METH_NOARGS, NULL},
    {"stream_output", DN_METHOD(dn_procs_stream), METH_VARARGS, NULL},
    {"flush_output", DN_METHOD(dn_procs_flush), METH_O, NULL},
    {"agent_pid", DN_METHOD(dn_procs_agent_pid), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "id", .get = (getter)get_id},
    {.name = "gateway", .get = (getter)get_gateway},
    {.name = "root", .get = (getter)get_root},
    {.name = "proc_events", .get = (getter)get_proc_events},
    {0},
};

PyType_Spec dn_node_spec = {
    .name = "danaus._actor.Node",
    .basicsize = sizeof(NodeObject),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, node_new},
                             {Py_tp_dealloc, node_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, properties},
                             {0}},
};

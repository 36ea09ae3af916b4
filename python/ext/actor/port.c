/* Port: a channel's queue, or an actor's mailbox. */
#include "actor/objects.h"

PyObject *dn_port_new(NodeObject *node, danaus_port *port, bool borrowed) {
    PortObject *self = PyObject_New(PortObject, dn_actor.port_type);
    if (!self) {
        if (!borrowed)
            danaus_port_free(port);
        return NULL;
    }
    self->node = (NodeObject *)Py_NewRef((PyObject *)node);
    self->port = port;
    self->borrowed = borrowed;
    return (PyObject *)self;
}

static void port_dealloc(PortObject *self) {
    if (!self->borrowed && dn_node_is_ours(self->node))
        danaus_port_free(self->port);
    Py_DECREF(self->node);
    dn_object_free(self);
}

int dn_convert_port(PyObject *object, void *port) {
    if (!Py_IS_TYPE(object, dn_actor.port_type)) {
        PyErr_Format(PyExc_TypeError, "expected a port, not %R", object);
        return 0;
    }
    *(PortObject **)port = (PortObject *)object;
    return dn_node_check(((PortObject *)object)->node);
}

/* Looks first with the GIL held: giving it up can cost a whole switch interval. */
static danaus_status receive(PortObject *self, unsigned what, uint64_t timeout_ns,
                             danaus_message **message) {
    danaus_status status = danaus_receive(self->port, what, 0, message);
    if (status == DANAUS_ETIMEDOUT && timeout_ns) {
        PyThreadState *thread = PyEval_SaveThread();
        status = danaus_receive(self->port, what, timeout_ns, message);
        PyEval_RestoreThread(thread);
    }
    return status;
}

PyObject *dn_port_receive(PortObject *port, unsigned what, uint64_t timeout_ns) {
    if (!dn_node_check(port->node))
        return NULL;
    danaus_message *message;
    danaus_status status = receive(port, what, timeout_ns, &message);
    if (status == DANAUS_ETIMEDOUT || status == DANAUS_EINTR)
        Py_RETURN_NONE;
    return status ? dn_raise(status) : dn_message_new(port->node, message);
}

static PyObject *port_receive(PortObject *self, PyObject *args) {
    unsigned what;
    uint64_t timeout_ns;
    if (!PyArg_ParseTuple(args, "IO&", &what, dn_convert_timeout, &timeout_ns))
        return NULL;
    return dn_port_receive(self, what, timeout_ns);
}

static PyObject *port_wait(PortObject *self, PyObject *timeout) {
    uint64_t timeout_ns;
    if (!dn_convert_timeout(timeout, &timeout_ns) || !dn_node_check(self->node))
        return NULL;
    danaus_status status = receive(self, DANAUS_MAIL, timeout_ns, NULL);
    return PyBool_FromLong(status != DANAUS_ETIMEDOUT && status != DANAUS_EINTR);
}

static PyObject *port_interrupt(PortObject *self, PyObject *Py_UNUSED(unused)) {
    if (!dn_node_check(self->node))
        return NULL;
    danaus_port_interrupt(self->port);
    Py_RETURN_NONE;
}

static PyObject *port_watch(PortObject *self, PyObject *args) {
    int fd;
    if (!PyArg_ParseTuple(args, "i", &fd) || !dn_node_check(self->node))
        return NULL;
    danaus_status status = danaus_port_watch(self->port, fd);
    return status ? dn_raise(status) : Py_NewRef(Py_None);
}

static PyObject *port_notify(PortObject *self, PyObject *args) {
    PortObject *target;
    uint64_t tag;
    if (!PyArg_ParseTuple(args, "O&K", dn_convert_port, &target, &tag))
        return NULL;
    danaus_port_notify(self->port, target->port, tag);
    Py_RETURN_NONE;
}

static PyObject *port_wind_down(PortObject *self, PyObject *failure) {
    danaus_cause cause;
    if (!dn_convert_cause(failure, &cause) || !dn_node_check(self->node))
        return NULL;
    return dn_call_new(self->node, danaus_actor_wind_down(self->port, cause.kind ? &cause : NULL),
                       1);
}

static PyObject *port_finish(PortObject *self, PyObject *failure) {
    danaus_cause cause;
    if (!dn_convert_cause(failure, &cause) || !dn_node_check(self->node))
        return NULL;
    danaus_actor_finish(self->port, cause.kind ? &cause : NULL);
    Py_RETURN_NONE;
}

static PyObject *port_set_activity(PortObject *self, PyObject *name) {
    const char *activity = name == Py_None ? NULL : PyUnicode_AsUTF8AndSize(name, NULL);
    if (PyErr_Occurred() || !dn_node_check(self->node))
        return NULL;
    danaus_actor_set_activity(self->port, activity);
    Py_RETURN_NONE;
}

static PyObject *get_address(PortObject *self, void *Py_UNUSED(closure)) {
    danaus_address address = danaus_port_address(self->port);
    return Py_BuildValue("KK", address.node, address.port);
}

static PyObject *get_node(PortObject *self, void *Py_UNUSED(closure)) {
    return Py_NewRef((PyObject *)self->node);
}

static PyMethodDef methods[] = {
    {"receive", DN_METHOD(port_receive), METH_VARARGS, NULL},
    {"wait", DN_METHOD(port_wait), METH_O, NULL},
    {"serve", DN_METHOD(dn_port_serve), METH_VARARGS, NULL},
    {"interrupt", DN_METHOD(port_interrupt), METH_NOARGS, NULL},
    {"watch", DN_METHOD(port_watch), METH_VARARGS, NULL},
    {"notify", DN_METHOD(port_notify), METH_VARARGS, NULL},
    {"wind_down", DN_METHOD(port_wind_down), METH_O, NULL},
    {"finish", DN_METHOD(port_finish), METH_O, NULL},
    {"set_activity", DN_METHOD(port_set_activity), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "address", .get = (getter)get_address},
    {.name = "node", .get = (getter)get_node},
    {0},
};

PyType_Spec dn_port_spec = {
    .name = "danaus._actor.Port",
    .basicsize = sizeof(PortObject),
    .flags = DN_INTERNAL_TYPE,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, port_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, properties},
                             {0}},
};

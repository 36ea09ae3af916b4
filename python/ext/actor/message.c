/* Message: something that a port received. */
#include "actor/objects.h"

PyObject *dn_message_new(NodeObject *node, danaus_message *message) {
    PyObject *actor = message->actor ? dn_port_new(node, message->actor, false) : NULL;
    MessageObject *self =
        message->actor && !actor ? NULL : PyObject_New(MessageObject, dn_actor.message_type);
    if (!self) {
        Py_XDECREF(actor);
        danaus_message_free(message);
        return NULL;
    }
    self->node = (NodeObject *)Py_NewRef((PyObject *)node);
    self->message = message;
    self->actor = actor;
    return (PyObject *)self;
}

static void message_dealloc(MessageObject *self) {
    if (dn_node_is_ours(self->node))
        danaus_message_free(self->message);
    Py_XDECREF(self->actor);
    Py_DECREF(self->node);
    dn_object_free(self);
}

PyObject *dn_cause_to_python(const danaus_cause *cause) {
    const char *text = cause->text ? cause->text : "";
    return Py_BuildValue("iyy#", cause->kind, text, cause->detail.size ? cause->detail.data : "",
                         (Py_ssize_t)cause->detail.size);
}

int dn_convert_cause(PyObject *tuple, void *cause) {
    danaus_cause *result = cause;
    int kind = DANAUS_CAUSE_NONE;
    Py_ssize_t size = 0;
    *result = (danaus_cause){0};
    if (tuple != Py_None &&
        !PyArg_ParseTuple(tuple, "iyy#", &kind, &result->text, &result->detail.data, &size))
        return 0;
    result->kind = (danaus_cause_kind)kind;
    result->detail.size = (size_t)size;
    return 1;
}

bool dn_message_reply(MessageObject *message, PyObject *value, uint64_t tag) {
    const danaus_message *request = message->message;
    if (!request->reply_to.node)
        return true;
    danaus_envelope envelope = {
        .nodes = &request->reply_to.node,
        .count = 1,
        .port = request->reply_to.port,
        .first_rank = request->rank,
        .tag = tag,
        .quiet = true,
    };
    return dn_transmit(message->node, &envelope, NULL, value, NULL, NULL);
}

static PyObject *message_reply(MessageObject *self, PyObject *value) {
    return dn_message_reply(self, value, 0) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *message_reply_error(MessageObject *self, PyObject *error) {
    return dn_message_reply(self, error, DN_REPLY_ERROR) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *message_load(MessageObject *self, PyObject *first) {
    size_t index = PyLong_AsSize_t(first);
    return PyErr_Occurred() ? NULL : dn_message_load(self, index);
}

static PyObject *message_part(MessageObject *self, PyObject *number) {
    size_t index = PyLong_AsSize_t(number);
    if (index >= self->message->part_count)
        return PyErr_Format(PyExc_IndexError, "the message has no part %R", number);
    danaus_bytes part = self->message->parts[index];
    return PyBytes_FromStringAndSize(part.data, (Py_ssize_t)part.size);
}

static PyObject *get_kind(MessageObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromLong(self->message->kind);
}

static PyObject *get_rank(MessageObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLong(self->message->rank);
}

static PyObject *get_tag(MessageObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(self->message->tag);
}

static PyObject *get_sender(MessageObject *self, void *Py_UNUSED(closure)) {
    return Py_BuildValue("KK", self->message->from.node, self->message->from.port);
}

static PyObject *get_reply_to(MessageObject *self, void *Py_UNUSED(closure)) {
    danaus_address address = self->message->reply_to;
    return address.node ? Py_BuildValue("KK", address.node, address.port) : Py_NewRef(Py_None);
}

static PyObject *get_cause(MessageObject *self, void *Py_UNUSED(closure)) {
    return dn_cause_to_python(&self->message->cause);
}

static PyObject *get_actor(MessageObject *self, void *Py_UNUSED(closure)) {
    if (!self->actor)
        return PyErr_Format(PyExc_AttributeError, "only a spawn has an actor");
    return Py_NewRef(self->actor);
}

static PyMethodDef methods[] = {
    {"reply", DN_METHOD(message_reply), METH_O, NULL},
    {"reply_error", DN_METHOD(message_reply_error), METH_O, NULL},
    {"load", DN_METHOD(message_load), METH_O, NULL},
    {"part", DN_METHOD(message_part), METH_O, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "kind", .get = (getter)get_kind},
    {.name = "rank", .get = (getter)get_rank},
    {.name = "tag", .get = (getter)get_tag},
    {.name = "sender", .get = (getter)get_sender},
    {.name = "reply_to", .get = (getter)get_reply_to},
    {.name = "cause", .get = (getter)get_cause},
    {.name = "actor", .get = (getter)get_actor},
    {0},
};

PyType_Spec dn_message_spec = {
    .name = "danaus._actor.Message",
    .basicsize = sizeof(MessageObject),
    .flags = DN_INTERNAL_TYPE,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, message_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, properties},
                             {0}},
};

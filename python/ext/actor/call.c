/* Call: the replies to one message. Reading them changes nothing, so any thread may. */
#include "actor/objects.h"

typedef struct CallObject {
    PyObject ob_base;
    NodeObject *node;
    danaus_call *call;
    size_t count;
    size_t arrived;
    MessageObject **replies; /* in order of arrival */
    MessageObject *only;     /* what `replies` points to in a call to one */
} CallObject;

PyObject *dn_call_new(NodeObject *node, danaus_call *call, size_t count) {
    CallObject *self = PyObject_New(CallObject, dn_actor.call_type);
    if (!self) {
        danaus_call_free(call);
        return NULL;
    }
    self->node = (NodeObject *)Py_NewRef((PyObject *)node);
    self->call = call;
    self->count = count;
    self->arrived = 0;
    self->replies = count == 1 ? &self->only : PyMem_Calloc(count, sizeof(MessageObject *));
    if (self->replies)
        return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static void call_dealloc(CallObject *self) {
    for (size_t i = 0; i < self->arrived; i++)
        Py_DECREF(self->replies[i]);
    if (self->replies != &self->only)
        PyMem_Free((void *)self->replies);
    if (dn_node_is_ours(self->node))
        danaus_call_free(self->call);
    Py_DECREF(self->node);
    dn_object_free(self);
}

static bool take_replies(CallObject *self) {
    while (self->arrived < self->count) {
        danaus_message *message = danaus_call_take(self->call);
        if (!message)
            break;
        PyObject *reply = dn_message_new(self->node, message);
        if (!reply)
            return false;
        self->replies[self->arrived++] = (MessageObject *)reply;
    }
    return true;
}

static PyObject *call_wait(CallObject *self, PyObject *const *args, Py_ssize_t count) {
    uint64_t timeout_ns;
    if (count < 1)
        return PyErr_Format(PyExc_TypeError, "wait takes a timeout");
    size_t replies = count > 1 ? PyLong_AsSize_t(args[1]) : SIZE_MAX;
    if (PyErr_Occurred() || !dn_convert_timeout(args[0], &timeout_ns) || !dn_node_check(self->node))
        return NULL;
    danaus_status status = danaus_call_wait(self->call, replies, 0);
    if (status == DANAUS_ETIMEDOUT && timeout_ns) {
        PyThreadState *thread = PyEval_SaveThread();
        status = danaus_call_wait(self->call, replies, timeout_ns);
        PyEval_RestoreThread(thread);
    }
    if (status == DANAUS_ETIMEDOUT || status == DANAUS_EINTR)
        Py_RETURN_FALSE;
    return take_replies(self) ? Py_NewRef(Py_True) : NULL;
}

static PyObject *call_notify(CallObject *self, PyObject *args) {
    PortObject *target;
    uint64_t tag;
    Py_ssize_t replies = -1;
    if (!PyArg_ParseTuple(args, "O&K|n", dn_convert_port, &target, &tag, &replies))
        return NULL;
    danaus_call_notify(self->call, (size_t)replies, target->port, tag);
    Py_RETURN_NONE;
}

static PyObject *raise_reply(MessageObject *reply) {
    PyObject *error = dn_message_load(reply, 0);
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    return NULL;
}

static PyObject *call_values(CallObject *self, PyObject *Py_UNUSED(unused)) {
    if (self->arrived < self->count)
        Py_RETURN_NONE;
    MessageObject *failed = NULL;
    for (size_t i = 0; i < self->count; i++) {
        const danaus_message *reply = self->replies[i]->message;
        if (reply->tag & DN_REPLY_ERROR && (!failed || reply->rank < failed->message->rank))
            failed = self->replies[i];
    }
    if (failed)
        return raise_reply(failed);
    PyObject *values = PyList_New((Py_ssize_t)self->count);
    for (size_t i = 0; values && i < self->count; i++) {
        PyObject *value = dn_message_load(self->replies[i], 0);
        if (!value || PyList_SetItem(values, self->replies[i]->message->rank, value) < 0)
            Py_CLEAR(values);
    }
    return values;
}

static PyObject *call_reply(CallObject *self, PyObject *number) {
    size_t index = PyLong_AsSize_t(number);
    if (PyErr_Occurred())
        return NULL;
    return Py_NewRef(index < self->arrived ? (PyObject *)self->replies[index] : Py_None);
}

static PyObject *call_failure(CallObject *self, PyObject *Py_UNUSED(unused)) {
    if (!dn_node_check(self->node))
        return NULL;
    const danaus_message *failure = danaus_call_failure(self->call);
    if (!failure)
        Py_RETURN_NONE;
    return Py_BuildValue("KN", failure->from.node, dn_cause_to_python(&failure->cause));
}

static PyObject *get_arrived(CallObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromSize_t(self->arrived);
}

static PyObject *get_node(CallObject *self, void *Py_UNUSED(closure)) {
    return Py_NewRef((PyObject *)self->node);
}

static PyMethodDef methods[] = {
    {"wait", DN_METHOD(call_wait), METH_FASTCALL, NULL},
    {"notify", DN_METHOD(call_notify), METH_VARARGS, NULL},
    {"values", DN_METHOD(call_values), METH_NOARGS, NULL},
    {"reply", DN_METHOD(call_reply), METH_O, NULL},
    {"failure", DN_METHOD(call_failure), METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "arrived", .get = (getter)get_arrived},
    {.name = "node", .get = (getter)get_node},
    {0},
};

PyType_Spec dn_call_spec = {
    .name = "danaus._actor.Call",
    .basicsize = sizeof(CallObject),
    .flags = DN_INTERNAL_TYPE,
    .slots = (PyType_Slot[]){{Py_tp_dealloc, call_dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, properties},
                             {0}},
};

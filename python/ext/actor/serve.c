/* A sync actor's loop, for as long as its messages are ordinary calls that succeed.
 *
 * With more procs than cores, a call costs about what the memory that it touches does. So a
 * repeated call looks nothing up. */
#include "actor/objects.h"

#include <string.h>

/* The fields of a handler, which is a tuple. */
enum { HANDLER_METHOD, HANDLER_CONTEXT, HANDLER_NAME };

typedef struct server {
    PortObject *port;
    /* The arguments of Port.serve. */
    PyObject *handlers, *enter, *tracer, *debug_sessions, *debug_ended;
    PyObject *modules;
    Py_ssize_t module_count; /* when the tracer was last seen not to be among them */
    /* The last call's. We own the first two, and the others point into them. */
    PyObject *header, *handler, *method;
    danaus_bytes header_bytes;
    const char *name;
} server;

static bool tell(PyObject *function, PyObject *argument) {
    PyObject *result = PyObject_CallFunctionObjArgs(function, argument, NULL);
    Py_XDECREF(result);
    return result != NULL;
}

static bool is_traced(server *self) {
    Py_ssize_t count = PyDict_Size(self->modules);
    if (count != self->module_count && PyDict_Contains(self->modules, self->tracer))
        return true;
    self->module_count = count;
    return false;
}

/* False with no exception if this loop cannot handle the message. */
static bool select_handler(server *self, const danaus_message *message) {
    if (message->kind != DANAUS_MESSAGE || !message->part_count || is_traced(self))
        return false;
    danaus_bytes header = message->parts[0];
    if (self->handler && header.size == self->header_bytes.size &&
        memcmp(header.data, self->header_bytes.data, header.size) == 0)
        return true;
    Py_CLEAR(self->handler);
    Py_CLEAR(self->header);
    self->header = PyBytes_FromStringAndSize(header.data, (Py_ssize_t)header.size);
    if (!self->header)
        return false;
    self->header_bytes = (danaus_bytes){PyBytes_AsString(self->header), header.size};
    self->handler = Py_XNewRef(PyDict_GetItemWithError(self->handlers, self->header));
    PyObject *name = self->handler ? PyTuple_GetItem(self->handler, HANDLER_NAME) : NULL;
    if (!name)
        return false;
    self->method = PyTuple_GetItem(self->handler, HANDLER_METHOD);
    self->name = PyUnicode_AsUTF8AndSize(name, NULL);
    return self->name && tell(self->enter, PyTuple_GetItem(self->handler, HANDLER_CONTEXT));
}

static PyObject *call_method(PyObject *method, MessageObject *message) {
    if (message->message->part_count == 1)
        return PyObject_CallNoArgs(method);
    PyObject *arguments = dn_message_load(message, 1);
    PyObject *args, *keywords, *result = NULL;
    if (arguments &&
        PyArg_ParseTuple(arguments, "O!O!", &PyTuple_Type, &args, &PyDict_Type, &keywords))
        result = PyObject_Call(method, args, keywords);
    Py_XDECREF(arguments);
    return result;
}

static bool invoke(const server *self, MessageObject *message) {
    danaus_actor_set_activity(self->port->port, self->name);
    PyObject *result = call_method(self->method, message);
    if (dn_node_is_ours(self->port->node))
        danaus_actor_set_activity(self->port->port, NULL);
    bool replied = result &&
                   (!PyDict_Size(self->debug_sessions) || tell(self->debug_ended, Py_None)) &&
                   dn_message_reply(message, result, 0);
    Py_XDECREF(result);
    return replied;
}

static PyObject *take_exception(void) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (traceback)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value ? value : Py_NewRef(Py_None);
}

PyObject *dn_port_serve(PortObject *port, PyObject *args) {
    server self = {.port = port, .modules = PyImport_GetModuleDict()};
    if (!PyArg_ParseTuple(args, "O!OUO!O", &PyDict_Type, &self.handlers, &self.enter, &self.tracer,
                          &PyDict_Type, &self.debug_sessions, &self.debug_ended))
        return NULL;
    PyObject *message = NULL;
    do {
        Py_XDECREF(message);
        message = dn_port_receive(port, DANAUS_ANY, DANAUS_FOREVER);
    } while (message && message != Py_None &&
             select_handler(&self, ((MessageObject *)message)->message) &&
             invoke(&self, (MessageObject *)message));
    PyObject *result = message ? Py_BuildValue("NN", message, take_exception()) : NULL;
    Py_XDECREF(self.handler);
    Py_XDECREF(self.header);
    return result;
}

/* A sync actor's loop, for as long as its messages are ordinary calls that succeed. */
#include "actor/objects.h"

/* The fields of a handler, which is a tuple. */
enum { HANDLER_METHOD, HANDLER_CONTEXT, HANDLER_NAME };

/* `ended` runs after an invocation while there are `sessions`. */
typedef struct debugger {
    PyObject *sessions;
    PyObject *ended;
} debugger;

/* A new reference, or NULL with no exception if this loop cannot handle the message. */
static PyObject *find_handler(PyObject *handlers, const danaus_message *message) {
    if (message->kind != DANAUS_MESSAGE || !message->part_count)
        return NULL;
    PyObject *header =
        PyBytes_FromStringAndSize(message->parts[0].data, (Py_ssize_t)message->parts[0].size);
    PyObject *handler = header ? PyDict_GetItemWithError(handlers, header) : NULL;
    Py_XDECREF(header);
    return Py_XNewRef(handler);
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

static bool tell(PyObject *function, PyObject *argument) {
    PyObject *result = PyObject_CallFunctionObjArgs(function, argument, NULL);
    Py_XDECREF(result);
    return result != NULL;
}

static bool invoke(PortObject *port, PyObject *handler, MessageObject *message,
                   const debugger *debug) {
    const char *name = PyUnicode_AsUTF8AndSize(PyTuple_GetItem(handler, HANDLER_NAME), NULL);
    if (!name)
        return false;
    danaus_actor_set_activity(port->port, name);
    PyObject *result = call_method(PyTuple_GetItem(handler, HANDLER_METHOD), message);
    if (dn_node_is_ours(port->node))
        danaus_actor_set_activity(port->port, NULL);
    bool replied = result && (!PyDict_Size(debug->sessions) || tell(debug->ended, Py_None)) &&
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
    PyObject *handlers, *enter, *tracer;
    debugger debug;
    if (!PyArg_ParseTuple(args, "O!OUO!O", &PyDict_Type, &handlers, &enter, &tracer, &PyDict_Type,
                          &debug.sessions, &debug.ended))
        return NULL;
    PyObject *message, *previous = NULL;
    while ((message = dn_port_receive(port, DANAUS_ANY, DANAUS_FOREVER)) && message != Py_None) {
        if (PyDict_Contains(PyImport_GetModuleDict(), tracer))
            break;
        PyObject *handler = find_handler(handlers, ((MessageObject *)message)->message);
        bool entered = handler && (handler == previous ||
                                   tell(enter, PyTuple_GetItem(handler, HANDLER_CONTEXT)));
        Py_XDECREF(previous);
        previous = handler;
        if (!entered || !invoke(port, handler, (MessageObject *)message, &debug))
            break;
        Py_DECREF(message);
    }
    Py_XDECREF(previous);
    return message ? Py_BuildValue("NN", message, take_exception()) : NULL;
}

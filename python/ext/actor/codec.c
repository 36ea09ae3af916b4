/* Values to message parts and back. */
#include "actor/objects.h"

/* Past these, the general pickler's start-up no longer matters, and it saves copies. */
enum { PLAIN_ITEMS = 64, PLAIN_BYTES = 1 << 16, PICKLE_PROTOCOL = 5 };

/* Whether the standard pickler, which starts ten times sooner, does what cloudpickle would. */
static bool is_plain(PyObject *value, int *budget) {
    if (--*budget < 0)
        return false;
    if (value == Py_None || PyLong_CheckExact(value) || PyFloat_CheckExact(value) ||
        PyBool_Check(value) || PyUnicode_CheckExact(value))
        return true;
    if (PyBytes_CheckExact(value))
        return PyBytes_Size(value) < PLAIN_BYTES;
    bool tuple = PyTuple_CheckExact(value);
    if (tuple || PyList_CheckExact(value)) {
        for (Py_ssize_t i = 0; i < Py_SIZE(value); i++)
            if (!is_plain(tuple ? PyTuple_GetItem(value, i) : PyList_GetItem(value, i), budget))
                return false;
        return true;
    }
    if (!PyDict_CheckExact(value))
        return false;
    PyObject *key, *item;
    for (Py_ssize_t position = 0; PyDict_Next(value, &position, &key, &item);)
        if (!is_plain(key, budget) || !is_plain(item, budget))
            return false;
    return true;
}

static void add_part(dn_payload *payload, void *data, Py_ssize_t size) {
    payload->parts[payload->count++] = (danaus_bytes){data, (size_t)size};
    payload->size += (size_t)size;
}

static void add_bytes(dn_payload *payload, PyObject *bytes) {
    add_part(payload, PyBytes_AsString(bytes), PyBytes_Size(bytes));
}

static bool add_buffers(dn_payload *payload, PyObject *list) {
    Py_ssize_t count = PyList_Size(list);
    if (count < 0)
        return false;
    payload->views = PyMem_Calloc((size_t)count, sizeof *payload->views);
    danaus_bytes *parts = PyMem_Calloc((size_t)count + 1, sizeof *parts);
    if (parts) {
        parts[0] = payload->few[0];
        payload->parts = parts;
    }
    if (!payload->views || !parts) {
        PyErr_NoMemory();
        return false;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        Py_buffer *view = &payload->views[i];
        if (PyObject_GetBuffer(PyList_GetItem(list, i), view, PyBUF_SIMPLE) < 0)
            return false;
        payload->view_count++;
        add_part(payload, view->buf, view->len);
    }
    return true;
}

bool dn_payload_pack(dn_payload *payload, PyObject *header, PyObject *value) {
    *payload = (dn_payload){.parts = payload->few};
    if (header)
        add_bytes(payload, header);
    if (value == Py_None)
        return true;
    int budget = PLAIN_ITEMS;
    if (is_plain(value, &budget)) {
        payload->pickled =
            PyObject_CallFunction(dn_actor.plain_dumps, "Oi", value, PICKLE_PROTOCOL);
        if (payload->pickled)
            add_bytes(payload, payload->pickled);
        return payload->pickled != NULL;
    }
    payload->pickled = PyObject_CallFunctionObjArgs(dn_actor.dumps, value, NULL);
    if (payload->pickled && add_buffers(payload, payload->pickled))
        return true;
    dn_payload_release(payload);
    return false;
}

void dn_payload_release(dn_payload *payload) {
    for (size_t i = 0; i < payload->view_count; i++)
        PyBuffer_Release(&payload->views[i]);
    PyMem_Free(payload->views);
    if (payload->parts != payload->few)
        PyMem_Free(payload->parts);
    Py_XDECREF(payload->pickled);
}

/* One part of a message, as a buffer that keeps the message alive. */
typedef struct PartObject {
    PyObject ob_base;
    PyObject *message;
    danaus_bytes bytes;
} PartObject;

static PyObject *part_new(MessageObject *message, size_t index) {
    PartObject *part = PyObject_New(PartObject, dn_actor.part_type);
    if (part) {
        part->message = Py_NewRef((PyObject *)message);
        part->bytes = message->message->parts[index];
    }
    return (PyObject *)part;
}

static void part_dealloc(PartObject *self) {
    Py_DECREF(self->message);
    dn_object_free(self);
}

static int part_get_buffer(PartObject *self, Py_buffer *view, int flags) {
    return PyBuffer_FillInfo(view, (PyObject *)self, self->bytes.data, (Py_ssize_t)self->bytes.size,
                             0, flags);
}

PyType_Spec dn_part_spec = {
    .name = "danaus._actor.Part",
    .basicsize = sizeof(PartObject),
    .flags = DN_INTERNAL_TYPE,
    .slots =
        (PyType_Slot[]){{Py_tp_dealloc, part_dealloc}, {Py_bf_getbuffer, part_get_buffer}, {0}},
};

/* {"buffers": [a memoryview of each part from `first` on]} */
static PyObject *buffers_keyword(MessageObject *message, size_t first) {
    size_t count = message->message->part_count - first;
    PyObject *buffers = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; buffers && i < count; i++) {
        PyObject *part = part_new(message, first + i);
        PyObject *view = part ? PyMemoryView_FromObject(part) : NULL;
        Py_XDECREF(part);
        if (view)
            PyList_SetItem(buffers, (Py_ssize_t)i, view);
        else
            Py_CLEAR(buffers);
    }
    return Py_BuildValue("{sN}", "buffers", buffers);
}

PyObject *dn_message_load(MessageObject *message, size_t first) {
    size_t count = message->message->part_count;
    if (first >= count)
        Py_RETURN_NONE;
    PyObject *keywords = NULL;
    if (first + 1 < count && !(keywords = buffers_keyword(message, first + 1)))
        return NULL;
    PyObject *args = Py_BuildValue("(N)", part_new(message, first));
    PyObject *value = args ? PyObject_Call(dn_actor.loads, args, keywords) : NULL;
    Py_XDECREF(args);
    Py_XDECREF(keywords);
    return value;
}

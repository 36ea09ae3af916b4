#include "binding.h"

typedef struct pinned {
    PyObject base;
    int device;
    Py_ssize_t size;
    void *data;
} pinned;

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    int device;
    Py_ssize_t size;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "in:Pinned",
                                     (char *[]){"device", "size", NULL}, &device, &size))
        return NULL;
    if (size < 1)
        return PyErr_Format(PyExc_ValueError, "pinned memory cannot have %zd bytes", size);
    pinned *self = (pinned *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    const dn_device_ops *ops;
    void *data = NULL;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_device_open(&ops);
    status = status ? status : ops->allocate_pinned(device, (size_t)size, &data);
    PyEval_RestoreThread(thread);
    if (status) {
        Py_DECREF(&self->base);
        return dn_raise_device(status);
    }
    self->device = device;
    self->size = size;
    self->data = data;
    return &self->base;
}

/* Freeing waits for all that the device is doing. */
static void dealloc(PyObject *object) {
    const pinned *self = (pinned *)object;
    const dn_device_ops *ops = self->data ? dn_device_in_use() : NULL;
    if (ops) {
        PyThreadState *thread = PyEval_SaveThread();
        ops->free_pinned(self->device, self->data);
        PyEval_RestoreThread(thread);
    }
    PyTypeObject *type = Py_TYPE(object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static int get_buffer(PyObject *object, Py_buffer *view, int flags) {
    const pinned *self = (pinned *)object;
    return PyBuffer_FillInfo(view, object, self->data, self->size, 0, flags);
}

PyType_Spec dn_pinned_spec = {
    .name = "danaus._device.Pinned",
    .basicsize = sizeof(pinned),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots =
        (PyType_Slot[]){
            {Py_tp_new, create}, {Py_tp_dealloc, dealloc}, {Py_bf_getbuffer, get_buffer}, {0}},
};

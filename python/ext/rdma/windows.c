#include "rdma.h"

#include <unistd.h>

#include "rma/windows.h"

typedef struct table {
    PyObject base;
    dn_windows *windows;
    /* A forked child has the memory but not the threads, so it must leave them alone. */
    pid_t pid;
} table;

static dn_windows *windows_of(PyObject *self) {
    return ((table *)self)->windows;
}

static PyObject *windows_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {NULL};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, ":Windows", names))
        return NULL;
    table *self = (table *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    danaus_status status = dn_windows_start(&self->windows);
    if (status) {
        Py_DECREF(&self->base);
        return dn_raise(status);
    }
    self->pid = getpid();
    return &self->base;
}

static void windows_dealloc(PyObject *self) {
    if (((table *)self)->pid == getpid())
        dn_windows_free(windows_of(self));
    dn_rdma_free(self);
}

static PyObject *windows_locate(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    dn_locator locator;
    danaus_status status = dn_windows_locate(windows_of(self), &locator);
    return status ? dn_raise(status) : PyUnicode_FromString(dn_locator_format(&locator).text);
}

static PyObject *windows_expose(PyObject *self, PyObject *args) {
    unsigned long long address, size;
    int writable, verbs;
    if (!PyArg_ParseTuple(args, "KKpp", &address, &size, &writable, &verbs))
        return NULL;
    unsigned flags = (writable ? DN_WINDOW_WRITABLE : 0) | (verbs ? 0 : DN_WINDOW_NO_VERBS);
    return PyLong_FromUnsignedLongLong(
        dn_windows_expose(windows_of(self), (void *)(uintptr_t)address, size, flags));
}

static PyObject *windows_drop(PyObject *self, PyObject *number) {
    uint64_t window = PyLong_AsUnsignedLongLong(number);
    if (PyErr_Occurred())
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    dn_windows_drop(windows_of(self), window);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyObject *windows_next_dropped(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    uint64_t window;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_windows_next_dropped(windows_of(self), &window);
    PyEval_RestoreThread(thread);
    return status ? Py_NewRef(Py_None) : PyLong_FromUnsignedLongLong(window);
}

static PyObject *windows_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    PyThreadState *thread = PyEval_SaveThread();
    dn_windows_stop(windows_of(self));
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"locate", windows_locate, METH_NOARGS, NULL},
    {"expose", windows_expose, METH_VARARGS, NULL},
    {"drop", windows_drop, METH_O, NULL},
    {"next_dropped", windows_next_dropped, METH_NOARGS, NULL},
    {"close", windows_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, windows_new},
    {Py_tp_dealloc, windows_dealloc},
    {Py_tp_methods, methods},
    {0},
};

PyType_Spec dn_windows_spec = {
    .name = "danaus._rdma.Windows",
    .basicsize = sizeof(table),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};

#include "heal.h"

#include <unistd.h>

typedef struct outlet {
    PyObject base;
    dn_rma_owner *owner;
    /* A forked child has the memory but not the thread, so it must leave the owner alone. */
    pid_t pid;
    uint64_t requests_seen;
} outlet;

static dn_rma_owner *owner_of(PyObject *self) {
    return ((outlet *)self)->owner;
}

static PyObject *outlet_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {NULL};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, ":Outlet", names))
        return NULL;
    outlet *self = (outlet *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    danaus_status status = dn_rma_owner_start(&self->owner);
    if (status) {
        Py_DECREF(&self->base);
        return dn_raise(status);
    }
    self->pid = getpid();
    return &self->base;
}

static void outlet_dealloc(PyObject *self) {
    if (((outlet *)self)->pid == getpid())
        dn_rma_owner_free(owner_of(self));
    dn_free_instance(self);
}

static PyObject *outlet_address(PyObject *self, void *Py_UNUSED(closure)) {
    return PyUnicode_FromString(dn_rma_owner_address(owner_of(self)));
}

static PyObject *outlet_lowest_pin(PyObject *self, void *Py_UNUSED(closure)) {
    uint64_t pin = dn_rma_lowest_pin(owner_of(self));
    return pin == DN_RMA_NO_PIN ? Py_NewRef(Py_None) : PyLong_FromUnsignedLongLong(pin);
}

static PyObject *outlet_publish(PyObject *self, PyObject *args) {
    uint64_t key;
    PyObject *parts, *result = NULL;
    dn_held_parts held = {0};
    if (PyArg_ParseTuple(args, "O&O", dn_convert_key, &key, &parts) &&
        dn_hold_parts(&held, parts, false) == 0) {
        dn_rma_region region;
        PyThreadState *thread = PyEval_SaveThread();
        danaus_status status = dn_parcel_pack(held.parts, held.count, &region);
        if (!status)
            status = dn_rma_publish(owner_of(self), key, region);
        PyEval_RestoreThread(thread);
        result = status ? dn_raise(status) : Py_NewRef(Py_None);
    }
    dn_release_parts(&held);
    return result;
}

static PyObject *with_key(PyObject *self, PyObject *number, void (*act)(dn_rma_owner *, uint64_t)) {
    uint64_t key;
    if (!dn_convert_key(number, &key))
        return NULL;
    act(owner_of(self), key);
    Py_RETURN_NONE;
}

static PyObject *outlet_advance(PyObject *self, PyObject *key) {
    return with_key(self, key, dn_rma_advance);
}

static PyObject *outlet_withdraw(PyObject *self, PyObject *key) {
    return with_key(self, key, dn_rma_withdraw);
}

static PyObject *outlet_drop_readers(PyObject *self, PyObject *key) {
    return with_key(self, key, dn_rma_drop_readers);
}

static PyObject *outlet_wanted(PyObject *self, PyObject *number) {
    uint64_t key;
    return dn_convert_key(number, &key) ? PyBool_FromLong(dn_rma_wanted(owner_of(self), key))
                                        : NULL;
}

static PyObject *outlet_await_request(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_rma_await_request(owner_of(self), &((outlet *)self)->requests_seen);
    PyEval_RestoreThread(thread);
    return PyBool_FromLong(!status);
}

static PyObject *outlet_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    if (((outlet *)self)->pid == getpid()) {
        PyThreadState *thread = PyEval_SaveThread();
        dn_rma_owner_stop(owner_of(self));
        PyEval_RestoreThread(thread);
    }
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"publish", outlet_publish, METH_VARARGS, NULL},
    {"advance", outlet_advance, METH_O, NULL},
    {"withdraw", outlet_withdraw, METH_O, NULL},
    {"wanted", outlet_wanted, METH_O, NULL},
    {"drop_readers", outlet_drop_readers, METH_O, NULL},
    {"await_request", outlet_await_request, METH_NOARGS, NULL},
    {"close", outlet_close, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "address", .get = outlet_address},
    {.name = "lowest_pin", .get = outlet_lowest_pin},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, outlet_new},
    {Py_tp_dealloc, outlet_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

PyType_Spec dn_outlet_spec = {
    .name = "danaus._heal.Outlet",
    .basicsize = sizeof(outlet),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};

#include "collective/types.h"

#include <string.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"

/* A signal may be delivered to another thread, and then does not interrupt the wait. */
#define SIGNAL_CHECK_NS (100 * DN_MILLISECOND)

PyTypeObject *dn_py_work_type;

dn_py_work *dn_py_work_new(dn_collective kind, size_t capacity) {
    dn_py_work *work = (dn_py_work *)PyType_GenericAlloc(dn_py_work_type, 0);
    if (!work)
        return NULL;
    work->operation.kind = kind;
    work->operation.scale = work->operation.weight = 1;
    work->arrays = PyMem_Calloc(capacity, sizeof *work->arrays);
    work->spans = PyMem_Calloc(capacity, sizeof *work->spans);
    work->subtrees = PyMem_Calloc(capacity, sizeof *work->subtrees);
    if (work->arrays && work->spans && work->subtrees)
        return work;
    Py_DECREF(work);
    PyErr_NoMemory();
    return NULL;
}

const dn_py_array *dn_py_work_add(dn_py_work *work, PyObject *object, bool writable) {
    size_t index = work->count++;
    if (!dn_py_array_take(&work->arrays[index], object, writable))
        return NULL;
    work->spans[index] = work->arrays[index].span;
    return &work->arrays[index];
}

bool dn_py_work_place(dn_py_work *work) {
    const dn_py_array *first = work->arrays;
    for (size_t i = 1; i < work->count; i++) {
        if (work->arrays[i].device != first->device) {
            PyErr_SetString(PyExc_ValueError, "the arrays are not all on the same device");
            return false;
        }
    }
    if (!work->count || first->device == DN_HOST_MEMORY)
        return true;
    dn_operation *operation = &work->operation;
    operation->device = first->device;
    const dn_device_ops *ops;
    danaus_status status = dn_device_open(&ops);
    status = status ? status : ops->event_create(first->device, &operation->ready);
    status = status ? status : ops->event_record(first->device, operation->ready, first->stream);
    if (status)
        dn_raise(status == DANAUS_ENOTFOUND ? DANAUS_ESYSTEM : status);
    return !status;
}

void dn_py_work_release_arrays(dn_py_work *work) {
    dn_operation *operation = &work->operation;
    const dn_device_ops *ops = operation->ready ? dn_device_in_use() : NULL;
    if (ops)
        ops->event_destroy(operation->device, operation->ready);
    operation->ready = NULL;
    while (work->count)
        dn_py_array_release(&work->arrays[--work->count]);
}

static void dealloc(PyObject *self) {
    dn_py_work *work = (dn_py_work *)self;
    PyTypeObject *type = Py_TYPE(self);
    dn_py_work_release_arrays(work);
    PyMem_Free(work->arrays);
    PyMem_Free(work->spans);
    PyMem_Free(work->subtrees);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *wait_for(PyObject *self, PyObject *unused) {
    (void)unused;
    dn_py_work *work = (dn_py_work *)self;
    while (!dn_operation_is_done(&work->operation)) {
        PyThreadState *thread = PyEval_SaveThread();
        dn_operation_wait(&work->operation, dn_deadline_ns(SIGNAL_CHECK_NS));
        PyEval_RestoreThread(thread);
        if (PyErr_CheckSignals() < 0)
            return NULL;
    }
    dn_py_work_release_arrays(work);
    const dn_outcome *outcome = &work->operation.outcome;
    if (outcome->status)
        return dn_raise(dn_fail(outcome->status, "%s", outcome->message));
    Py_RETURN_NONE;
}

static PyObject *done(PyObject *self, PyObject *unused) {
    (void)unused;
    return PyBool_FromLong(dn_operation_is_done(&((dn_py_work *)self)->operation));
}

static const dn_outcome *outcome_of(PyObject *self) {
    static const dn_outcome none_yet = {.finite = true};
    const dn_operation *operation = &((dn_py_work *)self)->operation;
    return dn_operation_is_done(operation) ? &operation->outcome : &none_yet;
}

PyObject *dn_py_members_in(uint64_t set) {
    PyObject *members = PyTuple_New(__builtin_popcountll(set));
    for (Py_ssize_t i = 0; members && set; i++, set &= set - 1)
        PyTuple_SetItem(members, i, PyLong_FromLong(__builtin_ctzll(set)));
    return members;
}

static PyObject *get_weight(PyObject *self, void *unused) {
    (void)unused;
    return PyFloat_FromDouble(outcome_of(self)->weight);
}

static PyObject *get_contributors(PyObject *self, void *unused) {
    (void)unused;
    return dn_py_members_in(outcome_of(self)->contributors);
}

static PyObject *get_finite(PyObject *self, void *unused) {
    (void)unused;
    return PyBool_FromLong(outcome_of(self)->finite);
}

static PyObject *get_nonfinite(PyObject *self, void *unused) {
    (void)unused;
    return dn_py_members_in(outcome_of(self)->nonfinite);
}

static PyObject *get_direct(PyObject *self, void *unused) {
    (void)unused;
    return PyBool_FromLong(outcome_of(self)->direct);
}

static PyObject *get_detour(PyObject *self, void *unused) {
    (void)unused;
    const dn_outcome *outcome = outcome_of(self);
    const char *reason = outcome->status ? "" : outcome->message;
    return PyUnicode_DecodeUTF8(reason, (Py_ssize_t)strlen(reason), "replace");
}

static PyMethodDef methods[] = {
    {"wait", wait_for, METH_NOARGS, NULL},
    {"done", done, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "weight", .get = get_weight},
    {.name = "contributors", .get = get_contributors},
    {.name = "finite", .get = get_finite},
    {.name = "nonfinite", .get = get_nonfinite},
    {.name = "direct", .get = get_direct},
    {.name = "detour", .get = get_detour},
    {0},
};

PyType_Spec dn_py_work_spec = {
    .name = "danaus._collective.Work",
    .basicsize = sizeof(dn_py_work),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots =
        (PyType_Slot[]){
            {Py_tp_dealloc, dealloc}, {Py_tp_methods, methods}, {Py_tp_getset, properties}, {0}},
};

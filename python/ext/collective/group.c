#include "collective/types.h"

#include "base/clock.h"

static dn_group *group_of(PyObject *self) {
    return ((dn_py_group *)self)->group;
}

static void drop_finished(dn_py_group *self) {
    while (self->first && dn_operation_is_done(&self->first->operation)) {
        dn_py_work *work = self->first;
        self->first = work->next;
        dn_py_work_release_arrays(work);
        Py_DECREF(work);
    }
}

static bool handle_signals(void *context) {
    PyThreadState **thread = context;
    PyEval_RestoreThread(*thread);
    bool raised = PyErr_Occurred() || PyErr_CheckSignals() < 0;
    *thread = PyEval_SaveThread();
    return raised;
}

PyObject *dn_py_group_start(dn_py_group *self, dn_py_work *work, bool run_inline) {
    dn_operation *operation = &work->operation;
    operation->timeout_ns = self->timeout_ns;
    danaus_status status;
    if (run_inline) {
        PyThreadState *thread = PyEval_SaveThread();
        operation->interrupted = handle_signals;
        operation->context = (void *)&thread;
        status = dn_group_run(self->group, operation);
        PyEval_RestoreThread(thread);
    } else {
        status = dn_group_submit(self->group, operation);
    }
    if (status)
        dn_raise(status);
    if (PyErr_Occurred()) {
        Py_DECREF(work);
        return NULL;
    }
    Py_INCREF((PyObject *)work);
    *(self->first ? &self->last->next : &self->first) = work;
    self->last = work;
    drop_finished(self);
    return (PyObject *)work;
}

static void abort_before(void *group, uint64_t epoch) {
    dn_group_abort_before(group, epoch);
}

static PyObject *create(PyTypeObject *type, PyObject *arguments, PyObject *keywords) {
    uint64_t timeout_ns = DANAUS_FOREVER;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|O&:Group", (char *[]){"timeout", NULL},
                                     dn_convert_timeout, &timeout_ns))
        return NULL;
    dn_py_group *self = (dn_py_group *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    danaus_status status = dn_group_open(&self->group);
    if (status) {
        Py_DECREF(self);
        return dn_raise(status);
    }
    self->hook = (dn_abort_hook){abort_before, self->group};
    self->timeout_ns = timeout_ns;
    return (PyObject *)self;
}

/* No call is running inline, so nothing that this waits for needs the GIL. */
static void dealloc(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    dn_group_free(group_of(self));
    drop_finished((dn_py_group *)self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *close_group(PyObject *self, PyObject *unused) {
    (void)unused;
    PyThreadState *thread = PyEval_SaveThread();
    dn_group_close(group_of(self));
    PyEval_RestoreThread(thread);
    drop_finished((dn_py_group *)self);
    Py_RETURN_NONE;
}

static int convert_epoch(PyObject *number, void *epoch) {
    *(uint64_t *)epoch = PyLong_AsUnsignedLongLong(number);
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_OverflowError))
        PyErr_Format(PyExc_ValueError, "%R is not an epoch", number);
    return !PyErr_Occurred();
}

static PyObject *configure(PyObject *self, PyObject *arguments, PyObject *keywords) {
    uint64_t epoch;
    PyObject *sequence;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "O&O:configure",
                                     (char *[]){"epoch", "addresses", NULL}, convert_epoch, &epoch,
                                     &sequence))
        return NULL;
    PyObject *members = PySequence_Tuple(sequence);
    if (!members)
        return NULL;
    const char *addresses[DN_MAX_MEMBERS];
    Py_ssize_t count = PyTuple_Size(members);
    bool valid = true;
    for (Py_ssize_t i = 0; valid && i < count && i < DN_MAX_MEMBERS; i++)
        valid = PyArg_Parse(PyTuple_GetItem(members, i), "s", &addresses[i]);
    danaus_status status =
        valid ? dn_group_configure(group_of(self), epoch, addresses, (size_t)count) : DANAUS_OK;
    Py_DECREF(members);
    if (!valid || status)
        return valid ? dn_raise(status) : NULL;
    drop_finished((dn_py_group *)self);
    Py_RETURN_NONE;
}

static PyObject *abort_group(PyObject *self, PyObject *arguments, PyObject *keywords) {
    PyObject *before = Py_None;
    uint64_t epoch;
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|O:abort", (char *[]){"before", NULL},
                                     &before))
        return NULL;
    if (before == Py_None)
        dn_group_abort(group_of(self));
    else if (convert_epoch(before, &epoch))
        dn_group_abort_before(group_of(self), epoch);
    else
        return NULL;
    Py_RETURN_NONE;
}

static void release_hook(PyObject *capsule) {
    Py_XDECREF((PyObject *)PyCapsule_GetContext(capsule));
}

static PyObject *abort_hook(PyObject *self, PyObject *unused) {
    (void)unused;
    PyObject *capsule =
        PyCapsule_New(&((dn_py_group *)self)->hook, DN_ABORT_HOOK_CAPSULE, release_hook);
    if (capsule)
        PyCapsule_SetContext(capsule, Py_NewRef(self));
    return capsule;
}

static PyObject *get_timeout(PyObject *self, void *unused) {
    (void)unused;
    uint64_t timeout_ns = ((dn_py_group *)self)->timeout_ns;
    if (timeout_ns == DANAUS_FOREVER)
        Py_RETURN_NONE;
    return PyFloat_FromDouble((double)timeout_ns / (double)DN_SECOND);
}

static int set_timeout(PyObject *self, PyObject *seconds, void *unused) {
    (void)unused;
    return dn_convert_timeout(seconds ? seconds : Py_None, &((dn_py_group *)self)->timeout_ns) - 1;
}

static PyObject *get_address(PyObject *self, void *unused) {
    (void)unused;
    return PyUnicode_FromString(dn_group_address(group_of(self)));
}

static PyObject *get_cut_off(PyObject *self, void *unused) {
    (void)unused;
    return dn_py_members_in(dn_group_cut_off(group_of(self)));
}

enum { EPOCH, RANK, SIZE, SENT, RECEIVED };

static PyObject *get_number(PyObject *self, void *which) {
    dn_place place = dn_group_place(group_of(self));
    dn_traffic traffic = dn_group_traffic(group_of(self));
    uint64_t numbers[] = {place.epoch, place.rank, place.size, traffic.sent, traffic.received};
    return PyLong_FromUnsignedLongLong(numbers[(uintptr_t)which]);
}

#define WITH_KEYWORDS(name, function)                                                              \
    {name, (PyCFunction)(void (*)(void))(function), METH_VARARGS | METH_KEYWORDS, NULL}

static PyMethodDef methods[] = {
    WITH_KEYWORDS("configure", configure),
    WITH_KEYWORDS("abort", abort_group),
    {"abort_hook", abort_hook, METH_NOARGS, NULL},
    {"close", close_group, METH_NOARGS, NULL},
    WITH_KEYWORDS("allreduce", dn_py_allreduce),
    WITH_KEYWORDS("allreduce_tree", dn_py_allreduce_tree),
    WITH_KEYWORDS("allreduce_quantized", dn_py_allreduce_quantized),
    WITH_KEYWORDS("reduce_scatter", dn_py_reduce_scatter),
    WITH_KEYWORDS("allgather", dn_py_allgather),
    WITH_KEYWORDS("alltoall", dn_py_alltoall),
    WITH_KEYWORDS("broadcast", dn_py_broadcast),
    WITH_KEYWORDS("barrier", dn_py_barrier),
    WITH_KEYWORDS("send", dn_py_send),
    WITH_KEYWORDS("recv", dn_py_recv),
    {0},
};

static PyGetSetDef properties[] = {
    {.name = "timeout", .get = get_timeout, .set = set_timeout},
    {.name = "address", .get = get_address},
    {.name = "cut_off", .get = get_cut_off},
    {.name = "epoch", .get = get_number, .closure = (void *)EPOCH},
    {.name = "rank", .get = get_number, .closure = (void *)RANK},
    {.name = "size", .get = get_number, .closure = (void *)SIZE},
    {.name = "bytes_sent", .get = get_number, .closure = (void *)SENT},
    {.name = "bytes_received", .get = get_number, .closure = (void *)RECEIVED},
    {0},
};

PyType_Spec dn_py_group_spec = {
    .name = "danaus._collective.Group",
    .basicsize = sizeof(dn_py_group),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = (PyType_Slot[]){{Py_tp_new, create},
                             {Py_tp_dealloc, dealloc},
                             {Py_tp_methods, methods},
                             {Py_tp_getset, properties},
                             {0}},
};

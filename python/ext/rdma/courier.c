/* The C courier holds a reference to each batch, which next_finished hands to its caller. */
#include "rdma.h"

#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "rma/courier.h"

typedef struct courier {
    PyObject base;
    dn_courier *courier;
    /* A forked child has the memory but not the threads, so it must leave them alone. */
    pid_t pid;
} courier;

typedef struct batch {
    PyObject base;
    courier *carrier;
    dn_batch *batch;
    PyObject *memory; /* kept alive until it is finished */
} batch;

static PyObject *courier_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {NULL};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, ":Courier", names))
        return NULL;
    courier *self = (courier *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    danaus_status status = dn_courier_start(&self->courier);
    if (status) {
        Py_DECREF(&self->base);
        return dn_raise(status);
    }
    self->pid = getpid();
    return &self->base;
}

static void courier_dealloc(PyObject *self) {
    if (((courier *)self)->pid == getpid())
        dn_courier_free(((courier *)self)->courier);
    dn_rdma_free(self);
}

/* Returns -1 with an exception set. */
static int read_errand(PyObject *item, unsigned paths, dn_errand *errand) {
    const char *owner;
    unsigned long long window, address, size;
    int writing;
    if (!PyArg_ParseTuple(item, "sKpKK", &owner, &window, &writing, &address, &size))
        return -1;
    errand->move = (dn_move){.window = window,
                             .writing = writing,
                             .data = (void *)(uintptr_t)address,
                             .size = size,
                             .end = size,
                             .paths = paths};
    danaus_status status = dn_locator_parse(&errand->owner, owner);
    if (status)
        dn_raise(status);
    return status ? -1 : 0;
}

static PyObject *start(PyObject *self, const dn_errand *errands, size_t count, uint64_t timeout_ns,
                       PyObject *memory) {
    const dn_rdma_state *state = PyType_GetModuleState(Py_TYPE(self));
    batch *made = (batch *)PyType_GenericAlloc((PyTypeObject *)state->batch_type, 0);
    if (!made)
        return NULL;
    made->carrier = (courier *)Py_NewRef(self);
    made->memory = Py_NewRef(memory);
    danaus_status status = dn_courier_submit(made->carrier->courier, errands, count,
                                             dn_deadline_ns(timeout_ns), made, &made->batch);
    if (!status)
        return Py_NewRef(&made->base);
    dn_raise(status);
    Py_DECREF(&made->base);
    return NULL;
}

static PyObject *courier_submit(PyObject *self, PyObject *args) {
    PyObject *items, *memory;
    unsigned paths;
    uint64_t timeout_ns;
    if (!PyArg_ParseTuple(args, "O!IO&O", &PyList_Type, &items, &paths, dn_convert_timeout,
                          &timeout_ns, &memory))
        return NULL;
    size_t count = (size_t)PyList_Size(items), done = 0;
    dn_errand *errands = dn_alloc(count + 1, sizeof *errands);
    while (done < count &&
           !read_errand(PyList_GetItem(items, (Py_ssize_t)done), paths, &errands[done]))
        done++;
    PyObject *result = done == count ? start(self, errands, count, timeout_ns, memory) : NULL;
    free(errands);
    return result;
}

static PyObject *courier_next_finished(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    void *tag;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_courier_next_finished(((courier *)self)->courier, &tag);
    PyEval_RestoreThread(thread);
    if (status)
        Py_RETURN_NONE;
    Py_CLEAR(((batch *)tag)->memory);
    return tag;
}

static PyObject *courier_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    PyThreadState *thread = PyEval_SaveThread();
    dn_courier_stop(((courier *)self)->courier);
    PyEval_RestoreThread(thread);
    Py_RETURN_NONE;
}

static PyMethodDef courier_methods[] = {
    {"submit", courier_submit, METH_VARARGS, NULL},
    {"next_finished", courier_next_finished, METH_NOARGS, NULL},
    {"close", courier_close, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot courier_slots[] = {
    {Py_tp_new, courier_new},
    {Py_tp_dealloc, courier_dealloc},
    {Py_tp_methods, courier_methods},
    {0},
};

PyType_Spec dn_courier_spec = {
    .name = "danaus._rdma.Courier",
    .basicsize = sizeof(courier),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = courier_slots,
};

static void batch_dealloc(PyObject *object) {
    batch *self = (batch *)object;
    if (self->batch && self->carrier->pid == getpid())
        dn_batch_free(self->batch);
    Py_XDECREF(self->memory);
    Py_DECREF(&self->carrier->base);
    dn_rdma_free(object);
}

static PyObject *batch_wait(PyObject *object, PyObject *seconds) {
    batch *self = (batch *)object;
    uint64_t timeout_ns;
    if (!dn_convert_timeout(seconds, &timeout_ns))
        return NULL;
    if (self->carrier->pid != getpid())
        return dn_raise(dn_fail(DANAUS_ECLOSED, "this transfer belongs to the parent process"));
    PyThreadState *thread = timeout_ns ? PyEval_SaveThread() : NULL;
    bool finished = dn_batch_wait(self->batch, dn_deadline_ns(timeout_ns));
    if (thread)
        PyEval_RestoreThread(thread);
    if (finished)
        Py_CLEAR(self->memory);
    return PyBool_FromLong(finished);
}

static PyObject *batch_result(PyObject *object, PyObject *Py_UNUSED(nothing)) {
    const batch *self = (batch *)object;
    unsigned paths = 0;
    danaus_status status = self->memory ? dn_fail(DANAUS_EINVAL, "the transfer is not finished")
                                        : dn_batch_result(self->batch, &paths);
    return status ? dn_raise(status) : PyLong_FromUnsignedLong(paths);
}

static PyMethodDef batch_methods[] = {
    {"wait", batch_wait, METH_O, NULL},
    {"result", batch_result, METH_NOARGS, NULL},
    {0},
};

static PyType_Slot batch_slots[] = {
    {Py_tp_dealloc, batch_dealloc},
    {Py_tp_methods, batch_methods},
    {0},
};

PyType_Spec dn_batch_spec = {
    .name = "danaus._rdma.Batch",
    .basicsize = sizeof(batch),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = batch_slots,
};

#include "heal.h"

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "heal/fetch.h"

#define CHECK_EVERY_NS (10 * DN_MILLISECOND)
#define SILENCE_NS (15 * DN_SECOND)

typedef struct source {
    PyObject base;
    dn_rma_reader *reader; /* NULL once closed */
    bool busy;
} source;

static PyObject *source_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"address", "silence", NULL};
    const char *address;
    uint64_t silence_ns = SILENCE_NS;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "s|O&:Source", names, &address,
                                     dn_convert_timeout, &silence_ns))
        return NULL;
    source *self = (source *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    danaus_status status = dn_rma_connect(address, silence_ns, &self->reader);
    if (status) {
        Py_DECREF(&self->base);
        return dn_raise(status);
    }
    return &self->base;
}

static void disconnect(source *self) {
    if (self->reader)
        dn_rma_close(self->reader);
    self->reader = NULL;
}

static void source_dealloc(PyObject *self) {
    disconnect((source *)self);
    dn_free_instance(self);
}

/* NULL, with an exception set, unless this is a source that is open and not in use. */
static dn_rma_reader *idle_reader(PyObject *object) {
    const source *self = (source *)object;
    if (PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) != source_dealloc)
        PyErr_Format(PyExc_TypeError, "%R is not a Source", object);
    else if (!self->reader)
        dn_raise(dn_fail(DANAUS_ECLOSED, "this source is closed"));
    else if (self->busy)
        dn_raise(dn_fail(DANAUS_EINVAL, "another call is using this source"));
    else
        return self->reader;
    return NULL;
}

static PyObject *source_transport(PyObject *self, void *Py_UNUSED(closure)) {
    const dn_rma_reader *reader = idle_reader(self);
    return reader ? PyUnicode_FromString(dn_rma_transport(reader)) : NULL;
}

static PyObject *tell(PyObject *self, PyObject *number, bool pin) {
    uint64_t key;
    dn_rma_reader *reader = dn_convert_key(number, &key) ? idle_reader(self) : NULL;
    if (!reader)
        return NULL;
    danaus_status status = (pin ? dn_rma_pin : dn_rma_request)(reader, key);
    return status ? dn_raise(status) : Py_NewRef(Py_None);
}

static PyObject *source_pin(PyObject *self, PyObject *key) {
    return tell(self, key, true);
}

static PyObject *source_request(PyObject *self, PyObject *key) {
    return tell(self, key, false);
}

static PyObject *source_reach(PyObject *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"timeout", NULL};
    uint64_t timeout_ns;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&:reach", names, dn_convert_timeout,
                                     &timeout_ns))
        return NULL;
    dn_rma_reader *reader = idle_reader(self);
    if (!reader)
        return NULL;
    uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
    danaus_status status;
    ((source *)self)->busy = true;
    do {
        PyThreadState *thread = PyEval_SaveThread();
        uint64_t slice_ns = dn_deadline_ns(CHECK_EVERY_NS);
        status = dn_rma_reach(reader, DN_MIN(deadline_ns, slice_ns));
        PyEval_RestoreThread(thread);
    } while (status == DANAUS_ETIMEDOUT && dn_now_ns() < deadline_ns && PyErr_CheckSignals() == 0);
    ((source *)self)->busy = false;
    if (PyErr_Occurred())
        return NULL;
    return status && status != DANAUS_ETIMEDOUT ? dn_raise(status) : PyBool_FromLong(!status);
}

static PyObject *source_close(PyObject *self, PyObject *Py_UNUSED(nothing)) {
    if (((source *)self)->reader && !idle_reader(self))
        return NULL;
    disconnect((source *)self);
    Py_RETURN_NONE;
}

typedef struct transfer {
    dn_rma_reader **donors;
    size_t donor_count;
    uint64_t key;
    PyObject *allocate;
    PyObject *check;
    double rate;
    dn_fetch *fetch;
    dn_held_parts held;
} transfer;

/* Waits for the fetch to open or, once it has, to end. Returns -1 with an exception set. */
static int wait_in_slices(transfer *job) {
    for (;;) {
        bool started = job->fetch != NULL;
        PyThreadState *thread = PyEval_SaveThread();
        uint64_t deadline_ns = dn_deadline_ns(CHECK_EVERY_NS);
        danaus_status status = started ? dn_fetch_wait(job->fetch, deadline_ns)
                                       : dn_fetch_open(&job->fetch, job->donors, job->donor_count,
                                                       job->key, deadline_ns);
        PyEval_RestoreThread(thread);
        if (!status)
            return 0;
        if (status != DANAUS_ETIMEDOUT) {
            dn_raise(status);
            return -1;
        }
        if (PyErr_CheckSignals() < 0)
            return -1;
        PyObject *result =
            PyObject_CallFunctionObjArgs(job->check, started ? Py_True : Py_False, NULL);
        if (!result)
            return -1;
        Py_DECREF(result);
    }
}

static PyObject *tuple_of(const uint64_t *numbers, size_t count) {
    PyObject *tuple = PyTuple_New((Py_ssize_t)count);
    for (size_t i = 0; tuple && i < count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers[i]);
        if (!number || PyTuple_SetItem(tuple, (Py_ssize_t)i, number) < 0)
            Py_CLEAR(tuple);
    }
    return tuple;
}

static int allocate_parts(transfer *job) {
    const dn_manifest *manifest = dn_fetch_manifest(job->fetch);
    PyObject *sizes = tuple_of(manifest->sizes, manifest->header.part_count);
    PyObject *buffers = sizes ? PyObject_CallFunctionObjArgs(job->allocate, sizes, NULL) : NULL;
    int result = buffers ? dn_hold_parts(&job->held, buffers, true) : -1;
    Py_XDECREF(buffers);
    Py_XDECREF(sizes);
    return result;
}

static PyObject *run(transfer *job) {
    if (wait_in_slices(job) < 0 || allocate_parts(job) < 0)
        return NULL;
    danaus_status status = dn_fetch_start(job->fetch, job->held.parts, job->held.count, job->rate);
    if (status)
        return dn_raise(status);
    if (wait_in_slices(job) < 0)
        return NULL;
    uint64_t *bytes = dn_alloc(job->donor_count, sizeof *bytes);
    for (size_t i = 0; i < job->donor_count; i++)
        bytes[i] = dn_fetch_bytes_from(job->fetch, i);
    PyObject *result = tuple_of(bytes, job->donor_count);
    free(bytes);
    return result;
}

PyObject *dn_py_fetch(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords) {
    static char *names[] = {"sources", "key", "allocate", "check", "rate", NULL};
    PyObject *sequence;
    transfer job = {0};
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "OO&OO|d:fetch", names, &sequence,
                                     dn_convert_key, &job.key, &job.allocate, &job.check,
                                     &job.rate))
        return NULL;
    PyObject *sources = PySequence_Tuple(sequence);
    if (!sources)
        return NULL;
    size_t count = (size_t)PyTuple_Size(sources);
    job.donors = dn_alloc(count + 1, sizeof(dn_rma_reader *));
    for (; job.donor_count < count; job.donor_count++) {
        PyObject *item = PyTuple_GetItem(sources, (Py_ssize_t)job.donor_count);
        if (!(job.donors[job.donor_count] = idle_reader(item)))
            break;
        ((source *)item)->busy = true;
    }
    PyObject *result = job.donor_count == count ? run(&job) : NULL;
    if (job.fetch)
        dn_fetch_free(job.fetch);
    dn_release_parts(&job.held);
    for (size_t i = 0; i < job.donor_count; i++)
        ((source *)PyTuple_GetItem(sources, (Py_ssize_t)i))->busy = false;
    free(job.donors);
    Py_DECREF(sources);
    return result;
}

static PyMethodDef methods[] = {
    {"reach", (PyCFunction)(void (*)(void))source_reach, METH_VARARGS | METH_KEYWORDS, NULL},
    {"pin", source_pin, METH_O, NULL},
    {"request", source_request, METH_O, NULL},
    {"close", source_close, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef properties[] = {{.name = "transport", .get = source_transport}, {0}};

static PyType_Slot slots[] = {
    {Py_tp_new, source_new},
    {Py_tp_dealloc, source_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0},
};

PyType_Spec dn_source_spec = {
    .name = "danaus._heal.Source",
    .basicsize = sizeof(source),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};

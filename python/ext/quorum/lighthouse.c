/* Lighthouse. */
#include "quorum/binding.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "quorum/server.h"

typedef struct lighthouse_object {
    PyObject ob_base;
    dn_lighthouse_server *server;
    pid_t owner;
} lighthouse_object;

static int convert_limit(PyObject *seconds, void *limit_ns) {
    if (!dn_convert_timeout(seconds, limit_ns))
        return 0;
    if (!*(uint64_t *)limit_ns)
        PyErr_SetString(PyExc_ValueError, "heartbeat and hang timeouts must be above zero");
    return !PyErr_Occurred();
}

static int convert_hang_limit(PyObject *seconds, void *limit_ns) {
    return seconds == Py_None || convert_limit(seconds, limit_ns);
}

static PyObject *lighthouse_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"bind",
                            "state_file",
                            "replicas",
                            "min_replicas",
                            "total_steps",
                            "join_timeout",
                            "heartbeat_timeout",
                            "hang_timeout",
                            "keep_events",
                            "key_file",
                            NULL};
    dn_lighthouse_server_options options = {
        .bind = "127.0.0.1:0",
        .run = {.min_replicas = 1,
                .total_steps = UINT64_MAX,
                .join_timeout_ns = 60 * DN_SECOND,
                .heartbeat_timeout_ns = 5 * DN_SECOND},
    };
    dn_lighthouse_options *run = &options.run;
    int keep_events = 1;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "|s$zO&O&O&O&O&O&pz:Lighthouse", names, &options.bind,
            &options.state_file, dn_convert_optional_u32, &run->replicas, dn_convert_u32,
            &run->min_replicas, dn_convert_optional_u64, &run->total_steps, dn_convert_timeout,
            &run->join_timeout_ns, convert_limit, &run->heartbeat_timeout_ns, convert_hang_limit,
            &run->hang_timeout_ns, &keep_events, &options.key_file))
        return NULL;
    options.keep_events = keep_events;
    if (run->replicas && run->min_replicas > run->replicas)
        return PyErr_Format(PyExc_ValueError, "min_replicas is %u, but there are only %u replicas",
                            run->min_replicas, run->replicas);
    lighthouse_object *self = (lighthouse_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->owner = getpid();
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_lighthouse_server_start(&options, &self->server);
    PyEval_RestoreThread(thread);
    if (!status)
        return (PyObject *)self;
    Py_DECREF(self);
    return dn_raise(status);
}

static void lighthouse_dealloc(lighthouse_object *self) {
    if (self->server && self->owner == getpid())
        dn_lighthouse_server_free(self->server);
    dn_free_object((PyObject *)self);
}

static PyObject *lighthouse_address(lighthouse_object *self, void *unused) {
    (void)unused;
    return PyUnicode_FromString(dn_lighthouse_server_address(self->server));
}

static PyObject *microbatch_of(const dn_event *event) {
    return event->microbatch == DN_NO_BATCH ? Py_NewRef(Py_None)
                                            : PyLong_FromUnsignedLongLong(event->microbatch);
}

static PyObject *details_of(const dn_event *event) {
    switch (event->kind) {
    case DN_EVENT_QUORUM:
        return Py_BuildValue("{sKsN}", "quorum_id", event->quorum_id, "replicas",
                             dn_list_of(&event->slots));
    case DN_EVENT_COMMIT:
        return Py_BuildValue(
            "{sKsNsNsKsN}", "quorum_id", event->quorum_id, "replicas", dn_list_of(&event->slots),
            "batches", dn_list_of(&event->batches), "tokens", event->tokens, "loss",
            event->has_loss ? PyFloat_FromDouble(event->loss) : Py_NewRef(Py_None));
    case DN_EVENT_EVICTED:
    case DN_EVENT_STALLED:
        return Py_BuildValue("{sIsKss}", "replica", event->slot, "incarnation", event->incarnation,
                             "reason", dn_reason_name(event->reason));
    case DN_EVENT_NONFINITE:
        return Py_BuildValue("{sIsKsN}", "replica", event->slot, "incarnation", event->incarnation,
                             "microbatch", microbatch_of(event));
    case DN_EVENT_POISONED:
        return Py_BuildValue("{sN}", "microbatch", microbatch_of(event));
    case DN_EVENT_STATE_LOST:
        return Py_BuildValue("{ss}", "reason", dn_reason_name(event->reason));
    case DN_EVENT_FINISHED:
        return Py_BuildValue("{sz}", "reason", dn_ending_name(event->ending));
    case DN_EVENT_UNSAVED:
        return Py_BuildValue("{ss}", "cause", strerror((int)event->error_number));
    default:
        return PyDict_New();
    }
}

static int append_event(PyObject *list, const dn_event *event) {
    PyObject *fields = Py_BuildValue("{sKsdsssK}", "number", event->number, "t", event->unix_time,
                                     "event", dn_event_name(event->kind), "step", event->step);
    PyObject *details = fields ? details_of(event) : NULL;
    int failed = !details || PyDict_Update(fields, details) || PyList_Append(list, fields);
    Py_XDECREF(details);
    Py_XDECREF(fields);
    return failed;
}

static PyObject *events_to_python(const dn_buffer *events) {
    PyObject *list = PyList_New(0);
    dn_reader stream = dn_reader_of(events->data, events->size), frame;
    dn_event event = {0};
    while (list && dn_frame_next(&stream, &frame)) {
        if (!dn_event_read(&event, frame))
            PyErr_SetString(PyExc_ValueError, "the state file holds a malformed event");
        if (PyErr_Occurred() || append_event(list, &event))
            Py_CLEAR(list);
    }
    dn_event_free(&event);
    return list;
}

static PyObject *lighthouse_events(lighthouse_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"after", "timeout", NULL};
    uint64_t after = 0, timeout_ns = DANAUS_FOREVER;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&O&:events", names, dn_convert_u64, &after,
                                     dn_convert_timeout, &timeout_ns) ||
        !dn_check_process(self->owner, "Lighthouse"))
        return NULL;
    uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
    dn_buffer events = {0};
    danaus_status status;
    do {
        PyThreadState *thread = PyEval_SaveThread();
        status =
            dn_lighthouse_server_events(self->server, after, dn_slice_end_ns(deadline_ns), &events);
        PyEval_RestoreThread(thread);
    } while (dn_keep_waiting(&status, deadline_ns));
    PyObject *list = status && status != DANAUS_ETIMEDOUT ? dn_raise_unless_raised(status)
                                                          : events_to_python(&events);
    dn_buffer_free(&events);
    return list;
}

static dn_lighthouse *borrow(lighthouse_object *self) {
    dn_lighthouse *lighthouse = NULL;
    if (!dn_check_process(self->owner, "Lighthouse"))
        return NULL;
    danaus_status status = dn_lighthouse_server_borrow(self->server, &lighthouse);
    if (status)
        dn_raise(status);
    return lighthouse;
}

static PyObject *give_back(lighthouse_object *self) {
    dn_lighthouse_server_give_back(self->server);
    Py_RETURN_NONE;
}

static PyObject *lighthouse_status(lighthouse_object *self, PyObject *unused) {
    (void)unused;
    dn_lighthouse *lighthouse = borrow(self);
    if (!lighthouse)
        return NULL;
    dn_lighthouse_status status = dn_lighthouse_describe(lighthouse);
    dn_lighthouse_server_give_back(self->server);
    PyObject *fields = Py_BuildValue(
        "{sKsKsKsKszsNsNsN}", "term", status.term, "quorum_id", status.quorum_id, "commits",
        status.commits, "step", status.step, "finished", dn_ending_name(status.ending), "members",
        dn_list_of(&status.members), "holders", dn_list_of(&status.holders), "joiners",
        dn_list_of(&status.joiners));
    dn_lighthouse_status_free(&status);
    return fields;
}

static int convert_slot(PyObject *number, void *slot) {
    if (dn_convert_u32(number, slot) && *(uint32_t *)slot >= DN_MAX_REPLICAS)
        PyErr_Format(PyExc_ValueError, "a replica's number must be below %d", DN_MAX_REPLICAS);
    return !PyErr_Occurred();
}

static PyObject *lighthouse_confirm_dead(lighthouse_object *self, PyObject *args,
                                         PyObject *keywords) {
    static char *names[] = {"replica", "incarnation", NULL};
    uint32_t slot;
    uint64_t incarnation;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&O&:confirm_dead", names, convert_slot,
                                     &slot, dn_convert_u64, &incarnation))
        return NULL;
    dn_lighthouse *lighthouse = borrow(self);
    if (!lighthouse)
        return NULL;
    dn_lighthouse_confirm_dead(lighthouse, slot, incarnation);
    return give_back(self);
}

static PyObject *lighthouse_give_up(lighthouse_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"replica", NULL};
    uint32_t slot;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "O&:give_up", names, convert_slot, &slot))
        return NULL;
    dn_lighthouse *lighthouse = borrow(self);
    if (!lighthouse)
        return NULL;
    dn_lighthouse_give_up(lighthouse, slot);
    return give_back(self);
}

static PyObject *lighthouse_request_stop(lighthouse_object *self, PyObject *unused) {
    (void)unused;
    dn_lighthouse *lighthouse = borrow(self);
    if (!lighthouse)
        return NULL;
    dn_lighthouse_request_stop(lighthouse);
    return give_back(self);
}

static PyObject *lighthouse_close(lighthouse_object *self, PyObject *unused) {
    (void)unused;
    if (self->owner == getpid())
        dn_lighthouse_server_stop(self->server);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    DN_KEYWORD_METHOD("events", lighthouse_events),
    {"status", (PyCFunction)lighthouse_status, METH_NOARGS, NULL},
    DN_KEYWORD_METHOD("confirm_dead", lighthouse_confirm_dead),
    DN_KEYWORD_METHOD("give_up", lighthouse_give_up),
    {"request_stop", (PyCFunction)lighthouse_request_stop, METH_NOARGS, NULL},
    {"close", (PyCFunction)lighthouse_close, METH_NOARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef properties[] = {
    {"address", (getter)lighthouse_address, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, lighthouse_new},
    {Py_tp_dealloc, lighthouse_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0, NULL},
};

PyType_Spec dn_lighthouse_spec = {
    .name = "danaus._quorum.Lighthouse",
    .basicsize = sizeof(lighthouse_object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};

/* danaus._quorum, and its functions for torchft's LighthouseClient. */
#include "quorum/binding.h"

#include "base/clock.h"
#include "base/error.h"
#include "quorum/request.h"

static PyObject *roll_to_python(dn_reader answer) {
    dn_codec codec = {.in = answer};
    uint64_t quorum_id = dn_get_u64(&codec.in);
    PyObject *participants = PyList_New(0);
    dn_presence presence = {0};
    while (participants && codec.in.left && !codec.in.failed) {
        dn_code_presence(&codec, &presence);
        PyObject *pair =
            Py_BuildValue("NN", dn_text_of(&presence.name), dn_bytes_of(&presence.data));
        if (!pair || PyList_Append(participants, pair))
            Py_CLEAR(participants);
        Py_XDECREF(pair);
    }
    dn_presence_free(&presence);
    if (participants && codec.in.failed) {
        Py_DECREF(participants);
        return dn_raise(dn_fail(DANAUS_EPROTOCOL, "the Lighthouse sent a malformed quorum"));
    }
    return Py_BuildValue("KN", quorum_id, participants);
}

static PyObject *ask(const char *address, uint8_t type, dn_presence *presence,
                     uint64_t timeout_ns) {
    uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
    dn_request request;
    dn_reader answer = {0};
    danaus_status status = dn_request_init(&request, address, NULL, type, presence);
    for (bool waiting = !status; waiting; waiting = dn_keep_waiting(&status, deadline_ns)) {
        PyThreadState *thread = PyEval_SaveThread();
        status = dn_request_wait(&request, dn_slice_end_ns(deadline_ns), &answer);
        PyEval_RestoreThread(thread);
    }
    PyObject *result = status                     ? dn_raise_unless_raised(status)
                       : type == DN_SAY_ROLL_CALL ? roll_to_python(answer)
                                                  : Py_NewRef(Py_None);
    dn_request_fini(&request);
    return result;
}

static PyObject *reach(PyObject *module, PyObject *args) {
    (void)module;
    const char *address;
    uint64_t timeout_ns;
    if (!PyArg_ParseTuple(args, "sO&:reach", &address, dn_convert_timeout, &timeout_ns))
        return NULL;
    return ask(address, DN_SAY_PRESENT, NULL, timeout_ns);
}

static PyObject *heartbeat(PyObject *module, PyObject *args) {
    (void)module;
    const char *address;
    dn_presence presence = {0};
    uint64_t timeout_ns;
    if (!PyArg_ParseTuple(args, "sO&O&:heartbeat", &address, dn_convert_view, &presence.name,
                          dn_convert_timeout, &timeout_ns))
        return NULL;
    return ask(address, DN_SAY_PRESENT, &presence, timeout_ns);
}

static PyObject *roll_call(PyObject *module, PyObject *args) {
    (void)module;
    const char *address;
    dn_presence presence = {0};
    int shrink_only;
    uint64_t timeout_ns;
    if (!PyArg_ParseTuple(args, "sO&O&pO&:roll_call", &address, dn_convert_view, &presence.name,
                          dn_convert_view, &presence.data, &shrink_only, dn_convert_timeout,
                          &timeout_ns))
        return NULL;
    presence.shrink_only = shrink_only;
    return ask(address, DN_SAY_ROLL_CALL, &presence, timeout_ns);
}

static PyMethodDef functions[] = {
    {"reach", reach, METH_VARARGS, NULL},
    {"heartbeat", heartbeat, METH_VARARGS, NULL},
    {"roll_call", roll_call, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "danaus._quorum",
    .m_size = -1,
    .m_methods = functions,
};

static int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int failed = !type || PyModule_AddType(module, (PyTypeObject *)type);
    Py_XDECREF(type);
    return failed;
}

PyMODINIT_FUNC PyInit__quorum(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (dn_add_plan_types(module) || add_type(module, &dn_member_spec) ||
                   add_type(module, &dn_lighthouse_spec)))
        Py_CLEAR(module);
    return module;
}

/* danaus._actor: the module, and what concerns the process as a whole. */
#include "actor/objects.h"

#include <stdio.h>
#include <unistd.h>

struct dn_actor_state dn_actor;

void dn_object_free(void *object) {
    PyTypeObject *type = Py_TYPE((PyObject *)object);
    PyObject_Free(object);
    Py_DECREF(type);
}

static PyObject *set_codec(PyObject *Py_UNUSED(module), PyObject *args) {
    PyObject *plain_dumps, *dumps, *loads;
    if (!PyArg_ParseTuple(args, "OOO", &plain_dumps, &dumps, &loads))
        return NULL;
    dn_actor.plain_dumps = Py_NewRef(plain_dumps);
    dn_actor.dumps = Py_NewRef(dumps);
    dn_actor.loads = Py_NewRef(loads);
    Py_RETURN_NONE;
}

static PyObject *reserve(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    uint64_t id;
    int listener;
    danaus_status status = danaus_node_reserve(&id, &listener);
    return status ? dn_raise(status) : Py_BuildValue("Ki", id, listener);
}

static PyObject *birth(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    const danaus_birth *born = danaus_proc_birth();
    if (!born)
        Py_RETURN_NONE;
    return Py_BuildValue("Kiy#", born->id, born->listener, born->payload,
                         (Py_ssize_t)born->payload_size);
}

static PyObject *serve_template(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    static const danaus_fork_hooks hooks = {
        .before = PyOS_BeforeFork,
        .in_parent = PyOS_AfterFork_Parent,
        .in_child = PyOS_AfterFork_Child,
    };
    danaus_status status = danaus_template_serve(&hooks);
    return status ? dn_raise(status) : Py_NewRef(Py_None);
}

static PyObject *environment(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    PyObject *entries = PyList_New(0);
    for (char **entry = environ; entries && entry && *entry; entry++) {
        PyObject *text = PyBytes_FromString(*entry);
        if (!text || PyList_Append(entries, text) < 0)
            Py_CLEAR(entries);
        Py_XDECREF(text);
    }
    return entries;
}

static PyObject *raise_in_thread(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long thread;
    PyObject *type;
    if (!PyArg_ParseTuple(args, "kO", &thread, &type))
        return NULL;
    PyThreadState_SetAsyncExc(thread, type);
    Py_RETURN_NONE;
}

static void exit_with_failure(void) {
    (void)fflush(NULL);
    _exit(1);
}

static PyObject *fail_at_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused)) {
    if (Py_AtExit(exit_with_failure) < 0)
        return PyErr_Format(PyExc_RuntimeError, "there are too many exit functions");
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"set_codec", set_codec, METH_VARARGS, NULL},
    {"reserve", reserve, METH_NOARGS, NULL},
    {"birth", birth, METH_NOARGS, NULL},
    {"serve_template", serve_template, METH_NOARGS, NULL},
    {"environment", environment, METH_NOARGS, NULL},
    {"activity", dn_procs_activity, METH_NOARGS, NULL},
    {"pump_out", dn_tunnel_pump_out, METH_VARARGS, NULL},
    {"pump_in", dn_tunnel_pump_in, METH_VARARGS, NULL},
    {"raise_in_thread", raise_in_thread, METH_VARARGS, NULL},
    {"fail_at_exit", fail_at_exit, METH_NOARGS, NULL},
    {0},
};

static bool add_types(PyObject *module) {
    const struct {
        PyTypeObject **type;
        PyType_Spec *spec;
    } types[] = {
        {&dn_actor.node_type, &dn_node_spec},       {&dn_actor.port_type, &dn_port_spec},
        {&dn_actor.message_type, &dn_message_spec}, {&dn_actor.part_type, &dn_part_spec},
        {&dn_actor.call_type, &dn_call_spec},       {&dn_actor.route_type, &dn_route_spec},
    };
    for (size_t i = 0; i < sizeof types / sizeof types[0]; i++) {
        *types[i].type = (PyTypeObject *)PyType_FromSpec(types[i].spec);
        if (!*types[i].type || PyModule_AddType(module, *types[i].type) < 0)
            return false;
    }
    return true;
}

static bool add_constants(PyObject *module) {
    static const struct {
        const char *name;
        long value;
    } constants[] = {
        {"ROOT_PORT", DANAUS_ROOT_PORT},
        {"MAIL", DANAUS_MAIL},
        {"SIGNALS", DANAUS_SIGNALS},
        {"ANY", DANAUS_ANY},
        {"MESSAGE", DANAUS_MESSAGE},
        {"SPAWN", DANAUS_SPAWN},
        {"STOP", DANAUS_STOP},
        {"FAILURE", DANAUS_FAILURE},
        {"UNDELIVERED", DANAUS_UNDELIVERED},
        {"READY", DANAUS_READY},
        {"STOPPED", DANAUS_CAUSE_STOPPED},
        {"FAILED", DANAUS_CAUSE_FAILED},
        {"DIED", DANAUS_CAUSE_DIED},
        {"UNREACHABLE", DANAUS_CAUSE_UNREACHABLE},
        {"REPLY_ERROR", DN_REPLY_ERROR},
        {"REPLY_UNRANKED", DN_REPLY_UNRANKED},
        {"PROC_STARTED", DANAUS_PROC_STARTED},
        {"PROC_ENDED", DANAUS_PROC_ENDED},
        {"PROC_STDOUT", DANAUS_PROC_STDOUT},
        {"PROC_STDERR", DANAUS_PROC_STDERR},
        {"PROC_STOPPING", DN_PROC_STOPPING},
    };
    for (size_t i = 0; i < sizeof constants / sizeof constants[0]; i++)
        if (PyModule_AddIntConstant(module, constants[i].name, constants[i].value) < 0)
            return false;
    return true;
}

static void count_fork(void) {
    dn_actor.forks++;
}

PyMODINIT_FUNC PyInit__actor(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "danaus._actor", .m_size = -1,
                                     .m_methods = functions};
    if (pthread_atfork(NULL, NULL, count_fork))
        return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && !(add_types(module) && add_constants(module)))
        Py_CLEAR(module);
    return module;
}

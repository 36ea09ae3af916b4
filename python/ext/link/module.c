#include "common/convert.h"

#include <netdb.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "link/stream.h"

static PyObject *ip_of(const dn_address *address) {
    char host[sizeof address->text] = "";
    getnameinfo(&address->any, dn_address_size(address), host, sizeof host, NULL, 0,
                NI_NUMERICHOST);
    return PyUnicode_FromString(host);
}

/* Looking up a name may block. */
static danaus_status parse(dn_address *address, const char *text) {
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_address_parse(address, text);
    PyEval_RestoreThread(thread);
    return status;
}

static PyObject *chosen_interface(void) {
    dn_address own;
    danaus_status status = dn_interface_get(&own);
    if (status == DANAUS_ENOTFOUND)
        Py_RETURN_NONE;
    return status ? dn_raise(status) : ip_of(&own);
}

static PyObject *interface(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *facing = NULL;
    if (!PyArg_ParseTuple(arguments, "|z", &facing))
        return NULL;
    dn_address peer;
    danaus_status status = facing ? parse(&peer, facing) : DANAUS_OK;
    if (facing && !status)
        status = dn_interface_face(&peer);
    return status ? dn_raise(status) : chosen_interface();
}

static PyObject *join(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *lighthouse;
    if (!PyArg_ParseTuple(arguments, "s", &lighthouse))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_interface_join(lighthouse);
    PyEval_RestoreThread(thread);
    return status ? dn_raise(status) : chosen_interface();
}

static PyObject *interface_name(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *ip;
    if (!PyArg_ParseTuple(arguments, "s", &ip))
        return NULL;
    dn_address own;
    char name[IF_NAMESIZE];
    danaus_status status = dn_address_of_host(&own, ip);
    if (!status)
        status = dn_interface_name(&own, name);
    return status ? dn_raise(status) : PyUnicode_DecodeFSDefault(name);
}

static PyObject *guess_interface(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    dn_address own;
    danaus_status status = dn_interface_guess(AF_UNSPEC, &own);
    return status ? dn_raise(status) : ip_of(&own);
}

static PyObject *is_loopback(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *text;
    if (!PyArg_ParseTuple(arguments, "s", &text))
        return NULL;
    dn_address address;
    danaus_status status = parse(&address, text);
    return status ? dn_raise(status) : PyBool_FromLong(dn_address_is_loopback(&address));
}

static PyObject *host_id(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyLong_FromUnsignedLongLong(dn_host_id());
}

static PyObject *key_file(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    char *path = NULL;
    dn_key key;
    danaus_status status = dn_key_path(&path);
    if (!status)
        status = dn_key_load(path, &key);
    PyObject *result = status ? dn_raise(status) : PyUnicode_DecodeFSDefault(path);
    free(path);
    return result;
}

static PyObject *trust_everyone(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    dn_trust_everyone();
    Py_RETURN_NONE;
}

static PyObject *trusts_everyone(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    return PyBool_FromLong(dn_trusts_everyone());
}

static PyObject *traffic(PyObject *module, PyObject *unused) {
    (void)module, (void)unused;
    uint64_t sent, received;
    dn_stream_totals(&sent, &received);
    return Py_BuildValue("KK", (unsigned long long)sent, (unsigned long long)received);
}

static PyObject *memory_file(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *name;
    if (!PyArg_ParseTuple(arguments, "s", &name))
        return NULL;
    int fd = memfd_create(name, MFD_CLOEXEC);
    return fd < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(fd);
}

static PyMethodDef functions[] = {
    {"interface", interface, METH_VARARGS, NULL},
    {"join", join, METH_VARARGS, NULL},
    {"interface_name", interface_name, METH_VARARGS, NULL},
    {"guess_interface", guess_interface, METH_NOARGS, NULL},
    {"is_loopback", is_loopback, METH_VARARGS, NULL},
    {"host_id", host_id, METH_NOARGS, NULL},
    {"key_file", key_file, METH_NOARGS, NULL},
    {"trust_everyone", trust_everyone, METH_NOARGS, NULL},
    {"trusts_everyone", trusts_everyone, METH_NOARGS, NULL},
    {"traffic", traffic, METH_NOARGS, NULL},
    {"memory_file", memory_file, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "danaus._link",
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__link(void) {
    return PyModuleDef_Init(&definition);
}

/* Node's methods for other hosts. */
#include "actor/objects.h"

PyObject *dn_network_reserve(NodeObject *node, PyObject *Py_UNUSED(unused)) {
    if (!dn_node_check(node))
        return NULL;
    uint64_t id;
    int listener;
    danaus_status status = danaus_node_reserve_near(node->node, &id, &listener);
    return status ? dn_raise(status) : Py_BuildValue("Ki", id, listener);
}

PyObject *dn_network_listen(NodeObject *node, PyObject *args, PyObject *keywords) {
    static char *names[] = {"address", "advertised", "fd", "key_file", "trust_all", NULL};
    danaus_contact contact = {.size = sizeof contact};
    int fd = -1, trust_all = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "s|zizp", names, &contact.address,
                                     &contact.advertised, &fd, &contact.key_file, &trust_all) ||
        !dn_node_check(node))
        return NULL;
    contact.socket = fd < 0 ? NULL : &fd;
    contact.trust_all = trust_all;
    char address[DANAUS_ADDRESS_BYTES];
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = danaus_node_listen(node->node, &contact, address);
    PyEval_RestoreThread(thread);
    return status ? dn_raise(status) : PyUnicode_FromString(address);
}

PyObject *dn_network_new_host(NodeObject *node, PyObject *Py_UNUSED(unused)) {
    return dn_node_check(node) ? PyLong_FromUnsignedLongLong(danaus_node_new_host(node->node))
                               : NULL;
}

PyObject *dn_network_locate(NodeObject *node, PyObject *args, PyObject *keywords) {
    static char *names[] = {"host", "address", "timeout", "key_file", "trust_all", NULL};
    danaus_contact contact = {.size = sizeof contact};
    uint64_t host, timeout_ns, gateway;
    int trust_all = false;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "KsO&|zp", names, &host, &contact.address,
                                     dn_convert_timeout, &timeout_ns, &contact.key_file,
                                     &trust_all) ||
        !dn_node_check(node))
        return NULL;
    contact.trust_all = trust_all;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = danaus_node_locate(node->node, host, &contact, timeout_ns, &gateway);
    PyEval_RestoreThread(thread);
    return status ? dn_raise(status) : PyLong_FromUnsignedLongLong(gateway);
}

PyObject *dn_network_abandon_host(NodeObject *node, PyObject *args) {
    uint64_t host;
    const char *reason;
    if (!PyArg_ParseTuple(args, "Ks", &host, &reason) || !dn_node_check(node))
        return NULL;
    danaus_node_abandon_host(node->node, host, reason);
    Py_RETURN_NONE;
}

PyObject *dn_network_proc_id(NodeObject *node, PyObject *args) {
    uint64_t host;
    if (!PyArg_ParseTuple(args, "K", &host) || !dn_node_check(node))
        return NULL;
    uint64_t id = danaus_proc_id(node->node, host);
    return id ? PyLong_FromUnsignedLongLong(id)
              : PyErr_Format(PyExc_ValueError, "%llu is not the id of a host", host);
}

PyObject *dn_network_claim(NodeObject *node, PyObject *args) {
    uint64_t proc;
    int listener;
    if (!PyArg_ParseTuple(args, "K", &proc) || !dn_node_check(node))
        return NULL;
    danaus_status status = danaus_node_claim(node->node, proc, &listener);
    return status ? dn_raise(status) : PyLong_FromLong(listener);
}

PyObject *dn_network_watch(NodeObject *node, PyObject *args) {
    uint64_t target;
    if (!PyArg_ParseTuple(args, "K", &target) || !dn_node_check(node))
        return NULL;
    danaus_call *call;
    danaus_status status = danaus_watch(node->node, target, &call);
    return status ? dn_raise(status) : dn_call_new(node, call, 1);
}

PyObject *dn_network_traffic(NodeObject *node, PyObject *Py_UNUSED(unused)) {
    if (!dn_node_check(node))
        return NULL;
    danaus_traffic traffic = {.size = sizeof traffic};
    danaus_node_traffic(node->node, &traffic);
    return Py_BuildValue("{sKsKsKsKsK}", "bytes_sent", traffic.bytes_sent, "bytes_received",
                         traffic.bytes_received, "messages_sent", traffic.messages_sent,
                         "messages_received", traffic.messages_received, "connections",
                         traffic.connections);
}

#include "rdma.h"

#include "device/device.h"
#include "rma/conduit.h"
#include "rma/fabric.h"

void dn_rdma_free(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *address_of(PyObject *Py_UNUSED(module), PyObject *buffer) {
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE) < 0)
        return NULL;
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static PyObject *on_device(PyObject *Py_UNUSED(module), PyObject *number) {
    const void *address = PyLong_AsVoidPtr(number);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(dn_device_of(address) != DN_HOST_MEMORY);
}

static PyObject *is_local(PyObject *Py_UNUSED(module), PyObject *address) {
    const char *text = PyUnicode_AsUTF8AndSize(address, NULL);
    if (!text)
        return NULL;
    dn_locator owner;
    danaus_status status = dn_locator_parse(&owner, text);
    return status ? dn_raise(status) : PyBool_FromLong(dn_locator_is_local(&owner));
}

static PyObject *describe(const dn_nic *nic) {
    return Py_BuildValue("{s:s, s:s, s:I, s:i, s:i, s:z}", "name", nic->name, "link",
                         nic->ethernet ? "RoCE" : "InfiniBand", "gigabits", nic->gigabits,
                         "numa_node", nic->numa_node, "gid_index", nic->gid_index, "flaw",
                         nic->flaw);
}

static PyObject *fabric(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    PyThreadState *thread = PyEval_SaveThread();
    const dn_fabric *found = dn_fabric_get();
    PyEval_RestoreThread(thread);
    PyObject *nics = PyTuple_New((Py_ssize_t)found->count);
    for (size_t i = 0; nics && i < found->count; i++) {
        PyObject *nic = describe(&found->nics[i]);
        if (!nic || PyTuple_SetItem(nics, (Py_ssize_t)i, nic) < 0)
            Py_CLEAR(nics);
    }
    return nics ? Py_BuildValue("zN", found->flaw, nics) : NULL;
}

static PyObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromModuleAndSpec(module, spec, NULL);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result < 0 ? NULL : type;
}

static int execute(PyObject *module) {
    dn_rdma_state *state = PyModule_GetState(module);
    /* Borrowed from the module, which the courier's type keeps alive. */
    state->batch_type = add_type(module, &dn_batch_spec);
    bool added = state->batch_type && add_type(module, &dn_windows_spec) &&
                 add_type(module, &dn_courier_spec) &&
                 !PyModule_AddIntConstant(module, "DIRECT", DN_PATH_DIRECT) &&
                 !PyModule_AddIntConstant(module, "SOCKET", DN_PATH_SOCKET) &&
                 !PyModule_AddIntConstant(module, "VERBS", DN_PATH_VERBS) &&
                 !PyModule_AddIntConstant(module, "TCP", DN_PATH_TCP);
    return added ? 0 : -1;
}

static PyMethodDef functions[] = {
    {"address_of", address_of, METH_O, NULL},
    {"on_device", on_device, METH_O, NULL},
    {"is_local", is_local, METH_O, NULL},
    {"fabric", fabric, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,  .m_name = "danaus._rdma", .m_size = sizeof(dn_rdma_state),
    .m_methods = functions, .m_slots = slots,
};

PyMODINIT_FUNC PyInit__rdma(void) {
    return PyModuleDef_Init(&definition);
}

/* danaus._device, which _device.pyi documents. */
#include "binding.h"

#include "device/communicator.h"
#include "device/trial.h"

static const dn_device_ops *open_or_raise(void) {
    const dn_device_ops *ops;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_device_open(&ops);
    PyEval_RestoreThread(thread);
    if (status)
        dn_raise_device(status);
    return ops;
}

static PyObject *describe(const dn_device_ops *ops, int device) {
    dn_device_info info;
    danaus_status status = ops->describe(device, &info);
    if (status)
        return dn_raise_device(status);
    return Py_BuildValue("{sNsssK}", "name", PyUnicode_DecodeFSDefault(info.name), "pci", info.pci,
                         "memory", (unsigned long long)info.memory);
}

static PyObject *open_driver(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    const dn_device_ops *ops = open_or_raise();
    PyObject *devices = ops ? PyList_New(ops->count) : NULL;
    for (int device = 0; devices && device < ops->count; device++) {
        PyObject *described = describe(ops, device);
        if (!described || PyList_SetItem(devices, device, described) < 0)
            Py_CLEAR(devices);
    }
    if (!devices)
        return NULL;
    return Py_BuildValue("{sssNsNsN}", "platform", ops->platform, "library",
                         PyUnicode_DecodeFSDefault(ops->library), "version",
                         PyUnicode_FromFormat("%d.%d", ops->version / 100, ops->version % 100),
                         "devices", devices);
}

static PyObject *in_use(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(dn_device_in_use() != NULL);
}

static PyObject *collective_library(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const char *platform;
    if (!PyArg_ParseTuple(arguments, "s", &platform))
        return NULL;
    const dn_collective_library *library;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_collective_library_open(platform, &library);
    PyEval_RestoreThread(thread);
    if (status)
        return dn_raise_device(status);
    int version = library->version;
    return Py_BuildValue(
        "{sssNsNsN}", "name", library->name, "library", PyUnicode_DecodeFSDefault(library->path),
        "version",
        PyUnicode_FromFormat("%d.%d.%d", version / 10000, version / 100 % 100, version % 100),
        "shrinks", PyBool_FromLong(library->shrinks));
}

static PyObject *copy(PyObject *Py_UNUSED(module), PyObject *arguments) {
    unsigned long long to, from, size;
    if (!PyArg_ParseTuple(arguments, "KKK", &to, &from, &size) || !open_or_raise())
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_device_copy((void *)(uintptr_t)to, (void *)(uintptr_t)from, size);
    PyEval_RestoreThread(thread);
    return status ? dn_raise_device(status) : Py_NewRef(Py_None);
}

static PyObject *try_out(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int device;
    const char *what;
    const dn_device_ops *ops;
    if (!PyArg_ParseTuple(arguments, "is", &device, &what) || !(ops = open_or_raise()))
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_device_try(ops, device, what);
    PyEval_RestoreThread(thread);
    return status ? dn_raise_device(status) : Py_NewRef(Py_None);
}

static int execute(PyObject *module) {
    PyObject *type = PyType_FromSpec(&dn_pinned_spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}

static PyMethodDef functions[] = {
    {"open", open_driver, METH_NOARGS, NULL},
    {"in_use", in_use, METH_NOARGS, NULL},
    {"collective_library", collective_library, METH_VARARGS, NULL},
    {"copy", copy, METH_VARARGS, NULL},
    {"try_out", try_out, METH_VARARGS, NULL},
    {0},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "danaus._device",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__device(void) {
    return PyModuleDef_Init(&definition);
}

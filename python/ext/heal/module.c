#include "heal.h"

#include "base/memory.h"
#include "heal/checksum.h"

int dn_hold_parts(dn_held_parts *held, PyObject *sequence, bool writable) {
    PyObject *items = PySequence_Tuple(sequence);
    if (!items)
        return -1;
    size_t count = (size_t)PyTuple_Size(items);
    held->views = dn_alloc(count + 1, sizeof *held->views);
    held->parts = dn_alloc(count + 1, sizeof *held->parts);
    for (; held->count < count; held->count++) {
        Py_buffer *view = &held->views[held->count];
        PyObject *item = PyTuple_GetItem(items, (Py_ssize_t)held->count);
        if (PyObject_GetBuffer(item, view, writable ? PyBUF_WRITABLE : PyBUF_SIMPLE) < 0)
            break;
        held->parts[held->count] = (dn_part){view->buf, (size_t)view->len};
    }
    Py_DECREF(items);
    return held->count == count ? 0 : -1;
}

void dn_release_parts(dn_held_parts *held) {
    for (size_t i = 0; i < held->count; i++)
        PyBuffer_Release(&held->views[i]);
    free(held->views);
    free(held->parts);
}

int dn_convert_key(PyObject *number, void *key) {
    *(uint64_t *)key = PyLong_AsUnsignedLongLong(number);
    return !PyErr_Occurred();
}

void dn_free_instance(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *checksum(PyObject *module, PyObject *parts) {
    (void)module;
    dn_held_parts held = {0};
    PyObject *result = NULL;
    if (dn_hold_parts(&held, parts, false) == 0) {
        uint64_t sum = 0;
        PyThreadState *thread = PyEval_SaveThread();
        for (size_t i = 0; i < held.count; i++)
            sum = dn_checksum(sum, held.parts[i].data, held.parts[i].size);
        PyEval_RestoreThread(thread);
        result = PyLong_FromUnsignedLongLong(sum);
    }
    dn_release_parts(&held);
    return result;
}

static int add_type(PyObject *module, PyType_Spec *spec) {
    PyObject *type = PyType_FromSpec(spec);
    int result = type ? PyModule_AddType(module, (PyTypeObject *)type) : -1;
    Py_XDECREF(type);
    return result;
}

static int execute(PyObject *module) {
    return add_type(module, &dn_outlet_spec) < 0 ? -1 : add_type(module, &dn_source_spec);
}

static PyMethodDef functions[] = {
    {"checksum", checksum, METH_O, NULL},
    {"fetch", (PyCFunction)(void (*)(void))dn_py_fetch, METH_VARARGS | METH_KEYWORDS, NULL},
    {0},
};

static PyModuleDef_Slot slots[] = {{Py_mod_exec, execute}, {0}};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "danaus._heal",
    .m_methods = functions,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__heal(void) {
    return PyModuleDef_Init(&definition);
}

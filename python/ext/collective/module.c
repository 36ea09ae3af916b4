/* danaus._collective, which _collective.pyi documents. */
#include "collective/types.h"

#include "collective/kernels.h"

static PyObject *is_subtree(PyObject *module, PyObject *arguments) {
    (void)module;
    dn_subtree range;
    uint32_t leaves;
    if (!PyArg_ParseTuple(arguments, "O&O&O&:is_subtree", dn_py_convert_leaf, &range.start,
                          dn_py_convert_leaf, &range.stop, dn_py_convert_leaf, &leaves))
        return NULL;
    return PyBool_FromLong(dn_is_subtree(range, leaves));
}

static bool append_subtrees(PyObject *list, dn_subtree run, uint32_t leaves) {
    while (run.start < run.stop) {
        dn_subtree first = dn_first_subtree(run, leaves);
        PyObject *pair = Py_BuildValue("II", first.start, first.stop);
        bool appended = pair && PyList_Append(list, pair) == 0;
        Py_XDECREF(pair);
        if (!appended)
            return false;
        run.start = first.stop;
    }
    return true;
}

static bool cover(PyObject *list, PyObject *sorted, uint32_t leaves) {
    dn_subtree run = {0};
    for (Py_ssize_t i = 0; i < PyList_Size(sorted); i++) {
        uint32_t leaf;
        if (!dn_py_convert_leaf(PyList_GetItem(sorted, i), &leaf))
            return false;
        if (leaf >= leaves || leaf < run.stop) {
            PyErr_Format(PyExc_ValueError, "leaf %u is held twice, or is not one of %u", leaf,
                         leaves);
            return false;
        }
        if (leaf > run.stop) {
            if (!append_subtrees(list, run, leaves))
                return false;
            run.start = leaf;
        }
        run.stop = leaf + 1;
    }
    return append_subtrees(list, run, leaves);
}

static PyObject *subtrees(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *held;
    uint32_t leaves;
    if (!PyArg_ParseTuple(arguments, "OO&:subtrees", &held, dn_py_convert_leaf, &leaves))
        return NULL;
    PyObject *sorted = PySequence_List(held);
    PyObject *list = sorted && PyList_Sort(sorted) == 0 ? PyList_New(0) : NULL;
    if (list && !cover(list, sorted, leaves))
        Py_CLEAR(list);
    Py_XDECREF(sorted);
    return list;
}

static PyObject *kernels(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return PyUnicode_FromString(dn_usable_kernels(0)->name);
}

static PyMethodDef functions[] = {
    {"is_subtree", is_subtree, METH_VARARGS, NULL},
    {"subtrees", subtrees, METH_VARARGS, NULL},
    {"kernels", kernels, METH_NOARGS, NULL},
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "danaus._collective",
    .m_size = -1,
    .m_methods = functions,
};

PyMODINIT_FUNC PyInit__collective(void) {
    dn_py_work_type = (PyTypeObject *)PyType_FromSpec(&dn_py_work_spec);
    PyObject *group_type = dn_py_work_type ? PyType_FromSpec(&dn_py_group_spec) : NULL;
    PyObject *module = group_type ? PyModule_Create(&definition) : NULL;
    if (module && (PyModule_AddType(module, dn_py_work_type) < 0 ||
                   PyModule_AddType(module, (PyTypeObject *)group_type) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_MEMBERS", DN_MAX_MEMBERS) < 0 ||
                   PyModule_AddIntConstant(module, "MAX_PARTS", DN_MAX_PARTS) < 0))
        Py_CLEAR(module);
    Py_XDECREF(group_type);
    return module;
}

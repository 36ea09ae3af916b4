#include "common/convert.h"

#include <string.h>

#include <math.h>

PyObject *dn_raise(danaus_status status) {
    const char *message = danaus_last_error();
    PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
    PyObject *errors = text ? PyImport_ImportModule("danaus.errors") : NULL;
    PyObject *error =
        errors ? PyObject_CallMethod(errors, "from_status", "iO", status, text) : NULL;
    if (error)
        PyErr_SetObject((PyObject *)Py_TYPE(error), error);
    Py_XDECREF(error);
    Py_XDECREF(errors);
    Py_XDECREF(text);
    return NULL;
}

int dn_convert_timeout(PyObject *seconds, void *timeout_ns) {
    uint64_t *result = timeout_ns;
    if (seconds == Py_None) {
        *result = DANAUS_FOREVER;
        return 1;
    }
    double value = PyFloat_AsDouble(seconds);
    if (value == -1 && PyErr_Occurred())
        return 0;
    if (value < 0 || !isfinite(value)) {
        PyErr_Format(PyExc_ValueError, "a timeout must be finite and not negative, not %R",
                     seconds);
        return 0;
    }
    *result = value > 1e10 ? DANAUS_FOREVER : (uint64_t)(value * 1e9);
    return 1;
}

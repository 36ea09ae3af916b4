#include "quorum/binding.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"

#define SLICE_NS (250 * DN_MILLISECOND)

static int convert_up_to(PyObject *number, uint64_t most, uint64_t *result) {
    PyObject *whole = PyNumber_Index(number);
    if (!whole)
        return 0;
    *result = PyLong_AsUnsignedLongLong(whole);
    Py_DECREF(whole);
    if (!PyErr_Occurred() && *result <= most)
        return 1;
    PyErr_Clear();
    PyErr_Format(PyExc_ValueError, "%R is not between 0 and %llu", number,
                 (unsigned long long)most);
    return 0;
}

int dn_convert_u32(PyObject *number, void *result) {
    uint64_t wide = 0;
    if (!convert_up_to(number, INT32_MAX, &wide))
        return 0;
    *(uint32_t *)result = (uint32_t)wide;
    return 1;
}

int dn_convert_u64(PyObject *number, void *result) {
    return convert_up_to(number, UINT64_MAX, result);
}

int dn_convert_optional_u32(PyObject *number, void *result) {
    return number == Py_None || dn_convert_u32(number, result);
}

int dn_convert_optional_u64(PyObject *number, void *result) {
    return number == Py_None || dn_convert_u64(number, result);
}

int dn_convert_view(PyObject *text, void *buffer) {
    Py_ssize_t size = 0;
    char *data = NULL;
    if (PyUnicode_Check(text))
        data = (char *)PyUnicode_AsUTF8AndSize(text, &size);
    else
        PyBytes_AsStringAndSize(text, &data, &size);
    *(dn_buffer *)buffer = (dn_buffer){.data = (uint8_t *)data, .size = (size_t)size};
    return data != NULL;
}

PyObject *dn_bytes_of(const dn_buffer *buffer) {
    return PyBytes_FromStringAndSize((const char *)buffer->data, (Py_ssize_t)buffer->size);
}

PyObject *dn_text_of(const dn_buffer *buffer) {
    return PyUnicode_DecodeUTF8((const char *)buffer->data, (Py_ssize_t)buffer->size, "replace");
}

PyObject *dn_list_of(const dn_batches *numbers) {
    PyObject *list = PyList_New((Py_ssize_t)numbers->count);
    for (size_t i = 0; list && i < numbers->count; i++) {
        PyObject *number = PyLong_FromUnsignedLongLong(numbers->numbers[i]);
        if (!number || PyList_SetItem(list, (Py_ssize_t)i, number))
            Py_CLEAR(list);
    }
    return list;
}

uint64_t dn_slice_end_ns(uint64_t deadline_ns) {
    uint64_t end_ns = dn_deadline_ns(SLICE_NS);
    return DN_MIN(end_ns, deadline_ns);
}

bool dn_keep_waiting(danaus_status *status, uint64_t deadline_ns) {
    if (*status != DANAUS_EINTR && (*status != DANAUS_ETIMEDOUT || dn_now_ns() >= deadline_ns))
        return false;
    *status = DANAUS_EINTR;
    return !PyErr_CheckSignals();
}

PyObject *dn_raise_unless_raised(danaus_status status) {
    return status == DANAUS_EINTR ? NULL : dn_raise(status);
}

bool dn_check_process(pid_t owner, const char *what) {
    if (owner != getpid())
        PyErr_Format(PyExc_RuntimeError, "a %s cannot be used in a forked child", what);
    return !PyErr_Occurred();
}

void dn_free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

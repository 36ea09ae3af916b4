/* Finding the memory of a tensor, by its Python attributes, or of a buffer. */
#include "collective/types.h"

#include <string.h>

static dn_dtype dtype_of_buffer(const Py_buffer *buffer) {
    const char *format = buffer->format ? buffer->format : "B";
    format += *format && strchr("@=<", *format);
    if (strlen(format) != 1)
        return DN_DTYPES;
    if (*format == 'l')
        return buffer->itemsize == sizeof(int64_t) ? DN_INT64 : DN_INT32;
    static const char letters[DN_DTYPES] = {
        [DN_FLOAT32] = 'f', [DN_FLOAT16] = 'e', [DN_FLOAT64] = 'd',
        [DN_INT8] = 'b',    [DN_UINT8] = 'B',   [DN_INT16] = 'h',
        [DN_INT32] = 'i',   [DN_INT64] = 'q',   [DN_BOOL] = '?'};
    const char *found = memchr(letters, *format, sizeof letters);
    return found ? (dn_dtype)(found - letters) : DN_DTYPES;
}

static bool take_buffer(dn_py_array *array, PyObject *object, bool writable) {
    int flags = PyBUF_C_CONTIGUOUS | PyBUF_FORMAT | (writable ? PyBUF_WRITABLE : 0);
    if (PyObject_GetBuffer(object, &array->buffer, flags) < 0)
        return false;
    array->span = (dn_span){array->buffer.buf, (size_t)array->buffer.len};
    array->dtype = dtype_of_buffer(&array->buffer);
    return true;
}

/* These three consume `value`, which is NULL after a failure. */
static bool require(PyObject *value, const char *complaint) {
    bool holds = value == Py_True;
    if (value && !holds)
        PyErr_SetString(PyExc_ValueError, complaint);
    Py_XDECREF(value);
    return holds;
}

static bool read_number(PyObject *value, size_t *number) {
    if (!value)
        return false;
    *number = PyLong_AsSize_t(value);
    Py_DECREF(value);
    return !PyErr_Occurred();
}

static bool read_dtype(PyObject *value, dn_dtype *dtype) {
    PyObject *text = value ? PyObject_Str(value) : NULL;
    const char *name = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    if (name) {
        const char *dot = strrchr(name, '.');
        for (*dtype = 0; *dtype < DN_DTYPES; ++*dtype)
            if (!strcmp(dot ? dot + 1 : name, dn_dtype_name(*dtype)))
                break;
    }
    Py_XDECREF(text);
    Py_XDECREF(value);
    return name != NULL;
}

static bool find_device(dn_py_array *array) {
    PyObject *is_cpu = PyObject_GetAttrString(array->tensor, "is_cpu");
    bool on_host = is_cpu == Py_True;
    Py_XDECREF(is_cpu);
    if (!is_cpu || on_host)
        return on_host;
    PyObject *gpu = PyImport_ImportModule("danaus._gpu");
    PyObject *place = gpu ? PyObject_CallMethod(gpu, "place_of", "(O)", array->tensor) : NULL;
    unsigned long long stream = 0;
    bool found = place && PyArg_ParseTuple(place, "iK", &array->device, &stream);
    array->stream = (dn_device_stream *)(uintptr_t)stream;
    Py_XDECREF(place);
    Py_XDECREF(gpu);
    return found;
}

static bool take_tensor(dn_py_array *array, PyObject *object) {
    /* An alias keeps the storage even if the caller's tensor is pointed elsewhere. */
    PyObject *tensor = array->tensor = PyObject_CallMethod(object, "detach", NULL);
    size_t address;
    if (!tensor || !find_device(array) ||
        !require(PyObject_CallMethod(tensor, "is_contiguous", NULL),
                 "the tensor is not contiguous") ||
        !read_number(PyObject_CallMethod(tensor, "data_ptr", NULL), &address) ||
        !read_number(PyObject_GetAttrString(tensor, "nbytes"), &array->span.size) ||
        !read_dtype(PyObject_GetAttrString(tensor, "dtype"), &array->dtype))
        return false;
    array->span.data = (void *)address;
    if (address || !array->span.size)
        return true;
    PyErr_SetString(PyExc_ValueError,
                    "the tensor has no memory of its own: of a DTensor, pass to_local()");
    return false;
}

bool dn_py_array_take(dn_py_array *array, PyObject *object, bool writable) {
    array->device = DN_HOST_MEMORY;
    if (PyObject_CheckBuffer(object))
        return take_buffer(array, object, writable);
    if (PyObject_HasAttrString(object, "data_ptr"))
        return take_tensor(array, object);
    PyErr_Format(PyExc_TypeError, "expected a tensor or a buffer, not %R", Py_TYPE(object));
    return false;
}

void dn_py_array_release(dn_py_array *array) {
    Py_CLEAR(array->tensor);
    if (array->buffer.obj)
        PyBuffer_Release(&array->buffer);
}

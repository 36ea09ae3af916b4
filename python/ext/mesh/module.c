/* danaus._mesh: the algebra of danaus/mesh.h, on shapes written as (labels, offset, sizes,
 * strides).
 *
 * Labels are borrowed from the strings among the arguments, which outlive each call. */
#include "common/convert.h"
#include "danaus/mesh.h"

typedef struct {
    size_t count;
    const char *items[DANAUS_MAX_DIMS];
} label_list;

typedef struct {
    size_t count;
    size_t items[DANAUS_MAX_DIMS];
} size_list;

static int convert_size(PyObject *number, void *size) {
    Py_ssize_t value = PyNumber_AsSsize_t(number, PyExc_ValueError);
    if (value < 0 && !PyErr_Occurred())
        PyErr_Format(PyExc_ValueError, "expected a number that is not negative, got %zd", value);
    *(size_t *)size = (size_t)value;
    return value >= 0;
}

static int convert_dim_count(PyObject *tuple, size_t *count) {
    Py_ssize_t length = PyTuple_Size(tuple);
    if (length > DANAUS_MAX_DIMS)
        PyErr_Format(PyExc_ValueError, "a shape has at most %d dimensions, not %zd",
                     DANAUS_MAX_DIMS, length);
    *count = (size_t)length;
    return length >= 0 && length <= DANAUS_MAX_DIMS;
}

static int convert_sizes(PyObject *tuple, void *result) {
    size_list *sizes = result;
    if (!convert_dim_count(tuple, &sizes->count))
        return 0;
    for (size_t axis = 0; axis < sizes->count; axis++)
        if (!convert_size(PyTuple_GetItem(tuple, (Py_ssize_t)axis), &sizes->items[axis]))
            return 0;
    return 1;
}

static int convert_labels(PyObject *tuple, void *result) {
    label_list *labels = result;
    if (!convert_dim_count(tuple, &labels->count))
        return 0;
    for (size_t axis = 0; axis < labels->count; axis++) {
        PyObject *label = PyTuple_GetItem(tuple, (Py_ssize_t)axis);
        if (!PyUnicode_Check(label)) {
            PyErr_Format(PyExc_TypeError, "a dimension's name must be a string, not %R", label);
            return 0;
        }
        if (!PyArg_Parse(label, "s", &labels->items[axis]))
            return 0;
    }
    return 1;
}

static int one_each(const label_list *labels, const size_list *numbers, const char *what) {
    if (labels->count != numbers->count)
        PyErr_Format(PyExc_ValueError, "got %zu %s for %zu dimensions", numbers->count, what,
                     labels->count);
    return labels->count == numbers->count;
}

static int convert_shape(PyObject *tuple, void *result) {
    danaus_shape *shape = result;
    label_list labels;
    size_list sizes, strides;
    if (!PyArg_ParseTuple(tuple, "O&O&O&O&", convert_labels, &labels, convert_size, &shape->offset,
                          convert_sizes, &sizes, convert_sizes, &strides) ||
        !one_each(&labels, &sizes, "sizes") || !one_each(&labels, &strides, "strides"))
        return 0;
    shape->dim_count = labels.count;
    for (size_t axis = 0; axis < labels.count; axis++)
        shape->dims[axis] =
            (danaus_dim){labels.items[axis], sizes.items[axis], strides.items[axis]};
    danaus_status status = danaus_shape_check(shape);
    if (status != DANAUS_OK)
        dn_raise(status);
    return status == DANAUS_OK;
}

/* Steals `item`, which may be NULL after a failure. */
static int put(PyObject *tuple, size_t index, PyObject *item) {
    return item && PyTuple_SetItem(tuple, (Py_ssize_t)index, item) == 0;
}

static PyObject *shape_or_raise(danaus_status status, const danaus_shape *shape) {
    if (status != DANAUS_OK)
        return dn_raise(status);
    Py_ssize_t count = (Py_ssize_t)shape->dim_count;
    PyObject *labels = PyTuple_New(count), *sizes = PyTuple_New(count);
    PyObject *strides = PyTuple_New(count), *result = NULL;
    int filled = labels && sizes && strides;
    for (size_t axis = 0; filled && axis < shape->dim_count; axis++)
        filled = put(labels, axis, PyUnicode_FromString(shape->dims[axis].label)) &&
                 put(sizes, axis, PyLong_FromSize_t(shape->dims[axis].size)) &&
                 put(strides, axis, PyLong_FromSize_t(shape->dims[axis].stride));
    if (filled)
        result = Py_BuildValue("OnOO", labels, (Py_ssize_t)shape->offset, sizes, strides);
    Py_XDECREF(labels);
    Py_XDECREF(sizes);
    Py_XDECREF(strides);
    return result;
}

static PyObject *whole(PyObject *Py_UNUSED(module), PyObject *args) {
    label_list labels;
    size_list sizes;
    danaus_shape shape;
    if (!PyArg_ParseTuple(args, "O&O&", convert_labels, &labels, convert_sizes, &sizes) ||
        !one_each(&labels, &sizes, "sizes"))
        return NULL;
    return shape_or_raise(danaus_shape_init(labels.items, sizes.items, labels.count, &shape),
                          &shape);
}

static PyObject *check(PyObject *Py_UNUSED(module), PyObject *args) {
    danaus_shape shape;
    if (!PyArg_ParseTuple(args, "O&", convert_shape, &shape))
        return NULL;
    return shape_or_raise(DANAUS_OK, &shape);
}

static PyObject *ranks(PyObject *Py_UNUSED(module), PyObject *args) {
    danaus_shape shape;
    if (!PyArg_ParseTuple(args, "O&", convert_shape, &shape))
        return NULL;
    size_t count = danaus_shape_count(&shape);
    size_t *numbers = PyMem_New(size_t, count);
    if (!numbers)
        return PyErr_NoMemory();
    danaus_shape_ranks(&shape, numbers);
    PyObject *result = PyTuple_New((Py_ssize_t)count);
    for (size_t position = 0; result && position < count; position++)
        if (!put(result, position, PyLong_FromSize_t(numbers[position])))
            Py_CLEAR(result);
    PyMem_Free(numbers);
    return result;
}

static PyObject *at(PyObject *Py_UNUSED(module), PyObject *args) {
    danaus_shape shape;
    const char *label;
    size_t index;
    if (!PyArg_ParseTuple(args, "O&sO&", convert_shape, &shape, &label, convert_size, &index))
        return NULL;
    return shape_or_raise(danaus_shape_at(&shape, label, index, &shape), &shape);
}

static PyObject *select_range(PyObject *Py_UNUSED(module), PyObject *args) {
    danaus_shape shape;
    const char *label;
    size_t start, stop, step;
    if (!PyArg_ParseTuple(args, "O&sO&O&O&", convert_shape, &shape, &label, convert_size, &start,
                          convert_size, &stop, convert_size, &step))
        return NULL;
    return shape_or_raise(danaus_shape_select(&shape, label, start, stop, step, &shape), &shape);
}

static PyObject *split(PyObject *Py_UNUSED(module), PyObject *args) {
    danaus_shape shape;
    const char *label;
    label_list labels;
    size_list sizes;
    if (!PyArg_ParseTuple(args, "O&sO&O&", convert_shape, &shape, &label, convert_labels, &labels,
                          convert_sizes, &sizes) ||
        !one_each(&labels, &sizes, "sizes"))
        return NULL;
    return shape_or_raise(
        danaus_shape_split(&shape, label, labels.items, sizes.items, labels.count, &shape), &shape);
}

static PyObject *flatten(PyObject *Py_UNUSED(module), PyObject *args) {
    danaus_shape shape;
    const char *label;
    if (!PyArg_ParseTuple(args, "O&s", convert_shape, &shape, &label))
        return NULL;
    return shape_or_raise(danaus_shape_flatten(&shape, label, &shape), &shape);
}

static PyMethodDef functions[] = {
    {"whole", whole, METH_VARARGS, NULL},         {"check", check, METH_VARARGS, NULL},
    {"ranks", ranks, METH_VARARGS, NULL},         {"at", at, METH_VARARGS, NULL},
    {"select", select_range, METH_VARARGS, NULL}, {"split", split, METH_VARARGS, NULL},
    {"flatten", flatten, METH_VARARGS, NULL},     {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "danaus._mesh",
                                 .m_methods = functions};

PyMODINIT_FUNC PyInit__mesh(void) {
    return PyModuleDef_Init(&definition);
}

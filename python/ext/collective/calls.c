/* Turning the arguments of each collective into an operation. */
#include "collective/types.h"

#include <string.h>

typedef enum form { ABSENT, ONE, ONE_OR_NONE, MANY, PARTS } form;

typedef struct call {
    dn_collective kind;
    form input_form;
    form output_form;
    PyObject *inputs;
    PyObject *outputs;
    PyObject *residual;
    PyObject *next_residual;
    dn_reduction reduction;
    double scale;
    double weight;
    uint32_t leaves;
    Py_ssize_t peer;
    long long tag;
    int run_inline;
    int direct;
} call;

static call call_of(dn_collective kind, form inputs, form outputs) {
    return (call){.kind = kind,
                  .input_form = inputs,
                  .output_form = outputs,
                  .residual = Py_None,
                  .next_residual = Py_None,
                  .scale = 1,
                  .weight = 1};
}

static int convert_reduction(PyObject *text, void *result) {
    const char *name;
    if (!PyArg_Parse(text, "s", &name))
        return 0;
    dn_reduction *reduction = result;
    for (*reduction = 0; *reduction < DN_REDUCTIONS; ++*reduction)
        if (!strcmp(name, dn_reduction_name(*reduction)))
            return 1;
    PyErr_Format(PyExc_ValueError, "there is no reduction %R", text);
    return 0;
}

int dn_py_convert_leaf(PyObject *number, void *leaf) {
    long long value = PyLong_AsLongLong(number);
    if (!PyErr_Occurred() && (value < 0 || value > DN_MAX_LEAVES))
        PyErr_Format(PyExc_ValueError, "leaves are counted from 0 to %d, not %R", DN_MAX_LEAVES,
                     number);
    *(uint32_t *)leaf = (uint32_t)value;
    return !PyErr_Occurred();
}

static PyObject *as_tuple(PyObject *given, form its) {
    if (its == ABSENT || (its == ONE_OR_NONE && given == Py_None))
        return PyTuple_New(0);
    return its == MANY || its == PARTS ? PySequence_Tuple(given) : PyTuple_Pack(1, given);
}

static bool add_part(dn_py_work *work, PyObject *given) {
    dn_subtree *subtree = &work->subtrees[work->count];
    PyObject *part = PySequence_Tuple(given), *array;
    bool added = part &&
                 PyArg_ParseTuple(part, "O&O&O;a part is (start, stop, array)", dn_py_convert_leaf,
                                  &subtree->start, dn_py_convert_leaf, &subtree->stop, &array) &&
                 dn_py_work_add(work, array, false);
    Py_XDECREF(part);
    return added;
}

static bool add_arrays(dn_py_work *work, PyObject *arrays, form its, bool writable) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(arrays); i++) {
        PyObject *item = PyTuple_GetItem(arrays, i);
        if (its == PARTS ? !add_part(work, item) : !dn_py_work_add(work, item, writable))
            return false;
    }
    return true;
}

static bool find_dtype(dn_py_work *work) {
    dn_dtype dtype = work->operation.dtype = work->arrays[0].dtype;
    for (size_t i = 0; i < work->count; i++) {
        dn_dtype its = work->arrays[i].dtype;
        if (its == DN_DTYPES)
            PyErr_SetString(PyExc_ValueError, "only float64, float32, bfloat16, float16, signed "
                                              "integers, uint8 and bool can be reduced");
        else if (its != dtype)
            PyErr_Format(PyExc_ValueError, "the arrays are of both %s and %s", dn_dtype_name(dtype),
                         dn_dtype_name(its));
        else
            continue;
        return false;
    }
    return true;
}

static bool add_residual(dn_py_work *work, PyObject *given, bool writable, float **data) {
    if (given == Py_None)
        return true;
    size_t length = work->spans[0].size / dn_dtype_size(work->operation.dtype);
    const dn_py_array *array = dn_py_work_add(work, given, writable);
    if (!array)
        return false;
    *data = array->span.data;
    if (array->dtype == DN_FLOAT32 && array->span.size == length * sizeof(float))
        return true;
    PyErr_Format(PyExc_ValueError, "a residual must be %zu elements of float32", length);
    return false;
}

static bool fill(dn_py_work *work, const call *given, PyObject *inputs, PyObject *outputs) {
    dn_operation *operation = &work->operation;
    operation->inputs = work->spans;
    operation->input_count = (size_t)PyTuple_Size(inputs);
    operation->outputs = work->spans + operation->input_count;
    operation->output_count = (size_t)PyTuple_Size(outputs);
    operation->reduction = given->reduction;
    operation->scale = given->scale;
    operation->weight = given->weight;
    operation->leaves = given->leaves;
    operation->subtrees = work->subtrees;
    operation->peer = (size_t)given->peer;
    operation->tag = (uint64_t)given->tag;
    operation->direct = given->direct;
    float *residual = NULL;
    bool filled = add_arrays(work, inputs, given->input_form, false) &&
                  add_arrays(work, outputs, given->output_form, true) &&
                  (!dn_collective_reduces(given->kind) || find_dtype(work)) &&
                  add_residual(work, given->residual, false, &residual) &&
                  add_residual(work, given->next_residual, true, &operation->next_residual);
    operation->residual = residual;
    return filled && dn_py_work_place(work);
}

static PyObject *start(PyObject *group, const call *given) {
    enum { RESIDUALS = 2 };
    PyObject *inputs = as_tuple(given->inputs, given->input_form);
    PyObject *outputs = inputs ? as_tuple(given->outputs, given->output_form) : NULL;
    dn_py_work *work = NULL;
    if (outputs)
        work = dn_py_work_new(given->kind,
                              (size_t)(PyTuple_Size(inputs) + PyTuple_Size(outputs)) + RESIDUALS);
    if (work && !fill(work, given, inputs, outputs))
        Py_CLEAR(work);
    Py_XDECREF(inputs);
    Py_XDECREF(outputs);
    return work ? dn_py_group_start((dn_py_group *)group, work, given->run_inline) : NULL;
}

PyObject *dn_py_allreduce(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"input", "output", "op", "scale", "weight", "inline", "direct", NULL};
    call given = call_of(DN_ALLREDUCE, ONE_OR_NONE, ONE);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|$O&ddpp:allreduce", names,
                                     &given.inputs, &given.outputs, convert_reduction,
                                     &given.reduction, &given.scale, &given.weight,
                                     &given.run_inline, &given.direct))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_allreduce_tree(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"parts", "output", "leaves", "op", "weight", "inline", NULL};
    call given = call_of(DN_ALLREDUCE_TREE, PARTS, ONE);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OOO&|$O&dp:allreduce_tree", names,
                                     &given.inputs, &given.outputs, dn_py_convert_leaf,
                                     &given.leaves, convert_reduction, &given.reduction,
                                     &given.weight, &given.run_inline))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_allreduce_quantized(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"input",  "output", "residual", "next_residual", "op", "scale",
                            "weight", "inline", NULL};
    call given = call_of(DN_ALLREDUCE_QUANTIZED, ONE_OR_NONE, ONE);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|$OOO&ddp:allreduce_quantized", names,
                                     &given.inputs, &given.outputs, &given.residual,
                                     &given.next_residual, convert_reduction, &given.reduction,
                                     &given.scale, &given.weight, &given.run_inline))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_reduce_scatter(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"inputs", "output", "op", "inline", "direct", NULL};
    call given = call_of(DN_REDUCE_SCATTER, MANY, ONE);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|$O&pp:reduce_scatter", names,
                                     &given.inputs, &given.outputs, convert_reduction,
                                     &given.reduction, &given.run_inline, &given.direct))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_allgather(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"input", "outputs", "inline", "direct", NULL};
    call given = call_of(DN_ALLGATHER, ONE, MANY);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|$pp:allgather", names, &given.inputs,
                                     &given.outputs, &given.run_inline, &given.direct))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_alltoall(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"inputs", "outputs", "inline", "direct", NULL};
    call given = call_of(DN_ALLTOALL, MANY, MANY);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "OO|$pp:alltoall", names, &given.inputs,
                                     &given.outputs, &given.run_inline, &given.direct))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_broadcast(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"array", "root", "inline", "direct", NULL};
    call given = call_of(DN_BROADCAST, ABSENT, ONE);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "On|$pp:broadcast", names, &given.outputs,
                                     &given.peer, &given.run_inline, &given.direct))
        return NULL;
    return start(group, &given);
}

PyObject *dn_py_barrier(PyObject *group, PyObject *arguments, PyObject *keywords) {
    static char *names[] = {"inline", NULL};
    call given = call_of(DN_BARRIER, ABSENT, ABSENT);
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, "|$p:barrier", names, &given.run_inline))
        return NULL;
    return start(group, &given);
}

static PyObject *start_message(PyObject *group, PyObject *arguments, PyObject *keywords,
                               const char *format, call given) {
    static char *names[] = {"array", "peer", "tag", "inline", NULL};
    if (!PyArg_ParseTupleAndKeywords(arguments, keywords, format, names, &given.inputs, &given.peer,
                                     &given.tag, &given.run_inline))
        return NULL;
    given.outputs = given.inputs;
    return start(group, &given);
}

PyObject *dn_py_send(PyObject *group, PyObject *arguments, PyObject *keywords) {
    return start_message(group, arguments, keywords, "On|$Lp:send", call_of(DN_SEND, ONE, ABSENT));
}

PyObject *dn_py_recv(PyObject *group, PyObject *arguments, PyObject *keywords) {
    return start_message(group, arguments, keywords, "On|$Lp:recv",
                         call_of(DN_RECEIVE, ABSENT, ONE));
}

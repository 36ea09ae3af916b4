/* What the files of danaus._collective share. */
#ifndef DN_EXT_COLLECTIVE_TYPES_H
#define DN_EXT_COLLECTIVE_TYPES_H

#include "common/convert.h"

#include "collective/abort_hook.h"
#include "collective/group.h"
#include "device/device.h"

/* The memory of a tensor or a buffer, and what keeps it alive. */
typedef struct dn_py_array {
    dn_span span;
    dn_dtype dtype;           /* DN_DTYPES for one that can be moved but not reduced */
    int device;               /* or DN_HOST_MEMORY */
    dn_device_stream *stream; /* torch's current one on that device */
    PyObject *tensor;
    Py_buffer buffer;
} dn_py_array;

/* False with an exception set. Release the array either way. */
bool dn_py_array_take(dn_py_array *array, PyObject *object, bool writable);
void dn_py_array_release(dn_py_array *array);

typedef struct dn_py_work {
    PyObject ob_base;
    dn_operation operation;
    struct dn_py_work *next;
    /* Inputs first, then outputs, then residuals. */
    size_t count;
    dn_py_array *arrays;
    dn_span *spans;
    dn_subtree *subtrees;
} dn_py_work;

typedef struct dn_py_group {
    PyObject ob_base;
    dn_group *group;
    dn_abort_hook hook;
    uint64_t timeout_ns;
    /* The work that may still be running, oldest first, which its caller is free to drop. */
    dn_py_work *first;
    dn_py_work *last;
} dn_py_group;

extern PyType_Spec dn_py_work_spec;
extern PyType_Spec dn_py_group_spec;
extern PyTypeObject *dn_py_work_type;

/* Has room for `capacity` arrays. */
dn_py_work *dn_py_work_new(dn_collective kind, size_t capacity);
/* The array that was added, or NULL with an exception set. */
const dn_py_array *dn_py_work_add(dn_py_work *work, PyObject *object, bool writable);
/* If the arrays are on a GPU, has the operation wait for what its stream holds now. */
bool dn_py_work_place(dn_py_work *work);
void dn_py_work_release_arrays(dn_py_work *work);
/* A set of members, as a tuple. */
PyObject *dn_py_members_in(uint64_t set);

/* Starts the work and returns it; on failure, drops it. */
PyObject *dn_py_group_start(dn_py_group *self, dn_py_work *work, bool run_inline);

typedef PyObject *dn_py_collective(PyObject *group, PyObject *arguments, PyObject *keywords);
dn_py_collective dn_py_allreduce, dn_py_allreduce_tree, dn_py_allreduce_quantized,
    dn_py_reduce_scatter, dn_py_allgather, dn_py_alltoall, dn_py_broadcast, dn_py_barrier,
    dn_py_send, dn_py_recv;

/* An "O&" converter to a number of leaves, or the index of one, in a uint32_t. */
int dn_py_convert_leaf(PyObject *number, void *leaf);

#endif /* DN_EXT_COLLECTIVE_TYPES_H */

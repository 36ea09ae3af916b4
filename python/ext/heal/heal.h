#ifndef DN_EXT_HEAL_H
#define DN_EXT_HEAL_H

#include "common/convert.h"
#include "heal/parcel.h"

/* A sequence of Python buffers, held so that their memory stays where it is. Starts zeroed. */
typedef struct dn_held_parts {
    Py_buffer *views;
    dn_part *parts;
    size_t count;
} dn_held_parts;

/* Returns -1 with an exception set. Release the parts even then. */
int dn_hold_parts(dn_held_parts *held, PyObject *sequence, bool writable);
void dn_release_parts(dn_held_parts *held);

/* An "O&" converter to a uint64_t. */
int dn_convert_key(PyObject *number, void *key);
/* Frees an instance of a heap type. */
void dn_free_instance(PyObject *self);

extern PyType_Spec dn_outlet_spec;
extern PyType_Spec dn_source_spec;

PyObject *dn_py_fetch(PyObject *module, PyObject *args, PyObject *keywords);

#endif /* DN_EXT_HEAL_H */

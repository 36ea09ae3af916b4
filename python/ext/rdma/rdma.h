#ifndef DN_EXT_RDMA_H
#define DN_EXT_RDMA_H

#include "common/convert.h"

typedef struct dn_rdma_state {
    PyObject *batch_type;
} dn_rdma_state;

extern PyType_Spec dn_windows_spec;
extern PyType_Spec dn_courier_spec;
extern PyType_Spec dn_batch_spec;

/* Frees an instance of a heap type. */
void dn_rdma_free(PyObject *self);

#endif /* DN_EXT_RDMA_H */

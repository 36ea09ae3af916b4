/* Conversions that every extension module needs. */
#ifndef DN_EXT_CONVERT_H
#define DN_EXT_CONVERT_H

#include <Python.h>

#include "danaus/base.h"

/* Raises danaus_last_error as the exception that danaus.errors gives `status`. Returns NULL. */
PyObject *dn_raise(danaus_status status);

/* An "O&" converter from seconds, or None for no limit, to nanoseconds in a uint64_t. */
int dn_convert_timeout(PyObject *seconds, void *timeout_ns);

#endif /* DN_EXT_CONVERT_H */

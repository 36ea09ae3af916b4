/* What the files of danaus._device share. */
#ifndef DN_EXT_DEVICE_BINDING_H
#define DN_EXT_DEVICE_BINDING_H

#include "common/convert.h"

#include "device/device.h"

extern PyType_Spec dn_pinned_spec;

/* As dn_raise, but what is missing is an OSError too. */
static inline PyObject *dn_raise_device(danaus_status status) {
    return dn_raise(status == DANAUS_ENOTFOUND ? DANAUS_ESYSTEM : status);
}

#endif /* DN_EXT_DEVICE_BINDING_H */

/* Short trials of what a device is said to offer, for `danaus doctor`. */
#ifndef DN_DEVICE_TRIAL_H
#define DN_DEVICE_TRIAL_H

#include "device/device.h"

/* `what` is copy, virtual, share, dmabuf or collective. The last binds the device to the thread,
 * and waits for the library with no deadline. */
danaus_status dn_device_try(const dn_device_ops *ops, int device, const char *what);

#endif /* DN_DEVICE_TRIAL_H */

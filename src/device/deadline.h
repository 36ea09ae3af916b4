/* Clean-up that may never return, and the end of the process if it does not (M2). */
#ifndef DN_DEVICE_DEADLINE_H
#define DN_DEVICE_DEADLINE_H

#include <stdbool.h>

/* Runs `clean_up` on a new thread, so that several can go side by side. An exit waits for it. */
void dn_clean_up_by_deadline(const char *what, void (*clean_up)(void *context), void *context,
                             bool wait);

/* Whether some clean-up has used half of its time. */
bool dn_clean_up_is_stuck(void);

#endif /* DN_DEVICE_DEADLINE_H */

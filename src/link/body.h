/* A message's parts as one run of bytes: their count, their sizes, and each part aligned. */
#ifndef DN_LINK_BODY_H
#define DN_LINK_BODY_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "danaus/actor.h"

/* SIZE_MAX if the sum overflows. */
size_t dn_body_size(const danaus_bytes *parts, size_t count);
void dn_body_write(uint8_t *body, const danaus_bytes *parts, size_t count);

/* SIZE_MAX if the body is malformed. */
size_t dn_body_count(const uint8_t *body, size_t size);
/* Points `count` parts into the body. False if it is malformed. */
bool dn_body_read(uint8_t *body, size_t size, danaus_bytes *parts, size_t count);

#endif /* DN_LINK_BODY_H */

/* What a node's id says of where it is.
 *
 * The high bits are its site, and the low bits a number within that. A gateway is number 0 of its
 * own site. An alias is a site that was named before its host was found, and then stands for that
 * host's gateway. An id with no site is random, and cannot be reached from other hosts. */
#ifndef DN_LINK_SITE_H
#define DN_LINK_SITE_H

#include <stdbool.h>
#include <stdint.h>

#define DN_ID_SITED (UINT64_C(1) << 63)
#define DN_ID_ALIAS (UINT64_C(1) << 62)
/* The id was chosen elsewhere, so its listener is made by its gateway. */
#define DN_ID_CLAIMED (UINT64_C(1) << 27)
#define DN_ID_NUMBER (DN_ID_CLAIMED - 1)

/* 0 for none. */
static inline uint64_t dn_site_of(uint64_t id) {
    return id & DN_ID_SITED ? id & ~(DN_ID_CLAIMED | DN_ID_NUMBER) : 0;
}

static inline bool dn_is_site(uint64_t id) {
    return id && dn_site_of(id) == id;
}

static inline bool dn_is_alias(uint64_t id) {
    return dn_site_of(id) & DN_ID_ALIAS;
}

static inline bool dn_is_gateway(uint64_t id) {
    return dn_is_site(id) && !dn_is_alias(id);
}

static inline bool dn_is_claimed(uint64_t id) {
    return (id & DN_ID_SITED) && (id & DN_ID_CLAIMED);
}

#endif /* DN_LINK_SITE_H */

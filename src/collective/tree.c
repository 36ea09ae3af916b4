#include "collective/tree.h"

#include "base/memory.h"

dn_subtree dn_first_subtree(dn_subtree range, uint32_t leaves) {
    uint32_t width = range.start ? range.start & -range.start : DN_MAX_LEAVES;
    while (width > 1 && DN_MIN(range.start + width, leaves) > range.stop)
        width /= 2;
    return (dn_subtree){range.start, DN_MIN(range.start + width, leaves)};
}

bool dn_is_subtree(dn_subtree range, uint32_t leaves) {
    return leaves <= DN_MAX_LEAVES && range.start < range.stop && range.stop <= leaves &&
           dn_first_subtree(range, leaves).stop == range.stop;
}

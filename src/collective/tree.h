/* The fixed binary tree along which exact mode adds a step's microbatches.
 *
 * Over `leaves` leaves, a subtree is a block of 2^k leaves that starts at a multiple of 2^k, cut
 * off at the last leaf. Its sum is its left half's plus its right half's. */
#ifndef DN_COLLECTIVE_TREE_H
#define DN_COLLECTIVE_TREE_H

#include <stdbool.h>
#include <stdint.h>

enum { DN_MAX_LEAVES = 1 << 30 };

typedef struct dn_subtree {
    uint32_t start;
    uint32_t stop;
} dn_subtree;

bool dn_is_subtree(dn_subtree range, uint32_t leaves);
/* The largest subtree that starts where `range` does and lies within it. */
dn_subtree dn_first_subtree(dn_subtree range, uint32_t leaves);

#endif /* DN_COLLECTIVE_TREE_H */

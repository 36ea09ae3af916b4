/* Owners and readers in one process, for tests. */
#ifndef TEST_HEAL_BED_H
#define TEST_HEAL_BED_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "heal/parcel.h"
#include "rma/door.h"

typedef struct pair {
    dn_rma_owner *owner;
    dn_rma_reader *reader;
} pair;

/* Runs the tests with readers on this host, then on another. TEST_FABRIC=real, on a machine with an
 * RDMA port, leaves the second to use it. */
int run_on_each_transport(const struct CMUnitTest *tests, size_t count);
/* The one that readers take at present, as dn_rma_transport names it. */
const char *transport(void);
/* The owner's address as those readers see it. */
dn_locator_text address_of(const dn_rma_owner *owner);

pair pair_start(void);
void pair_free(pair both);

void publish_bytes(dn_rma_owner *owner, uint64_t key, const void *data, size_t size);
/* A deadline that only a hang reaches. */
uint64_t patiently(void);
size_t open_descriptors(void);

#endif /* TEST_HEAL_BED_H */

/* Owners and readers in one process, for tests. */
#ifndef TEST_HEAL_BED_H
#define TEST_HEAL_BED_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "heal/parcel.h"

typedef struct pair {
    dn_rma_owner *owner;
    dn_rma_reader *reader;
} pair;

pair pair_start(void);
void pair_free(pair both);

void publish_bytes(dn_rma_owner *owner, uint64_t key, const void *data, size_t size);
/* A deadline that only a hang reaches. */
uint64_t patiently(void);
size_t open_descriptors(void);

#endif /* TEST_HEAL_BED_H */

/* What every path must do, and the rig that the tests of windows share. */
#ifndef TEST_RMA_CONFORMANCE_H
#define TEST_RMA_CONFORMANCE_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include <cmocka.h>

#include "rma/courier.h"
#include "rma/windows.h"

/* A window is longer than two slices, and has a margin on each side that nothing may touch. */
enum { WINDOW_BYTES = (4 << 20) + 4099, MARGIN = 4101, BLOCK_BYTES = WINDOW_BYTES + 2 * MARGIN };
enum { THEIRS = 0xa5, OURS = 0x5a };

typedef struct rig {
    dn_windows *windows;
    dn_locator owner;
    dn_conduit *conduit;
    uint64_t window;
    unsigned char *theirs, *ours; /* blocks, filled with THEIRS and OURS */
    size_t descriptors;
} rig;

/* Gives the process a key and a port on loopback, until it exits. */
void rig_enter_network(void);
/* The path that later rigs take, alone unless a move allows others. */
void rig_choose(dn_path path);
int rig_set_up(void **state);
int rig_tear_down(void **state);
#define ON_A_RIG(test) cmocka_unit_test_setup_teardown(test, rig_set_up, rig_tear_down)

/* Between the whole window and the same part of our block. */
dn_move rig_move(const rig *on, bool writing);
danaus_status rig_carry(rig *on, dn_move move);
/* With a deadline that only a hang reaches. */
dn_limits patiently(void);
bool is_filled(const unsigned char *bytes, size_t size, unsigned char value);

/* Returns the number of failures. With `forks`, some tests put the owner in another process. */
int run_conformance(dn_path path, bool forks);

#endif /* TEST_RMA_CONFORMANCE_H */

/* Windows on a slice of device memory, with stand-ins for both the driver and libibverbs. */
#include "../c/rma/conformance.h"

#include <string.h>

#include "../c/rma/stand_in/stand_in.h"
#include "device/ferry.h"
#include "rma/fabric.h"
#include "standins/machine.h"

static const dn_device_ops *gpu;

static unsigned char *to_device(const unsigned char *memory) {
    void *copy;
    assert_int_equal(gpu->allocate(0, BLOCK_BYTES, &copy), DANAUS_OK);
    assert_int_equal(dn_device_copy(copy, memory, BLOCK_BYTES), DANAUS_OK);
    return copy;
}

static void assert_holds(const unsigned char *memory, unsigned char margin, unsigned char inside) {
    const unsigned char *bytes = machine_reach(memory, BLOCK_BYTES);
    assert_true(is_filled(bytes, MARGIN, margin));
    assert_true(is_filled(bytes + MARGIN, WINDOW_BYTES, inside));
    assert_true(is_filled(bytes + MARGIN + WINDOW_BYTES, MARGIN, margin));
}

/* Reads from one device block to another, and writes the host's bytes over the first. */
static void assert_moves_by(rig *on, dn_path expected) {
    unsigned char *theirs = to_device(on->theirs), *ours = to_device(on->ours);
    on->window = dn_windows_expose(on->windows, theirs + MARGIN, WINDOW_BYTES, DN_WINDOW_WRITABLE);
    memset(on->ours, 1, BLOCK_BYTES);
    for (int writing = 0; writing < 2; writing++) {
        dn_move move = rig_move(on, writing);
        move.data = writing ? move.data : ours + MARGIN;
        move.paths = DN_ALL_PATHS;
        dn_path path;
        assert_int_equal(dn_conduit_move(on->conduit, &move, patiently(), &path), DANAUS_OK);
        assert_int_equal(path, expected);
    }
    dn_windows_drop(on->windows, on->window);
    assert_holds(ours, OURS, THEIRS);
    assert_holds(theirs, THEIRS, 1);
    gpu->free(0, theirs);
    gpu->free(0, ours);
}

static void *host_memory_only(const void *address, size_t size) {
    (void)size;
    return block_at(address) ? NULL : (void *)address;
}

static void a_dmabuf_reaches_the_slice_and_no_more(void **state) {
    stand_in_break((stand_in_faults){.pin = host_memory_only});
    assert_moves_by(*state, DN_PATH_VERBS);
}

static void without_dmabufs_peer_memory_serves(void **state) {
    stand_in_break((stand_in_faults){.no_dmabuf = true, .pin = machine_reach});
    assert_moves_by(*state, DN_PATH_VERBS);
}

static void with_neither_it_goes_over_tcp(void **state) {
    stand_in_break((stand_in_faults){.no_dmabuf = true, .pin = host_memory_only});
    assert_moves_by(*state, DN_PATH_TCP);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_A_RIG(a_dmabuf_reaches_the_slice_and_no_more),
        ON_A_RIG(without_dmabufs_peer_memory_serves),
        ON_A_RIG(with_neither_it_goes_over_tcp),
    };
    static const stand_in_device device = {.name = "fake"};
    stand_in_install(&device, 1);
    rig_enter_network();
    rig_choose(DN_PATH_VERBS);
    if (dn_fabric_get()->flaw || dn_device_open(&gpu))
        return 1;
    /* Each end of a transfer may need one. They are pooled, and here each holds a descriptor. */
    dn_ferry *ours, *theirs;
    if (dn_ferry_borrow(gpu, 0, &ours) || dn_ferry_borrow(gpu, 0, &theirs) ||
        dn_ferry_return(ours, DANAUS_OK) || dn_ferry_return(theirs, DANAUS_OK))
        return 1;
    return cmocka_run_group_tests(tests, NULL, NULL);
}

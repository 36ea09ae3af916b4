#include "bed.h"

#include <dirent.h>

#include "base/clock.h"

pair pair_start(void) {
    pair both;
    assert_int_equal(dn_rma_owner_start(&both.owner), DANAUS_OK);
    assert_int_equal(dn_rma_connect(dn_rma_owner_address(both.owner), &both.reader), DANAUS_OK);
    return both;
}

void pair_free(pair both) {
    both.reader->transport->close(both.reader);
    dn_rma_owner_free(both.owner);
}

void publish_bytes(dn_rma_owner *owner, uint64_t key, const void *data, size_t size) {
    dn_rma_region region;
    assert_int_equal(dn_rma_region_create(&region, size), DANAUS_OK);
    assert_int_equal(dn_rma_region_write(region, 0, data, size), DANAUS_OK);
    assert_int_equal(dn_rma_publish(owner, key, region), DANAUS_OK);
}

uint64_t patiently(void) {
    return dn_deadline_ns(120 * DN_SECOND);
}

size_t open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    size_t count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}
